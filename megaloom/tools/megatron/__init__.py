"""Runs Megatron's pretraining flags. `flags.py` is the table, and `translation.py` puts the rest together."""

from megaloom.tools.megatron.translation import Translation, naming_flags, translate
from megaloom.training.megatron.model import Script

__all__ = ["Script", "Translation", "naming_flags", "translate"]
