"""What a run keeps in its folder. Only the first rank writes there, apart from checkpoints."""

import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, Self

from megaloom.core import comm
from megaloom.core.checkpoint.reader import TOKENIZER
from megaloom.core.checkpoint.store import CHECKPOINTS, ELSEWHERE, elsewhere
from megaloom.core.checkpoint.together import on_every_rank, on_first_rank
from megaloom.core.errors import UserError
from megaloom.core.files import reading, replace_durably, writing
from megaloom.core.paths import is_there, place_of
from megaloom.core.stores.cache import files_like, local_copy
from megaloom.core.stores.path import Place, StorePath
from megaloom.core.stores.patience import Patience
from megaloom.data.text_encoding import detect_encoding
from megaloom.data.tokenizers.tokenizer import Tokenizer
from megaloom.training.config.config_file import read_yaml
from megaloom.training.console import warn
from megaloom.training.run import home
from megaloom.training.run.lock import RunLock
from megaloom.training.run.mirror import CONFIG, DATA_HISTORY, METRICS, STATUS, Mirror
from megaloom.training.run.stopping import STOP
from megaloom.training.run.store_lock import StoreLock

_State = Literal["running", "paused", "finished"]
_LAST_COPY_SECONDS = 30


class RunFolder:
    def __init__(self, path: Path, checkpoint_dir: Path | str | None = None) -> None:
        self.path, self.metrics, self.tokenizer = path, path / METRICS, path / TOKENIZER
        self.checkpoints: Place = path / CHECKPOINTS if checkpoint_dir is None else place_of(checkpoint_dir)
        self.has_home = (
            checkpoint_dir is not None and self.checkpoints.resolve() != (path / CHECKPOINTS).resolve()
        )
        """Whether the checkpoints are elsewhere. The records beside them then count, and ours are copies."""
        self.stop_file = _StopFile(self)
        self.locks: list[RunLock | StoreLock] = []
        self._mirror: Mirror | None = None

    @classmethod
    def to_read(cls, path: Path, checkpoint_dir: Path | str | None) -> Self:
        """Without `checkpoint.dir`, it follows the folder's note of where that was."""
        with reading(path):
            noted = elsewhere(path) if checkpoint_dir is None else None
        return cls(path, checkpoint_dir if noted is None else str(noted))

    @contextmanager
    def locked(self, host: comm.Group, resume_from: int | Path | str | None = None) -> Iterator[None]:
        """Hold the folder for this job. All ranks must enter."""

        def claim() -> Place:
            if self.has_home:
                home.refuse_other_use(self.checkpoints, self.path)
            home.refuse_other_run(self.checkpoints if self.has_home else None, self.path, resume_from)
            if self.has_home:
                self.locks.append(stack.enter_context(home.holding(self.checkpoints, "checkpoint.dir")))
            self.locks.append(stack.enter_context(home.holding(self.path, "run_dir")))
            return self.locks[0].folder if isinstance(self.locks[0], StoreLock) else self.checkpoints

        with ExitStack() as stack:
            self.checkpoints = on_first_rank(claim, host)
            shared = (self.checkpoints, "checkpoint.dir") if self.has_home else (self.path, "run_dir")
            on_every_rank(lambda: home.check_shared(*shared, host.rank), host)
            if self.has_home:
                with suppress(OSError):  # On other hosts, only profiles and callbacks would write there.
                    self.path.mkdir(parents=True, exist_ok=True)
            stack.callback(self._copy_at_last)
            yield

    @property
    def has_begun(self) -> bool:
        """Whether a job has come as far as to write here."""
        return any(is_there(self.record(name)) for name in (STATUS, DATA_HISTORY))

    def record(self, name: str) -> Place:
        """Where to read one of the run's files on any host."""
        is_at_home = self.has_home and is_there(self.checkpoints / name)
        return (self.checkpoints if is_at_home else self.path) / name

    def restore(self) -> None:
        """Bring the local files up to date with those in `checkpoint.dir`, and note where that is."""
        if not self.has_home:
            with writing(self.path):
                (self.path / ELSEWHERE).unlink(missing_ok=True)
            return
        for name in (METRICS, DATA_HISTORY):
            lines = self.read_lines(self.record(name))
            if self.read_lines(self.path / name)[: len(lines)] != lines:
                self.replace_rows(name, lines, has_copy=False)
        (mirror := Mirror(self.path, self.checkpoints)).restore()
        self._mirror = mirror
        with writing(self.path):
            replace_durably(self.path / ELSEWHERE, os.fsencode(f"{self.checkpoints.resolve()}\n"))

    def mirror(self, *names: str) -> None:
        """Copy those records to `checkpoint.dir`, or else all."""
        if self._mirror is not None:
            self._mirror.update(*names)

    def check_still_ours(self) -> None:
        for lock in self.locks:
            with writing(self.path):
                lock.check()

    def write(self, name: str, text: str) -> None:
        with writing(self.path / name):
            replace_durably(self.path / name, text.encode())

    def write_config(self, text: str) -> None:
        """A config is the user's own before the first job has written a status, and so are later comments."""
        path, new = self.path / CONFIG, text.encode()
        with writing(path):
            old = path.read_bytes() if path.exists() else new
            if old != new and (not (self.path / STATUS).exists() or old.count(b"#") > new.count(b"#")):
                replace_durably(copy := self._free_name("config.given", ".yaml"), old)
                print(f"The run fills in {path}. What it held is now in {copy}.", flush=True)
        self.write(CONFIG, text)

    def write_tokenizer(self, tokenizer: Tokenizer) -> dict[str, bytes]:
        """Returns its files by relative path. Whatever else the folder held may be the user's own."""
        with writing(self.tokenizer):
            held = self._tokenizer_files() if is_there(self.tokenizer) else None
            if held is not None and not held.items() <= tokenizer._saved_files().items():
                shutil.copytree(self.tokenizer, copy := self._free_name(f"{TOKENIZER}.given"))
                print(f"The run writes {self.tokenizer}. What it held is now in {copy}.", flush=True)
                shutil.rmtree(self.tokenizer, ignore_errors=True)
            tokenizer.save(self.tokenizer)
            return {f"{TOKENIZER}/{name}": content for name, content in self._tokenizer_files().items()}

    def _tokenizer_files(self) -> dict[str, bytes]:
        paths = filter(Path.is_file, self.tokenizer.rglob("*"))
        return {str(path.relative_to(self.tokenizer)): path.read_bytes() for path in paths}

    def _free_name(self, stem: str, suffix: str = "") -> Path:
        path = self.path / f"{stem}{suffix}"
        return self.path / f"{stem}.{time.time_ns()}{suffix}" if os.path.lexists(path) else path

    def last_settings(self) -> dict[str, Any]:
        """The last job's checkpoint section, with its values as text."""
        if isinstance(path := self.record(CONFIG), StorePath):
            path = local_copy(path.parent, files_like(path.parent, [CONFIG])) / CONFIG
        return read_yaml(path).get("checkpoint", {}) if is_there(path) else {}

    def saved_step(self) -> int:
        """A step that the run is known to have saved, or 0. It needs no look at the checkpoints."""
        status = "".join(self.read_lines(path := self.record(STATUS)))
        step = step_of(status)
        # If it is damaged, the run may have saved any.
        if '"step"' not in status and is_there(path):
            step = max(map(step_of, self.read_lines(self.record(METRICS))), default=0)
        return step if step and self.last_settings().get("save") != "false" else 0

    def write_status(self, state: _State, step: int, reason: str = "") -> None:
        status = {"state": state, "step": step} | ({"reason": reason} if reason else {})
        self.write(STATUS, json.dumps(status) + "\n")

    def rewind_metrics(self, step: int, source: Place, has_copy: bool) -> None:
        """Keep the rows of `source` up to `step`. Later steps will be trained and logged again."""
        lines = self.read_lines(source)
        # A kill may leave half a row at the end. Anything else that is no row was put there by someone.
        if any(line.strip() and not step_of(line) and not line.startswith('{"step"') for line in lines):
            self.write(f"metrics.edited.{time.time_ns()}.jsonl", _joined(lines))
        self.replace_rows(METRICS, [line for line in lines if 0 < step_of(line) <= step], has_copy)

    def replace_rows(self, name: str, lines: Sequence[str], has_copy: bool) -> None:
        """Unless the file has a copy, the rows that it loses go to a file beside it."""
        kept, path = set(lines), self.path / name
        dropped = [line for line in self.read_lines(path) if line.endswith("}") and line not in kept]
        if dropped and not has_copy:
            self.write(f"{path.stem}.dropped.{time.time_ns()}.jsonl", _joined(dropped))
        self.write(name, _joined(lines))

    def copy_records(self, aside: Place) -> None:
        """Checkpoints that are set aside take along the story of how they came about."""
        for name in (METRICS, DATA_HISTORY):
            if is_there(self.path / name):
                replace_durably(aside / name, (self.path / name).read_bytes())

    def read_lines(self, path: Place) -> list[str]:
        with reading(path):
            content = path.read_bytes() if is_there(path) else b""
        return content.decode(detect_encoding(content), "replace").splitlines()

    def sync_metrics(self) -> None:
        """A checkpoint must not outlive the rows of the steps before it."""
        with writing(self.metrics), self.metrics.open("ab") as file:
            os.fsync(file.fileno())

    def _copy_at_last(self) -> None:
        """What was logged since the last save, and how the job ended."""
        try:
            if self._mirror is not None:
                patience = Patience(ends_at=time.monotonic() + _LAST_COPY_SECONDS)
                patience.run(self.check_still_ours)
                patience.run(self.mirror)
        except UserError as error:
            warn(f"The run's last status and rows are only in {self.path}: {error}")


class _StopFile:
    """The one in `run_dir`, or in `checkpoint.dir`. For the first rank."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def exists(self) -> bool:
        if any(isinstance(lock, StoreLock) and lock.is_asked_to_stop for lock in self._folder.locks):
            return True
        return any(path.exists() for path in self._paths() if isinstance(path, Path))

    def remove(self) -> None:
        for path in self._paths():
            with writing(path):
                path.unlink(missing_ok=True)

    def _paths(self) -> list[Place]:
        folder = self._folder
        return [folder.path / STOP, *([folder.checkpoints / STOP] if folder.has_home else [])]


def _joined(lines: Sequence[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def step_of(line: str) -> int:
    """0 for what is no row, such as the half line that a kill leaves."""
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return 0
