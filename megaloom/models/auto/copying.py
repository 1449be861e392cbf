"""Copies the part of a skeleton that one stage runs. The model's own forward() then runs on every stage.

Other stages' layers pass the residual stream on, and their parameters are NaN, so that any use would show.
"""

import copy
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from megaloom.models.auto.calls import split_stream
from megaloom.models.auto.skeleton import Skeleton


class Elsewhere(nn.Module):
    """A layer of another stage. The loop over the layers may still ask for its attributes."""

    def __init__(self, layer: nn.Module, outputs: int) -> None:
        super().__init__()
        vars(self).update(original=layer, _outputs=outputs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        stream = split_stream(self.original, args, kwargs)[0]
        return (stream, *[None] * (self._outputs - 1)) if self._outputs else stream

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)


def widen_where_asked(model: Any) -> None:
    """A parameter that the model keeps in fp32 whatever its dtype is cast where it is used."""
    patterns = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for path, module in model.named_modules():
        own = (name for name, _ in module.named_parameters(recurse=False))
        names = tuple(name for name in own if any(pattern in f"{path}.{name}" for pattern in patterns))
        if names and not type(module).__module__.startswith("megaloom."):
            module.__class__ = _widening(module.__class__, names)


@cache
def _widening(kind: Any, names: tuple[str, ...]) -> type:
    casts = {name: property(lambda module, name=name: module._parameters[name].float()) for name in names}  # type: ignore[misc]
    return type(kind.__name__, (kind,), casts)


def partial_copy(
    skeleton: Skeleton, layers: range, outputs: int, replaced: Mapping[Any, Any], device: torch.device
) -> Any:
    """`replaced` has what stands for the stage's own parameters, and for some of its modules."""
    skeleton.starts  # noqa: B018  The buffers need their values.
    memo: dict[int, Any] = {}
    for index, layer in enumerate(skeleton.layers):
        if index not in layers:
            memo[id(layer)] = Elsewhere(layer, outputs)
    for module in (module for module in skeleton.model.modules() if hasattr(module, "config")):
        memo[id(module.config)] = module.config
    absent = torch.full((), torch.nan, dtype=skeleton.dtype, device=device)
    memo |= {id(parameter): absent.expand(parameter.shape) for parameter in skeleton.names}
    model = copy.deepcopy(skeleton.model, memo | {id(old): new for old, new in replaced.items()})
    for module in model.modules():
        for name, value in list(module._parameters.items()):
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                vars(module)[name] = module._parameters.pop(name)
    return model
