"""One description per parameter: what it is as a whole, and which part of it this rank holds.

Initialisation, gradient sums, the gradient norm, tying and checkpoints all read it, and nothing else.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from megaloom.core.randomness import seeded

Init = float | Tensor | Callable[[Tensor], object]
"""A constant, the whole logical value, or a function that fills a tensor with independent draws."""

_TILE = 1024


@dataclass(frozen=True)
class Slice:
    """A run of indices along the split dimension."""

    start: int
    """Where it lies in the logical tensor."""
    local_start: int
    length: int
    copies: int = 1
    """How many neighbouring tensor-parallel ranks hold these values."""
    partial: bool = False
    """Whether each copy sees only a part of the gradient, so that the copies' gradients must be summed."""


@dataclass(frozen=True)
class ShardSpec:
    shape: tuple[int, ...]
    """The logical shape: the same under every layout, with no padding."""
    local_shape: tuple[int, ...]
    """What no slice covers is padding, and stays zero."""
    dim: int
    slices: tuple[Slice, ...]
    name: str | None = None
    """The logical name. Parameters that have the same one are the same parameter, on any stage."""
    pipeline_ranks: tuple[int, ...] = (0,)
    """The pipeline ranks that hold it."""
    init: Init | None = field(default=None, compare=False)
    first_expert: int | None = None
    """If set, dimension 0 counts experts. This rank has those from here on, and its groups are the experts'."""
    is_hidden: bool = False
    """Whether Muon takes it. Then each slice, of each expert, belongs to a matrix of its own."""
    is_one_matrix: bool = False
    """Whether Muon takes the slices of a fused weight together instead."""

    @classmethod
    def replicated(cls, shape: tuple[int, ...], copies: int = 1, partial: bool = False) -> "ShardSpec":
        whole = Slice(0, 0, shape[0] if shape else 1, copies, partial and copies > 1)
        return cls(shape, shape, 0, (whole,))

    @property
    def of_experts(self) -> bool:
        return self.first_expert is not None

    @property
    def needs_sum(self) -> bool:
        """Whether this rank's gradient is incomplete even without data parallelism."""
        return len(self.pipeline_ranks) > 1 or any(part.partial for part in self.slices)

    def pairs(self, local: Tensor, logical: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each slice, its view of the local tensor and of the logical one."""
        local, logical = torch.atleast_1d(local), torch.atleast_1d(logical)
        if self.first_expert is not None:
            logical = logical.narrow(0, self.first_expert, self.local_shape[0])
        for part in self.slices:
            yield (
                local.narrow(self.dim, part.local_start, part.length),
                logical.narrow(self.dim, part.start, part.length),
            )

    def flat_ranges(self) -> Iterator[tuple[range, Slice]]:
        """Where each slice lies in the flattened local tensor."""
        if self.dim > 0:
            # Such slices are interleaved in memory. They are all of one kind, so the first stands for all.
            yield range(math.prod(self.local_shape)), self.slices[0]
            return
        row = math.prod(self.local_shape[1:])
        for part in self.slices:
            yield range(part.local_start * row, (part.local_start + part.length) * row), part


def spec_of(parameter: Tensor) -> ShardSpec:
    return parameter.shard_spec  # type: ignore[attr-defined]


def is_declared(parameter: Tensor) -> bool:
    return hasattr(parameter, "shard_spec")


def describe(parameter: nn.Parameter, spec: ShardSpec) -> nn.Parameter:
    parameter.shard_spec = spec  # type: ignore[attr-defined]
    return parameter


def initial_value(spec: ShardSpec, seed: int) -> Tensor:
    """This rank's part of the initial value, which depends on the seed and the logical name alone."""
    assert spec.init is not None
    if callable(spec.init) and spec.first_expert is not None:
        one = replace(spec, shape=spec.shape[1:], local_shape=spec.local_shape[1:], dim=spec.dim - 1)
        experts = range(spec.first_expert, spec.first_expert + spec.local_shape[0])
        return torch.stack([_draw(replace(one, name=f"{spec.name}[{i}]"), spec.init, seed) for i in experts])
    if callable(spec.init):
        return _draw(spec, spec.init, seed)
    logical = torch.as_tensor(spec.init, dtype=torch.float64).expand(spec.shape)
    local = torch.zeros(spec.local_shape, dtype=logical.dtype)
    for mine, theirs in spec.pairs(local, logical):
        mine.copy_(theirs)
    return local


def _draw(spec: ShardSpec, fill: Callable[[Tensor], object], seed: int) -> Tensor:
    # Each tile of the logical tensor has a stream of its own, so a rank draws only the tiles it touches.
    local = torch.zeros(spec.local_shape, dtype=torch.float32)
    shape = spec.shape or (1,)
    for part in spec.slices:
        stop = part.start + part.length
        starts = [range(0, size, _TILE) for size in shape]
        starts[spec.dim] = range(part.start // _TILE * _TILE, stop if part.length else 0, _TILE)
        for corner in itertools.product(*starts):
            box = [slice(start, min(start + _TILE, size)) for start, size in zip(corner, shape, strict=True)]
            tile = torch.empty([side.stop - side.start for side in box], dtype=torch.float32)
            with seeded(seed, "init", spec.name, corner):
                fill(tile)
            low, high = max(part.start, box[spec.dim].start), min(stop, box[spec.dim].stop)
            shift = part.local_start - part.start
            box[spec.dim] = slice(low + shift, high + shift)
            torch.atleast_1d(local)[tuple(box)] = tile.narrow(spec.dim, low - corner[spec.dim], high - low)
    return local
