"""Attention with sinks (gpt-oss, arXiv:2508.10925) or soft-capped scores (Gemma 2, arXiv:2408.00118).

A sink is one more score in a head's softmax, with no value. So it is a term to merge with, as a block of the ring is,
and flash attention serves both passes unchanged.
"""

from typing import Any

import torch
from torch import Tensor

from megaloom.core.errors import UserError
from megaloom.core.kernels import block_attention, flex
from megaloom.core.kernels.attention_kernels import row_starts
from megaloom.core.kernels.block_attention import Visibility
from megaloom.core.kernels.numerics import wide
from megaloom.core.kernels.scoring import Scoring


def attend(
    heads: tuple[Tensor, Tensor, Tensor],
    scoring: Scoring,
    starts: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    if scoring.dropout or bias is not None or heads[0].shape[1] != heads[1].shape[1]:
        raise UserError(
            "Attention with sinks or a soft cap takes no dropout and no bias, and needs a key for each query."
        )
    if scoring.soft_cap is not None and flex.takes(heads[0]):
        spans = _visibility(heads[0], starts, scoring.causal, scoring.window).spans(heads[0])
        output, log_total = flex.attend(heads, spans, scoring.scale, scoring.soft_cap)
        return output if sinks is None else (output * _share(log_total, sinks)).to(output.dtype)
    options = (scoring.causal, scoring.window, scoring.scale, scoring.soft_cap)
    return _forward(*heads, sinks, starts, *options)[0]


def gradient_of_sinks(sinks: Tensor, grad: Tensor, output: Tensor, log_total: Tensor) -> Tensor:
    expected = (grad.to(log_total.dtype) * output).sum(-1)
    return -((sinks - log_total).exp() * expected).sum((0, 1)).to(sinks.dtype)


def _share(log_total: Tensor, sinks: Tensor) -> Tensor:
    """What the keys keep of a softmax."""
    return (log_total - sinks).sigmoid()[..., None]


def _visibility(query: Tensor, starts: Tensor | None, causal: bool, window: int | None) -> Visibility:
    if starts is None:
        starts = row_starts(query, query.shape[1])
    return Visibility(starts, starts, causal, window)


@torch.library.custom_op("megaloom::merged_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    starts: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float | None,
    soft_cap: float | None,
) -> tuple[Tensor, Tensor]:
    sees = _visibility(query, starts, causal, window)
    output, log_total = block_attention.forward(query, key, value, sees, scale, soft_cap)
    if sinks is not None:
        output.mul_(_share(log_total, sinks))
        log_total = torch.logaddexp(log_total, sinks.to(log_total.dtype))
    return output.contiguous(), log_total.contiguous()


@_forward.register_fake
def _(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:3], dtype=wide(query.dtype))


@torch.library.custom_op("megaloom::merged_attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_total: Tensor,
    starts: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float | None,
    soft_cap: float | None,
) -> list[Tensor]:
    sees = _visibility(query, starts, causal, window)
    gradients = block_attention.backward(grad, query, key, value, output, log_total, sees, scale, soft_cap)
    return [gradient.contiguous() for gradient in gradients]


@_backward.register_fake
def _(grad: Tensor, *arguments: Any) -> list[Tensor]:
    return [heads.new_empty(heads.shape) for heads in arguments[:3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.options = inputs[5:]


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *heads, sinks, starts, output, log_total = ctx.saved_tensors
    grad_sinks = None if sinks is None else gradient_of_sinks(sinks, grad, output, log_total)
    return *_backward(grad, *heads, output, log_total, starts, *ctx.options), grad_sinks, *[None] * 5


_forward.register_autograd(_gradients, setup_context=_save)
