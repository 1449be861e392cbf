"""Process-wide switches. `MEGALOOM_<NAME>` in the environment overrides a default."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from pydantic import PositiveFloat, ValidationError

from megaloom.core.errors import UserError, suggest
from megaloom.core.section import Section

__all__ = ["Settings", "current", "override"]

_PREFIX = "MEGALOOM_"


class Settings(Section):
    checked_comm: bool = False
    """Hold every collective to NCCL's rules, and name the ranks that disagree about one. Slow."""
    checked_comm_seconds: PositiveFloat = 120.0
    """How long a checked collective waits for a rank before naming it as missing."""
    check_shards: bool = False
    """Cross-check the parameter descriptions between ranks when a model is built."""
    watchdog: bool = True
    """End a run that hangs, and name the rank. Without it, the back end's own timeout applies."""
    slow_work_minutes: PositiveFloat = 60.0
    """How much longer than the timeout ranks wait for one that sets up, compiles, saves or reads its first batch."""
    store_retry_seconds: PositiveFloat = 120.0
    """How long a request to an object store is repeated through throttling, timeouts and server errors."""
    newest_flash: bool = True
    """Use FlashAttention-3 or 4 where it is installed and the model has no attention dropout."""
    recurrent_kernels: bool = True
    """Use flash-linear-attention's and mamba-ssm's kernels for recurrent layers, where they are installed."""
    share_gpus: bool = False
    """Let several ranks use one GPU, to check a layout on a single card. NCCL then goes through sockets: slow."""


_current: Settings | None = None


def current() -> Settings:
    """The settings in force. The environment is read on first use."""
    global _current
    if _current is None:
        found = {key: value for key, value in os.environ.items() if key.startswith(_PREFIX)}
        names = {_PREFIX + name.upper(): name for name in Settings.model_fields}
        _current = _updated(Settings(), found, names)
    return _current


@contextmanager
def override(**values: object) -> Iterator[Settings]:
    """Change settings for the length of a `with` block."""
    global _current
    before = current()
    _current = _updated(before, values, {name: name for name in Settings.model_fields})
    try:
        yield _current
    finally:
        _current = before


def _updated(settings: Settings, values: Mapping[str, object], names: Mapping[str, str]) -> Settings:
    for key, value in values.items():
        if key not in names:
            raise UserError(f"{key} is not a megaloom setting. {suggest(key, names)}")
        try:
            settings = Settings.model_validate(settings.model_dump() | {names[key]: value})
        except ValidationError as error:
            raise UserError(f"{key}={value!r}: {error.errors()[0]['msg']}.") from None
    return settings
