"""What a run keeps in its folder. Only the first rank writes there, apart from checkpoints."""

import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

from megaloom.core import comm
from megaloom.core.checkpoint.reader import TOKENIZER
from megaloom.core.checkpoint.store import CHECKPOINTS
from megaloom.core.checkpoint.together import on_every_rank, on_first_rank
from megaloom.core.errors import UserError
from megaloom.core.files import reading, replace_durably, writing
from megaloom.core.paths import is_there
from megaloom.data.text_encoding import detect_encoding
from megaloom.data.tokenizers.tokenizer import Tokenizer
from megaloom.training.config.config_file import read_yaml
from megaloom.training.run.lock import LOCK, RunLock

METRICS, _CONFIG, _STATUS = "metrics.jsonl", "config.yaml", "status.json"
DATA_HISTORY = "data_history.jsonl"

_State = Literal["running", "paused", "finished"]
_VISIBLE_SECONDS = 90  # NFS may show another host's new file only after a minute.


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints = path, path / CHECKPOINTS
        self.metrics, self.stop_file = path / METRICS, path / "STOP"
        self.tokenizer = path / TOKENIZER
        self._lock: RunLock | None = None

    @contextmanager
    def locked(self, host: comm.Group) -> Iterator[None]:
        """Hold the folder for this job. All ranks must enter."""

        def claim() -> None:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UserError(f"Can't write to run_dir={self.path}: {error.strerror}.") from None
            self._lock = RunLock(self.path)
            stack.callback(self._lock.release)

        with ExitStack() as stack:
            on_first_rank(claim, host)
            on_every_rank(lambda: self._check_shared(host.rank), host)
            yield

    @property
    def has_begun(self) -> bool:
        """Whether a job has come as far as to write here."""
        return any(is_there(self.path / name) for name in (_STATUS, DATA_HISTORY))

    def check_still_ours(self) -> None:
        if self._lock is not None:
            with writing(self.path):
                self._lock.check()

    def write(self, name: str, text: str) -> None:
        with writing(self.path / name):
            replace_durably(self.path / name, text.encode())

    def write_config(self, text: str) -> None:
        """A config is the user's own before the first job has written a status, and so are later comments."""
        path, new = self.path / _CONFIG, text.encode()
        with writing(path):
            old = path.read_bytes() if path.exists() else new
            if old != new and (not (self.path / _STATUS).exists() or old.count(b"#") > new.count(b"#")):
                replace_durably(copy := self._free_name("config.given", ".yaml"), old)
                print(f"The run fills in {path}. What it held is now in {copy}.", flush=True)
        self.write(_CONFIG, text)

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
        path = self.path / _CONFIG
        return read_yaml(path).get("checkpoint", {}) if is_there(path) else {}

    def saved_step(self) -> int:
        """A step that the run is known to have saved, or 0. It needs no look at the checkpoints."""
        status = "".join(self.read_lines(self.path / _STATUS))
        step = step_of(status)
        # If it is damaged, the run may have saved any.
        if is_there(self.path / _STATUS) and '"step"' not in status:
            step = max(map(step_of, self.read_lines(self.metrics)), default=0)
        return step if step and self.last_settings().get("save") != "false" else 0

    def write_status(self, state: _State, step: int, reason: str = "") -> None:
        status = {"state": state, "step": step} | ({"reason": reason} if reason else {})
        self.write(_STATUS, json.dumps(status) + "\n")

    def rewind_metrics(self, step: int, source: Path, has_copy: bool) -> None:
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

    def copy_records(self, aside: Path) -> None:
        """Checkpoints that are set aside take along the story of how they came about."""
        for name in (METRICS, DATA_HISTORY):
            if is_there(self.path / name):
                replace_durably(aside / name, (self.path / name).read_bytes())

    def read_lines(self, path: Path) -> list[str]:
        with reading(path):
            content = path.read_bytes() if is_there(path) else b""
        return content.decode(detect_encoding(content), "replace").splitlines()

    def sync_metrics(self) -> None:
        """A checkpoint must not outlive the rows of the steps before it."""
        with writing(self.metrics), self.metrics.open("ab") as file:
            os.fsync(file.fileno())

    def _check_shared(self, rank: int) -> None:
        deadline = time.monotonic() + _VISIBLE_SECONDS
        while not (self.path / LOCK).exists():
            time.sleep(0.1)
            if time.monotonic() > deadline:
                raise UserError(
                    f"Rank {rank} can't see what rank 0 wrote to run_dir={self.path}. Checkpoints need a folder "
                    "that all hosts share."
                )


def _joined(lines: Sequence[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def step_of(line: str) -> int:
    """0 for what is no row, such as the half line that a kill leaves."""
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return 0
