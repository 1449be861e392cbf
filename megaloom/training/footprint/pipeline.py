"""What each pipeline rank holds, and its bubble (idle time), from the real stage split and schedule."""

import itertools
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from megaloom.core.pipeline.actions import (
    Backward,
    Compute,
    Forward,
    Slot,
    WeightGradient,
    passes_in,
    split_passes,
)
from megaloom.core.pipeline.schedules import FIXED_CHUNKS, ORDERS, stage_owners
from megaloom.core.pipeline.simulator import finish_times
from megaloom.training.config.schema import ParallelConfig

Counts = tuple[int, ...]
"""Pieces of each kind. The first kind is the model's input, and the last its output."""

# How the memory of a pass that awaits its weight gradients may compare with that of one that awaits backward.
_QUEUE_RATIOS = (0.01, 0.9, 1.1, 100)
# What an action does to the passes that are live, and to those that are queued.
_SIGNS = {Forward: (1, 0), Backward: (-1, 1), WeightGradient: (0, -1)}


class Moment(NamedTuple):
    """The passes that are unfinished at one time, counted for each kind of piece."""

    live: Counts
    """They await their backward pass."""
    queued: Counts
    """They await only their weight gradients."""
    stages: int
    """Live passes through a whole stage."""


class RankLoad(NamedTuple):
    counts: Counts
    moments: frozenset[Moment]
    """Those at which memory may peak."""

    @property
    def is_last(self) -> bool:
        return self.counts[-1] > 0


def takes_turns(parallel: ParallelConfig) -> bool:
    """Whether overlapped passes have all-to-alls at which to change over. Otherwise one follows the other."""
    expert_ranks = parallel.ep * (parallel.expert_tp or parallel.tp)
    return (parallel.overlap_ep or parallel.schedule == "dualpipe_v") and expert_ranks > 1


def total(counts: Counts, by_kind: Sequence[float]) -> float:
    return sum(map(operator.mul, counts, by_kind))


class _Run(NamedTuple):
    schedule: str
    pp: int
    vpp: int
    microbatches: int

    @classmethod
    def shortened(cls, parallel: ParallelConfig, microbatches: int) -> "_Run":
        """Once the pipeline is full, another round of micro-batches changes neither its peak nor its bubble."""
        enough = 2 * parallel.pp + microbatches % parallel.pp
        count = microbatches if parallel.schedule == "gpipe" else min(microbatches, enough)
        return cls(parallel.pass_order, parallel.pp, parallel.vpp, count)


def rank_loads(
    parallel: ParallelConfig, stages: Sequence[range], kinds: Sequence[int], microbatches: int
) -> list[RankLoad]:
    """`kinds` has an entry for the input, each layer and the output."""
    cuts = [0, *(stage.stop + 1 for stage in stages[:-1]), len(kinds)]
    counts = tuple(tuple(map(kinds[a:b].count, range(kinds[-1] + 1))) for a, b in itertools.pairwise(cuts))
    return _rank_loads(_Run.shortened(parallel, microbatches), counts)


def idle_microbatches(parallel: ParallelConfig, microbatches: int, backward: float, weights: float) -> float:
    """A rank's pipeline bubble in a step with equal stages, in units of its work on one micro-batch.

    `backward`, and the part of it that is `weights`' gradients, are multiples of the forward pass.
    """
    if parallel.schedule not in FIXED_CHUNKS:
        backward, weights = 2, 1  # Only a zero-bubble schedule cares.
    # Rounding lets similar layouts share a simulation.
    rest, weights = (max(round(4 * part), 1) / 4 for part in (backward - weights, weights))
    return _idle(_Run.shortened(parallel, microbatches), rest + weights, weights)


def overlapped_share(parallel: ParallelConfig, microbatches: int) -> float:
    """Of the first rank's passes, which has the longest warm-up."""
    if not takes_turns(parallel):
        return 0
    alone = sum(isinstance(slot, Forward) for slot in _orders(_Run.shortened(parallel, microbatches))[0])
    return 1 - alone / (microbatches * parallel.vpp)


@lru_cache(maxsize=4)
def _orders(run: _Run) -> list[Sequence[Slot]]:
    return [ORDERS[run.schedule](rank, run.pp, run.vpp, run.microbatches) for rank in range(run.pp)]


@lru_cache(maxsize=4096)
def _idle(run: _Run, backward: float, weights: float) -> float:
    costs: dict[type, float] = {Forward: 1, Backward: backward, WeightGradient: weights}
    duration = max(finish_times(_orders(run), run.pp * run.vpp, costs).values())
    return duration / (run.vpp * (1 + backward)) - run.microbatches


@lru_cache(maxsize=4096)
def _rank_loads(run: _Run, stages: tuple[Counts, ...]) -> list[RankLoad]:
    owners, counts = np.array(stage_owners(run.schedule, run.pp, run.vpp)), np.array(stages)
    # In a pair, the backward pass frees a layer's activations before the forward pass saves another's.
    orders = ([each for slot in order for each in (*passes_in(slot),)[::-1]] for order in _orders(run))
    return [
        RankLoad(tuple(counts[owners == rank].sum(0).tolist()), _peaks(order, counts))
        for rank, order in enumerate(orders)
    ]


def _peaks(order: Sequence[Compute], counts: np.ndarray) -> frozenset[Moment]:
    signs = np.array([_SIGNS[type(action)] for action in order])
    pieces, split = counts[[action.stage for action in order]], split_passes(order)
    signs[:, 1] *= [(action.stage, action.microbatch) in split for action in order]
    live, queued = ((sign[:, None] * pieces).cumsum(0) for sign in signs.T)
    # A split backward pass is at its fullest while it is still inside its last block.
    for row in np.flatnonzero((signs[:, 1] > 0) & pieces[:, 1:-1].any(1)):
        kind = 1 + pieces[row, 1:-1].argmax()
        live[row, kind] += 1
        queued[row, kind] -= 1
    ends = np.array([0.01, *[1] * (counts.shape[1] - 2), 0.01])  # They only break ties.
    fullest = {((live + ratio * queued) @ ends).argmax() for ratio in _QUEUE_RATIOS}
    stages = signs[:, 0].cumsum().tolist()
    moments = (Moment(tuple(live[row].tolist()), tuple(queued[row].tolist()), stages[row]) for row in fullest)
    return frozenset(moments)
