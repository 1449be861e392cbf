"""Tells a divergence from a spike, by each step's loss and gradient norm alone. So no interval changes the verdict."""

import math
from bisect import bisect_left
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from megaloom.training.config.schema import Config

_PATIENCE = 10
_PATIENCE_AT_THE_END = 2  # No later step will show whether the loss recovers.
_WARMUP, _WINDOW = 20, 50
_LEAST_SHARE, _LEAST_RISE = 0.2, 0.1  # The second is for a loss near 0.


class Divergence(NamedTuple):
    step: int
    """At which it was recognised."""
    length: int
    """How many trained steps up to that one were bad."""
    reason: str


@dataclass
class _Usual:
    """What the loss of the present blend is like. Bad steps have no part in it."""

    phase: int = 0
    seen: int = 0
    mean: float = 0.0
    level: float = 0.0
    """The lowest mean since the warm-up. The mean itself would follow a slow climb."""
    last: float = 0.0
    noise: float = 0.0
    """The mean change from step to step. A deviation would take the fall of early training for noise."""

    def ceiling(self, threshold: float | None) -> float:
        if threshold is None or not self.seen:
            return math.inf
        if self.seen < _WARMUP:  # The noise is not known yet.
            return self.level + max(threshold * self.noise, 2 * abs(self.level), 1)
        return self.level + max(threshold * self.noise, _LEAST_SHARE * abs(self.level), _LEAST_RISE)

    def add(self, loss: float) -> None:
        if self.seen:
            self.noise += (abs(loss - self.last) - self.noise) / min(self.seen, _WINDOW)
        self.seen, self.last = self.seen + 1, loss
        self.mean += (loss - self.mean) / min(self.seen, _WINDOW)
        self.level = self.mean if self.seen <= _WARMUP else min(self.level, self.mean)


class LossWatch:
    def __init__(self, config: Config) -> None:
        self._train, self._phase_ends = config.train, _phase_ends(config)
        self.restore({})

    def restore(self, saved: dict[str, Any]) -> None:
        """From `state_dict`. What is left out starts anew."""
        self._usual = _Usual(**saved.get("usual", {}))
        self._bad: int = saved.get("bad", 0)
        self._not_finite: int = saved.get("not_finite", 0)
        self.divergence: Divergence | None = None
        """The first one. Later steps are not looked at."""

    def state_dict(self) -> dict[str, Any]:
        return {"usual": asdict(self._usual), "bad": self._bad, "not_finite": self._not_finite}

    @property
    def doubtful(self) -> int:
        """How many of the last trained steps may yet prove to be the start of a divergence."""
        return max(self._bad, self._not_finite)

    @property
    def is_bad(self) -> bool:
        """Of the last trained step."""
        return self._bad > 0

    def note(self, step: int, loss: float, norm: float) -> None:
        if self.divergence is not None:
            return
        train, phase = self._train, bisect_left(self._phase_ends, step)
        # Another blend may well be harder. But it must not make a divergence that is under way the usual.
        if phase != self._usual.phase and not self._bad:
            self._usual = _Usual(phase)
        has_gradient, fault = math.isfinite(norm), None
        if not math.isfinite(loss):
            fault = "the loss was not finite"
        elif loss > self._usual.ceiling(train.spike_threshold):
            fault = f"the loss rose from about {self._usual.level:.4f} to {loss:.4f}"
        elif not has_gradient and train.precision != "fp16":  # There, the loss scale is finding its level.
            fault = "the gradient was not finite"
        else:
            self._usual.add(loss)
        self._bad = self._bad + 1 if fault else 0
        self._not_finite = 0 if has_gradient else self._not_finite + 1
        if fault and self._bad >= (_PATIENCE_AT_THE_END if step == train.steps else _PATIENCE):
            self.divergence = Divergence(step, self.doubtful, fault)
        elif self._not_finite >= train.max_skipped_steps:
            self.divergence = Divergence(step, self.doubtful, "the gradient was not finite")


def _phase_ends(config: Config) -> list[int]:
    """The last step of each of `data.phases`."""
    train, ends = config.train, []
    for phase in config.data.phases:
        if samples := train.in_samples(None, phase.until_tokens):
            ends.append(train.batches.steps_within(samples - 1) + 1)
        elif phase.until_step is not None:
            ends.append(phase.until_step)
    return ends
