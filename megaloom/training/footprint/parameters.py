"""How many parameters a rank holds, and over how many ranks ZeRO shards their optimizer state."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from megaloom.core.costs.stage_cost import Held, StageCost
from megaloom.core.rank_grid import Layout
from megaloom.core.sharding import ShardSpec
from megaloom.training.config.schema import ParallelConfig
from megaloom.training.footprint.pipeline import Counts


class ByGroup(NamedTuple):
    dense: int
    experts: int
    """These have data-parallel groups of their own."""

    def shared_by(self, shards: "ByGroup") -> float:
        return self.dense / shards.dense + self.experts / shards.experts


class Holdings(NamedTuple):
    """Elements on one rank, before data parallelism shards them."""

    all: ByGroup
    trained: ByGroup
    for_muon: ByGroup
    ends: tuple[int, int]
    """Outside the blocks: all, and the trained ones."""
    largest_block: tuple[float, float]
    """Likewise."""
    tied: int
    """Trained ones that another rank holds too."""
    largest_matrix: float
    """Of Muon's whole ones."""
    muon_flops: float
    """Of one Newton-Schulz iteration over all of those."""

    @classmethod
    def of(cls, costs: Sequence[StageCost], counts: Counts) -> "Holdings":
        present = [(cost, count) for cost, count in zip(costs, counts, strict=True) if count]
        every = [(held, count) for cost, count in present for held in cost.parameters]
        named = {held.spec.name: (held, 1) for held, _ in every if held.spec.name}
        every = [*named.values(), *(pair for pair in every if not pair[0].spec.name)]
        absent = [cost for cost, count in zip(costs, counts, strict=True) if not count]
        elsewhere = {held.spec.name for cost in absent for held in cost.parameters if held.spec.name}

        def elements(chosen: Callable[[Held], bool]) -> ByGroup:
            sizes = [(count * _size(held), held.spec.of_experts) for held, count in every if chosen(held)]
            return ByGroup(*(sum(size for size, kind in sizes if kind == wanted) for wanted in (False, True)))

        def largest_block(chosen: Callable[[Held], bool]) -> float:
            inside = ((filter(chosen, cost.parameters), cost.blocks) for cost, _ in present if cost.blocks)
            sizes = (sum(_size(held) * held.in_block for held in some) / n for some, n in inside)
            return max(sizes, default=0)

        matrices = [(count * n, *sides) for held, count in every for n, *sides in _matrices(held.spec)]
        ends = elements(lambda held: not held.in_block)
        trained_ends = elements(lambda held: held.is_trained and not held.in_block)
        return cls(
            elements(lambda _: True),
            elements(lambda held: held.is_trained),
            elements(lambda held: held.spec.is_hidden),
            (sum(ends), sum(trained_ends)),
            (largest_block(lambda _: True), largest_block(lambda held: held.is_trained)),
            sum(elements(lambda held: held.is_trained and held.spec.name in elsewhere)),
            max((short * long for _, short, long in matrices), default=0),
            sum(count * (4 * long + 2 * short) * short**2 for count, short, long in matrices),
        )


def _size(held: Held) -> int:
    return math.prod(held.spec.local_shape)


def _matrices(spec: ShardSpec) -> list[list[float]]:
    """For each slice that Muon takes, how many whole matrices it is a part of, and their shorter and longer side."""
    if not spec.is_hidden:
        return []
    split, other = spec.shape[spec.dim], spec.shape[-1 if spec.dim < len(spec.shape) - 1 else -2]
    shares = [part.length / part.copies for part in spec.slices]
    shares = [1.0] if spec.is_one_matrix else shares
    return [[math.prod(spec.shape[:-2]), *sorted((other, split * share / sum(shares)))] for share in shares]


def replicas(layout: Layout) -> ByGroup:
    """The ranks that hold the same weights."""
    sizes = dict(zip(layout.expert.axes, layout.expert.sizes, strict=True))
    return ByGroup(layout.dp * layout.cp, sizes["dp"] * sizes["cp"])


def optimizer_shards(parallel: ParallelConfig, layout: Layout) -> ByGroup:
    if parallel.data_parallel in ("ddp", "fast_ddp"):
        return ByGroup(1, 1)
    return ByGroup(*(math.gcd(parallel.shard_size or size, size) for size in replicas(layout)))
