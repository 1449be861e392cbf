"""What asks a run to pause or to save, such as preemption, and how all ranks come to hear of it at the same step."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch

from megaloom.core import comm

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
STOP = "STOP"
STOP_FILE, TIME_LIMIT = "the stop file", "train.time_limit_minutes"
STOP_REASONS = (*(number.name for number in STOP_SIGNALS), STOP_FILE, TIME_LIMIT)


@contextmanager
def catching_signals(react: Callable[[signal.Signals], object]) -> Iterator[None]:
    """Turn the signals that would end the process into calls. A second Ctrl-C interrupts as usual."""

    def handle(number: int, _: object) -> None:
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        react(signal.Signals(number))

    # Python lets only the main thread set handlers. What a parent told this process to ignore stays ignored.
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    caught = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, handle) for number in caught}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class _File(Protocol):
    def exists(self) -> bool: ...


class StopRequests:
    """This rank's reasons to pause."""

    def __init__(self, stop_file: _File | None, limit_minutes: float | None) -> None:
        self._stop_file, self._signals = stop_file, set[str]()
        self._deadline = None if limit_minutes is None else time.monotonic() + 60 * limit_minutes

    def note_signal(self, number: signal.Signals) -> None:
        self._signals.add(number.name)

    def reasons(self) -> set[str]:
        reasons = set(self._signals)
        if self._stop_file is not None and self._stop_file.exists():
            reasons.add(STOP_FILE)
        if self._deadline is not None and time.monotonic() >= self._deadline:
            reasons.add(TIME_LIMIT)
        return reasons

    def is_left_behind(self, host: comm.Group) -> bool:
        """Whether other nodes of an elastic job were told to end, and this one was not. All ranks must ask."""
        if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) == 0:
            return False
        node = os.environ.get("GROUP_RANK")
        ending = set(comm.all_gather_objects(node if signal.SIGTERM.name in self._signals else None, host))
        return bool(ending - {None}) and node not in ending


class Vote:
    """Which of `motions` any rank supports. It travels between the hosts while a step runs."""

    def __init__(self, motions: tuple[str, ...], mine: Iterable[str], host: comm.Group) -> None:
        self._motions, supported = motions, set(mine)
        self._votes = torch.tensor([m in supported for m in motions], dtype=torch.int32, device="cpu")
        self._counting = comm.all_reduce(self._votes, host, "max")

    def result(self) -> list[str]:
        self._counting.wait()
        return [motion for motion, votes in zip(self._motions, self._votes.tolist(), strict=True) if votes]
