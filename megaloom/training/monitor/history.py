"""Every step's loss and gradient norm, kept on the device until the host waits for it anyway."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from megaloom.core import comm
from megaloom.core.errors import UserError
from megaloom.training.callbacks import Row, Run
from megaloom.training.losses import loss_metrics
from megaloom.training.monitor.divergence import Divergence, LossWatch
from megaloom.training.step import StepResult, Trainer

_CARRIED = "carried/"
_SPIKE_WINDOW = 50
_SPIKE_WARMUP = 20
_LEAST_DEVIATION = 0.005  # Of the loss. Where it is very smooth, a small rise is still no spike.


class History:
    """All ranks must make the same calls, and they reach the same verdicts."""

    def __init__(self, trainer: Trainer, run: Run, saved: Row, watch: LossWatch | None) -> None:
        """`saved` is the row from the checkpoint. `watch` hears of every step."""
        self._watch = watch
        self._run, self._world, self._weights = run, trainer.state.world, trainer.criterion.loss_weights()
        self._waiting: list[tuple[int, Tensor, Tensor]] = []
        self._counts: Counter[str] = Counter()
        self._sums = dict.fromkeys(self._weights, 0.0)
        self._in_a_row = torch.tensor(int(saved.get(f"{_CARRIED}in_a_row", 0)), device=trainer.state.device)
        self._usual = {key: saved.get(_CARRIED + key, 0.0) for key in ("seen", "mean", "variance")}

    def note(self, result: StepResult) -> None:
        self._waiting.append((self._run.step, result.losses.shares(), result.grad_norm))
        self._in_a_row = (self._in_a_row + 1) * ~result.grad_norm.isfinite()

    def metrics(self) -> Row:
        """Of the steps since the last call. This waits for the device."""
        self._read()
        row: Row = {}
        if steps := self._counts.pop("finite", 0):
            means = {name: total / steps for name, total in self._sums.items()}
            row = loss_metrics(means, self._weights, "mean_loss")
        row |= self._counts
        self._counts, self._sums = Counter(), dict.fromkeys(self._weights, 0.0)
        return row

    def check(self) -> int:
        """Stop a run that only skips steps, or else say how many it has just skipped. This waits for the device."""
        self._read()
        in_a_row, limit = int(self._in_a_row), self._run.config.train.max_skipped_steps
        if in_a_row >= limit and self.divergence() is None:
            raise UserError(
                f"The gradient was not finite in the {in_a_row} steps up to step {self._run.step}, and "
                f"train.max_skipped_steps={limit}. Roll back with checkpoint.resume_from, and lower optimizer.lr "
                "or leave these steps out with train.skip_data."
            )
        return in_a_row

    def divergence(self) -> Divergence | None:
        """Under `train.rollback`, this waits for the device."""
        if self._watch is None:
            return None
        self._read()
        return self._watch.divergence

    def carried(self) -> dict[str, Any]:
        """What to save beside the last row. Only a save reads the tensor in it."""
        return {_CARRIED + key: value for key, value in (self._usual | {"in_a_row": self._in_a_row}).items()}

    def _read(self) -> None:
        if not self._waiting:
            return
        steps, shares, norms = zip(*self._waiting, strict=True)
        self._waiting, spikes = [], {}
        losses = torch.stack(shares)
        comm.all_reduce(losses, self._world).wait()
        for step, values, norm in zip(steps, losses.tolist(), torch.stack(norms).tolist(), strict=True):
            means = dict(zip(self._weights, values, strict=True))
            loss, usual = loss_metrics(means, self._weights)["loss"], self._usual["mean"]
            if self._watch is not None:
                self._watch.note(step, loss, norm)
            if not math.isfinite(norm):
                self._counts["skipped_steps"] += 1
            if not math.isfinite(loss):
                self._counts["nonfinite_losses"] += 1
                continue
            self._counts["finite"] += 1
            self._sums = {name: total + means[name] for name, total in self._sums.items()}
            if self._is_spike(loss):
                self._counts["loss_spikes"] += 1
                spikes[step] = loss, usual
        if spikes:
            worst = max(spikes, key=lambda step: spikes[step])
            others = f", one of {len(spikes)} in steps {min(spikes)}-{max(spikes)}" if len(spikes) > 1 else ""
            loss, usual = spikes[worst]
            self._run.announce(f"step {worst}: loss spike to {loss:.4f} from about {usual:.4f}{others}")

    def _is_spike(self, loss: float) -> bool:
        """Also takes the loss into the moving mean and variance."""
        seen, mean, variance = self._usual.values()
        threshold = self._run.config.train.spike_threshold
        ceiling = math.inf
        if threshold is not None and seen >= _SPIKE_WARMUP:
            ceiling = mean + threshold * max(math.sqrt(variance), _LEAST_DEVIATION * abs(mean), 1e-9)
        # A spike counts only up to the ceiling, or it would hide the next one.
        change, rate = min(loss, ceiling) - mean, 1 / min(seen + 1, _SPIKE_WINDOW)
        variance = (1 - rate) * (variance + rate * change * change)
        self._usual = {"seen": seen + 1, "mean": mean + rate * change, "variance": variance}
        return loss > ceiling


def logged_part(saved: Row) -> Row:
    """A checkpoint's row as it was logged."""
    return {key: value for key, value in saved.items() if not key.startswith(_CARRIED)}
