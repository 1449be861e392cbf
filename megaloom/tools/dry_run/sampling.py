"""Once a pipeline is full, every further microbatch adds the same. Two short steps then stand for a long one."""

from collections import defaultdict
from copy import copy
from dataclasses import astuple, dataclass, replace
from typing import Any

from megaloom.core.pipeline.schedules import V_SHAPED
from megaloom.tools.dry_run.traffic import Flow, Traffic
from megaloom.training.footprint.kinds import Footprint


@dataclass(frozen=True)
class RankReport:
    rank: int
    layers: int
    memory: Footprint
    traffic: Traffic


def sampled_counts(schedule: str, pp: int, pp_rank: int, vpp: int, microbatches: int) -> tuple[int, ...]:
    """The numbers of microbatches to run: two small ones where that is shorter, or else the real one."""
    # Interleaved chunks take their microbatches in rounds, which are alike only where pp divides them.
    period = pp if vpp > 1 and schedule not in V_SHAPED else 1
    in_flight = 2 * pp if schedule != "1f1b" else pp if vpp > 1 else pp - pp_rank
    few = in_flight + period
    # GPipe never fills: its activations grow, and may overtake whatever made a short step's peak.
    repeats = schedule != "gpipe" and microbatches % period == 0
    return (few, few + period) if repeats and 2 * few + period < microbatches else (microbatches,)


def extrapolated(sampled: dict[int, RankReport], microbatches: int) -> RankReport:
    """`sampled` has a report for each of `sampled_counts`."""
    if microbatches in sampled:
        return sampled[microbatches]
    (few, short), (more, longer) = sampled.items()
    periods = (microbatches - few) // (more - few)

    def onward(first: tuple[Any, ...], second: tuple[Any, ...]) -> list[Any]:
        return [start + periods * (then - start) for start, then in zip(first, second, strict=True)]

    traffic = copy(longer.traffic)
    traffic.flows = {
        key: Flow(*onward(astuple(short.traffic.flows[key]), astuple(flow)))
        for key, flow in traffic.flows.items()
    }
    for name in ("sent", "received"):
        first, second = getattr(short.traffic, name), getattr(longer.traffic, name)
        whole = {peer: first[peer] + second[peer][len(first[peer]) :] * periods for peer in second}
        setattr(traffic, name, defaultdict(list, whole))
    return replace(longer, memory=Footprint(*onward(short.memory, longer.memory)), traffic=traffic)
