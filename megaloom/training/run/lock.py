"""Keeps a second job out of a run folder.

The kernel's file lock ends with its process, so a crash leaves nothing to clean up. But some cluster file
systems have no locks, hide them from other hosts, or keep those of a host that has died. So the owner also
counts up in a file, and a job on another host takes over once it has watched that stand still. No clocks are
compared.
Not filelock: in 4.7 its flock outlived a crash in a worker forked from C, and didn't see a job that held lockf.
"""

import errno
import fcntl
import json
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from megaloom.core.errors import UserError
from megaloom.core.files import writing

LOCK, OWNER = ".lock", ".owner"

_BEAT_SECONDS = 1.0
_SILENCE_SECONDS = 30.0


class RunLock:
    def __init__(self, folder: Path, setting: str = "run_dir") -> None:
        self._folder, self._record, self._setting = folder, folder / OWNER, setting
        self._me = new_owner()
        with writing(folder):
            self._file = (folder / LOCK).open("ab")
            try:
                self._claim()
            except BaseException:
                self._file.close()
                raise
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="run lock", daemon=True)
        self._heart.start()

    def check(self) -> None:
        """A job that was frozen for long may find that another has taken over. It must write no more."""
        if (owner := self._owner()) and owner.get("job") != self._me["job"]:
            raise UserError(
                f"{describe_owner(owner)} has taken over {self._setting}={self._folder}, so this one stops."
            )

    def release(self) -> None:
        self._released.set()
        self._heart.join()
        with suppress(OSError, UserError):
            self.check()
            self._record.unlink()
        self._file.close()

    def _claim(self) -> None:
        # A record that can't be read is that of a job which is only just starting, or died doing so.
        kernel, owner = self._ask_kernel(), self._owner()
        is_neighbour = owner is not None and owner.get("machine") == self._me["machine"]
        if kernel == "taken" and (owner is None or is_neighbour):
            raise self._in_use()
        if owner is not None:
            if kernel != "ours" or not is_neighbour or owner.get("pid") == os.getpid():
                self._await_silence(owner)
            self._record.unlink(missing_ok=True)
        if kernel == "taken":  # By a host that died, and the file server has not noticed.
            self._file.close()
            (self._folder / LOCK).unlink(missing_ok=True)
            self._file = (self._folder / LOCK).open("ab")
            self._ask_kernel()
        try:
            with self._record.open("xb") as record:
                record.write(self._text(0))
        except FileExistsError:
            raise self._in_use() from None

    def _ask_kernel(self) -> Literal["ours", "taken", "unsupported"]:
        try:
            # Unlike flock's, this lock does not live on in forked workers that outlast a crash.
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return "taken" if error.errno in (errno.EACCES, errno.EAGAIN) else "unsupported"
        return "ours"

    def _await_silence(self, owner: dict[str, Any]) -> None:
        print(
            f"{describe_owner(owner)} last held {self._folder}. Watching for {_SILENCE_SECONDS:g} s to see "
            "whether it still runs.",
            flush=True,
        )
        deadline = time.monotonic() + _SILENCE_SECONDS
        while time.monotonic() < deadline and (now := self._owner()) is not None:
            if now != owner:
                raise self._in_use()
            time.sleep(_BEAT_SECONDS / 4)

    def _beat(self) -> None:
        count = 0
        while not self._released.wait(_BEAT_SECONDS):
            count += 1
            # Written in place, so a full disk does not silence it. Closing the file shows it to other hosts.
            with suppress(OSError, UserError):
                self.check()
                with open(os.open(self._record, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as record:
                    record.write(self._text(count))

    def _text(self, count: int) -> bytes:
        return json.dumps({**self._me, "beat": f"{count:012d}"}).encode()

    def _owner(self) -> dict[str, Any] | None:
        try:
            owner = json.loads(self._record.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            return {}
        return owner if isinstance(owner, dict) else {}

    def _in_use(self) -> UserError:
        return UserError(
            f"{describe_owner(self._owner() or {})} is writing to {self._setting}={self._folder}. Stop that job, or "
            f"choose another {self._setting}."
        )


def new_owner() -> dict[str, Any]:
    return {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "machine": _machine(),
        "job": secrets.token_hex(8),
    }


def describe_owner(owner: dict[str, Any]) -> str:
    return f"Process {owner.get('pid')} on {owner['host']}" if "host" in owner else "Another job"


def _machine() -> str:
    """Containers can have one name on different kernels, and different names on one."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()
