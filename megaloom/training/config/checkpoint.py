"""The checkpoint section of the config."""

import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_serializer,
    model_validator,
)

from megaloom.core.paths import local_path
from megaloom.core.section import Section


def _local(given: Any, info: ValidationInfo) -> Any:
    key = "checkpoint.resume_from" if info.field_name == "resume_from" else str(info.field_name)
    return local_path(given, key) if isinstance(given, str | os.PathLike) else given


Folder = Annotated[Path, BeforeValidator(_local)]


class TakenOver(Section):
    release: str
    """Of Megatron Core, as far as its checkpoint tells."""
    idle_flags: list[str] = Field(default=[])
    """Those that had no effect there, and so have none here."""
    step: NonNegativeInt | None = None
    """The checkpoint's. `null` if only its weights were taken."""
    samples: NonNegativeInt = 0
    """Read by then."""
    uncounted_samples: NonNegativeInt = 0
    """Those of them that the schedule did not count."""
    batch_size: PositiveInt = 1
    """Megatron's `global_batch_size`, by which it turned iterations into samples."""


class CheckpointConfig(Section):
    """The last step is always saved, and so is the step at which a run pauses."""

    interval: PositiveInt | None = None
    """Save at the multiples of this step."""
    minutes: PositiveFloat | None = 30.0
    """Also save once this long has passed since the last save."""
    keep: PositiveInt | None = 3
    """How many of the newest checkpoints to keep. `null` keeps all."""
    keep_every: PositiveInt | None = None
    """Save at the multiples of this step, and never remove those."""
    resume_from: Annotated[NonNegativeInt | Folder, Field(union_mode="left_to_right")] | None = None
    """A step of this run, or the folder of any checkpoint or run. Later checkpoints are set aside."""
    resume: bool = True
    """`false` starts every job anew, from `resume_from` if that is set, and sets the run's checkpoints aside."""
    load_optimizer: bool = True
    """`false` resumes with the weights, step and data position, but a fresh optimizer."""
    save: bool = True
    """`false` writes no checkpoint, not even at the last step."""
    taken_over: TakenOver | None = None
    """A record that Megatron's flags write, and read at each resume to mean what they meant in Megatron."""

    @field_serializer("resume_from", when_used="json")
    def _tell_a_folder_from_a_step(self, source: int | Path | None) -> int | str | None:
        if not isinstance(source, Path):
            return source
        return f"./{source}" if str(source).replace("_", "").isdecimal() else str(source)

    @model_validator(mode="after")
    def _check_used(self) -> Self:
        for key in ("interval", "minutes", "keep", "keep_every"):
            if not self.save and getattr(self, key) not in (None, type(self).model_fields[key].default):
                raise ValueError(f"checkpoint.{key} has no effect with checkpoint.save=false. Remove it.")
        return self
