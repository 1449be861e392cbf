"""Gives a model on the meta device its buffers, and finds how transformers would start each parameter.

A small parameter is simply initialised. For a large one the draws are noted, so that a rank can make only its own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from megaloom.core.errors import UserError
from megaloom.core.randomness import seeded
from megaloom.core.sharding import Init
from megaloom.core.torch_private import TorchDispatchMode
from megaloom.models.auto.blueprint import library

SMALL = 2**18  # elements

_FILLS = {"normal_", "uniform_", "fill_", "zero_"}
_SCALINGS = {"mul_", "div_", "add_", "sub_", "clamp_"}

Step = Callable[[Tensor], object]


def initialize(model: Any, seed: int) -> dict[nn.Parameter, Init | None]:
    """Each parameter's start, or None where that can't be told. The parameters stay on the meta device."""
    places = [
        (module, name, parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    ]
    small = {
        parameter: nn.Parameter(_unset(parameter, torch.float32), requires_grad=False)
        for parameter in model.parameters()
        if parameter.numel() <= SMALL or parameter.ndim < 2
    }
    for module, name, parameter in places:
        module._parameters[name] = small.get(parameter, parameter)
    _give_storage_to_buffers(model)

    noting = _Noting([parameter for parameter in model.parameters() if parameter.is_meta])
    functions = library("initialization").TORCH_INIT_FUNCTIONS
    truncated = partial(noting.truncated_normal, functions["trunc_normal_"])
    try:
        with seeded(seed, "transformers"), noting, mock.patch.dict(functions, trunc_normal_=truncated):
            model.initialize_weights()
    finally:
        for module, name, parameter in places:
            module._parameters[name] = parameter

    for name, buffer in model.named_buffers():
        if buffer.isnan().any() and name not in model.state_dict():
            raise UserError(f"{type(model).__name__} leaves its buffer {name} unset in _init_weights().")
    values = {parameter: None if value.isnan().any() else value.data for parameter, value in small.items()}
    return {parameter: values.get(parameter, noting.start_of(parameter)) for parameter in model.parameters()}


def _unset(like: Tensor, dtype: torch.dtype) -> Tensor:
    if not like.is_floating_point():
        return torch.zeros_like(like, device="cpu")
    return torch.full_like(like, torch.nan, dtype=dtype, device="cpu")


def _give_storage_to_buffers(model: Any) -> None:
    wide = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            is_wide = any(pattern in f"{path}.{name}" for pattern in wide)
            dtype = torch.promote_types(buffer.dtype, torch.float32) if is_wide else buffer.dtype
            module._buffers[name] = _unset(buffer, dtype) if buffer.is_meta else buffer


def _replay(steps: list[Step], tile: Tensor) -> None:
    for step in steps:
        step(tile)


class _Noting(TorchDispatchMode):
    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self._sizes = {parameter.untyped_storage(): parameter.numel() for parameter in parameters}
        self._starts: dict[Any, list[Step] | Tensor | None] = {}

    def start_of(self, parameter: Tensor) -> Init | None:
        start = self._starts.get(parameter.untyped_storage())
        return partial(_replay, start) if isinstance(start, list) else start

    def truncated_normal(self, draw: Callable[..., Tensor], tensor: Tensor, **options: Any) -> Tensor:
        """torch passes over a meta tensor here, with no operation to see."""
        if not tensor.is_meta:
            return draw(tensor, **options)
        self._starts[tensor.untyped_storage()] = [partial(draw, **options)]
        return tensor

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        if name.endswith("_") and (storage := args[0].untyped_storage()) in self._sizes:
            self._note(storage, name, lambda tile: operation(tile, *args[1:], **kwargs), args)
            return args[0]
        return operation(*args, **kwargs)

    def _note(self, storage: Any, name: str, step: Step, args: Any) -> None:
        target, before = args[0], self._starts.get(storage)
        has_tensors = any(isinstance(each, Tensor) for each in args[1:])
        if target.numel() < self._sizes[storage]:
            # The padding token's row, which is left as drawn, or else parts that start differently.
            self._starts[storage] = before if target.ndim == 1 and name in ("zero_", "fill_") else None
        elif name == "copy_" and not args[1].is_meta:
            self._starts[storage] = args[1].expand(target.shape)
        elif name in _FILLS and not has_tensors:
            self._starts[storage] = [step]
        elif name in _SCALINGS and not has_tensors and isinstance(before, list):
            before.append(step)
        else:
            self._starts[storage] = None
