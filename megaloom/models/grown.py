"""Saved weights for another size of vocabulary than they were trained with."""

from collections.abc import Mapping

import torch
from torch import Tensor

from megaloom.core.checkpoint import boxes
from megaloom.core.checkpoint.source import TensorSource

_SUMMED_AT_ONCE = 2**22  # elements


class Grown:
    """A `TensorSource` whose `tables` have more rows, each the mean of the old ones, or only their first rows.

    A new token's logit is then the mean logit, so the old tokens keep nearly all of their probability.
    """

    def __init__(self, source: TensorSource, tables: Mapping[str, tuple[int, ...]]) -> None:
        self._source = source
        self.shapes = {name: tables.get(name, shape) for name, shape in source.shapes.items()}
        self._means: dict[str, Tensor] = {}

    def read(self, name: str, box: tuple[slice, ...]) -> Tensor:
        shape = self._source.shapes[name]
        if shape == self.shapes[name] or box[0].stop <= shape[0]:
            return self._source.read(name, box)
        values = self._mean(name)[box[1:]].expand(boxes.shape_of(box)).clone()
        if box[0].start < shape[0]:
            old = self._source.read(name, (slice(box[0].start, shape[0]), *box[1:]))
            values[: len(old)] = old
        return values

    def _mean(self, name: str) -> Tensor:
        """Over whole rows and in one order, so that every layout gets the same bits."""
        if name not in self._means:
            shape, total = self._source.shapes[name], torch.zeros((), device="cpu")
            for box in boxes.cut_to_size(boxes.whole(shape), _SUMMED_AT_ONCE):
                part = self._source.read(name, box)
                total = total + part.sum(0, dtype=torch.float64)
            self._means[name] = (total / shape[0]).to(part.dtype)
        return self._means[name]
