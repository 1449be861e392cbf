"""An all-gather or a reduce-scatter in chunks, beside the GEMM that depends on it (Wang et al. 2023, ASPLOS).

The tokens are counted round the ranks from this one's own, which need no transfer and so hide the first or last.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from megaloom.core import comm

Multiply = Callable[[Tensor, Tensor], object]
"""Writes the product of some rows to a place."""

_CHUNKS = 4  # More would hide a little more, but make the GEMMs small and the host slow.


def gather_and_multiply(
    own: Tensor,
    multiply: Multiply,
    width: int,
    group: comm.Group,
    meanwhile: Callable[[], None] = lambda: None,
) -> tuple[Tensor, Tensor]:
    """All ranks' rows, and their product, which is `width` wide. `meanwhile` runs before the first wait."""
    own, count, size = own.contiguous(), len(own), group.size
    whole, product = own.new_empty(size, *own.shape), own.new_empty(size, count, width)
    arriving = {}
    for chunk in _chunks(count, size):
        pieces = list(_pieces(chunk, count, group))
        sends = [comm.Transfer(own[rows], behind) for _, behind, rows in pieces]
        receives = [comm.Transfer(whole[ahead, rows], ahead) for ahead, _, rows in pieces]
        arriving[chunk] = comm.exchange(sends, receives, group)
    multiply(whole[group.rank].copy_(own), product[group.rank])
    meanwhile()
    whole, product = whole.flatten(0, 1), product.flatten(0, 1)
    for chunk, work in arriving.items():
        work.wait()
        for rows in _places(chunk, count, group):
            multiply(whole[rows], product[rows])
    return whole, product


def multiply_and_scatter(
    whole: Tensor, multiply: Multiply, width: int, group: comm.Group
) -> tuple[Tensor, comm.Work]:
    """This rank's rows of the sum of all ranks' products. They are ready once the work has been waited on."""
    count, size = len(whole) // group.size, group.size
    product, terms = (whole.new_empty(size, count, width) for _ in range(2))
    leaving = []
    for chunk in reversed(_chunks(count, size)):  # The smallest chunk leaves last, since the least hides it.
        for rows in _places(chunk, count, group):
            multiply(whole[rows], product.flatten(0, 1)[rows])
        pieces = list(_pieces(chunk, count, group))
        sends = [comm.Transfer(product[ahead, rows], ahead) for ahead, _, rows in pieces]
        receives = [comm.Transfer(terms[behind, rows], behind) for _, behind, rows in pieces]
        leaving.append(comm.exchange(sends, receives, group))
    multiply(whole[group.rank * count :][:count], terms[group.rank])
    total = whole.new_empty(count, width)
    # Both round once, but a CPU's sum along the first dimension takes several times as long.
    add_up = partial(torch.add, *terms) if size == 2 else partial(torch.sum, terms, 0)
    return total, comm.Work(leaving, partial(add_up, out=total))


def _chunks(count: int, ranks: int) -> list[range]:
    """Of the other ranks' rows, where each rank has `count`."""
    cuts = {max(count * ranks * part // _CHUNKS, count) for part in range(_CHUNKS + 1)}
    return [range(start, stop) for start, stop in itertools.pairwise(sorted(cuts))]


def _pieces(chunk: range, count: int, group: comm.Group) -> Iterator[tuple[int, int, slice]]:
    """For each rank in a chunk: that rank, the one to which this rank is the same, and which of its rows."""
    for step in range(chunk.start // count, -(-chunk.stop // count)):
        rows = slice(max(chunk.start - step * count, 0), chunk.stop - step * count)
        yield (group.rank + step) % group.size, (group.rank - step) % group.size, rows


def _places(chunk: range, count: int, group: comm.Group) -> list[slice]:
    """Where a chunk lies among all tokens: in two runs, if it wraps round."""
    total = count * group.size
    start = (group.rank * count + chunk.start) % total
    stop = start + len(chunk)
    return [slice(start, stop)] + [slice(0, stop - total)] * (stop > total)
