"""Attention with soft-capped scores on a GPU, through FlexAttention (Dong et al. 2024, arXiv:2412.05496).

Heads are [batch, length, heads, size]. `spans` is [2, batch, length]: the first key that each query sees, and the
one after its last.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from megaloom.core.kernels.inner_autograd import as_outside, recording

_BLOCK = 128


def takes(query: Tensor) -> bool:
    return query.is_cuda and query.element_size() <= 4 and 16 <= query.shape[-1] <= 256


def attend(heads: Sequence[Tensor], spans: Tensor, scale: float | None, cap: float) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exps, both differentiable."""
    kernel, length = _attend if torch.compiler.is_compiling() else _compiled(), spans.shape[2]
    # Whole blocks, so that few shapes are compiled. The padding sees no key, and no query sees it.
    padding = -length % _BLOCK
    first, stop = F.pad(spans[0], (0, padding), value=length), F.pad(spans[1], (0, padding))
    query, key, value = (F.pad(x, (0, 0, 0, 0, 0, padding)) if padding else x.contiguous() for x in heads)
    output, log_total = kernel(query, key, value, first, stop, scale, cap)
    return output[:, :length], log_total[:, :length]


def forward(heads: Sequence[Tensor], spans: Tensor, *scoring: Any) -> tuple[Tensor, Tensor]:
    """For the inside of an operation."""
    with as_outside(), torch.no_grad():
        return attend([each.detach() for each in heads], spans, *scoring)


def backward(
    grad: Tensor, heads: list[Tensor], output: Tensor, log_total: Tensor, spans: Tensor, *scoring: Any
) -> tuple[Tensor, ...]:
    """Where these keys are only some of those behind `output` and `log_total`."""
    with recording(*heads) as leaves:
        term, log_term = attend(leaves, spans, *scoring)
        with torch.no_grad():
            share = (log_term - log_total).exp()
            grad_log = share * (grad.float() * (term.float() - output)).sum(-1)
            grad_term = (grad * share[..., None]).to(term.dtype)
        return torch.autograd.grad((term, log_term), leaves, (grad_term, grad_log))


@cache
def _compiled() -> Any:
    return torch.compile(_attend, fullgraph=True)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, first: Tensor, stop: Tensor, scale: float | None, cap: float
) -> tuple[Tensor, Tensor]:
    lowest = first.unflatten(1, (-1, _BLOCK)).amin(2) // _BLOCK
    counts = ((stop.unflatten(1, (-1, _BLOCK)).amax(2) + _BLOCK - 1) // _BLOCK - lowest).clamp(min=0)
    blocks = (lowest[..., None] + torch.arange(lowest.shape[1], device=query.device)) % lowest.shape[1]
    mask = BlockMask.from_kv_blocks(
        counts[:, None].int(),
        blocks[:, None].int(),
        BLOCK_SIZE=_BLOCK,
        mask_mod=lambda row, _, at, seen: (first[row, at] <= seen) & (seen < stop[row, at]),
    )
    output, extras = flex_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        lambda score, *_: (score / cap).tanh() * cap,
        mask,
        scale,
        enable_gqa=True,
        return_aux=AuxRequest(lse=True),
    )
    assert extras.lse is not None
    return output.transpose(1, 2), extras.lse.transpose(1, 2)
