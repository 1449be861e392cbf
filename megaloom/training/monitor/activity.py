"""What this rank is doing, as seen from another thread. Training pays for nothing but a counter."""

import os
import sys
import sysconfig
import threading
import traceback
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import torch

from megaloom.core import turns
from megaloom.core.comm.group import Work
from megaloom.core.device.hardware import use_gpu
from megaloom.core.device.streams import StreamMarker

_OURS, _TORCH = f"{Path(__file__).parents[2]}/", f"{Path(torch.__file__).parent}/"
_COMMUNICATION = (f"{_OURS}core/comm/", f"{_TORCH}distributed/distributed_c10d.py")
_COMPILERS: tuple[str, ...] = (f"{_TORCH}_dynamo/convert_frame.py", f"{_TORCH}_inductor/compile_fx.py")
_COMPILERS += (f"{_TORCH}_inductor/async_compile.py", f"{_TORCH}_inductor/runtime/benchmarking.py")
_SAVING = (f"{_OURS}core/checkpoint/", f"{_OURS}training/run/checkpointing.py")
_LOADER = f"{_OURS}data/loader.py"
_PYTHON = f"{sysconfig.get_path('stdlib')}/"
_FRAMES_SHOWN = 4

_steps_begun = _steps_at_restart = 0


class Doing(StrEnum):
    MOVING = "moving"
    WAITING = "waiting"
    STUCK = "stuck"
    STARTING = "setting up"
    COMPILING = "compiling"
    FETCHING = "reading its first batch"
    SAVING = "saving"


SLOW_WORK = (Doing.STARTING, Doing.COMPILING, Doing.FETCHING, Doing.SAVING)


class Activity(NamedTuple):
    changes: int
    """Stays the same for as long as the rank gets nowhere."""
    doing: Doing
    where: tuple[str, ...]
    """The innermost frames, innermost first."""


def note_step() -> None:
    """Call it as each step begins. Some things may take long only before or in the first."""
    global _steps_begun
    _steps_begun += 1


def note_restart() -> None:
    """What follows may take as long as a job's start."""
    global _steps_at_restart
    _steps_at_restart = _steps_begun


class Observer:
    """Observes the thread that makes it."""

    def __init__(self, device: torch.device) -> None:
        self._thread, self._steps_before = threading.get_ident(), _steps_begun
        self._probe = _StreamProbe(device) if device.type == "cuda" else None
        self._changes, self._progress = 0, (-1, -1)
        self._last: tuple[Doing, int | None] | None = None

    def look(self) -> Activity:
        progress = Work.waits, _steps_begun
        blocked_at = None if self._probe is None else self._probe.blocked_at()
        if progress != self._progress:
            self._progress, self._last, doing, stack = progress, None, Doing.MOVING, []
        else:
            stack = self._stack()
            files = [file for file, _, _ in stack]
            step = _steps_begun - max(self._steps_before, _steps_at_restart)
            doing = classify(files, step, bool(blocked_at))
        if self._last != (doing, blocked_at):
            self._changes, self._last = self._changes + 1, (doing, blocked_at)
        return Activity(self._changes, doing, _describe(stack))

    def close(self) -> None:
        if self._probe is not None:
            self._probe.close()

    def _stack(self) -> list[tuple[str, int, str]]:
        frames = sys._current_frames()
        main = turns.running_worker() or self._thread
        threads = [main]
        if main in frames and frames[main].f_code.co_name == "_engine_run_backward":
            # On a GPU, the backward pass runs on a thread that Python did not start.
            own = {t.ident for t in threading.enumerate() if not isinstance(t, threading._DummyThread)}
            threads = [*sorted(frames.keys() - own)[:1], main]
        # Or this frame would keep the others, and their tensors, in a cycle.
        del frames[threading.get_ident()]
        return [
            (frame.f_code.co_filename, line, frame.f_code.co_name)
            for thread in threads
            if thread in frames
            for frame, line in traceback.walk_stack(frames[thread])
        ]


def classify(files: list[str], step: int, is_device_blocked: bool) -> Doing:
    """What a rank is doing that has not communicated lately, from the files of its stack, innermost first."""
    if any(file.startswith(_COMPILERS) for file in files):
        return Doing.COMPILING
    if is_device_blocked or (files and files[0].startswith(_COMMUNICATION)):
        return Doing.WAITING
    if step == 0:
        return Doing.STARTING
    if step == 1 and _LOADER in files:
        return Doing.FETCHING
    return Doing.SAVING if any(file.startswith(_SAVING) for file in files) else Doing.STUCK


def _describe(stack: list[tuple[str, int, str]]) -> tuple[str, ...]:
    def is_plumbing(file: str) -> bool:
        is_python = file.startswith(_PYTHON) and "-packages" not in file
        return is_python or file.startswith(("<frozen", _TORCH, *_COMMUNICATION))

    frames = [frame for frame in stack if not is_plumbing(frame[0])][:_FRAMES_SHOWN]
    root = os.path.dirname(_OURS.rstrip("/"))
    return tuple(
        f"{os.path.relpath(file, root) if file.startswith(_OURS) else file}:{line} in {name}"
        for file, line, name in frames
    )


class _StreamProbe:
    """Under NCCL it is the GPU that waits for a peer, and the host may be anywhere. So this sends a marker down
    the training stream, and sees whether it arrives. It has a thread, since a full stream blocks the sender.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._marker = device, StreamMarker(device)
        self._sent = self._arrived = 0
        self._wanted, self._is_closed = threading.Event(), False
        threading.Thread(target=self._send_markers, name="stream probe", daemon=True).start()

    def blocked_at(self) -> int | None:
        """The number of the marker from an earlier call, if it has not arrived. Else this sends the next."""
        if self._arrived < self._sent:
            return self._sent
        self._sent += 1
        self._wanted.set()
        return None

    def close(self) -> None:
        self._is_closed = True
        self._wanted.set()

    def _send_markers(self) -> None:
        use_gpu(self._device)
        while self._wanted.wait() and not self._is_closed:
            self._wanted.clear()
            self._marker.record()
            self._marker.wait()
            self._arrived += 1
