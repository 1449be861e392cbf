"""Brings each matrix's gradient together on one rank, and takes what that makes of it back to all its holders.

Each rank works the routes out alone: its peers' buckets are laid out like its own, and their slices are its own
moved along.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from megaloom.core import comm
from megaloom.core.checkpoint import boxes
from megaloom.core.checkpoint.boxes import Box, Region
from megaloom.core.data_parallel.bucket import Bucket, overlap, shift
from megaloom.core.data_parallel.strategy import DataParallel
from megaloom.core.sharding import ShardSpec, spec_of
from megaloom.core.state import ParallelState

ROUND_SIZE = 2**25
"""About how many elements a rank takes on at once, unless one matrix has more."""

Transform = Callable[[Tensor], Tensor]
"""From a stack of matrices, [count, rows, columns], to another like it."""


@dataclass(frozen=True, eq=False)
class _Matrix:
    """One part of a fused weight, of one expert."""

    spec: ShardSpec
    bucket: Bucket
    span: range
    """The parameter's, in the bucket."""
    box: Box
    copies: int

    @property
    def shape(self) -> tuple[int, ...]:
        return boxes.shape_of(self.box[-2:])


class _Place(NamedTuple):
    tp: int
    data: int
    pp: int


class _Route(NamedTuple):
    """One direction of an exchange. Both lists are in the order of the other rank, and then of the matrices."""

    held: list[Tensor]
    """Views of this rank's gradients."""
    held_counts: list[int]
    owned: list[tuple[_Matrix, Box]]
    """Boxes of the matrices that this rank transforms."""
    owned_counts: list[int]


class WholeMatrices:
    def __init__(self, buckets: DataParallel, specs: Mapping[str, ShardSpec]) -> None:
        """For the parameters that `specs`, the whole model's, mark as hidden. All ranks must build it."""
        state, self._rounds = buckets.state, list[_Round]()
        homes = {spec_of(p).name: (each, span) for each in buckets.buckets for p, span in each.spans.items()}
        kinds: dict[tuple[tuple[int, ...], bool], list[ShardSpec]] = {}
        for spec in specs.values():
            if spec.is_hidden:
                kinds.setdefault((spec.pipeline_ranks, spec.of_experts), []).append(spec)
        # Weights that stages share come last, so that no stage waits for another before it starts.
        for kind in sorted(kinds, key=lambda kind: (len(kind[0]), kind)):
            group, places = _holders(state, *kind)
            tp = state.tensor_group(kind[1])
            matrices = [
                _Matrix(spec, *homes[spec.name], box, copies)
                for spec in kinds[kind]
                if spec.name in homes
                for box, copies in _matrix_boxes(spec, tp)
            ]
            self._rounds += [_Round(share, group, places) for share in _deal(matrices, group.size)]

    def transform_gradients(self, transform: Transform) -> None:
        """In place, and with the same bits in every copy. All ranks must call this."""
        gatherings = (each.start() for each in self._rounds)
        upcoming = next(gatherings, None)
        for each in self._rounds:
            assert upcoming is not None
            # The next round's gradients travel while this one's are worked on.
            (received, work), upcoming = upcoming, next(gatherings, None)
            work.wait()
            each.finish(received, transform)


class _Round:
    """A few matrices for each rank of a group, with one all-to-all there and one back."""

    def __init__(
        self, shares: Sequence[Sequence[_Matrix]], group: comm.Group, places: Sequence[_Place]
    ) -> None:
        self._group, self._shares, self._places = group, shares, places
        bucket = shares[0][0].bucket
        self._device = bucket.device
        self._dtype = torch.bfloat16 if bucket.dtype.itemsize == 2 else bucket.dtype
        self._batches = [list(same) for _, same in itertools.groupby(shares[group.rank], lambda m: m.shape)]
        self._there, self._back = self._route(once=True), self._route(once=False)

    def start(self) -> tuple[Tensor, comm.Work]:
        there = self._there
        return self._send(there.held, there.held_counts, there.owned_counts)

    def finish(self, received: Tensor, transform: Transform) -> None:
        there, back = self._there, self._back
        stacks = [received.new_empty(len(batch), *batch[0].shape) for batch in self._batches]
        _unpack(received, self._views(stacks, there))
        stacks = [transform(stack) for stack in stacks]
        results, work = self._send(self._views(stacks, back), back.owned_counts, back.held_counts)
        work.wait()
        _unpack(results, back.held)

    def _send(
        self, views: Sequence[Tensor], counts: list[int], expected: list[int]
    ) -> tuple[Tensor, comm.Work]:
        sent = torch.empty(sum(counts), dtype=self._dtype, device=self._device)
        received = sent.new_empty(sum(expected))
        for room, view in _laid_out(sent, views):
            room.copy_(view)
        return received, comm.all_to_all(received, sent, self._group, expected, counts)

    def _views(self, stacks: Sequence[Tensor], route: _Route) -> list[Tensor]:
        whole = dict(zip(itertools.chain(*self._batches), itertools.chain(*stacks), strict=True))
        return [whole[matrix][box] for matrix, box in route.owned]

    def _route(self, once: bool) -> _Route:
        route, me = _Route([], [], [], []), self._places[self._group.rank]
        regions = functools.cache(_regions)
        for share, place in zip(self._shares, self._places, strict=True):
            held = []
            for matrix in share:
                for region, box in _parts(matrix, place=me, me=me, once=once, regions=regions):
                    flat = matrix.bucket.own(matrix.bucket.owned_gradients, _run(matrix, me, once))
                    held.append(region.view(flat)[boxes.relative(box, region.box)])
            owned = [
                (matrix, boxes.relative(box, matrix.box)[-2:])
                for matrix in self._shares[self._group.rank]
                for _, box in _parts(matrix, place, me, once, regions)
            ]
            route.held.extend(held)
            route.held_counts.append(sum(view.numel() for view in held))
            route.owned.extend(owned)
            route.owned_counts.append(sum(boxes.volume(box) for _, box in owned))
        return route


def _parts(
    matrix: _Matrix, place: _Place, me: _Place, once: bool, regions: Callable[..., list[Region]]
) -> Iterator[tuple[Region, Box]]:
    """What the rank at `place` holds of a matrix. With `once`, only one holder of each value counts."""
    if once and (place.tp % matrix.copies or place.pp != matrix.spec.pipeline_ranks[0]):
        return
    span = shift(_run(matrix, place, once), -matrix.span.start)
    for region in regions(matrix.spec, me.tp, place.tp, span):
        if boxes.volume(box := boxes.intersect(region.box, matrix.box)):
            yield region, box


def _run(matrix: _Matrix, place: _Place, once: bool) -> range:
    owned, share = matrix.bucket.parts_of(place.data)
    return overlap(matrix.span, share if once else owned)


def _regions(spec: ShardSpec, mine: int, theirs: int, span: range) -> list[Region]:
    """Those of the tensor-parallel rank `theirs`, from the description on the rank `mine`."""
    slices = tuple(
        replace(part, start=part.start + (theirs // part.copies - mine // part.copies) * part.length)
        for part in spec.slices
    )
    return list(boxes.regions(replace(spec, slices=slices), span))


def _matrix_boxes(spec: ShardSpec, tp: comm.Group) -> Iterator[tuple[Box, int]]:
    first = spec.first_expert or 0
    parts = spec.slices[:1] if spec.is_one_matrix else spec.slices
    for expert, part in itertools.product(range(spec.local_shape[0] if spec.of_experts else 1), parts):
        box, start = list(boxes.whole(spec.shape)), part.start - tp.rank // part.copies * part.length
        if not spec.is_one_matrix:
            box[spec.dim] = slice(start, start + tp.size // part.copies * part.length)
        if spec.of_experts:
            box[0] = slice(first + expert, first + expert + 1)
        yield tuple(box), part.copies


def _deal(matrices: list[_Matrix], ranks: int) -> Iterator[list[list[_Matrix]]]:
    """For each round, each rank's matrices. Dealt from the costliest down, loads differ by one matrix at most."""
    matrices = sorted(matrices, key=lambda m: (math.prod(m.shape) * min(m.shape), m.shape), reverse=True)
    start = size = 0
    for stop in range(ranks, len(matrices) + ranks, ranks):
        size += math.prod(matrices[stop - ranks].shape)
        # An owner sends its results to each replica.
        if size * matrices[start].bucket.replicas.size >= ROUND_SIZE or stop >= len(matrices):
            yield [matrices[start + rank : stop : ranks] for rank in range(ranks)]
            start, size = stop, 0


def _holders(
    state: ParallelState, pipeline_ranks: tuple[int, ...], of_experts: bool
) -> tuple[comm.Group, list[_Place]]:
    """The ranks that hold the same matrices between them, and where each of them stands."""
    grid, axes = state.layout.expert if of_experts else state.layout.dense, "tp-cp-dp-pp"
    tp, data, pp = (
        {rank: index for ranks in grid.groups(axis) for index, rank in enumerate(ranks)}
        for axis in ("tp", "dp-cp", "pp")
    )
    positions = [index for index, rank in enumerate(grid.groups(axes)[0]) if pp[rank] in pipeline_ranks]
    group = state.subgroup(axes, [positions], of_experts=of_experts)
    return group, [_Place(tp[rank], data[rank], pp[rank]) for rank in group.ranks]


def _laid_out(flat: Tensor, views: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each view, with its room in a buffer that has them end to end."""
    for room, view in zip(flat.split([view.numel() for view in views]) if views else (), views, strict=True):
        yield room.view(view.shape), view


def _unpack(flat: Tensor, views: Sequence[Tensor]) -> None:
    for room, view in _laid_out(flat, views):
        view.copy_(room)
