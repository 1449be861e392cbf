"""A folder of checkpoints: finding the newest sound one, setting some aside, and removing old ones."""

import itertools
import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from megaloom.core import comm
from megaloom.core.checkpoint.foreign import refuse_megatron_format
from megaloom.core.checkpoint.index import INDEX, INDEX_CHECKSUM, WEIGHTS
from megaloom.core.checkpoint.reader import Checkpoint
from megaloom.core.checkpoint.together import on_every_rank, on_first_rank
from megaloom.core.errors import UserError
from megaloom.core.files import DamagedCheckpoint, FailedRead, reading, rename_durably, sync
from megaloom.core.paths import is_there

CHECKPOINTS = "checkpoints"
KEEP = "KEEP"
"""A checkpoint that holds a file of this name is never removed."""

_NAME = re.compile(r"step_([0-9]+)")
_OWN_FILE = re.compile(
    r"index\.(json|crc32|pages)|rank_\d+\.(safetensors|\d+\.pages)|extras\.safetensors|tokenizer|\..*"
)
_UNFINISHED = ".unfinished_"
_RETRY_SECONDS = (0.5, 4.0)


def open_checkpoint(path: str | Path, group: comm.Group | None = None) -> Checkpoint:
    """Open one checkpoint's folder, or a run's newest checkpoint whose weights are sound.

    Choosing takes a pass over the weights. Give a host `group`, and its ranks share that pass.
    """
    share = slice(None) if group is None else slice(group.rank, None, group.size)
    paths = on_first_rank(lambda: candidates(Path(path)), group)

    def check(checkpoint: Checkpoint) -> None:
        checkpoint.check_files(share)
        if len(paths) > 1:
            checkpoint.check_tensors(WEIGHTS, share)

    return first_sound(paths, check, group)


def candidates(path: Path) -> list[Path]:
    """The checkpoints that `path` stands for, newest first: it is one, a folder of them, or a run."""
    with reading(path):
        path = path if path.is_dir() else Path(os.path.expanduser(path))
        if not path.is_dir():
            raise UserError(f"There is no folder {path}. Name a run's folder, or one of its checkpoints.")
        if found := list(saved_steps(path / CHECKPOINTS).values()) or list(saved_steps(path).values()):
            return found
        if _NAME.fullmatch(path.name) or (path / INDEX).exists() or (path / INDEX_CHECKSUM).exists():
            return [path]
    refuse_megatron_format(path)
    raise UserError(f"{path} holds no checkpoint. Name a run that has saved one, or a checkpoint's folder.")


def first_sound(
    paths: Sequence[Path],
    use: Callable[[Checkpoint], None],
    group: comm.Group | None,
    open_one: Callable[[Path], Checkpoint] = Checkpoint,
) -> Checkpoint:
    """The first checkpoint in which `use` meets no damage on any rank. The damaged ones are named."""
    opened: list[Checkpoint] = []
    problems: list[str] = []

    def attempt(path: Path) -> None:
        opened[:] = [open_one(path)]
        use(opened[0])

    for path in paths:
        try:
            _patiently(attempt, path, group)
        except DamagedCheckpoint as damage:
            problems.append(f"The checkpoint {path.name} is damaged: {damage}")
            continue
        if group is None or group.rank == 0:
            for problem in problems:
                print(f"warning: {problem} Using {opened[0].path.name}.", file=sys.stderr, flush=True)
        return opened[0]
    raise DamagedCheckpoint(" ".join(problems))


def _patiently(attempt: Callable[[Path], None], path: Path, group: comm.Group | None) -> None:
    for seconds in (*_RETRY_SECONDS, None):
        try:
            on_every_rank(lambda: attempt(path), group)
            return
        except FailedRead as failure:
            if seconds is None:
                raise UserError(
                    f"{failure} That may be the file system's fault, so the checkpoint is not passed over. Try "
                    f"again later. If the file is lost, move {path} elsewhere."
                ) from None
            time.sleep(seconds)


def path_of(folder: Path, step: int) -> Path:
    return folder / f"step_{step:08d}"


def saved_steps(folder: Path) -> dict[int, Path]:
    """The committed checkpoints of a folder by step, newest first."""
    with reading(folder):
        paths = list(folder.iterdir()) if is_there(folder) and folder.is_dir() else []
    found = {int(match[1]): path for path in paths if (match := _NAME.fullmatch(path.name))}
    return dict(sorted(found.items(), reverse=True))


def set_aside_steps(folder: Path) -> dict[int, Path]:
    """The checkpoints that `set_aside` has moved. Of several for one step, the last to be rolled back."""
    asides = sorted(folder.glob("*_[0-9]*/"), key=lambda aside: (len(aside.name), aside.name))
    return {step: path for aside in asides for step, path in saved_steps(aside).items()}


def unfinished_path(folder: Path) -> Path:
    """A name for a checkpoint that is half written or half removed. No reader takes it for one."""
    return folder / f"{_UNFINISHED}{secrets.token_hex(8)}"


def remove_unfinished(folder: Path) -> None:
    for path in folder.glob(f"{_UNFINISHED}*"):
        shutil.rmtree(path, ignore_errors=True)


def set_aside(paths: Sequence[Path], reason: str) -> Path:
    """Move checkpoints to a new folder beside them, where neither a resume nor retention looks."""
    names = (paths[0].with_name(f"{reason}_{number}") for number in itertools.count(1))
    folder = next(name for name in names if not name.exists())
    folder.mkdir()
    sync(folder.parent)
    for path in paths:
        rename_durably(path, folder / path.name)
    return folder


def is_milestone(step: int, keep_every: int | None) -> bool:
    return keep_every is not None and step % keep_every == 0


def remove_old(folder: Path, newest: int, keep: int, keep_every: int | None) -> None:
    """Of the checkpoints up to step `newest`, leave the last `keep`, the milestones and the marked ones."""
    saved = saved_steps(folder)
    for step in [step for step in saved if step <= newest][keep:]:
        path = saved[step]
        # A file of the user's, such as an export or `KEEP`, keeps the checkpoint that it is in.
        if not (is_milestone(step, keep_every) or path.is_symlink() or _has_other_files(path)):
            rename_durably(path, unfinished_path(folder))
    remove_unfinished(folder)


def _has_other_files(path: Path) -> bool:
    with reading(path):
        return path.is_dir() and not all(map(_OWN_FILE.fullmatch, os.listdir(path)))
