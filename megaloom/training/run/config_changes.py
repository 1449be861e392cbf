"""How a job's config differs from a checkpoint's, and which of the differences change what is trained."""

import json
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ValidationError

from megaloom.core.checkpoint.reader import Checkpoint
from megaloom.core.errors import UserError
from megaloom.core.randomness import derive_seed
from megaloom.training.config.schema import Config
from megaloom.training.megatron.checkpoint import MegatronCheckpoint

# A change to one of these makes going back with `checkpoint.resume_from` a new attempt.
_EXPERIMENT: tuple[str, ...] = ("checkpoint.resume_from", "seed", "model.", "data.", "optimizer.")
_EXPERIMENT += ("train.global_batch_size", "train.batch_ramp", "train.skip_data", "train.precision")
_EXPERIMENT += ("train.preference", "train.distill")
# With these, all that decides what a step does.
_TRAINING = (*_EXPERIMENT, "train.steps", "train.samples", "train.tokens", "train.loss_mean")


def changes_since(checkpoint: Checkpoint, config: Config) -> dict[str, tuple[Any, Any]]:
    """Old and new values by dotted key."""
    saved = checkpoint.config
    if not isinstance(checkpoint, MegatronCheckpoint):
        saved = {key: _with_later_keys(was, getattr(config, key, None)) for key, was in saved.items()}
    old, new = _flattened(saved), _flattened(config.model_dump(mode="json"))
    return {key: (old[key], new[key]) for key in new if key in old and old[key] != new[key]}


def is_same_experiment(checkpoint: Checkpoint, config: Config) -> bool:
    changed = changes_since(checkpoint, config).keys() - {"data.workers"}
    return not any(key.startswith(_EXPERIMENT) for key in changed)


def changed_training(checkpoint: Checkpoint, config: Config) -> set[str]:
    """The keys that decide what a step does, and have changed since."""
    return {key for key in changes_since(checkpoint, config) if _decides_training(key)}


def fingerprint(config: Config) -> str:
    """Of those keys."""
    values = _flattened(config.model_dump(mode="json"))
    deciding = {key: value for key, value in values.items() if _decides_training(key)}
    return f"{derive_seed(json.dumps(deciding, sort_keys=True)):016x}"


def _decides_training(key: str) -> bool:
    return key.startswith(_TRAINING) and key != "data.workers"


def _with_later_keys(saved: Any, section: object) -> Any:
    """A saved section, in which the keys that came after its release have their defaults."""
    if isinstance(section, BaseModel) and isinstance(saved, dict):
        known = {key: value for key, value in saved.items() if key in type(section).model_fields}
        with suppress(ValidationError, UserError):  # It may be another provider's.
            return saved | type(section).model_validate(known).model_dump(mode="json")
    return saved


def _flattened(config: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, section in config.items():
        if isinstance(section, dict):
            flat |= {f"{name}.{key}": value for key, value in section.items()}
        else:
            flat[name] = section
    return flat
