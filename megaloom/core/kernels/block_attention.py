"""Attention of one block of queries to one block of keys, as a term that others can be merged with.

Queries are [batch, length, heads, size], and log-sum-exps [batch, length, heads]. A query that sees no key
has the log-sum-exp -inf and the output 0.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from megaloom.core.kernels import flex, tracing
from megaloom.core.kernels.attention_kernels import has_flash
from megaloom.core.kernels.numerics import wide
from megaloom.core.torch_private import flash_attention_backward, flash_attention_forward


class Visibility(NamedTuple):
    """The i-th document among the flattened queries sees only the i-th among the keys. Some may be empty."""

    query_starts: Tensor
    key_starts: Tensor
    causal: bool
    """Whether the blocks are the same tokens, so that a query must not see later keys."""
    window: int | None = None

    def spans(self, query: Tensor) -> Tensor:
        """[2, batch, length]: the first key of its row that each query sees, and the one after its last."""
        return _spans(*self, query.shape[0], query.shape[1])

    @property
    def reach(self) -> dict[str, int]:
        """The window, as flash attention takes it."""
        return {} if self.window is None else {"window_size_left": self.window - 1, "window_size_right": 0}


# Opaque, since inductor fails on this arithmetic once it is padded.
@torch.library.custom_op("megaloom::visible_spans", mutates_args=())
def _spans(
    query_starts: Tensor, key_starts: Tensor, causal: bool, window: int | None, rows: int, length: int
) -> Tensor:
    places = torch.arange(rows * length, device=query_starts.device).view(rows, length)
    document = torch.bucketize(places, query_starts, right=True)
    first, stop = key_starts[document - 1], places + 1 if causal else key_starts[document]
    if window is not None:
        first = torch.maximum(first, places + 1 - window)
    return torch.stack([first - places[:, :1], stop - places[:, :1]])


_spans.register_fake(lambda starts, *arguments: starts.new_empty(2, *arguments[3:], dtype=torch.int64))


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sees: Visibility,
    scale: float | None = None,
    soft_cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    if soft_cap is not None and flex.takes(query):
        return flex.forward([query, key, value], sees.spans(query), scale, soft_cap)
    if _by_flash(query, soft_cap):
        tracing.note_attention(query, key, value, sees.causal)
        documents = (sees.query_starts, sees.key_starts, query.shape[1], query.shape[1])
        output, log_total, *_ = flash_attention_forward(
            *_flat(query, key, value), *documents, 0.0, sees.causal, False, scale=scale, **sees.reach
        )
        # The kernel marks a query that sees no key with +inf.
        log_total = log_total.T.reshape(query.shape[:3])
        return output.view(query.shape), log_total.masked_fill(log_total == torch.inf, -torch.inf)
    scores = _hidden(_scores(query, key, scale, soft_cap), sees.spans(query))
    log_total = scores.logsumexp(-1, keepdim=True)
    weights = scores.sub_(log_total).exp_().nan_to_num_(0.0).to(value.dtype)
    output = torch.einsum("bkgij,bjkd->bikgd", weights, value)
    return output.reshape(query.shape), log_total[..., 0].flatten(1, 2).transpose(1, 2)


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_total: Tensor,
    sees: Visibility,
    scale: float | None = None,
    soft_cap: float | None = None,
) -> tuple[Tensor, ...]:
    """This block's share of the gradients. `output` and `log_total` are those over all blocks."""
    if soft_cap is not None and flex.takes(query):
        return flex.backward(grad, [query, key, value], output, log_total, sees.spans(query), scale, soft_cap)
    if _by_flash(query, soft_cap):
        length, no_dropout = query.shape[1], query.new_zeros(2, dtype=torch.uint64)
        tensors = (*_flat(grad, query, key, value, output), log_total.flatten(0, 1).T.contiguous())
        documents = (sees.query_starts, sees.key_starts, length, length)
        grad_query, grad_key, grad_value = flash_attention_backward(
            *tensors, *documents, 0.0, sees.causal, no_dropout, query.new_empty(0), scale=scale, **sees.reach
        )
        return grad_query.view(query.shape), grad_key.view(key.shape), grad_value.view(value.shape)

    def by_row(values: Tensor) -> Tensor:
        return values.transpose(1, 2).unflatten(1, (key.shape[2], -1))[..., None]

    scores, slope = _scores(query, key, scale, soft_cap), scale or query.shape[-1] ** -0.5
    slopes = slope if soft_cap is None else slope * (1 - (scores / soft_cap).square())
    weights = _hidden(scores, sees.spans(query)).sub_(by_row(log_total)).exp_()
    expected = by_row((grad.to(weights.dtype) * output).sum(-1))
    grad, grouped_query = _grouped(grad, key), _grouped(query, key)
    grad_value = torch.einsum("bkgij,bikgd->bjkd", weights.to(grad.dtype), grad)
    grad_weights = torch.einsum("bikgd,bjkd->bkgij", grad, value)
    grad_scores = weights.mul_(grad_weights - expected).mul_(slopes).to(query.dtype)
    grad_query = torch.einsum("bkgij,bjkd->bikgd", grad_scores, key).reshape(query.shape)
    return grad_query, torch.einsum("bkgij,bikgd->bjkd", grad_scores, grouped_query), grad_value


def _by_flash(query: Tensor, soft_cap: float | None) -> bool:
    """It has no soft cap, but in a trace it stands for the kernel that does."""
    return has_flash(query) and (soft_cap is None or query.is_meta)


def _scores(query: Tensor, key: Tensor, scale: float | None, soft_cap: float | None) -> Tensor:
    """[batch, KV heads, group, queries, keys]"""
    scores = torch.einsum("bikgd,bjkd->bkgij", _grouped(query, key), key).to(wide(query.dtype))
    scores.mul_(scale or query.shape[-1] ** -0.5)
    return scores if soft_cap is None else scores.div_(soft_cap).tanh_().mul_(soft_cap)


def _hidden(scores: Tensor, spans: Tensor) -> Tensor:
    keys = torch.arange(scores.shape[-1], device=scores.device)
    first, stop = spans[:, :, None, None, :, None]
    return scores.masked_fill_((keys < first) | (keys >= stop), -torch.inf)


def _grouped(heads: Tensor, key: Tensor) -> Tensor:
    return heads.unflatten(2, (key.shape[2], -1))


def _flat(*tensors: Tensor) -> list[Tensor]:
    return [tensor.flatten(0, 1).contiguous() for tensor in tensors]
