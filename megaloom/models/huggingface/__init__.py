"""Hugging Face models in and out. A provider's `Family` says how its config and tensors are spelled there."""

from megaloom.models.huggingface.family import Family
from megaloom.models.huggingface.keys import Key, Keys
from megaloom.models.huggingface.names import Tensors
from megaloom.models.huggingface.rotary_keys import RotaryKeys

__all__ = ["Family", "Key", "Keys", "RotaryKeys", "Tensors"]
