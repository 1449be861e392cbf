"""Runs an order of passes without processes, to learn when each would end."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence

from megaloom.core.pipeline.actions import (
    Backward,
    Compute,
    Forward,
    Message,
    Slot,
    WeightGradient,
    makes,
    needs,
    passes_in,
    split_passes,
)

COSTS: Mapping[type, float] = {Forward: 1, Backward: 2}
"""Of whole passes. Where backward is split, `WeightGradient` takes its part out of it: by default half."""

_PASS_BEFORE: Mapping[type, type] = {Backward: Forward, WeightGradient: Backward}


class ScheduleError(Exception):
    """A schedule that would hang, or hand a stage the wrong tensors."""


def finish_times(
    orders: Sequence[Sequence[Slot]], stages: int, costs: Mapping[type, float] = COSTS
) -> dict[Compute, float]:
    """When each pass ends, if transfers take no time. Overlapped passes start and end together."""
    queues, clocks = [deque((*passes_in(slot),) for slot in order) for order in orders], [0.0] * len(orders)
    finish: dict[Compute, float] = {}
    duration = _durations(orders, costs)
    arrival: dict[Message | None, float] = defaultdict(lambda: math.inf, {None: 0.0})
    while any(queues):
        done = len(finish)
        for rank, queue in enumerate(queues):
            while queue and (start := max(arrival[needs(each, stages)] for each in queue[0])) < math.inf:
                passes = queue.popleft()
                clocks[rank] = max(clocks[rank], start) + sum(map(duration, passes))
                for action in reversed(passes):  # A pair's backward pass begins first.
                    before = _PASS_BEFORE.get(type(action))
                    if before is not None and before(action.stage, action.microbatch) not in finish:
                        raise ScheduleError(f"{action} comes before its {before.__name__}.")
                    finish[action] = clocks[rank]
                    if (message := makes(action, stages)) is not None:
                        arrival[message] = clocks[rank]
        if len(finish) == done:
            raise deadlock(queues)
    return finish


def _durations(orders: Sequence[Sequence[Slot]], costs: Mapping[type, float]) -> Callable[[Compute], float]:
    split, weights = split_passes(itertools.chain(*orders)), costs.get(WeightGradient, costs[Backward] / 2)
    halves = {**costs, Backward: costs[Backward] - weights, WeightGradient: weights}
    return lambda action: (halves if (action.stage, action.microbatch) in split else costs)[type(action)]


def deadlock(queues: Sequence[deque]) -> ScheduleError:
    stuck = (f"rank {rank} at {queue[0]}" for rank, queue in enumerate(queues) if queue)
    return ScheduleError(f"Deadlock: {', '.join(stuck)}.")
