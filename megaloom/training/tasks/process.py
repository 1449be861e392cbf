"""The first rank's hold on the harness's process."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing import Pipe
from pathlib import Path

from megaloom.training.tasks.messages import Failure, Message, Setup

_MODULE = "megaloom.training.tasks.harness"
_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class HarnessProcess:
    """No method raises. Whatever goes wrong is the next message, so that all ranks hear of it."""

    def __init__(self, setup: Setup, patience_minutes: float) -> None:
        self._setup, self._patience_minutes = setup, patience_minutes
        self._child: subprocess.Popen[bytes] | None = None
        self._log: Path | None = None
        self._silent_since: float | None = None

    def listen(self, seconds: float) -> Message | None:
        """The next message, if it comes so soon. It starts the process if there is none."""
        try:
            if self._child is None and (failure := self._start()):
                return failure
            if self._silent_since is None:
                self._silent_since = time.monotonic()
            if not self._connection.poll(seconds):
                return self._why_silent(time.monotonic() - self._silent_since)
            message, self._silent_since = self._connection.recv(), None
        except (EOFError, OSError) as error:
            return self._failure(self._ending() or f"lm-evaluation-harness can't be run: {error}.")
        if isinstance(message, Exception):
            return self._failure(f"lm-evaluation-harness failed: {message}.")
        return message

    def answer(self, answers: object) -> None:
        with suppress(OSError):  # The next `listen` finds out why.
            self._connection.send(answers)

    def forget_if_dead(self) -> None:
        if self._child is not None and self._child.poll() is not None:
            self.close()

    def close(self) -> None:
        if self._child is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.communicate()
            self._connection.close()
        if self._log is not None:
            with suppress(OSError):
                self._log.unlink()
        self._child = self._log = self._silent_since = None

    def _start(self) -> Failure | None:
        if find_spec("lm_eval") is None:
            return Failure(
                "Tasks need lm-evaluation-harness, the extra `eval`. Run: pip install 'megaloom[eval]'"
            )
        self._connection, theirs = Pipe()
        with (
            theirs,
            tempfile.TemporaryFile() as setup,  # A pipe would hold this rank until the other side's imports end.
            tempfile.NamedTemporaryFile(prefix="megaloom-tasks-", suffix=".log", delete=False) as log,
        ):
            self._log, files = Path(log.name), [setup.fileno(), theirs.fileno()]
            pickle.dump(self._setup, setup)
            setup.seek(0)
            self._child = subprocess.Popen(
                # Without -P, a user's evaluate.py would be taken for the library of that name.
                [sys.executable, "-P", "-u", "-m", _MODULE, *map(str, files)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=files,
                env=self._environment(),
                start_new_session=True,
            )
        return None

    def _environment(self) -> dict[str, str]:
        environment = {key: value for key, value in os.environ.items() if key not in _OF_A_RANK}
        paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3])]
        # A metric may load a model of its own, and the GPUs are the run's.
        environment |= {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "CUDA_VISIBLE_DEVICES": ""}
        return environment | ({"HF_ALLOW_CODE_EVAL": "1"} if self._setup.train.eval_unsafe_code else {})

    def _why_silent(self, seconds: float) -> Failure | None:
        assert self._child is not None
        if self._child.poll() is not None and not self._connection.poll():  # Its own children hold the pipe.
            return self._failure(str(self._ending()))
        if seconds < 60 * self._patience_minutes:
            return None
        return self._failure(
            f"lm-evaluation-harness has been silent for {self._patience_minutes:g} minutes. If that is normal, "
            "raise MEGALOOM_SLOW_WORK_MINUTES."
        )

    def _ending(self) -> str | None:
        with suppress(subprocess.TimeoutExpired):
            if self._child is not None:
                status = self._child.wait(1)
                how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
                return f"The process of lm-evaluation-harness {how}."
        return None

    def _failure(self, cause: str) -> Failure:
        kept, self._log = self._log, None
        return Failure(cause if kept is None else f"{cause} Its output is in {kept}.")
