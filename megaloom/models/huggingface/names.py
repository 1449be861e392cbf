"""Which Hugging Face tensors make up each of our parameters."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from megaloom.core.checkpoint import boxes
from megaloom.core.checkpoint.boxes import Box

LAYER, MTP = "layers.{layer}.", "mtp.depths.{depth}."
"""How our names begin in a layer, and in a depth of multi-token prediction."""

_PLACEHOLDER = re.compile(r"\{(\w+)\}")


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


@dataclass(frozen=True)
class Counterpart:
    """One Hugging Face tensor, as a box within one of our parameters."""

    theirs: str
    ours: str
    box: tuple[slice, ...]
    is_stacked: bool = False
    """Whether the box is one index of our first dimension, which their tensor doesn't have."""
    is_transposed: bool = False
    order: tuple[int, ...] = ()
    """If given, where each index of the box along `order_dim` lies in their tensor."""
    order_dim: int = 0
    is_buffer: bool = False
    own_dtype: torch.dtype | None = None
    """If given, it is written in this and no other."""

    @property
    def shape(self) -> tuple[int, ...]:
        return boxes.shape_of(self._their_sides(self.box))

    def read(self, box: Box, read_theirs: Callable[[Box], Tensor]) -> Tensor:
        """A part of `self.box`."""
        sides = list(boxes.relative(box, self.box))
        if wanted := self.order[sides[self.order_dim]] if self.order else ():
            sides[self.order_dim] = slice(min(wanted), max(wanted) + 1)
        values = self._turned(read_theirs(self._their_sides(sides)))
        values = values[None] if self.is_stacked else values
        if not wanted:
            return values
        return values.index_select(self.order_dim, torch.tensor(wanted, device="cpu") - min(wanted))

    def to_theirs(self, values: Tensor) -> Tensor:
        if self.order:
            places = torch.tensor(self.order, device="cpu").argsort()
            values = values.index_select(self.order_dim, places.to(values.device))
        return self._turned(values[0] if self.is_stacked else values)

    def _turned(self, values: Tensor) -> Tensor:
        return values.mT if self.is_transposed and values.ndim > 1 else values

    def _their_sides(self, box: Sequence[slice]) -> Box:
        box = box[1:] if self.is_stacked else box
        return (*box[:-2], *reversed(box[-2:])) if self.is_transposed else tuple(box)


class Tensors:
    """A row of a family's table: one of our modules or parameters, and its names in Hugging Face.

    A module's row covers its weight and its bias. `{layer}` and the like stand for numbers. One that only
    their names have, such as `{expert}`, counts along our first dimension.

    Several names are joined along the rows, in equal shares unless `rows` gives each one's size.
    `transposed` is for matrices that they store as [in, out]. A row with `when` holds only where that is
    true of the model and the numbers, which it gets by keyword. `order` gives, for each of our indices along
    `order_dim`, its place in their joined tensors. In multi-token prediction, `{layer}` counts on from the last layer.
    """

    def __init__(
        self,
        ours: str,
        *theirs: str,
        rows: Callable[[Any], Sequence[int]] | None = None,
        transposed: bool = False,
        when: Callable[..., bool] | None = None,
        order: Callable[[Any], Sequence[int]] | None = None,
        order_dim: int = 0,
    ) -> None:
        numbered = _PLACEHOLDER.sub(r"(?P<\1>\\d+)", ours.replace(".", r"\."))
        self._pattern = re.compile(rf"{numbered}(?P<suffix>\.weight|\.bias|)")
        self.ours, self._when = ours, when
        self._theirs, self._rows, self._transposed = theirs, rows, transposed
        self._order, self._order_dim, self._is_mtp = order, order_dim, ours.startswith(MTP)
        known = _PLACEHOLDER.findall(ours) + ["layer"] * self._is_mtp
        self._stacked = set(_PLACEHOLDER.findall(theirs[0])) - set(known)

    def in_mtp(self, theirs: str, moved_to: str) -> "Tensors":
        """A layer's row for the blocks of multi-token prediction, where their names begin otherwise."""
        when = self._when
        return Tensors(
            self.ours.replace(LAYER, MTP + "block."),
            *(name.replace(theirs, moved_to) for name in self._theirs),
            rows=self._rows,
            transposed=self._transposed,
            when=None if when is None else lambda model, depth, **place: when(model, **place),
            order=self._order,
            order_dim=self._order_dim,
        )

    def pieces(self, name: str, shape: tuple[int, ...], model: Any) -> Iterator[Counterpart]:
        """The pieces of our parameter `name`, or nothing if this row is not about it."""
        match = self._pattern.fullmatch(name)
        if match is None:
            return
        place = {key: int(number) for key, number in match.groupdict().items() if key != "suffix"}
        if self._is_mtp:
            place["layer"] = model.num_layers + place["depth"]
        if self._when is not None and not self._when(model, **place):
            return
        is_stacked, order = bool(self._stacked), self._order(model) if self._order else ()
        for index in range(shape[0] if is_stacked else 1):
            numbers = place | dict.fromkeys(self._stacked, index)
            leading = [slice(index, index + 1)] if is_stacked else []
            for theirs, box in zip(self._theirs, self._boxes(shape[len(leading) :], model), strict=True):
                their_name = theirs.format(**numbers) + match["suffix"]
                whole = (*leading, *box)
                side = whole[self._order_dim] if order else slice(0, 0)
                within = tuple(index - side.start for index in order[side])
                yield Counterpart(
                    their_name, name, whole, is_stacked, self._transposed, within, self._order_dim
                )

    def _boxes(self, shape: tuple[int, ...], model: Any) -> Iterator[list[slice]]:
        whole, count = [slice(0, size) for size in shape], len(self._theirs)
        if count == 1:
            yield whole
            return
        start = 0
        for size in self._rows(model) if self._rows else [shape[0] // count] * count:
            yield [slice(start, start + size), *whole[1:]]
            start += size
        assert start == shape[0], f"The rows of {self._theirs} don't add up to {shape[0]}."
