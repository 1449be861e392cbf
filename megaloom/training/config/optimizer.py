"""The optimizer's section of the config, and the learning rate that it gives each step."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from megaloom.core.optimizer.muon import MuonSettings
from megaloom.core.section import Count, CountOrZero, Section
from megaloom.training.config.lengths import UNITS, BatchPlan, check_one_unit
from megaloom.training.config.train import TrainConfig

Beta = Annotated[float, Field(ge=0, lt=1)]

_LENGTHS = ("warmup_", "decay_", "wsd_decay_")
_REMAINING = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "exponential": lambda progress: 2 ** (1 - progress) - 1,
    "minus_sqrt": lambda progress: 1 - math.sqrt(progress),
}


class GroupOverride(Section):
    pattern: str
    """A glob over logical parameter names, such as `layers.*.mlp.*`."""
    lr: NonNegativeFloat | None = None
    """Their peak rate. The schedule scales it like the main one."""
    min_lr: NonNegativeFloat | None = None
    """Where it ends. Default: in proportion to the main one."""
    weight_decay: NonNegativeFloat | None = None


class OptimizerConfig(Section):
    name: Literal["adamw", "muon", "sgd"] = "adamw"
    """`muon` is for the blocks' matrices, with AdamW for the rest."""
    lr: NonNegativeFloat = 3e-4
    """The peak learning rate."""
    min_lr: NonNegativeFloat = 0.0
    schedule: Literal["constant", "linear", "cosine", "inverse_sqrt", "wsd"] = "cosine"
    warmup_steps: CountOrZero = 0
    warmup_samples: CountOrZero | None = None
    """In place of `warmup_steps`."""
    warmup_tokens: CountOrZero | None = None
    """In place of `warmup_steps`."""
    warmup_from_zero: bool = False
    """The warm-up and `inverse_sqrt` count the steps before this one, as in Megatron, so the first rate is 0."""
    decay_steps: Count | None = None
    """The steps, warm-up included, after which the rate is `min_lr`. Default: the whole run."""
    decay_samples: Count | None = None
    """In place of `decay_steps`."""
    decay_tokens: Count | None = None
    """In place of `decay_steps`."""
    wsd_decay_steps: Count | None = None
    """The length of the final decay in `wsd` (warmup-stable-decay). Default: a tenth of `decay_steps`."""
    wsd_decay_samples: Count | None = None
    """In place of `wsd_decay_steps`."""
    wsd_decay_tokens: Count | None = None
    """In place of `wsd_decay_steps`."""
    wsd_decay_style: Literal["linear", "cosine", "exponential", "minus_sqrt"] = "linear"
    """The shape of that decay. After a share t of it, the last two leave 2^(1 - t) - 1 and 1 - √t."""
    uncounted_samples: CountOrZero = 0
    """Samples that the run has read, but that the schedule leaves out: it goes on that much later."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """For `adamw` and `muon`."""
    eps: PositiveFloat = 1e-8
    """For `adamw` and `muon`."""
    momentum: Beta = 0.0
    """For `sgd`."""
    muon: MuonSettings = Field(default=MuonSettings())
    weight_decay: NonNegativeFloat = 0.1
    """Norms, biases and other parameters of one dimension get none."""
    clip_grad: NonNegativeFloat | None = 1.0
    """The largest global gradient norm. `null` or 0 turns clipping off."""
    state_precision: Literal["fp32", "bf16"] = "fp32"
    """For `adamw`: of its two moments. `bf16` halves them, with stochastic rounding."""
    offload: bool = False
    """For `adamw`: keep the moments and the master weights in the host's memory."""
    overrides: list[GroupOverride] = Field(default_factory=list)
    """A list of `{pattern, lr, min_lr, weight_decay}`. Where two match a parameter, the later wins."""

    @model_validator(mode="before")
    @classmethod
    def _check_lengths(cls, fields: Any) -> Any:
        for prefix in _LENGTHS:
            check_one_unit(fields, "optimizer", prefix)
        return fields

    @model_validator(mode="after")
    def _check_used(self) -> Self:
        if self.min_lr > self.lr:
            raise ValueError(f"optimizer.min_lr={self.min_lr} is above optimizer.lr={self.lr}.")
        if self.warmup_from_zero and not any(getattr(self, f"warmup_{unit}") for unit in UNITS):
            raise ValueError("optimizer.warmup_from_zero has no effect without a warm-up. Remove it.")
        for override in self.overrides:
            peak = self.lr if override.lr is None else override.lr
            if override.min_lr is not None and (self.schedule == "constant" or override.min_lr > peak):
                raise ValueError(
                    f"optimizer.overrides: min_lr={override.min_lr} for {override.pattern!r} needs a schedule that "
                    f"decays, and must not be above its lr={peak}."
                )
        needs = {
            "momentum": ("name", ["sgd"]),
            "muon": ("name", ["muon"]),
            "state_precision": ("name", ["adamw"]),
            "offload": ("name", ["adamw"]),
            "betas": ("name", ["adamw", "muon"]),
            "eps": ("name", ["adamw", "muon"]),
            "min_lr": ("schedule", ["linear", "cosine", "inverse_sqrt", "wsd"]),
            **{f"decay_{unit}": ("schedule", ["linear", "cosine", "inverse_sqrt", "wsd"]) for unit in UNITS},
            "wsd_decay_style": ("schedule", ["wsd"]),
            **{f"wsd_decay_{unit}": ("schedule", ["wsd"]) for unit in UNITS},
        }
        for key, (choice, takers) in needs.items():
            chosen = getattr(self, choice)
            if getattr(self, key) != type(self).model_fields[key].default and chosen not in takers:
                raise ValueError(
                    f"optimizer.{key} has no effect with optimizer.{choice}={chosen}. Remove it."
                )
        return self

    def rate(self, step: int, train: TrainConfig, peak: float, lowest: float | None = None) -> float:
        """The learning rate of a parameter group."""
        return peak * self.lr_factor(step, train, None if lowest is None or not peak else lowest / peak)

    def lr_factor(self, step: int, train: TrainConfig, floor: float | None = None) -> float:
        """The share of the peak rate that `step` uses. Steps count from 1.

        The schedule advances by samples if any of its lengths, or the run's, is in samples or tokens.
        """
        warmup, end, fall = given = [
            train.in_samples(getattr(self, f"{prefix}samples"), getattr(self, f"{prefix}tokens"))
            for prefix in _LENGTHS
        ]
        in_samples = any(given) or train.samples or train.tokens or self.uncounted_samples
        batches = train.batches if in_samples else BatchPlan((), 1)
        span = batches.samples_of(step)
        span = range(max(span.start - self.uncounted_samples, 0), max(span.stop - self.uncounted_samples, 1))
        warmup = warmup or batches.samples_after(self.warmup_steps)
        reached = span.start if self.warmup_from_zero else span.stop
        if reached <= warmup:
            return reached / warmup
        if floor is None:
            floor = self.min_lr / self.lr if self.lr else 0.0
        if self.schedule == "constant":
            return 1.0
        if self.schedule == "inverse_sqrt":
            last = end or (self.decay_steps and batches.samples_after(self.decay_steps)) or math.inf
            if span.start > last:
                return floor
            peak = warmup if self.warmup_from_zero else max(warmup, batches.samples_after(1))
            return max(math.sqrt(peak / reached), floor)

        start, end = warmup, end or batches.samples_after(self.decay_steps or train.steps)
        if self.schedule == "wsd":
            if self.wsd_decay_steps:
                fall = end - batches.samples_after(max(batches.steps_within(end) - self.wsd_decay_steps, 0))
            start = max(start, end - (fall or math.ceil(end / 10)))
        progress = 1.0 if span.start >= end else max(span.start - start, 0) / max(end - start, 1)
        remaining = _REMAINING[self.wsd_decay_style if self.schedule == "wsd" else self.schedule](progress)
        return floor + (1 - floor) * remaining
