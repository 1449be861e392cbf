"""Recognises Megatron's checkpoints, which must never be taken for an empty folder."""

import os
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeGuard

from megaloom.core.errors import UserError
from megaloom.core.files import reading
from megaloom.core.stores.path import Place, StorePath

TRACKER = "latest_checkpointed_iteration.txt"
ITERATIONS = "iter_" + "[0-9]" * 7 + "*"
_IN_AN_ITERATION = ("mp_rank_*", "common.pt", ".metadata", "__*.distcp")


def is_megatron_iteration(folder: Path) -> bool:
    return _has_any(folder, _IN_AN_ITERATION)


def is_megatron(folder: Place) -> TypeGuard[Path]:
    """Whether it is Megatron's --save folder, or one iteration's, on a disk."""
    if isinstance(folder, StorePath):
        return False
    released = (f"release/{pattern}" for pattern in _IN_AN_ITERATION)
    return _has_any(folder, (TRACKER, ITERATIONS, *released, *_IN_AN_ITERATION))


def beside(folder: Path) -> Path:
    """Where a run saves that was told to save in this folder of Megatron's."""
    whole = Path(os.path.abspath(folder))
    is_inside = is_megatron_iteration(whole) and is_megatron(whole.parent)
    return Path(f"{whole.parent}-{whole.name}-megaloom" if is_inside else f"{whole}-megaloom")


def refuse_megatron_format(folder: Place) -> None:
    names = [path.name for path in folder.iterdir()] if isinstance(folder, StorePath) else []
    if any(
        fnmatchcase(name, pattern) for name in names for pattern in (TRACKER, ITERATIONS, *_IN_AN_ITERATION)
    ):
        raise UserError(
            f"{folder} holds a checkpoint in Megatron's own format, which is read only from a disk and never "
            "changed. Copy it to one, and name that in checkpoint.resume_from or model.init_from."
        )
    if is_megatron(folder):
        raise UserError(
            f"{folder} holds a checkpoint in Megatron's own format. A training run takes it in "
            "checkpoint.resume_from or model.init_from, and never changes it, so run_dir must be another folder."
        )


def _has_any(folder: Path, patterns: tuple[str, ...]) -> bool:
    with reading(folder):
        return folder.is_dir() and any(any(folder.glob(pattern)) for pattern in patterns)
