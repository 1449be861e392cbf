"""Puts the ranks' shards together into whole tensors, which are the same under every layout."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from megaloom.core.sharding import ShardSpec, spec_of
from megaloom.training.step import Trainer

FLOOR = 1e-4


@dataclass(frozen=True)
class Fragment:
    """One rank's part of a parameter or of its gradient."""

    spec: ShardSpec
    values: Tensor
    held: Tensor
    """Which of the values this rank answers for."""


Fragments = dict[str, Fragment]


@dataclass(frozen=True)
class Disagreement:
    """How far apart two ranks' copies are, relative to their size."""

    error: float
    ranks: tuple[int, int]


@dataclass
class Assembled:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """By logical name. The lowest rank's copy counts, and an element that no rank holds is NaN."""
    disagreements: dict[str, Disagreement] = field(default_factory=dict)
    """The worst of each tensor whose copies are not bit for bit the same."""
    dirty_padding: list[str] = field(default_factory=list)
    """The tensors whose padding is not zero."""


def each_parameter(trainer: Trainer) -> Iterator[tuple[str, nn.Parameter]]:
    """This rank's parameters, readable and writable under any strategy. All ranks must go through them."""
    with trainer.optimizer.buckets.gathered():
        yield from trainer.model.parameters.items()


def local_weights(trainer: Trainer) -> Fragments:
    return {name: _fragment(p, p.detach(), torch.ones(p.shape)) for name, p in each_parameter(trainer)}


def owned_gradients(trainer: Trainer) -> Fragments:
    """Call it once the gradient reduction is finished, and before the optimizer clips and clears them."""
    fragments, scale = {}, trainer.optimizer.loss_scale
    for parameter, shard in trainer.optimizer.shards.items():
        spec = spec_of(parameter)
        values, held = torch.zeros(2, math.prod(spec.local_shape), dtype=torch.float64)
        values[shard.span.start : shard.span.stop] = shard.gradient / (1 if scale is None else scale.value)
        held[shard.span.start : shard.span.stop] = 1
        shape = spec.local_shape
        fragments[str(spec.name)] = _fragment(parameter, values.view(shape), held.view(shape))
    return fragments


def assemble(by_rank: Sequence[Fragments]) -> Assembled:
    result = Assembled()
    floor = size_floor({f"{rank}/{n}": p.values for rank, own in enumerate(by_rank) for n, p in own.items()})
    for name in dict.fromkeys(name for fragments in by_rank for name in fragments):
        fragments = {rank: own[name] for rank, own in enumerate(by_rank) if name in own}
        _assemble_one(name, fragments, floor, result)
    return result


def size_floor(tensors: Mapping[str, Tensor], share: float = FLOOR) -> float:
    """The least size to measure an error against. A gradient that is truly zero holds only rounding."""
    return share * max((tensor.nan_to_num(0, 0, 0).norm().item() for tensor in tensors.values()), default=0.0)


def relative_error(found: Tensor, expected: Tensor, floor: float = 0.0) -> float:
    """The L2 distance over the size of `expected`. It is infinite if the two can't be compared."""
    if found.shape != expected.shape:
        return math.inf
    error = (found - expected).norm().item() / max(expected.norm().item(), floor, 1e-300)
    return math.inf if math.isnan(error) else error


def _assemble_one(name: str, fragments: Mapping[int, Fragment], floor: float, result: Assembled) -> None:
    shape = next(iter(fragments.values())).spec.shape
    whole, source = torch.full(shape, math.nan, dtype=torch.float64), torch.full(shape, -1)
    for rank, fragment in fragments.items():
        spec, padding = fragment.spec, fragment.values.clone()
        views = zip(spec.pairs(padding, whole), spec.pairs(fragment.held, source), strict=True)
        for (mine, theirs), (is_held, holder) in views:
            is_copy, is_new = is_held & (holder >= 0), is_held & (holder < 0)
            error = relative_error(mine[is_copy].nan_to_num(), theirs[is_copy].nan_to_num(), floor)
            worst = result.disagreements.get(name)
            if error > (worst.error if worst else 0):
                result.disagreements[name] = Disagreement(error, (int(holder[is_copy].min()), rank))
            theirs[is_new], holder[is_new] = mine[is_new], rank
            mine.zero_()
        if padding.nan_to_num().any() and name not in result.dirty_padding:
            result.dirty_padding.append(name)
    result.tensors[name] = whole


def _fragment(parameter: nn.Parameter, values: Tensor, held: Tensor) -> Fragment:
    # The initialiser may be a lambda, which could not be sent to another process.
    spec = replace(spec_of(parameter), init=None)
    return Fragment(spec, values.to("cpu", torch.float64, copy=True), held.bool())
