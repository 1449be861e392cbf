"""The copy of a run's records in `checkpoint.dir`, from which a host that has never seen the run goes on."""

from fnmatch import fnmatchcase
from pathlib import Path

from megaloom.core import hub, urls
from megaloom.core.errors import UserError
from megaloom.core.files import reading, replace_durably, writing
from megaloom.core.stores.cache import files_like, local_copy
from megaloom.core.stores.path import Place, StorePath
from megaloom.core.stores.patience import concurrently

METRICS, DATA_HISTORY, CONFIG, STATUS = "metrics.jsonl", "data_history.jsonl", "config.yaml", "status.json"
ROLLBACKS, TIMELINE, TENSORBOARD, WANDB_ID = "rollbacks.jsonl", "timeline.json", "tensorboard", "wandb_id"

# By name, since the user's own files in a run folder may be large or secret. The tokenizer is in each checkpoint.
_RECORDS: tuple[str, ...] = (STATUS, CONFIG, hub.RECORD, WANDB_ID, TIMELINE)
_RECORDS += ("metrics*.jsonl", "data_history*.jsonl", "rollbacks*.jsonl")


class Mirror:
    """For the first rank, and one thread at a time."""

    def __init__(self, local: Path, home: Place) -> None:
        self._local, self._home = local, home
        self._copied: dict[str, tuple[int, ...]] = {}

    def restore(self) -> None:
        """Fetch what the local folder lacks. The metrics and the data history are left to be merged."""
        theirs, ours = _records_in(self._home), _records_in(self._local)
        wanted = {name for name in theirs if name not in ours or name == WANDB_ID}
        wanted |= {name for name in ours if name.startswith(TENSORBOARD) and ours[name] < theirs.get(name, 0)}
        # Without a status beside it, a config counts as the user's own, and is kept.
        wanted -= {METRICS, DATA_HISTORY, *([STATUS] if CONFIG in ours else [])}
        concurrently(lambda name: _copy(self._home / name, self._local / name), wanted)
        for name, size in _records_in(self._local).items():
            # The first three may be another job's, or the user's, until this one writes them.
            if name in (CONFIG, STATUS, hub.RECORD) or theirs.get(name) == size:
                self._copied[name] = self._stamp(name)

    def update(self, *names: str) -> None:
        """Copy those that have changed, by default of all records."""
        changed = [
            name for name in names or _records_in(self._local) if self._stamp(name) != self._copied.get(name)
        ]
        # The status goes first, since it marks the others as a run's.
        for some in ({STATUS}.intersection(changed), set(changed) - {STATUS}):
            concurrently(self._send, some)

    def _send(self, name: str) -> None:
        stamp = self._stamp(name)
        _copy(self._local / name, self._home / name)
        self._copied[name] = stamp

    def _stamp(self, name: str) -> tuple[int, ...]:
        with reading(self._local / name):
            status = (self._local / name).stat()
        return status.st_size, status.st_ino, status.st_mtime_ns


def local_records(home: StorePath) -> Path:
    """A folder that a report can read as the run's."""
    files = files_like(home, (METRICS, DATA_HISTORY, ROLLBACKS, CONFIG, STATUS, TIMELINE))
    if METRICS not in files:
        raise UserError(f"{home} has no {METRICS}. Name a run's checkpoint.dir.")
    return local_copy(home, files)


def _records_in(folder: Place) -> dict[str, int]:
    """Sizes by relative path."""
    found = {
        name: size for name, size in _files(folder).items() if any(fnmatchcase(name, r) for r in _RECORDS)
    }
    events = _files(folder / TENSORBOARD).items()
    return found | {f"{TENSORBOARD}/{name}": size for name, size in events if name.startswith("events.out.")}


def _files(folder: Place) -> dict[str, int]:
    if isinstance(folder, StorePath):
        children = urls.children_of(folder.url).items()
        return {name: details["size"] for name, details in children if details["type"] == "file"}
    with reading(folder):
        return {path.name: path.stat().st_size for path in folder.glob("[!.]*") if path.is_file()}


def _copy(source: Place, target: Place) -> None:
    with reading(source):
        content = source.read_bytes()
    with writing(target):
        if isinstance(target, Path):
            target.parent.mkdir(exist_ok=True)
        replace_durably(target, content)
