"""A folder of checkpoints: finding the newest sound one, setting some aside, and removing old ones."""

import itertools
import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from megaloom.core import comm
from megaloom.core.checkpoint import objects
from megaloom.core.checkpoint.foreign import refuse_megatron_format
from megaloom.core.checkpoint.index import INDEX, INDEX_CHECKSUM, WEIGHTS
from megaloom.core.checkpoint.names import ASIDE, OWN_FILE, STEP, UNFINISHED, unfinished_name
from megaloom.core.checkpoint.reader import Checkpoint
from megaloom.core.checkpoint.together import on_every_rank, on_first_rank
from megaloom.core.errors import FailedRead, UserError
from megaloom.core.files import DamagedCheckpoint, reading, rename_durably, sync
from megaloom.core.paths import is_there, place_of
from megaloom.core.stores.path import Place, StorePath
from megaloom.core.stores.patience import Unreachable, concurrently

P = TypeVar("P", bound=Place)

CHECKPOINTS = "checkpoints"
ELSEWHERE = "checkpoint_dir"
"""In the folder of a run with `checkpoint.dir`, a file that holds that path or URL."""

_RETRY_SECONDS = (0.5, 4.0)


def open_checkpoint(path: str | Place, group: comm.Group | None = None) -> Checkpoint:
    """Open one checkpoint's folder, or a run's newest checkpoint whose weights are sound.

    Choosing takes a pass over the weights. Give a host `group`, and its ranks share that pass.
    """
    share = slice(None) if group is None else slice(group.rank, None, group.size)
    paths = on_first_rank(lambda: candidates(place_of(path)), group)

    def check(checkpoint: Checkpoint) -> None:
        checkpoint.check_files(share)
        if len(paths) > 1:
            checkpoint.check_tensors(WEIGHTS, share)

    return first_sound(paths, check, group)


def candidates(path: Place) -> list[Place]:
    """The checkpoints that `path` stands for, newest first: it is one, a folder of them, or a run."""
    with reading(path):
        if not (path := place_of(path)).is_dir():
            raise UserError(f"There is no folder {path}. Name a run's folder, or one of its checkpoints.")
        for folder in filter(None, (elsewhere(path), path / CHECKPOINTS, path)):
            if found := saved_steps(folder):
                return list(found.values())
        if STEP.fullmatch(path.name) or (path / INDEX).exists() or (path / INDEX_CHECKSUM).exists():
            return [path]
    refuse_megatron_format(path)
    raise UserError(f"{path} holds no checkpoint. Name a run that has saved one, or a checkpoint's folder.")


def elsewhere(run: Place) -> Place | None:
    if isinstance(run, StorePath) or not (run / ELSEWHERE).is_file():
        return None
    return place_of(os.fsdecode((run / ELSEWHERE).read_bytes()).removesuffix("\n"))


def first_sound(
    paths: Sequence[P],
    use: Callable[[Checkpoint], None],
    group: comm.Group | None,
    open_one: Callable[[P], Checkpoint] = Checkpoint,
) -> Checkpoint:
    """The first checkpoint in which `use` meets no damage on any rank. The damaged ones are named."""
    opened: list[Checkpoint] = []
    problems: list[str] = []

    def attempt(path: P) -> None:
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


def _patiently(attempt: Callable[[P], None], path: P, group: comm.Group | None) -> None:
    for seconds in (*_RETRY_SECONDS, None):
        try:
            on_every_rank(lambda: attempt(path), group)
            return
        except Unreachable:  # It has had its tries.
            raise
        except FailedRead as failure:
            if seconds is None:
                raise UserError(
                    f"{failure} That may be the file system's fault, so the checkpoint is not passed over. Try "
                    f"again later. If the file is lost, move {path} elsewhere."
                ) from None
            time.sleep(seconds)


def saved_steps(folder: Place) -> dict[int, Place]:
    """The committed checkpoints of a folder by step, newest first."""
    found = {int(match[1]): path for path in _children(folder) if (match := STEP.fullmatch(path.name))}
    if isinstance(folder, StorePath):
        are_whole = concurrently(lambda path: objects.is_committed(folder / path.name), found.values())
        found = dict(itertools.compress(found.items(), are_whole))
    return dict(sorted(found.items(), reverse=True))


def set_aside_steps(folder: Place) -> dict[int, Place]:
    """The checkpoints that `set_aside` has moved. Of several for one step, the last to be rolled back."""
    names = (path for path in _children(folder) if ASIDE.fullmatch(path.name) and not STEP.match(path.name))
    asides = [path for path in names if isinstance(path, StorePath) or path.is_dir()]
    asides.sort(key=lambda aside: (len(aside.name), aside.name))
    return {step: path for aside in asides for step, path in saved_steps(aside).items()}


def remove_unfinished(folder: Place, up_to: float = math.inf) -> None:
    """In an object store, only of steps `up_to` that one: later ones may be a successor's."""
    if isinstance(folder, StorePath):
        return objects.remove_abandoned(folder, lambda step: step <= up_to)
    for path in folder.glob(f"{UNFINISHED}*"):
        shutil.rmtree(path, ignore_errors=True)


def set_aside(paths: Sequence[Place], reason: str) -> Place:
    """Move checkpoints to a new folder beside them, where neither a resume nor retention looks."""
    names = (paths[0].with_name(f"{reason}_{number}") for number in itertools.count(1))
    folder = next(name for name in names if not name.exists())
    if isinstance(folder, StorePath):
        for path in paths:
            objects.move(folder.with_name(path.name), folder / path.name)
        return folder
    folder.mkdir()
    sync(folder.parent)
    for path in paths:
        rename_durably(folder.with_name(path.name), folder / path.name)
    return folder


def is_milestone(step: int, keep_every: int | None) -> bool:
    return keep_every is not None and step > 0 and step % keep_every == 0


def remove_old(
    folder: Place, newest: int, keep: int, keep_every: int | None, sound: int | None = None
) -> None:
    """Of the checkpoints up to step `newest`, leave the last `keep`, the milestones and the marked ones.

    Given the last step that is known to be `sound`, also leave the newest up to that, and the one after it. Without
    the second, none would last until it could take the place of the first.
    """
    saved = saved_steps(folder)
    needed = []
    if sound is not None:
        needed = [step for step in saved if step <= sound][:1] + [step for step in saved if step > sound][-1:]
    for step in [step for step in saved if step <= newest][keep:]:
        path = saved[step]
        # A file of the user's, such as an export or `KEEP`, keeps the checkpoint that it is in.
        if step in needed or is_milestone(step, keep_every) or _is_link(path):
            continue
        if not all(OWN_FILE.fullmatch(file.name) for file in _children(path)):
            continue
        if isinstance(path, StorePath):
            objects.remove(path)
        else:
            rename_durably(path, path.with_name(unfinished_name()))
    remove_unfinished(folder, newest)


def _is_link(path: Place) -> bool:
    return not isinstance(path, StorePath) and path.is_symlink()


def _children(folder: Place) -> list[Place]:
    with reading(folder):
        is_listable = isinstance(folder, StorePath) or (is_there(folder) and folder.is_dir())
        return list(folder.iterdir()) if is_listable else []
