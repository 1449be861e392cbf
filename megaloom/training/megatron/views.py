"""Tensors that stay on disk, and views that cut, join and reorder them. Only the boxes asked for are read."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from megaloom.core.checkpoint import boxes
from megaloom.core.checkpoint.boxes import Box


class Stored(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, box: Box) -> Tensor: ...


class View(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[Box], Tensor]


def later(shape: Sequence[int], find: Callable[[], Stored]) -> View:
    """One that `find` looks up only if some of it is read."""

    def read(box: Box) -> Tensor:
        if (found := find()).shape != tuple(shape):
            raise ValueError(f"a tensor has the shape {list(found.shape)}, not {list(shape)}")
        return found.read(box)

    return View(tuple(shape), read)


def tiled(shape: Sequence[int], tiles: Sequence[tuple[Sequence[int], Stored]]) -> View:
    """Each tile comes with its corner."""
    starts = np.array([corner for corner, _ in tiles]).reshape(len(tiles), len(shape))
    stops = starts + np.array([tile.shape for _, tile in tiles]).reshape(starts.shape)

    def read(box: Box) -> Tensor:
        overlaps = ((starts < [side.stop for side in box]) & (stops > boxes.corner_of(box))).all(1)
        out, found = None, 0
        for corner, tile in (tiles[index] for index in overlaps.nonzero()[0]):
            common = boxes.intersect(box, own := boxes.box_at(corner, tile.shape))
            values = tile.read(boxes.relative(common, own))
            if common == box:
                return values
            out = values.new_empty(boxes.shape_of(box)) if out is None else out
            out[boxes.relative(common, box)], found = values, found + values.numel()
        if out is None or found != out.numel():
            raise ValueError("the pieces of a tensor leave a gap or overlap")
        return out

    return View(tuple(shape), read)


def joined(parts: Sequence[Stored], dim: int) -> View:
    """Of equal shapes, one after another."""
    shape = list(parts[0].shape)
    corners = [
        [index * size * (axis == dim) for axis, size in enumerate(shape)] for index in range(len(parts))
    ]
    shape[dim] *= len(parts)
    return tiled(shape, list(zip(corners, parts, strict=True)))


def stacked(entries: Sequence[Stored]) -> View:
    def with_axis(entry: Stored) -> View:
        return View((1, *entry.shape), lambda box: entry.read(box[1:])[None])

    return joined([with_axis(entry) for entry in entries], 0)


def entry_of(stack: Stored, index: Sequence[int]) -> View:
    outer = tuple(slice(number, number + 1) for number in index)
    return View(stack.shape[len(index) :], lambda box: stack.read((*outer, *box))[(0,) * len(index)])


def unflattened(flat: Stored, start: int, shape: Sequence[int]) -> View:
    strides = boxes.strides_of(shape)

    def read(box: Box) -> Tensor:
        first = start + boxes.position(boxes.corner_of(box), strides)
        end = start + boxes.position([side.stop - 1 for side in box], strides) + 1
        return flat.read((slice(first, end),)).contiguous().as_strided(boxes.shape_of(box), strides)

    return View(tuple(shape), read)


def reordered(stored: Stored, order: Callable[[], np.ndarray], dim: int = 0) -> View:
    """Its index i along `dim` is `order()[i]` of `stored`."""

    def read(box: Box) -> Tensor:
        ascending, places = np.unique(order()[box[dim]], return_inverse=True)
        runs = np.split(ascending, (np.diff(ascending) > 1).nonzero()[0] + 1)
        parts = [
            stored.read((*box[:dim], slice(int(run[0]), int(run[-1]) + 1), *box[dim + 1 :])) for run in runs
        ]
        return torch.cat(parts, dim).index_select(dim, torch.from_numpy(places))

    return View(stored.shape, read)
