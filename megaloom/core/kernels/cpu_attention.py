"""Causal attention over long rows on a CPU in bf16, where plain GEMMs beat torch's flash kernel.

It takes a block of queries and one KV head at a time, so that the scores stay in the cache. As in FlashAttention
(Dao et al. 2022, arXiv:2205.14135), the backward pass computes them again. Both passes are opaque operations, or a
compiler would keep them instead.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megaloom.core.torch_private import softmax_backward_data

QUERY_BLOCK = 128


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Heads are [batch, length, heads, size]."""
    # To [batch × KV heads, length, group, size], so that a block's queries are one matrix.
    stacked = (
        heads.unflatten(2, (key.shape[2], -1)).transpose(1, 2).flatten(0, 1).contiguous()
        for heads in (query * scale, key, value)
    )
    return _attend(*stacked).unflatten(0, (len(query), -1)).transpose(1, 2).flatten(2, 3)


@torch.library.custom_op("megaloom::blocked_attention", mutates_args=())
def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    output = query.new_empty(query.shape)
    for rows, seen, weights in _weights(query, key):
        torch.mm(weights, value[seen], out=output[rows].flatten(0, 1))
    return output


@torch.library.custom_op("megaloom::blocked_attention_backward", mutates_args=())
def _gradients(grad: Tensor, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    grad_query = query.new_empty(query.shape)
    grad_key, grad_value = key.new_zeros(2, *key.shape, dtype=torch.float32)
    for rows, seen, weights in _weights(query, key):
        grads = grad[rows].flatten(0, 1)
        grad_value[seen].add_(weights.T @ grads)
        grad_scores = softmax_backward_data(grads @ value[seen].T, weights, -1, weights.dtype)
        torch.mm(grad_scores, key[seen], out=grad_query[rows].flatten(0, 1))
        grad_key[seen].add_(grad_scores.T @ query[rows].flatten(0, 1))
    return grad_query, grad_key.to(key.dtype), grad_value.to(key.dtype)


def _weights(query: Tensor, key: Tensor) -> Iterator[tuple[Any, Any, Tensor]]:
    """For each block and KV head: the index of its queries, that of the keys so far, and the softmax over those."""
    heads, length, group, _ = query.shape
    hiding = query.new_full((QUERY_BLOCK, QUERY_BLOCK), -torch.inf).triu(1).repeat_interleave(group, 0)
    for start in range(0, length, QUERY_BLOCK):
        stop = min(start + QUERY_BLOCK, length)
        for head in range(heads):
            rows, seen = (head, slice(start, stop)), (head, slice(stop), 0)
            scores = query[rows].flatten(0, 1) @ key[seen].T
            scores[:, start:].add_(hiding[: len(scores), : stop - start])
            yield rows, seen, scores.softmax(-1)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


_attend.register_fake(lambda query, *_: query.new_empty(query.shape))
_attend.register_autograd(lambda ctx, grad: _gradients(grad, *ctx.saved_tensors), setup_context=_save)
_gradients.register_fake(lambda grad, *heads: tuple(each.new_empty(each.shape) for each in heads))
