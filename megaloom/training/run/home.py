"""`checkpoint.dir`: a folder or a URL that holds a run's checkpoints and lock, in the place of its `run_dir`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megaloom.core.checkpoint import store
from megaloom.core.checkpoint.foreign import refuse_megatron_format
from megaloom.core.checkpoint.index import INDEX_CHECKSUM
from megaloom.core.errors import UserError
from megaloom.core.files import reading
from megaloom.core.paths import is_there, place_of
from megaloom.core.stores.path import Place, StorePath
from megaloom.core.urls import canonical
from megaloom.training.run.lock import LOCK, RunLock
from megaloom.training.run.mirror import CONFIG, METRICS, STATUS
from megaloom.training.run.store_lock import CLAIMS, StoreLock

_VISIBLE_SECONDS = 90  # NFS may show another host's new file only after a minute.


@contextmanager
def holding(folder: Place, setting: str) -> Iterator[RunLock | StoreLock]:
    if isinstance(folder, Path):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Can't write to {setting}={folder}: {error.strerror}.") from None
    lock = StoreLock(folder) if isinstance(folder, StorePath) else RunLock(folder, setting)
    try:
        yield lock
    finally:
        lock.release()


def refuse_other_run(home: Place | None, run_dir: Path, resume_from: int | Path | str | None) -> None:
    """The records in `run_dir` belong to the checkpoints that it last had, and only a move takes them along."""
    with reading(run_dir):
        noted = store.elsewhere(run_dir)
    if noted is not None and home is not None and _spelled(home) == _spelled(noted):
        return
    source = "" if isinstance(resume_from, int | None) else _spelled(place_of(resume_from))
    is_from_there = noted is not None and source.startswith(_spelled(noted))
    if home is None:
        if noted is not None and not is_from_there:
            raise UserError(
                f"The run in {run_dir} keeps its checkpoints in {noted}, but checkpoint.dir is not set. Set it to "
                "that, or name that in checkpoint.resume_from to move the run back, or choose a new run_dir."
            )
        return
    if noted is None and not store.saved_steps(run_dir / store.CHECKPOINTS):
        return
    is_move = noted is None or is_from_there or source == _spelled(run_dir)
    if not is_move or is_there(home / STATUS):
        raise UserError(
            f"run_dir={run_dir} has the records of the run in {noted or run_dir / store.CHECKPOINTS}, which would "
            f"be copied to checkpoint.dir={home}. Choose a new run_dir. To move that run, name it in "
            "checkpoint.resume_from, with an unused checkpoint.dir."
        )


def _spelled(folder: Place) -> str:
    return canonical(f"{folder}/").rstrip("/") + "/"


def refuse_other_use(home: Place, run_dir: Path) -> None:
    """Before anything is written there."""
    refuse_megatron_format(home)
    if home.resolve() == run_dir.resolve():
        raise UserError(
            f"checkpoint.dir={home} is also the run_dir. Give another folder, or leave the key out."
        )
    if is_there(home / INDEX_CHECKSUM):
        raise UserError(
            f"checkpoint.dir={home} is one checkpoint. Give the folder that holds it, or a new one with this in "
            "checkpoint.resume_from."
        )
    if store.saved_steps(home / store.CHECKPOINTS):
        raise UserError(
            f"checkpoint.dir={home} is the folder of a run. Give a new one, with this in checkpoint.resume_from."
        )
    if isinstance(home, Path) and home.resolve().name == store.CHECKPOINTS:
        run = home.resolve().parent  # Its jobs take its own lock, and would not see ours.
        if is_there(run / STATUS) and not is_there(run / store.ELSEWHERE):
            raise UserError(
                f"checkpoint.dir={home} belongs to the run in {run}. Give that as run_dir, or a new folder with "
                "this in checkpoint.resume_from."
            )
    for name in (CONFIG, METRICS):
        if is_there(home / name) and not is_there(home / STATUS) and not store.saved_steps(home):
            raise UserError(
                f"checkpoint.dir={home} holds a {name} that no run wrote, and the run would replace it. Give a "
                "folder of its own."
            )


def check_shared(folder: Place, setting: str, rank: int) -> None:
    """That this rank sees the lock which the first has just taken."""
    if isinstance(folder, StorePath):
        if folder.fence is not None and not (folder / CLAIMS / folder.fence.own).exists():
            raise UserError(
                f"Rank {rank} can't see what rank 0 wrote to {setting}={folder}. All hosts need the same endpoint."
            )
        return
    deadline = time.monotonic() + _VISIBLE_SECONDS
    while not (folder / LOCK).exists():
        time.sleep(0.1)
        if time.monotonic() > deadline:
            raise UserError(
                f"Rank {rank} can't see what rank 0 wrote to {setting}={folder}. Checkpoints need a folder "
                "that all hosts share, or an object store's URL in checkpoint.dir."
            )
