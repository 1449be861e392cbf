"""The one owner of loss scaling: each named loss is its sum over the whole step, over its total count."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megaloom.core import comm
from megaloom.core.errors import UserError
from megaloom.core.microbatch import Microbatch
from megaloom.core.state import ParallelState
from megaloom.training.criterion import Criterion, Weights


class Losses:
    """The sums and counts of a step or an evaluation. They stay on the device until `means` is called."""

    def __init__(self, criterion: Criterion, state: ParallelState) -> None:
        self.weights = criterion.loss_weights()
        self._criterion, self._state = criterion, state
        self._rows = {name: row for row, name in enumerate(self.weights)}
        self._counts = torch.zeros(len(self.weights), dtype=torch.float64, device=state.device)
        self._sums = torch.zeros_like(self._counts)

    def count(self, batches: Sequence[Any], apart: bool = False) -> None:
        """Count the terms in these microbatches and in those of the other data-parallel ranks."""
        self._by_batch = self._counts.new_zeros(len(batches) if apart else 1, len(self._counts))
        for index, batch in enumerate(batches):
            found = self._criterion.loss_counts(batch)
            if found.keys() != self.weights.keys():
                raise UserError(
                    f"The provider's loss_counts() names {sorted(found)} but its loss_weights() names "
                    f"{sorted(self.weights)}. List each loss in both."
                )
            for name, count in found.items():
                self._by_batch[index if apart else 0, self._rows[name]].add_(count)
        counts = self._by_batch.sum(0) if apart else self._by_batch[0]
        comm.all_reduce(counts, self._state.dp_cp).wait()
        self._counts += counts

    def scales(self, loss_scale: Tensor | float, dtype: torch.dtype) -> dict[str, Tensor]:
        """What to multiply each loss's sums by. A loss with nothing to count has no gradient."""
        return self._scales(self._counts, loss_scale, dtype)

    def scales_by_microbatch(self, loss_scale: Tensor | float, dtype: torch.dtype) -> list[dict[str, Tensor]]:
        """For those last counted `apart`, so that each has an equal say however many terms it has."""
        counts = self._by_batch * len(self._by_batch) * self._state.dp.size
        comm.all_reduce(counts, self._state.cp).wait()
        return [self._scales(each, loss_scale, dtype) for each in counts]

    def _scales(self, counts: Tensor, loss_scale: Tensor | float, dtype: torch.dtype) -> dict[str, Tensor]:
        per_term = torch.where(counts > 0, loss_scale / counts, 0)
        return {
            name: (per_term[row] * (self.weights[name] or 0)).to(dtype) for name, row in self._rows.items()
        }

    def add(self, microbatches: Sequence[Microbatch]) -> None:
        for microbatch in microbatches:
            for name, total in microbatch.sums:
                self._sums[self._rows[name]].add_(total)

    def shares(self) -> Tensor:
        """This rank's part of each mean, in the order of `weights`. The parts of all ranks add up to it."""
        return torch.where(self._counts > 0, self._sums / (self._counts * self._state.tp.size), 0)

    def totals(self) -> tuple[dict[str, float], dict[str, float]]:
        """Each loss's sum and count over all ranks. All must call this, and it waits for the device."""
        tp = self._state.tp
        # Every tensor-parallel rank should hold the same sums. The second row checks that.
        rows = torch.stack([self._sums * (tp.rank == 0), self._sums / tp.size])
        comm.all_reduce(rows, self._state.world).wait()
        sums, averaged, counts = (*rows.tolist(), self._counts.tolist())
        for name, total, average in zip(self.weights, sums, averaged, strict=True):
            agree = math.isclose(total, average, rel_tol=1e-3, abs_tol=1e-9)
            if math.isfinite(total + average) and not agree:
                raise UserError(
                    f"The loss {name!r} differs between tensor-parallel ranks. Compute it from "
                    "microbatch.whole(hidden), or pass each rank's share through microbatch.tp.sum()."
                )
        return dict(zip(self.weights, sums, strict=True)), dict(zip(self.weights, counts, strict=True))

    def means(self) -> dict[str, float]:
        return means_of(*self.totals())


def means_of(sums: dict[str, float], counts: dict[str, float]) -> dict[str, float]:
    return {name: total / counts[name] if counts[name] else 0.0 for name, total in sums.items()}


def loss_metrics(means: dict[str, float], weights: Weights, key: str = "loss") -> dict[str, float]:
    """The objective under `key` and, if there are several losses, each under `key/name`.

    A metric's name takes the place of "loss" in the key.
    """
    losses = {name: mean for name, mean in means.items() if weights[name] is not None}
    metrics = {key: sum(weight * mean for name, mean in means.items() if (weight := weights[name]))}
    metrics |= {f"{key}/{name}": mean for name, mean in losses.items() if len(losses) > 1}
    return metrics | {
        key.replace("loss", name, 1): mean for name, mean in means.items() if name not in losses
    }
