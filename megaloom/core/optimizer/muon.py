"""Muon (Jordan et al. 2024; Liu et al. 2025, arXiv:2502.16982) for the hidden matrices, and AdamW for the rest.

The momentum that it orthogonalises is kept beside the masters, so it is sharded and saved as any optimizer's state is.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt, field_validator
from torch import Tensor

from megaloom.core.data_parallel.strategy import DataParallel
from megaloom.core.kernels.numerics import wide
from megaloom.core.optimizer.whole_matrices import WholeMatrices
from megaloom.core.section import Section
from megaloom.core.sharding import ShardSpec, spec_of

Groups = list[dict[str, Any]]

# Of x, x³ and x⁵. They take each singular value to near 1 in a few steps, though never to 1 itself.
_COEFFICIENTS = {
    "simple": [(3.4445, -4.7750, 2.0315)],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
}
_SMALLEST_NORM = 1e-7
ADAMW_RMS = 0.2
_MOMENTUM = "momentum_buffer"


class MuonSettings(Section):
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.95
    """The share of the running average of gradients that a step keeps."""
    nesterov: bool = True
    """Mix the newest gradient in once more before orthogonalising."""
    iterations: PositiveInt = 5
    """Newton-Schulz steps for each matrix."""
    coefficients: Literal["simple", "quintic"] = "simple"
    """Keller Jordan's one polynomial, or the five of modded-nanogpt in turn, which are Megatron's default."""
    scale: Literal["adamw", "aspect"] = "adamw"
    """`adamw` makes updates about as large as AdamW's, so one rate serves both. `aspect` is √max(1, rows / columns)."""
    gain: PositiveFloat = 1.0
    """A further factor on the matrices' updates."""
    matrices: Literal["linear", "megatron"] = "linear"
    """`megatron` also takes routers, gates and learned positions, and splits no fused weight but the QKV."""
    exclude: list[str] = Field(default_factory=list)
    """Globs over logical parameter names, for matrices that AdamW should take instead."""

    @field_validator("exclude", mode="before")
    @classmethod
    def _accept_one_pattern(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class Muon(torch.optim.Optimizer):
    """For a `DistributedOptimizer` to step, once it is `connect`ed. It overwrites the matrices' gradients."""

    _step_supports_amp_scaling = True
    found_inf: Tensor
    grad_scale: Tensor | None = None

    def __init__(
        self, groups: Groups, settings: MuonSettings, adamw: Callable[[Groups], torch.optim.Optimizer]
    ) -> None:
        """`adamw` builds a fused one, whose rate and decay are the matrices' defaults too."""
        self._settings = settings
        self._adamw = adamw([_select(group, hidden=False) for group in groups])
        defaults = {key: self._adamw.defaults[key] for key in ("lr", "weight_decay")}
        super().__init__([_select(group, hidden=True) for group in groups], defaults)
        self._matrix_groups = list(self.param_groups)
        # Whoever sets a rate or loads state here reaches both.
        self.param_groups += self._adamw.param_groups
        self.state = self._adamw.state = defaultdict(dict, self._adamw.state)

    def connect(self, buckets: DataParallel, specs: Mapping[str, ShardSpec]) -> None:
        """All ranks must call this."""
        self._matrices = WholeMatrices(buckets, specs)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        self._step_adamw()
        masters = [master for group in self._matrix_groups for master in group["params"]]
        # The host doesn't know if a step is skipped. It runs all the same, with zero for each factor.
        skipped = self.found_inf.bool()
        applied = (~skipped).to(masters[0].dtype if masters else None)
        self._add_momentum([master for master in masters if master.grad is not None], skipped, applied)
        self._matrices.transform_gradients(self._orthogonalize)
        for group in self._matrix_groups:
            rate = applied * group["lr"]
            kept = 1 - rate * group["weight_decay"]
            for master in group["params"]:
                if master.grad is not None:
                    master.mul_(kept).addcmul_(master.grad, rate, value=-1)

    def _step_adamw(self) -> None:
        for group in self._adamw.param_groups:
            for master in group["params"]:
                if _MOMENTUM in self.state.get(master, ()):  # It was Muon's when the checkpoint was saved.
                    del self.state[master]
        vars(self._adamw).update(found_inf=self.found_inf, grad_scale=self.grad_scale)
        self._adamw.step()

    def _add_momentum(self, masters: list[Tensor], skipped: Tensor, applied: Tensor) -> None:
        """Leaves in each gradient the direction to orthogonalise."""
        momentum = self._settings.momentum
        intake = applied * (1 - momentum)
        for master in masters:
            if _MOMENTUM not in self.state[master]:
                self.state[master] = {_MOMENTUM: torch.zeros_like(master)}
            average, gradient = self.state[master][_MOMENTUM], master.grad
            assert gradient is not None
            if self.grad_scale is not None:
                gradient.div_(self.grad_scale)
            average.lerp_(gradient.masked_fill_(skipped, 0), intake)
            gradient.lerp_(average, momentum if self._settings.nesterov else 1.0)

    def _orthogonalize(self, stack: Tensor) -> Tensor:
        _, rows, columns = stack.shape
        # Lying on its long side, a matrix has the smaller of its two Gram matrices.
        x = stack.mT if rows > columns else stack
        # By rows first, since on a CPU one long sum in fp32 is inexact.
        by_row = torch.linalg.vector_norm(stack, dim=2, keepdim=True, dtype=wide(stack.dtype))
        x.div_(torch.linalg.vector_norm(by_row, dim=1, keepdim=True).clamp(min=_SMALLEST_NORM))
        polynomials = itertools.cycle(_COEFFICIENTS[self._settings.coefficients])
        for linear, cubic, quintic in itertools.islice(polynomials, self._settings.iterations):
            gram = x @ x.mT
            x = x.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
        if self._settings.scale == "adamw":
            x.mul_(self._settings.gain * ADAMW_RMS * math.sqrt(max(rows, columns)))
        else:
            x.mul_(self._settings.gain * math.sqrt(max(1, rows / columns)))
        return x.mT if rows > columns else x


def _select(group: dict[str, Any], hidden: bool) -> dict[str, Any]:
    return group | {"params": [p for p in group["params"] if spec_of(p).is_hidden == hidden]}
