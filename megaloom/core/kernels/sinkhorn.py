"""Sinkhorn routing (Clark et al. 2022, arXiv:2202.01169): scores rescaled until every expert has an equal share."""

import torch
from torch import Tensor

_TOLERANCE, _EPS = 1e-4, 1e-8  # Megatron's.
_MOST_ITERATIONS = 1000  # Rounding can keep large factors from ever settling that closely.


# An operation of its own, since the values decide when it ends. Each iteration waits for the device.
@torch.library.custom_op("megaloom::sinkhorn", mutates_args=())
def sinkhorn(logits: Tensor) -> Tensor:
    """From [tokens, experts] to the same. Only the order within a row has a meaning."""
    odds, (tokens, experts) = logits.exp(), logits.shape
    by_expert = odds.new_ones(experts)
    for _ in range(_MOST_ITERATIONS):
        by_token = 1 / tokens / ((odds * by_expert).sum(1, keepdim=True) + _EPS)
        before, by_expert = by_expert, 1 / experts / ((odds * by_token).sum(0) + _EPS)
        if not (before - by_expert).abs().mean() > _TOLERANCE:
            break
    return (odds * by_expert).contiguous()


@sinkhorn.register_fake
def _(logits: Tensor) -> Tensor:
    return logits.new_empty(logits.shape)
