"""Where a step's time goes on each rank, for `megaloom report`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from megaloom.core import comm
from megaloom.core.device.stand_in import is_stand_in
from megaloom.core.device.streams import mark_time, seconds_between, synchronize
from megaloom.core.pipeline.actions import Backward, Forward, Overlapped, Slot, WeightGradient, passes_in
from megaloom.core.pipeline.executor import Timed
from megaloom.core.state import ParallelState

PASSES = {
    Forward: "forward",
    Backward: "backward",
    WeightGradient: "weight gradient",
    Overlapped: "overlapped",
}
_PHASES = ("data", *PASSES.values(), "waiting", "gradient sync", "optimizer")
_ROWS_BETWEEN_TIMELINES = 64  # One takes a gather from all ranks, which would slow a large job's every row.


class Stopwatch:
    """Times the phases of a few logged steps. On a GPU it records events, so a step has no wait in it."""

    def __init__(self, state: ParallelState) -> None:
        self._state, self._rows = state, 0
        self._spans: list[tuple[str | Slot, Any, Any]] = []

    def for_step(self, is_logged: bool, is_last: bool) -> Timed:
        """What to give the next step. The first rows get timelines more often, for the sake of short runs."""
        self._rows += is_logged
        is_due = self._rows.bit_count() == 1 or self._rows % _ROWS_BETWEEN_TIMELINES == 0
        is_timed = is_logged and (is_due or is_last) and not is_stand_in(self._state.device)
        return self._timed if is_timed else nullcontext

    def timeline(self, step: int) -> dict[str, Any] | None:
        """Each rank's seconds by phase and the first pipeline's passes, if `step` was timed. All must call this."""
        if not self._spans:
            return None
        spans, state = self._finished_spans(), self._state
        phases = dict.fromkeys(_PHASES, 0.0)
        for what, start, end in spans:
            phases[what if isinstance(what, str) else PASSES[type(what)]] += end - start
        phases["waiting"] = max(spans[-1][2] - spans[0][1] - sum(phases.values()), 0)
        passes = [span for span in spans if not isinstance(span[0], str)] if 0 in state.pp.ranks else []

        everyone = comm.all_gather_objects((phases, spans[0][1], passes), state.host)
        began = min(start for _, start, _ in everyone)
        by_phase = {name: [round(own[name], 7) for own, _, _ in everyone] for name in _PHASES}

        def entry(action: Slot, start: float, end: float) -> dict[str, Any]:
            return {
                "phase": PASSES[type(action)],
                **vars(next(passes_in(action))),
                "start": start - began,
                "end": end - began,
            }

        return {
            "step": step,
            "phases": {name: seconds for name, seconds in by_phase.items() if any(seconds)},
            "pipeline": [[entry(*span) for span in own] for _, _, own in everyone if own],
        }

    @contextmanager
    def _timed(self, what: str | Slot) -> Iterator[None]:
        start = mark_time(self._state.device)
        yield
        self._spans.append((what, start, mark_time(self._state.device)))

    def _finished_spans(self) -> list[tuple[Any, float, float]]:
        """Ranks have no common clock, so times are counted from a barrier that they leave together."""
        synchronize(self._state.device)
        comm.barrier(self._state.host)
        now = mark_time(self._state.device)
        spans, self._spans = self._spans, []
        return [
            (what, -seconds_between(start, now), -seconds_between(end, now)) for what, start, end in spans
        ]
