"""Keeps OpenMP's threads from spinning while other programs need the cores.

A thread that waits for its team spins for milliseconds, even if that keeps the one that it waits for off its core.
A shorter spin would slow a quiet machine, and fewer threads would round differently. But GNU OpenMP stops spinning
by itself while it has more threads than cores, so a busy machine gets a second team, which sleeps.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch

_INTERVAL = 0.5  # Seconds.
_SHORTFALL = 0.4  # Cores. A few short-lived processes are no reason to stop spinning.


@cache
def spin_only_when_quiet() -> None:
    threading.Thread(target=_watch, args=(torch.get_num_threads(),), name="OpenMP", daemon=True).start()


def _watch(threads: int) -> None:
    quiet: threading.Event | None = None
    for cores in _free_cores():
        if cores < threads - _SHORTFALL and quiet is None:
            quiet = threading.Event()
            threading.Thread(target=hold_sleeping_team, args=(quiet,), daemon=True).start()
        elif cores >= threads - _SHORTFALL and quiet is not None:
            quiet.set()
            quiet = None


def _free_cores() -> Iterator[float]:
    """After each interval: how many cores were idle or ran this process."""

    def read() -> tuple[float, float]:
        seconds, idle = map(float, Path("/proc/uptime").read_text().split())
        return seconds, idle + time.process_time()

    while True:
        start, before = read()
        time.sleep(_INTERVAL)
        end, after = read()
        yield (after - before) / max(end - start, _INTERVAL)


def hold_sleeping_team(until: threading.Event) -> None:
    """A team lives as long as the thread that started it."""
    library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
    library.GOMP_parallel(library.getpid, None, len(os.sched_getaffinity(0)) + 1, 0)
    until.wait()
