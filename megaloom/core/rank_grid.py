"""Which ranks belong together. Pure arithmetic, with no processes."""

import math
from dataclasses import dataclass

import numpy as np

from megaloom.core.errors import UserError

DEFAULT_ORDER = "tp-cp-ep-dp-pp"


@dataclass(frozen=True)
class Grid:
    """The ranks as a reshaped range. The first axis varies fastest."""

    axes: tuple[str, ...]
    sizes: tuple[int, ...]

    def stride(self, axis: str) -> int:
        """The distance between neighbours along `axis`."""
        return math.prod(self.sizes[: self.axes.index(axis)])

    def groups(self, axes: str) -> list[list[int]]:
        """The sets of ranks that differ only along `axes`, such as "tp" or "dp-cp"."""
        inner = sorted((self.axes.index(axis) for axis in axes.split("-")), reverse=True)
        outer = [axis for axis in reversed(range(len(self.axes))) if axis not in inner]
        ranks = np.arange(math.prod(self.sizes)).reshape(self.sizes, order="F")
        return ranks.transpose(outer + inner).reshape(-1, math.prod(self.sizes[i] for i in inner)).tolist()


@dataclass(frozen=True)
class Layout:
    """The size of each kind of parallelism. Data parallelism takes what remains of the world."""

    world_size: int
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    cp: int = 1
    ep: int = 1
    expert_tp: int | None = None
    order: str = DEFAULT_ORDER
    v_shaped: bool = False
    """Whether the model runs down the pipeline ranks and back up."""

    def __post_init__(self) -> None:
        if sorted(self.order.split("-")) != sorted(DEFAULT_ORDER.split("-")):
            raise UserError(f"The rank order {self.order!r} must name each axis of {DEFAULT_ORDER} once.")
        self._check_fits(vpp=self.vpp, divides=False)
        self._check_fits(tp=self.tp, cp=self.cp, pp=self.pp)
        self._check_fits(expert_tp=self._expert_tp, ep=self.ep, pp=self.pp)
        if self.pp > 1 and self.dense.stride("pp") != self.expert.stride("pp"):
            raise UserError(
                f"The rank order {self.order} puts a layer's experts on other pipeline ranks than its "
                f"dense weights. Use the order {DEFAULT_ORDER}."
            )

    def __str__(self) -> str:
        context = f" × cp {self.cp}" if self.cp > 1 else ""
        has_experts = self.ep > 1 or self.expert_tp
        experts = f", experts over ep {self.ep} × tp {self._expert_tp}" if has_experts else ""
        return f"tp {self.tp}{context} × pp {self.pp} × dp {self.dp}{experts}"

    @property
    def dp(self) -> int:
        return self.world_size // (self.tp * self.cp * self.pp)

    @property
    def last_pp_rank(self) -> int:
        """The pipeline rank of the model's last stage."""
        return 0 if self.v_shaped else self.pp - 1

    @property
    def dense(self) -> Grid:
        return self._grid(tp=self.tp, cp=self.cp, ep=1, dp=self.dp, pp=self.pp)

    @property
    def expert(self) -> Grid:
        """A second grid over the same ranks, for the weights of experts."""
        sizes = {"tp": self._expert_tp, "ep": self.ep, "pp": self.pp}
        replicas = self.world_size // math.prod(sizes.values())
        # Its "cp" are replicas too: those that fill a stage up, where the order puts the others outside the pipeline.
        room = self.dense.stride("pp") // self._grid(cp=1, dp=replicas, **sizes).stride("pp")
        cp = math.gcd(room, replicas) if self.pp > 1 and room else 1
        return self._grid(cp=cp, dp=replicas // cp, **sizes)

    @property
    def _expert_tp(self) -> int:
        return self.tp if self.expert_tp is None else self.expert_tp

    def _grid(self, **sizes: int) -> Grid:
        axes = tuple(self.order.split("-"))
        return Grid(axes, tuple(sizes[axis] for axis in axes))

    def _check_fits(self, divides: bool = True, **sizes: int) -> None:
        for name, size in sizes.items():
            if size < 1:
                raise UserError(f"parallel.{name}={size} must be at least 1.")
        needed = math.prod(sizes.values())
        if divides and self.world_size % needed:
            product = " × ".join(f"parallel.{name}={size}" for name, size in sizes.items() if size > 1)
            raise UserError(
                f"{product} needs a multiple of {needed} processes, but this job has {self.world_size}. "
                f"Start {needed} (--nproc {needed}) or change the layout."
            )
