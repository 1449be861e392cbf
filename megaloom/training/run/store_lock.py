"""Keeps a second job out of a run in an object store.

Jobs claim it under rising numbers, each with a conditional write that only one can win, and the highest number holds
it. The holder counts up in its claim, and another job takes over once it has watched that stand still. No clocks are
compared. A job that wakes after that finds a higher number before its next write: see `Fence`.
"""

import json
import math
import os
import secrets
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from megaloom.core.errors import UserError
from megaloom.core.stores.path import Fence, StorePath
from megaloom.core.stores.patience import Patience
from megaloom.training.console import warn
from megaloom.training.run.lock import describe_owner, new_owner
from megaloom.training.run.stopping import STOP

CLAIMS = ".claims"

_BEAT_SECONDS = 3.0
_SILENCE_SECONDS = 30.0
_RELEASE_SECONDS = 5.0


class StoreLock:
    def __init__(self, folder: StorePath) -> None:
        self._folder, self._claims = folder, folder / CLAIMS
        self._me = new_owner() | {"processes": _process_table(), "born": _birth(os.getpid())}
        self._own = self._claim()
        self.folder = replace(folder, fence=Fence(self._claims.url, self._own.name))
        """Through it, only this job can write, and only while it holds the lock."""
        self.is_asked_to_stop = (folder / STOP).is_file()
        """The heartbeat looks, so that no step waits for the store."""
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="run lock", daemon=True)
        self._heart.start()

    def check(self) -> None:
        if (owner := self._newest()[1]) and owner.get("job") != self._me["job"]:
            raise UserError(
                f"{describe_owner(owner)} has taken over checkpoint.dir={self._folder}, so this one stops."
            )

    def release(self) -> None:
        """The claim stays, or the next job would get a number that a stalled one may still hold."""
        self._released.set()
        self._heart.join(_RELEASE_SECONDS)
        with suppress(UserError):
            Patience(_RELEASE_SECONDS).run(self._post, "released")

    def _claim(self) -> StorePath:
        number, owner = self._newest()
        if owner is not None and owner.get("beat") != "released":
            self._await_end(number, owner)
        own = self._claims / f"{number + 1:012d}"
        if not own.create(self._text(0)):
            raise self._in_use()
        if own.create(self._text(1)):
            warn(
                f"{self._folder} ignores conditional writes, so two jobs that start at once may both write there."
            )
        if self._newest()[0] > number + 1:  # Others have come and gone, and had cleared that number away.
            raise self._in_use()
        for claim in self._claims.iterdir():
            if claim < own:
                claim.unlink(missing_ok=True)
        return own

    def _await_end(self, number: int, owner: dict[str, Any]) -> None:
        pid = owner.get("pid")
        is_neighbour = all(owner.get(key) == self._me[key] for key in ("host", "machine", "processes"))
        if is_neighbour and owner.get("born") and pid != os.getpid():
            if _birth(pid) == owner["born"]:
                raise self._in_use()
            if _birth(1):  # Or /proc hides other users' processes.
                return
        print(
            f"{describe_owner(owner)} last held {self._folder}. Watching for {_SILENCE_SECONDS:g} s to see "
            "whether it still runs.",
            flush=True,
        )
        # Counted in answers, since an outage silences the owner too.
        for _ in range(math.ceil(3 * _SILENCE_SECONDS / _BEAT_SECONDS)):
            time.sleep(_BEAT_SECONDS / 3)
            if (now := self._newest()) != (number, owner):
                if now[0] == number and (now[1] or {}).get("beat") == "released":
                    return
                raise self._in_use()

    def _beat(self) -> None:
        count, patience = 1, Patience(_BEAT_SECONDS / 2)
        while not self._released.wait(_BEAT_SECONDS):
            count += 1
            with suppress(UserError):  # The next save reports an outage, or that the lock is lost.
                patience.run(self._post, count)
                self.is_asked_to_stop = patience.run((self._folder / STOP).is_file)

    def _post(self, beat: int | str) -> None:
        self.check()
        self._own.write_bytes(self._text(beat))

    def _text(self, beat: int | str) -> bytes:
        return json.dumps({**self._me, "beat": beat}).encode()

    def _newest(self) -> tuple[int, dict[str, Any] | None]:
        if not (claims := [path for path in self._claims.iterdir() if path.name.isdecimal()]):
            return 0, None
        try:
            owner = json.loads(claims[-1].read_bytes())
        except (FileNotFoundError, ValueError):  # A later job has just cleared it away, or it is damaged.
            owner = {}
        return int(claims[-1].name), owner if isinstance(owner, dict) else {}

    def _in_use(self) -> UserError:
        return UserError(
            f"{describe_owner(self._newest()[1] or {})} is writing to checkpoint.dir={self._folder}. Stop that "
            "job, or choose another checkpoint.dir."
        )


def _process_table() -> str:
    """Containers on one kernel number their processes apart."""
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return secrets.token_hex(8)


def _birth(pid: object) -> str | None:
    """When a process began, which tells it from a later one of that number. None if it has ended."""
    with suppress(OSError, IndexError):
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return None if state in "ZX" else fields[18]
    return None
