"""How transformers' models and their layers are called."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Reading(NamedTuple):
    """How a model is told of documents and positions."""

    attention: str = "eager"
    takes_positions: bool = False
    """False where it counts them in a way of its own, as with an offset or over an image's rows."""


def model_arguments(
    inputs: dict[str, Tensor], positions: Tensor | None, masks_by_positions: bool
) -> dict[str, Any]:
    """Without a padding mask, transformers takes positions that start again for a new document."""
    arguments: dict[str, Any] = {**inputs, "use_cache": False, "return_dict": True}
    if positions is not None:
        arguments["position_ids"] = positions.expand_as(inputs["input_ids"])
    if not masks_by_positions:
        arguments["attention_mask"] = torch.ones_like(inputs["input_ids"])
    return arguments


@cache
def argument_names(kind: Any) -> list[str]:
    return list(inspect.signature(kind.forward).parameters)[1:]


def split_stream(layer: Any, args: Any, kwargs: Any) -> tuple[Tensor, tuple[Any, ...], dict[str, Any]]:
    """The residual stream, which is a layer's first argument, and the others."""
    if args:
        return args[0], args[1:], kwargs
    others = dict(kwargs)
    return others.pop(argument_names(type(layer))[0]), (), others


def stream_of(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def with_stream(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])
