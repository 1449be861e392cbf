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

from megaloom.core.paths import checked_place, local_path
from megaloom.core.section import Section


def _local(given: Any, info: ValidationInfo) -> Any:
    return local_path(given, str(info.field_name)) if isinstance(given, str | os.PathLike) else given


def _folder_or_url(given: Any, info: ValidationInfo) -> Any:
    if not isinstance(given, str | os.PathLike):
        return given
    place = checked_place(given, f"checkpoint.{info.field_name}", writes=info.field_name == "dir")
    return place if isinstance(place, Path) else place.url


Folder = Annotated[Path, BeforeValidator(_local)]
FolderOrUrl = Annotated[Path | str, BeforeValidator(_folder_or_url)]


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

    dir: FolderOrUrl | None = None
    """A folder or a URL, such as `s3://bucket/run`, for checkpoints and records. Default: `RUN_DIR/checkpoints`."""
    interval: PositiveInt | None = None
    """Save at the multiples of this step."""
    minutes: PositiveFloat | None = 30.0
    """Also save once this long has passed since the last save."""
    keep: PositiveInt | None = 3
    """How many of the newest checkpoints to keep. `null` keeps all."""
    keep_every: PositiveInt | None = None
    """Save at the multiples of this step, and never remove those."""
    resume_from: Annotated[NonNegativeInt | FolderOrUrl, Field(union_mode="left_to_right")] | None = None
    """A step of this run, or the folder or URL of any checkpoint or run. Later checkpoints are set aside."""
    resume: bool = True
    """`false` starts every job anew, from `resume_from` if that is set, and sets the run's checkpoints aside."""
    load_optimizer: bool = True
    """`false` resumes with the weights, step and data position, but a fresh optimizer."""
    save: bool = True
    """`false` writes no checkpoint, not even at the last step."""
    taken_over: TakenOver | None = None
    """A record that Megatron's flags write, and read at each resume to mean what they meant in Megatron."""

    @field_serializer("resume_from", when_used="json")
    def _tell_a_folder_from_a_step(self, source: int | Path | str | None) -> int | str | None:
        if not isinstance(source, Path):
            return source
        return f"./{source}" if str(source).replace("_", "").isdecimal() else str(source)

    @model_validator(mode="after")
    def _check_used(self) -> Self:
        for key in ("interval", "minutes", "keep", "keep_every"):
            if not self.save and getattr(self, key) not in (None, type(self).model_fields[key].default):
                raise ValueError(f"checkpoint.{key} has no effect with checkpoint.save=false. Remove it.")
        return self
