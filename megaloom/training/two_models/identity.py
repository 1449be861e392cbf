"""Keeps a run's frozen model the same from job to job, though no checkpoint holds its weights."""

import hashlib
import os
from typing import NamedTuple

import torch

from megaloom.core.checkpoint import Checkpoint
from megaloom.core.checkpoint.source import TensorSource
from megaloom.core.errors import UserError
from megaloom.training.console import warn

UNDER_THE_ADAPTERS = "base"
"""In the place of a fingerprint, where it is the trained model without its adapters."""

_CORNER = 8


class Identity(NamedTuple):
    name: str
    fingerprint: str

    @classmethod
    def recorded_in(cls, checkpoint: Checkpoint) -> "Identity | None":
        record = checkpoint.extras.get("inputs", {}).get("frozen")
        return None if record is None else cls(record["name"], record["fingerprint"])

    def has_the_name_of(self, other: "Identity") -> bool:
        one, another = (os.path.realpath(os.path.expanduser(each.name)) for each in (self, other))
        return one == another

    def check_against(self, before: "Identity | None", is_start: bool) -> None:
        """Naming another model is a choice. A change to `init_from` is none, since a resume otherwise ignores it."""
        if before is None or before.fingerprint == self.fingerprint:
            return
        if is_start or (self.has_the_name_of(before) and before.fingerprint != UNDER_THE_ADAPTERS):
            raise UserError(
                f"{self.name} no longer has the weights that the run's loss has compared with so far, or can't be "
                "read. Name those, such as a run's checkpoint of that time. To change on purpose, name the new ones by "
                "another path, as the teacher or in train.preference.reference."
            )
        warn(
            f"From here on the loss compares with {self.name}, and no longer with the weights of {before.name}."
        )


def fingerprint(weights: TensorSource) -> str:
    """Of a corner of each tensor, which any training changes."""
    digest = hashlib.blake2b(digest_size=8)
    for name, shape in sorted(weights.shapes.items()):
        corner = weights.read(name, tuple(slice(0, min(size, _CORNER)) for size in shape))
        digest.update(corner.to("cpu", torch.float64).contiguous().numpy().tobytes())
    return digest.hexdigest()
