"""Ring attention (Liu et al. 2023, arXiv:2310.01889): K and V go round the ranks, each transfer beside a block."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megaloom.core import comm
from megaloom.core.context_parallel.split import chunks_of, starts_within
from megaloom.core.kernels import block_attention
from megaloom.core.kernels.attention_kernels import row_starts
from megaloom.core.kernels.block_attention import Visibility
from megaloom.core.kernels.merged_attention import gradient_of_sinks
from megaloom.core.kernels.numerics import wide
from megaloom.core.tensor_parallel.mappings import find_group
from megaloom.core.torch_private import EffectType


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(  # type: ignore[no-untyped-def]
        ctx,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        starts: Tensor | None,
        *options: Any,
    ) -> Tensor:
        """`options` are the group's key, the scale and the soft cap."""
        output, log_total = _forward(query, key, value, sinks, starts, *options)
        ctx.save_for_backward(sinks, query, key, value, starts, output, log_total)
        ctx.options = options
        return output

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[no-untyped-def]
        sinks, *saved = ctx.saved_tensors
        grad_query, grad_pair = _backward(grad, *saved, *ctx.options)
        grad_sinks = None if sinks is None else gradient_of_sinks(sinks, grad, *saved[-2:])
        return grad_query, grad_pair[0], grad_pair[1], grad_sinks, *[None] * 4


@torch.library.custom_op("megaloom::ring_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    starts: Tensor | None,
    ring: str,
    scale: float | None,
    soft_cap: float | None,
) -> tuple[Tensor, Tensor]:
    group = find_group(ring)
    output = query.new_zeros(query.shape, dtype=wide(query.dtype))
    log_total = output.new_full(query.shape[:3], -torch.inf)
    if sinks is not None:
        log_total.copy_(sinks)
    for source, pair in _circulate(torch.stack([key, value]), group):
        # A rank's own keys come first, so each query's log-sum-exp is finite from its first block on.
        for queries, keys, sees in _blocks(query, starts, source, group):
            block = query[:, queries], pair[0, :, keys], pair[1, :, keys]
            term, log_term = block_attention.forward(*block, sees, scale, soft_cap)
            merged = torch.logaddexp(log_total[:, queries], log_term)
            output[:, queries].lerp_(term.to(output.dtype), (log_term - merged).exp()[..., None])
            log_total[:, queries] = merged
    return output.to(query.dtype), log_total


@_forward.register_fake
def _(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:3], dtype=wide(query.dtype))


@torch.library.custom_op("megaloom::ring_attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor | None,
    output: Tensor,
    log_total: Tensor,
    ring: str,
    scale: float | None,
    soft_cap: float | None,
) -> tuple[Tensor, Tensor]:
    """The gradient of a pair of keys and values follows it round the ring, and so ends at its owner."""
    group = find_group(ring)
    grad_query = query.new_zeros(query.shape, dtype=wide(query.dtype))
    earlier, arriving = None, comm.Work()
    for source, pair in _circulate(torch.stack([key, value]), group):
        grad_pair = torch.zeros_like(pair, dtype=grad_query.dtype)
        for queries, keys, sees in _blocks(query, starts, source, group):
            block = query[:, queries], pair[0, :, keys], pair[1, :, keys]
            merged = output[:, queries], log_total[:, queries]
            terms = block_attention.backward(grad[:, queries], *block, *merged, sees, scale, soft_cap)
            for total, term in zip((grad_query[:, queries], *grad_pair[:, :, keys]), terms, strict=True):
                total.add_(term)
        arriving.wait()
        earlier, arriving = _pass_on(grad_pair if earlier is None else grad_pair.add_(earlier), group)
    arriving.wait()
    assert earlier is not None
    return grad_query.to(query.dtype), earlier.to(key.dtype)


@_backward.register_fake
def _(grad: Tensor, query: Tensor, key: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(2, *key.shape)


_forward.register_effect(EffectType.ORDERED)
_backward.register_effect(EffectType.ORDERED)


def _circulate(pair: Tensor, group: comm.Group) -> Iterator[tuple[int, Tensor]]:
    """Each rank's keys and values in turn. The next are on their way while the caller works on these."""
    for step in range(group.size):
        following, arriving = _pass_on(pair, group) if step < group.size - 1 else (pair, comm.Work())
        yield (group.rank - step) % group.size, pair
        arriving.wait()
        pair = following


def _pass_on(tensor: Tensor, group: comm.Group) -> tuple[Tensor, comm.Work]:
    received = torch.empty_like(tensor)
    after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    return received, comm.exchange([comm.Transfer(tensor, after)], [comm.Transfer(received, before)], group)


def _blocks(
    query: Tensor, starts: Tensor | None, source: int, group: comm.Group
) -> Iterator[tuple[slice, slice, Visibility]]:
    """The pairs of one of this rank's chunks and one of `source`'s that is not later."""
    half = query.shape[1] // 2
    length = 2 * half * group.size
    if starts is None:
        starts = row_starts(query, length)

    def within(chunk: int) -> Tensor:
        return starts_within(starts, length, chunk * half, (chunk + 1) * half)

    halves = slice(0, half), slice(half, None)
    for queries, mine in zip(halves, chunks_of(group.rank, group.size), strict=True):
        for keys, theirs in reversed(list(zip(halves, chunks_of(source, group.size), strict=True))):
            if theirs <= mine:
                yield queries, keys, Visibility(within(mine), within(theirs), causal=theirs == mine)
