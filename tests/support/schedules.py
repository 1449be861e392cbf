"""Proves that a schedule finishes, and measures its bubble and memory."""

import itertools
from collections import defaultdict, deque
from dataclasses import dataclass

from megaloom.core.pipeline.actions import (
    Backward,
    Compute,
    Exchange,
    Forward,
    Message,
    Schedule,
    WeightGradient,
    makes,
    needs,
    passes_in,
    split_passes,
)
from megaloom.core.pipeline.simulator import COSTS, ScheduleError, deadlock, finish_times


@dataclass(frozen=True)
class Simulation:
    duration: float
    bubble: float
    """The share of the ranks' time spent idle."""
    peak_activations: tuple[int, ...]
    """For each rank, the most forward passes that wait for their backward pass at once."""


def simulate(schedule: Schedule) -> Simulation:
    check_transfers(schedule)
    orders = [[each for each in actions if not isinstance(each, Exchange)] for actions in schedule.actions]
    duration = max(finish_times(orders, len(schedule.owners)).values())
    busy = sum(COSTS.get(type(each), 0) for each in passes_in(*itertools.chain(*orders)))
    split = split_passes(itertools.chain(*orders))

    def change(action: Compute) -> int:
        frees = WeightGradient if (action.stage, action.microbatch) in split else Backward
        return isinstance(action, Forward) - isinstance(action, frees)

    peaks = (max(itertools.accumulate(map(change, passes_in(*order)))) for order in orders)
    return Simulation(duration, 1 - busy / (duration * len(orders)), tuple(peaks))


def check_transfers(schedule: Schedule) -> None:
    """Run a schedule under NCCL's rules at their harshest.

    Messages from one rank to another match in order, with no tags, and a rank goes no further until every
    transfer of its current exchange is matched.
    """
    owners, stages = schedule.owners, len(schedule.owners)
    queues = [deque(actions) for actions in schedule.actions]
    held: list[set[Message | None]] = [{None} for _ in queues]
    sends: dict[tuple[int, int], deque[Message]] = defaultdict(deque)
    receives: dict[tuple[int, int], deque[Message]] = defaultdict(deque)
    unmatched: dict[int, int] = {}

    def post(rank: int, exchange: Exchange) -> None:
        unmatched[rank] = len(exchange.sends) + len(exchange.receives)
        if not held[rank].issuperset(exchange.sends):
            raise ScheduleError(f"Rank {rank} sends {exchange.sends} before computing it.")
        posts = [(sends, (rank, owners[message.target]), message) for message in exchange.sends]
        posts += [(receives, (owners[message.source], rank), message) for message in exchange.receives]
        for side, link, message in posts:
            side[link].append(message)
            if sends[link] and receives[link]:
                sent, expected = sends[link].popleft(), receives[link].popleft()
                if sent != expected:
                    raise ScheduleError(f"Rank {link[1]} would take {sent} for {expected}.")
                held[link[1]].add(sent)
                for end in link:
                    unmatched[end] -= 1

    while any(queues):
        before = sum(map(len, queues)), dict(unmatched)
        for rank, queue in enumerate(queues):
            while queue:
                action = queue[0]
                if isinstance(action, Exchange):
                    if rank not in unmatched:
                        post(rank, action)
                    if unmatched[rank]:
                        break
                    del unmatched[rank]
                elif held[rank].issuperset(needs(each, stages) for each in passes_in(action)):
                    held[rank].update(makes(each, stages) for each in passes_in(action))
                else:
                    raise ScheduleError(f"Rank {rank} starts {action} without its input.")
                queue.popleft()
        if (sum(map(len, queues)), unmatched) == before:
            raise deadlock(queues)
