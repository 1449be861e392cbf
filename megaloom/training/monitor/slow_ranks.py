"""Straggler detection: names a rank that holds the others up.

Every rank's step takes equally long, since they wait for each other. So what counts is a rank's own time: the
step less its waits for collectives.
"""

import socket
from collections import Counter
from typing import Any

import torch

from megaloom.core import comm
from megaloom.core.device.streams import mark_time, seconds_between
from megaloom.core.state import ParallelState
from megaloom.training.callbacks import Callback, Row, Run

_STEPS_APART = 10
_TIMES_IN_A_ROW = 3  # Once is chance: a save in the background, or a cold cache.
_LEAST_DELAY = 0.02  # Seconds. The host's scheduler alone makes smaller differences.


class SlowRanks(Callback):
    def __init__(self, state: ParallelState, ratio: float) -> None:
        self._state, self._ratio = state, ratio
        self._marks: list[Any] = []
        """The start and end of each stretch of this rank's own work."""
        self._next_step = 0
        self._times_slow: Counter[int] = Counter()

    def before_step(self, run: Run) -> None:
        if run.logs_step and run.step >= self._next_step:
            self._next_step = run.step + _STEPS_APART
            comm.Work.on_wait = self._mark
            self._mark()

    def after_step(self, run: Run) -> None:
        if self._marks:
            comm.Work.on_wait = None
            self._mark()

    def on_log(self, run: Run, row: Row) -> None:
        if not self._marks:
            return
        slow = self._slow_ranks()
        self._times_slow = Counter({rank: self._times_slow[rank] + 1 for rank in slow})
        if not (lasting := [rank for rank, times in self._times_slow.items() if times >= _TIMES_IN_A_ROW]):
            return
        row["slow_rank"] = rank = max(lasting, key=lambda rank: slow[rank][0] / slow[rank][1])
        if (self._times_slow[rank] - _TIMES_IN_A_ROW + 1).bit_count() == 1:  # Ever more rarely.
            host = comm.all_gather_objects(socket.gethostname(), self._state.host)[rank]
            own, usual = (f"{1000 * seconds:,.0f} ms" for seconds in slow[rank])
            others = f" So are {len(lasting) - 1} more." if len(lasting) > 1 else ""
            run.announce(
                f"step {run.step}: rank {rank} on {host} is slow. Its own work takes {own} a step, and that "
                f"of its peers {usual}.{others}"
            )

    def on_rollback(self, run: Run) -> None:
        self._marks, self._next_step = [], 0

    def close(self) -> None:
        comm.Work.on_wait = None

    def _mark(self) -> None:
        self._marks.append(mark_time(self._state.device))

    def _slow_ranks(self) -> dict[int, tuple[float, float]]:
        """Their own time, and the median of their pipeline stage. Other stages have other work."""
        state, marks, self._marks = self._state, self._marks, []
        table = torch.zeros(2, state.world.size, device=state.device)
        table[0, state.world.rank] = sum(map(seconds_between, marks[::2], marks[1::2]))
        table[1, state.world.rank] = state.pp.rank
        comm.all_reduce(table, state.world).wait()
        seconds, stages = table.cpu()
        # Of two ranks, torch takes the faster as the median.
        medians = torch.stack([seconds[stages == stage].median() for stage in range(state.pp.size)])
        usual = medians[stages.long()]
        is_slow = (seconds > self._ratio * usual) & (seconds > usual + _LEAST_DELAY)
        ranks = is_slow.nonzero().flatten().tolist()
        return {rank: (float(seconds[rank]), float(usual[rank])) for rank in ranks}
