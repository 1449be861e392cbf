"""Fills a rank's slices from anything that can give boxes of named tensors."""

import math
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from megaloom.core.checkpoint.boxes import Box, regions
from megaloom.core.data_parallel.sharded_bucket import stored_part
from megaloom.core.errors import UserError
from megaloom.core.local_model import LocalModel
from megaloom.core.optimizer import DistributedOptimizer
from megaloom.core.sharding import ShardSpec, spec_of


class TensorSource(Protocol):
    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The logical shapes, by logical name."""

    def read(self, name: str, box: tuple[slice, ...]) -> Tensor:
        """One box of a tensor, in the stored dtype. `box` has a start and a stop for each dimension."""


class Selected:
    """Some of a source's tensors."""

    def __init__(self, source: TensorSource, names: Container[str]) -> None:
        self.shapes = {name: shape for name, shape in source.shapes.items() if name in names}
        self.read = source.read


class Holding(NamedTuple):
    """The values of one parameter that this rank answers for."""

    name: str
    spec: ShardSpec
    span: range
    """Of the flattened local tensor."""
    values: Tensor
    """Flat, and no copy: writing to it changes the model."""


def holdings(model: LocalModel[Any], optimizer: DistributedOptimizer | None) -> Iterator[Holding]:
    """The masters of the trained parameters, and what this rank keeps of each frozen one."""
    if optimizer is not None:
        optimizer.settle()
    for name, parameter in model.parameters.items():
        spec = spec_of(parameter)
        if optimizer is not None and (shard := optimizer.shards.get(parameter)) is not None:
            yield Holding(name, spec, shard.span, shard.master)
        elif optimizer is None or not parameter.requires_grad:
            yield Holding(name, spec, *stored_part(parameter))


def load_weights(
    source: TensorSource, model: LocalModel[Any], optimizer: DistributedOptimizer | None
) -> None:
    """Read this rank's slices. The masters get the source's full precision. All ranks must call this."""
    check_shapes(source.shapes, model)
    fill_weights(lambda name, box, out: out.copy_(source.read(name, box)), model, optimizer)
    if optimizer is not None:
        optimizer.publish()


def fill_weights(
    read_into: Callable[[str, Box, Tensor], object],
    model: LocalModel[Any],
    optimizer: DistributedOptimizer | None,
) -> None:
    if optimizer is not None:
        # Or the next step would take an earlier write to a parameter for a newer value than the loaded one.
        optimizer.refresh_masters()
    for name, spec, span, values in holdings(model, optimizer):
        for region in regions(spec, span):
            read_into(name, region.box, region.view(values))


def check_shapes(shapes: Mapping[str, tuple[int, ...]], model: LocalModel[Any]) -> None:
    """Against the whole model, so that every rank comes to the same verdict."""
    needed = {name: spec.shape for name, spec in model.specs.items() if math.prod(spec.shape)}
    if missing := [name for name in needed if name not in shapes]:
        raise UserError(f"The model has {some_of(missing)}, which the weights being loaded lack.")
    for name, shape in needed.items():
        if tuple(shapes[name]) != shape:
            raise UserError(
                f"{name} has the shape {list(shape)} in the model, but {list(shapes[name])} in the weights "
                "being loaded."
            )


def some_of(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
