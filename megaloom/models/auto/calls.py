"""How transformers' models and their layers are called."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megaloom.models.auto.attention import OURS, Pattern, attending, masks_within_documents


class Reading(NamedTuple):
    """How a model is told of documents and positions."""

    attention: str = "eager"
    takes_positions: bool = False
    """False where it counts them in a way of its own, as with an offset or over an image's rows."""
    masks_by_positions: bool = False
    """Whether transformers finds the documents itself, where positions start again. Its chunks then start there too."""


def logits_of(
    model: Any, inputs: dict[str, Tensor], reading: Reading, pattern: Pattern, positions: Tensor | None = None
) -> Any:
    arguments: dict[str, Any] = {**inputs, "use_cache": False, "return_dict": True}
    if positions is not None and reading.takes_positions:
        arguments["position_ids"] = positions.expand_as(inputs["input_ids"])
    starts = None if reading.attention == OURS else pattern.document_starts
    with ExitStack() as stack:
        stack.enter_context(attending(pattern))
        if starts is None or not reading.masks_by_positions:
            # Given a mask, it doesn't look for documents in the positions.
            arguments["attention_mask"] = torch.ones_like(inputs["input_ids"])
            if starts is not None or reading.attention == "sdpa":
                text_config = model.config.get_text_config(decoder=True)
                stack.enter_context(masks_within_documents(reading.attention, text_config, starts))
        return model(**arguments).logits


def argument_names(module: Any) -> list[str]:
    return _argument_names(type(module).forward)


@cache
def _argument_names(method: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


def split_stream(layer: Any, args: Any, kwargs: Any) -> tuple[Tensor, tuple[Any, ...], dict[str, Any]]:
    """The residual stream, which is a layer's first argument, and the others."""
    if args:
        return args[0], args[1:], kwargs
    others = dict(kwargs)
    return others.pop(argument_names(layer)[0]), (), others


def stream_of(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def with_stream(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])
