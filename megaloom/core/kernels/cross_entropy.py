"""The elementwise halves of cross-entropy, over a slice of the vocabulary, with no fp32 copy of the logits."""

from functools import cache, partial

import torch
from torch import Tensor

from megaloom.core.kernels import tracing
from megaloom.core.kernels.numerics import wide

# Eager code makes wide temporaries, so it takes a few rows at a time: on a CPU, what fits the cache.
_EAGER_ON_CPU, _EAGER_ON_GPU = 2**17, 2**25
_CHUNK_ON_CPU, _CHUNK_ON_GPU = 2**24, 2**28
fused = cache(partial(torch.compile, fullgraph=True))


def rows_per_chunk(tokens: int, width: int, like: Tensor) -> int:
    """How many rows of logits to hold at once: at most half the bytes of all rows in fp32."""
    elements = _CHUNK_ON_CPU if tracing.on_cpu(like) else _CHUNK_ON_GPU
    chunks = max(-(-tokens * width // elements), like.element_size() // 2, 1)
    return max(-(-tokens // chunks), 1)


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """With a soft cap, they are in at least fp32."""
    return logits if cap is None else (logits.to(wide(logits.dtype)) / cap).tanh() * cap


def softmax_statistics(
    logits: Tensor, labels: Tensor, smoothing: float, fuse: bool, cap: float | None = None
) -> Tensor:
    """Per row: the log-sum-exp, the label's logit (0 if it is outside this slice), and the logits' sum."""
    if logits.shape[1] == 0:
        nothing = logits.new_zeros(len(logits), dtype=wide(logits.dtype))
        return torch.stack([nothing - torch.inf, nothing, nothing])
    if fuse:
        return fused(_statistics)(logits, labels, smoothing > 0, cap)
    by_block = [_statistics(logits[rows], labels[rows], smoothing > 0, cap) for rows in blocks(logits)]
    return torch.cat(by_block, dim=1)


def to_gradient_(
    logits: Tensor,
    labels: Tensor,
    log_total: Tensor,
    weights: Tensor,
    smoothing: float,
    vocab: int,
    fuse: bool,
    cap: float | None = None,
) -> None:
    """Overwrite `logits` with the gradient of the losses, each row's times its weight."""
    if fuse and logits.numel():
        fused(_to_gradient_)(logits, labels, log_total, weights, smoothing, vocab, cap)
        return
    for rows in blocks(logits):
        _to_gradient_(logits[rows], labels[rows], log_total[rows], weights[rows], smoothing, vocab, cap)


def _statistics(logits: Tensor, labels: Tensor, need_sum: bool, cap: float | None) -> Tensor:
    logits = capped(logits, cap)
    values = logits.to(wide(logits.dtype))
    inside, columns = _locate(labels, logits)
    picked = torch.where(inside, logits.gather(1, columns).to(values.dtype), 0)[:, 0]
    return torch.stack([values.logsumexp(1), picked, values.sum(1) if need_sum else torch.zeros_like(picked)])


def _to_gradient_(
    logits: Tensor,
    labels: Tensor,
    log_total: Tensor,
    weights: Tensor,
    smoothing: float,
    vocab: int,
    cap: float | None,
) -> None:
    if logits.numel() == 0:
        return
    values = capped(logits, cap)
    gradient = (values - log_total[:, None]).exp_()
    if smoothing:
        gradient -= smoothing / vocab
    if torch.compiler.is_compiling():
        # A comparison fuses into the same loop, where a scatter would need the rows in memory.
        is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
        gradient = torch.where(is_label, gradient - (1 - smoothing), gradient)
    else:
        inside, columns = _locate(labels, logits)
        gradient.scatter_add_(1, columns, inside.to(gradient.dtype) * (smoothing - 1))
    if cap is not None:
        gradient *= 1 - (values / cap).square()
    logits.copy_(gradient.mul_(weights[:, None]))


def _locate(labels: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    columns = labels.clamp(0, logits.shape[1] - 1)
    return (columns == labels)[:, None], columns[:, None]


def blocks(logits: Tensor) -> list[slice]:
    rows = max((_EAGER_ON_CPU if tracing.on_cpu(logits) else _EAGER_ON_GPU) // max(logits.shape[1], 1), 1)
    return [slice(start, start + rows) for start in range(0, len(logits), rows)]
