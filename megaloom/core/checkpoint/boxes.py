"""From a run of a rank's flattened elements to boxes of the logical tensor. Pure arithmetic."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from megaloom.core.sharding import ShardSpec

Box = tuple[slice, ...]
"""For each dimension, a slice with a start and a stop."""

# Elements. Bounds what a reader stages, and lets replicas share the writing of one large tensor.
_LARGEST_REGION = 2**23


@dataclass(frozen=True)
class Region:
    """A box of the logical tensor, and where its values lie in a flat run of local ones."""

    box: Box
    first: int
    strides: tuple[int, ...]

    def view(self, flat: Tensor) -> Tensor:
        return flat.as_strided(shape_of(self.box), self.strides, flat.storage_offset() + self.first)


def regions(spec: ShardSpec, span: range) -> Iterator[Region]:
    """The regions that make up `span` of the flattened local tensor. Padding belongs to none."""
    if not spec.shape:
        yield from (Region((), 0, ()) for _ in span)
        return
    strides = strides_of(spec.local_shape)
    for block in _blocks(spec.local_shape, span):
        for part in spec.slices:
            held = _with_side(block, spec.dim, part.local_start, part.local_start + part.length)
            for local in cut_to_size(intersect(block, held), _LARGEST_REGION):
                side, shift = local[spec.dim], part.start - part.local_start
                logical = _with_side(local, spec.dim, side.start + shift, side.stop + shift)
                if first := spec.first_expert:
                    logical = _with_side(logical, 0, local[0].start + first, local[0].stop + first)
                yield Region(logical, position(corner_of(local), strides) - span.start, strides)


def cut_to_size(box: Box, elements: int) -> Iterator[Box]:
    """Into runs of whole rows."""
    if not box:
        yield box
    elif volume(box):
        rows = max(elements // volume(box[1:]), 1)
        for start in range(box[0].start, box[0].stop, rows):
            yield _with_side(box, 0, start, min(start + rows, box[0].stop))


def box_at(corner: Sequence[int], shape: Sequence[int]) -> Box:
    return tuple(slice(start, start + size) for start, size in zip(corner, shape, strict=True))


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def completed(box: Box, shape: Sequence[int]) -> Box:
    """Dimensions that `box` leaves out or leaves open become whole."""
    sides = zip((*box, *whole(shape)[len(box) :]), shape, strict=True)
    return tuple(slice(*side.indices(size)[:2]) for side, size in sides)


def corner_of(box: Box) -> tuple[int, ...]:
    return tuple(side.start for side in box)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(max(side.stop - side.start, 0) for side in box)


def volume(box: Box) -> int:
    return math.prod(shape_of(box))


def intersect(first: Box, second: Box) -> Box:
    sides = zip(first, second, strict=True)
    return tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in sides)


def relative(box: Box, outer: Box) -> Box:
    """`box`, counted from the corner of `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))


def strides_of(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def position(index: Sequence[int], strides: Sequence[int]) -> int:
    return sum(i * stride for i, stride in zip(index, strides, strict=True))


def _blocks(shape: tuple[int, ...], span: range) -> Iterator[Box]:
    """A flat run is the end of one row, some whole rows and the start of another, and so on downwards."""
    row, start = math.prod(shape[1:]), span.start
    while start < span.stop:
        index, offset = divmod(start, row)
        if not offset and (rows := (span.stop - start) // row):
            yield (slice(index, index + rows), *whole(shape[1:]))
            start += rows * row
        else:
            within = range(offset, min(row, span.stop - index * row))
            yield from ((slice(index, index + 1), *rest) for rest in _blocks(shape[1:], within))
            start += len(within)


def _with_side(box: Box, dim: int, start: int, stop: int) -> Box:
    return (*box[:dim], slice(start, stop), *box[dim + 1 :])
