"""Low-rank adapters: a frozen linear layer computes `x W' + (alpha / rank) x A' B'`, and A and B are trained."""

from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt, field_validator
from torch import Tensor, nn

from megaloom.core.checkpoint.source import TensorSource
from megaloom.core.errors import UserError
from megaloom.core.kernels.numerics import wide
from megaloom.core.section import Section
from megaloom.core.sharding import Init, is_declared, spec_of
from megaloom.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megaloom.core.tensor_parallel.context import declare
from megaloom.core.tensor_parallel.linear import WholeLinear

A, B = ".lora_a", ".lora_b"
"""What follows a layer's name in those of its two factors."""


class LoRA(Section):
    rank: PositiveInt = 8
    """The inner size of each adapter. Setting any of these keys turns LoRA on."""
    alpha: PositiveFloat = Field(default_factory=lambda fields: 2.0 * fields["rank"])
    """An adapter's output is multiplied by `alpha / rank`. Default: twice the rank."""
    targets: list[str] | None = Field(default=None, min_length=1)
    """Globs over layers' names, such as `*.attention.qkv`. Default: all linear layers of blocks but experts'."""

    @field_validator("targets", mode="before")
    @classmethod
    def _accept_one_pattern(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def adapt(self, stage: nn.Module) -> None:
        """Freeze a stage that has no storage yet, and declare its adapters."""
        stage.requires_grad_(False)
        for path, module in stage.named_modules():
            weight = getattr(module, "weight", None)
            # A layer that several stages share has one name for all, and so have its adapters.
            tied_as = spec_of(weight).name if isinstance(weight, Tensor) and is_declared(weight) else None
            name = tied_as.removesuffix(".weight") if tied_as and type(module) in _ADAPTED else path
            if self._wants(name, module):
                # A class and not a hook, since compiled blocks are told apart by their modules' classes alone.
                module.__class__ = _ADAPTED[type(module)]
                assert isinstance(module, _Adapted)
                module.declare_factors(self, name if tied_as else None)

    def check_targets(self, parameters: Iterable[str]) -> None:
        """Given the whole model's names, since a pattern need not match on every stage."""
        names = list(parameters)
        layers = adapted_layers(names)
        for pattern in self.targets or ["*"]:
            if not any(fnmatchcase(layer, pattern) for layer in layers):
                weights = (name.removesuffix(".weight") for name in names if name.endswith(".weight"))
                examples = [name for name in weights if "." in name and not name.endswith("norm")][:4]
                raise UserError(
                    f"model.lora.targets: the pattern {pattern!r} matches no linear layer. It must match a "
                    f"whole name, such as {', '.join(examples)}."
                )

    def _wants(self, name: str, module: nn.Module) -> bool:
        if self.targets is None:
            return type(module) in _ADAPTED
        pattern = next((pattern for pattern in self.targets if fnmatchcase(name, pattern)), None)
        if pattern is None or not list(module.parameters(recurse=False)):
            return False
        if type(module) not in _ADAPTED:
            raise UserError(
                f"model.lora.targets: the pattern {pattern!r} matches {name}, and a {type(module).__name__} "
                "can't be adapted. Narrow it to column- and row-parallel linear layers, such as "
                "'*.attention.qkv'."
            )
        return True


def adapted_layers(parameters: Iterable[str]) -> list[str]:
    return [name.removesuffix(A) for name in parameters if name.endswith(A)]


def is_adapter(parameter: str) -> bool:
    return parameter.endswith((A, B))


class Merged:
    """A `TensorSource` with each adapter added to its layer's weight, in at least fp32."""

    def __init__(self, source: TensorSource, lora: LoRA) -> None:
        self._source, self._lora = source, lora
        self.shapes = {name: shape for name, shape in source.shapes.items() if not is_adapter(name)}
        self._layers = {f"{layer}.weight": layer for layer in adapted_layers(source.shapes)}

    def read(self, name: str, box: tuple[slice, ...]) -> Tensor:
        weight = self._source.read(name, box)
        if (layer := self._layers.get(name)) is None:
            return weight
        dtype, inner = wide(weight.dtype), slice(0, self._lora.rank)
        a, b = self._source.read(layer + A, (inner, box[1])), self._source.read(layer + B, (box[0], inner))
        return torch.addmm(weight.to(dtype), b.to(dtype), a.to(dtype), alpha=self._lora.scale)


class _Adapted(nn.Module):
    """The factor on the weight's split side is split like it, so only `rank` features a token are sent."""

    weight: nn.Parameter
    tp: Any

    def declare_factors(self, lora: LoRA, tied_as: str | None) -> None:
        outputs, inputs = spec_of(self.weight).shape
        bound = inputs**-0.5
        self.lora_scale = lora.scale
        uniform = partial(nn.init.uniform_, a=-bound, b=bound)
        self.lora_a = self._factor((lora.rank, inputs), 1, uniform, tied_as and tied_as + A)
        self.lora_b = self._factor((outputs, lora.rank), 0, 0.0, tied_as and tied_as + B)

    def forward(self, inputs: Tensor) -> Tensor:
        output = super().forward(inputs)
        narrow = self._move(F.linear(inputs.reshape(-1, inputs.shape[-1]), self.lora_a))
        return output + F.linear(narrow * self.lora_scale, self.lora_b).view_as(output)

    def _move(self, narrow: Tensor) -> Tensor:
        raise NotImplementedError

    def _factor(self, shape: tuple[int, int], side: int, init: Init, name: str | None) -> nn.Parameter:
        """`side` is the dimension that it has in common with the weight."""
        spec = spec_of(self.weight)
        if spec.dim != side:
            return self.tp.parameter(shape, init=init, used_on="residual", name=name)
        local = tuple(spec.local_shape[side] if dim == side else size for dim, size in enumerate(shape))
        return declare(replace(spec, shape=shape, local_shape=local, init=init, name=name))


class _AdaptedColumn(_Adapted, ColumnParallelLinear):
    def _move(self, narrow: Tensor) -> Tensor:
        return self.tp.enter(narrow)


class _AdaptedRow(_Adapted, RowParallelLinear):
    def _move(self, narrow: Tensor) -> Tensor:
        return self.tp.leave(narrow)


class _AdaptedWhole(_Adapted, WholeLinear):
    def _move(self, narrow: Tensor) -> Tensor:
        return narrow


# Not their subclasses, whose output need not be linear in the weight, so that merging would change it.
_ADAPTED: dict[type[nn.Module], type[_Adapted]] = {
    ColumnParallelLinear: _AdaptedColumn,
    RowParallelLinear: _AdaptedRow,
    WholeLinear: _AdaptedWhole,
}
