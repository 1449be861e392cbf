"""The weighted mean of tensors from several sources, a box at a time."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from megaloom.core.checkpoint.boxes import Box
from megaloom.core.checkpoint.source import TensorSource, some_of
from megaloom.core.errors import UserError
from megaloom.core.kernels.numerics import wide


class Term(NamedTuple):
    origin: str
    source: TensorSource
    share: float


class Mean:
    """A `TensorSource`, summed in fp64 and given in at least fp32. The terms' shares add up to 1.

    Integers have no mean, so they are the last term's.
    """

    def __init__(self, terms: Sequence[Term]) -> None:
        *self._others, self._last = terms
        self.shapes = self._last.source.shapes
        self.unequal_integers: set[str] = set()
        """Those read so far in which the terms differ."""
        for term in self._others:
            if odd := sorted({name for name, _ in term.source.shapes.items() ^ self.shapes.items()}):
                raise UserError(
                    f"{term.origin} and {self._last.origin} disagree about the tensors {some_of(odd)}. "
                    "Average checkpoints of one model."
                )

    def read(self, name: str, box: Box) -> Tensor:
        last = self._last.source.read(name, box)
        if not last.is_floating_point():
            if not all(term.source.read(name, box).equal(last) for term in self._others):
                self.unequal_integers.add(name)
            return last
        dtypes, anchor = [last.dtype], last.double()
        if anchor.isnan().any():
            raise _not_finite(name, self._last)
        # Differences are summed, so what all agree on stays as it is: a frozen weight, or a mask's infinity.
        total = torch.zeros_like(anchor)
        for term in self._others:
            values = term.source.read(name, box)
            dtypes.append(values.dtype)
            difference = (values - anchor).masked_fill_(values == anchor, 0)
            if not (is_finite := difference.isfinite()).all():
                raise _not_finite(name, self._last if values[~is_finite].isfinite().all() else term)
            total.add_(difference, alpha=term.share)
        return total.add_(anchor).to(wide(reduce(torch.promote_types, dtypes)))


def _not_finite(name: str, term: Term) -> UserError:
    return UserError(f"{name} in {term.origin} has values that are not finite. Leave that checkpoint out.")
