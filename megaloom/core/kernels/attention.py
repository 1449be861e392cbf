"""Grouped-query attention (GQA): causal or not, within packed documents or a sliding window, and with a bias.

Queries are [batch, sequence, heads, size]. Keys and values are the same with fewer heads, and values may have
another size.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megaloom.core.kernels import merged_attention, tracing, transformer_engine
from megaloom.core.kernels.attention_kernels import (
    by_document,
    has_flash,
    uses_transformer_engine,
    variable_length,
    whole_rows,
)
from megaloom.core.kernels.inner_autograd import recording
from megaloom.core.kernels.scoring import Scoring
from megaloom.core.randomness import seeded


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: Scoring = Scoring(),  # noqa: B008
    *,
    document_starts: Tensor | None = None,
    bias: Tensor | None = None,
    stream: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`document_starts` counts over the flattened batch and ends with its length (int32 "cu_seqlens").

    Without them, `bias` is added to the scores, and broadcasts to [batch, heads, queries, keys].
    With a `stream`, dropout masks differ between callers that share a generator state but not the number.
    `sinks` has one more score for each head's softmax.
    """
    assert bias is None or document_starts is None
    tracing.note_attention(query, key, value, scoring.causal, scoring.window)
    size, (query, key, value, scoring) = value.shape[-1], with_one_size(query, key, value, scoring)
    if scoring.window is not None and scoring.window >= query.shape[1]:
        scoring = scoring._replace(window=None)
    by_library, shares_masks = uses_transformer_engine(query, bias), scoring.dropout == 0 or stream is None
    is_ragged = document_starts is not None or scoring.window is not None
    if sinks is not None or scoring.soft_cap is not None:
        output = merged_attention.attend((query, key, value), scoring, document_starts, bias, sinks)
    # The library's module can't be traced, so a compiled block holds it as an opaque operation.
    elif by_library and shares_masks and not torch.compiler.is_compiling():
        output = transformer_engine.attention(query, key, value, document_starts, scoring)
    elif not by_library and is_ragged and has_flash(query) and scoring.dropout == 0 and bias is None:
        output = variable_length(query, key, value, document_starts, scoring)
    elif not by_library and shares_masks and document_starts is None:
        output = whole_rows(query, key, value, bias, scoring)
    else:
        output = _Replayed.apply(query, key, value, bias, document_starts, stream or 0, *scoring[:4])
    return output if output.shape[-1] == size else output[..., :size]


def with_one_size(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> tuple[Any, ...]:
    """Flash attention needs that, and zeros change no product."""
    if (size := max(query.shape[-1], value.shape[-1])) > query.shape[-1]:
        scoring = scoring._replace(scale=scoring.scale or query.shape[-1] ** -0.5)
    heads = (query, key, value)
    return *(F.pad(x, (0, size - x.shape[-1])) if x.shape[-1] < size else x for x in heads), scoring


class _Replayed(torch.autograd.Function):
    """Attention that a compiled graph can't express: a loop over documents, a library's module, or its own generator.

    It runs as an opaque operation, and again with the same seed in the backward pass.
    """

    @staticmethod
    def forward(  # type: ignore[no-untyped-def]
        ctx,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        starts: Tensor | None,
        stream: int,
        *scoring: Any,
    ) -> Tensor:
        ctx.options = (ctx.needs_input_grad[3], *scoring)
        output, seed = _forward(query, key, value, bias, starts, stream, *ctx.options)
        ctx.save_for_backward(query, key, value, bias, starts, seed)
        return output

    @staticmethod
    def backward(ctx, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[no-untyped-def]
        gradients = _backward(grad_output, *ctx.saved_tensors, *ctx.options)
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


@contextmanager
def _recording(heads: list[Tensor], bias: Tensor | None, learns_bias: bool, seed: Tensor) -> Iterator[Any]:
    with recording(*heads, bias) as leaves, seeded(int(seed), device=heads[0].device):
        yield leaves if learns_bias or bias is None else (*leaves[:3], bias.detach())


@torch.library.custom_op("megaloom::attention", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    starts: Tensor | None,
    stream: int,
    learns_bias: bool,
    causal: bool,
    window: int | None,
    scale: float | None,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    seed, scoring = torch.randint(2**62, (), device="cpu") + stream, Scoring(causal, window, scale, dropout)
    # Recording here too makes torch pick the same kernel, and so the same mask, as in backward.
    with _recording([query, key, value], bias, learns_bias, seed) as (query, key, value, bias):
        output = by_document(query, key, value, bias, starts, scoring).detach()
    return output, seed


@_forward.register_fake
def _(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), torch.empty((), dtype=torch.int64, device="cpu")


@torch.library.custom_op("megaloom::attention_backward", mutates_args=())
def _backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    starts: Tensor | None,
    seed: Tensor,
    learns_bias: bool,
    causal: bool,
    window: int | None,
    scale: float | None,
    dropout: float,
) -> list[Tensor]:
    with _recording([query, key, value], bias, learns_bias, seed) as leaves:
        query, key, value, bias = leaves
        output = by_document(query, key, value, bias, starts, Scoring(causal, window, scale, dropout))
        gradients = torch.autograd.grad(output, leaves[: 3 + learns_bias], grad_output)
    return [gradient.contiguous() for gradient in gradients]


@_backward.register_fake
def _(grad_output: Tensor, *arguments: Any) -> list[Tensor]:
    learns_bias = arguments[6]
    return [leaf.new_empty(leaf.shape) for leaf in arguments[: 3 + learns_bias]]
