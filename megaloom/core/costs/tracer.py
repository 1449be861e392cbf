"""Adds up the FLOPs and bytes of kernels, and notes which of them run beside each collective."""

import dataclasses
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaloom.core import comm
from megaloom.core.costs.memory import LiveMemory
from megaloom.core.costs.observer import MetaObserver, meta_tensors
from megaloom.core.kernels import tracing
from megaloom.core.rank_grid import Layout
from megaloom.core.state import ParallelState
from megaloom.core.torch_private import name_of

FORWARD, BACKWARD, WEIGHTS = range(3)
"""A microbatch's phases. The last is the part of backward that a zero-bubble schedule puts off."""

# Where each GEMM has its left operand.
GEMMS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "_grouped_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}
GEMMS |= {"_scaled_grouped_mm": 0, "baddbmm_": 1}
# These touch only a few rows of their largest operand.
_INDEXING = ("embedding", "gather", "index", "index_select", "index_add_", "index_copy_", "scatter_add_")
_ATTENTION_BACKWARD = 2.5  # Flash attention computes its scores again.


class Effort(NamedTuple):
    gemm_flops: float = 0
    fp8_flops: float = 0
    gemm_bytes: float = 0
    attention_flops: float = 0
    attention_bytes: float = 0
    pointwise_bytes: float = 0
    """Of all other kernels, in eager code."""


class Collective(NamedTuple):
    """Operations that are in flight together. They share their links, so the same kernels must hide them all."""

    group: str
    """Its name in `ParallelState`."""
    operations: tuple[tuple[str, int], ...]
    """Names, and the bytes of the whole tensor."""
    beside: Effort
    """What runs between the first start and the last wait."""
    weights_beside: Effort


class Tracer(MetaObserver):
    def begin(self) -> None:
        self.memory = LiveMemory()
        self.transfers: Counter[Collective] = Counter()
        self._totals, self._phase = np.zeros((3, len(Effort._fields))), FORWARD
        self._attended: list[float] = []
        self._in_flight: dict[str, tuple[np.ndarray, list[tuple[str, int]], list[None]]] = {}
        self._made: list[weakref.ref[Tensor]] = []

    def survivors(self) -> list[Tensor]:
        return [tensor for made in self._made if (tensor := made()) is not None]

    @property
    def efforts(self) -> list[Effort]:
        """By phase."""
        return [Effort(*row) for row in self._totals.tolist()]

    @contextmanager
    def phase(self, phase: int) -> Iterator[None]:
        before, self._phase = self._phase, phase
        yield
        self._phase = before

    def state(self, sizes: Mapping[str, int]) -> ParallelState:
        """For the first rank of groups of these sizes, which send nothing. All others have one rank."""
        names = [field.name for field in dataclasses.fields(ParallelState) if field.type is comm.Group]
        groups: Any = {"_factory": None}
        for name in names:
            ranks, recorder = tuple(range(sizes.get(name, 1))), partial(self._start, name)
            groups[name] = comm.Group(f"traced {name}", ranks, 0, None, recorder)  # type: ignore[arg-type]
        return ParallelState(Layout(1), torch.device("meta"), **groups)

    def count(self, operation: Any, args: tuple[Any, ...], result: Any) -> None:
        name = name_of(operation)
        made = list(meta_tensors(result))
        self._made += map(weakref.ref, made)
        sizes = [each.nbytes for each in (*args, *made) if isinstance(each, Tensor)]
        if not made or "empty" in name or name == "_unsafe_view":
            return
        if name in GEMMS:
            left, right = args[GEMMS[name] :][:2]
            flops, is_fp8 = 2 * left.numel() * right.shape[-1], left.element_size() == 1
            effort = Effort(flops * (not is_fp8), flops * is_fp8, sum(sizes))
        elif name == "convolution":
            # It stands for both gradients too.
            effort = Effort(3 * 2 * result.numel() * args[1][0].numel(), gemm_bytes=sum(sizes))
        elif "attention" in name or "attn" in name:
            effort = Effort(attention_flops=self._attention_flops(name), attention_bytes=sum(sizes))
        else:
            most = sorted(sizes)[-2 - name.endswith("_") :][0] if name in _INDEXING else max(sizes)
            effort = Effort(pointwise_bytes=sum(min(size, most) for size in sizes))
        self._totals[self._phase] += effort

    def _attention_flops(self, name: str) -> float:
        if "backward" in name:
            return _ATTENTION_BACKWARD * self._attended.pop()
        self._attended.append(tracing.attention_flops)
        tracing.attention_flops = 0.0
        return self._attended[-1]

    def _start(self, group: str, operation: str, size: int) -> comm.Work:
        before, started, finished = self._in_flight.setdefault(group, (self._totals.copy(), [], []))
        started.append((operation, size))

        def finish() -> None:
            finished.append(None)
            if len(finished) == len(started):
                del self._in_flight[group]
                done = self._totals - before
                beside = Effort(*(done[FORWARD] + done[BACKWARD]).tolist()), Effort(*done[WEIGHTS].tolist())
                self.transfers[Collective(group, tuple(started), *beside)] += 1

        return comm.Work(then=finish)
