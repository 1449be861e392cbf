"""The embedding and the output head, each split along the vocabulary."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megaloom.core import comm
from megaloom.core.data_parallel import passes
from megaloom.core.errors import UserError
from megaloom.core.gradient_sink import find_sink, handle_of
from megaloom.core.kernels import cross_entropy
from megaloom.core.kernels.matmul import accumulate_weight_gradient, matmul
from megaloom.core.kernels.numerics import check_indices, wide
from megaloom.core.microbatch import Microbatch
from megaloom.core.sharding import Init, ShardSpec, Slice, spec_of
from megaloom.core.tensor_parallel.context import TensorParallel, declare
from megaloom.core.tensor_parallel.linear import linear

IGNORED_LABEL = -100


class _VocabParallel(nn.Module):
    def __init__(
        self, tp: TensorParallel, vocab_size: int, hidden_size: int, *, init: Init, name: str | None = None
    ) -> None:
        super().__init__()
        share = -(-vocab_size // tp.size)
        self.tp, self.vocab_size = tp, vocab_size
        self.start = min(tp.rank * share, vocab_size)
        self.length = min(share, vocab_size - self.start)
        local_shape = (share + -share % tp.row_multiple, hidden_size)
        mine = (Slice(self.start, 0, self.length),)
        self.weight = declare(ShardSpec((vocab_size, hidden_size), local_shape, 0, mine, name, init=init))


class VocabParallelEmbedding(_VocabParallel):
    """From token ids to the residual stream."""

    def forward(self, tokens: Tensor) -> Tensor:
        check_indices(tokens, self.vocab_size, "token id", "model.vocab_size")
        rows = tokens.flatten().long() - self.start
        elsewhere = (rows < 0) | (rows >= self.length)
        vectors = _Lookup.apply(self.weight, rows.masked_fill(elsewhere, 0), handle_of(self.weight))
        return self.tp.leave(vectors.masked_fill(elsewhere[:, None], 0))


class _Lookup(torch.autograd.Function):
    """An embedding whose backward touches only the rows that were read."""

    @staticmethod
    def forward(ctx, weight: Tensor, rows: Tensor, handle: Tensor | None) -> Tensor:  # type: ignore[no-untyped-def]
        ctx.save_for_backward(rows, handle)
        ctx.shape = weight.shape
        return F.embedding(rows, weight)

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor | None, None, None]:  # type: ignore[no-untyped-def]
        rows, handle = ctx.saved_tensors
        if handle is None:
            return grad.new_zeros(ctx.shape).index_add_(0, rows, grad), None, None
        find_sink(handle).add(lambda total: total.index_add_(0, rows, grad.to(total.dtype)))
        return None, None, None


@dataclass(frozen=True)
class _Targets:
    labels: Tensor
    """Counted from the start of this rank's slice of the vocabulary."""
    weights: Tensor
    smoothing: float
    scale: Tensor


class VocabParallelHead(_VocabParallel):
    """From the residual stream to logits, or straight to a loss. Give it the embedding's name to tie them."""

    fuse = False
    """Whether to compile the elementwise part of the loss."""
    asks_smoothing = False
    """Whether the config has label smoothing for the loss `lm`."""
    _soft_cap: float | None = None

    def __init__(
        self,
        tp: TensorParallel,
        vocab_size: int,
        hidden_size: int,
        *,
        init: Init,
        name: str | None = None,
        bias: bool = False,
    ) -> None:
        super().__init__(tp, vocab_size, hidden_size, init=init, name=name)
        rows = {"shape": (vocab_size,), "local_shape": (len(self.weight),)}
        self.bias = declare(replace(spec_of(self.weight), **rows, name=None, init=0.0)) if bias else None  # type: ignore[arg-type]

    def cap_logits(self, cap: float | None) -> None:
        """From now on they are cap × tanh(logit / cap), in the loss too."""
        self._soft_cap = cap

    def forward(self, residual: Tensor) -> Tensor:
        """Whole logits, [tokens, vocabulary]. They are large, so prefer `add_cross_entropy` in training."""
        local = linear(residual, self.weight, self.tp, before=self.tp.entering)
        local = (local if self.bias is None else local + self.bias)[:, : self.length]
        local = cross_entropy.capped(local, self._soft_cap)
        return self.tp.sum(F.pad(local, (self.start, self.vocab_size - self.start - self.length)))

    def add_cross_entropy(
        self,
        microbatch: Microbatch,
        name: str,
        residual: Tensor,
        labels: Tensor,
        mask: Tensor | None = None,
        smoothing: float = 0.0,
    ) -> None:
        """Add the tokens' summed cross-entropy to a named loss. `mask` weighs each, and -100 drops one.

        Gradients are computed here, a chunk of tokens at a time, so that logits need not be kept. That takes
        the loss's final scale, which is why no tensor comes back for the caller to scale again.
        """
        if passes.in_backward():
            raise UserError("add_cross_entropy can't be recomputed. Call it from the provider's loss().")
        if name == "lm" and self.asks_smoothing and not smoothing:
            raise UserError(
                "model.label_smoothing has no effect, since the provider's loss() doesn't pass it on. Call "
                "add_cross_entropy(..., smoothing=self.label_smoothing)."
            )
        weights = token_weights(labels, mask).flatten().to(wide(residual.dtype))
        labels = labels.flatten().long().masked_fill(weights == 0, 0)
        check_indices(labels, self.vocab_size, "label", "model.vocab_size")
        hidden = self.tp.enter(residual.reshape(-1, residual.shape[-1]))
        if len(hidden) != len(labels):
            raise UserError(f"The head got {len(hidden)} tokens but {len(labels)} labels.")

        targets = _Targets(labels - self.start, weights, smoothing, microbatch.scale(name))
        inputs = (hidden, self.weight, self.bias)
        if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs):
            root, total = _FusedLoss.apply(*inputs, self, targets)
            microbatch.scaled.append(root)
        else:
            total = self._loss(hidden, targets)
        microbatch.add_loss(name, total)

    def _loss(
        self,
        hidden: Tensor,
        targets: _Targets,
        grad_hidden: Tensor | None = None,
        grad_weight: Tensor | None = None,
        grad_bias: Tensor | None = None,
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float64)
        chunk = cross_entropy.rows_per_chunk(len(hidden), len(self.weight), hidden)
        for rows in (slice(start, start + chunk) for start in range(0, len(hidden), chunk)):
            labels, weights, smoothing = targets.labels[rows], targets.weights[rows], targets.smoothing
            padded = matmul(hidden[rows], self.weight.T)
            logits = (padded if self.bias is None else padded.add_(self.bias))[:, : self.length]

            local = cross_entropy.softmax_statistics(logits, labels, smoothing, self.fuse, self._soft_cap)
            by_rank = local.new_empty(self.tp.size, *local.shape)
            comm.all_gather(by_rank, local, self.tp.group).wait()
            log_total, (picked, summed) = by_rank[:, 0].logsumexp(0), by_rank[:, 1:].sum(0)
            losses = log_total - (1 - smoothing) * picked - smoothing / self.vocab_size * summed
            total += torch.where(weights != 0, losses * weights, 0).sum(dtype=torch.float64)

            if grad_hidden is not None:
                how = (smoothing, self.vocab_size, self.fuse, self._soft_cap)
                cross_entropy.to_gradient_(logits, labels, log_total, weights * targets.scale, *how)
                padded[:, self.length :] = 0
                grad_hidden[rows] = matmul(padded, self.weight)
            if grad_weight is not None:
                accumulate_weight_gradient(grad_weight, padded, hidden[rows])
            if grad_bias is not None:
                grad_bias += padded.sum(0, dtype=grad_bias.dtype)
            del padded, logits  # Or two chunks would be alive during the next multiply.
        return total


def token_weights(labels: Tensor, mask: Tensor | None) -> Tensor:
    """How much each token counts in a loss."""
    counted = labels != IGNORED_LABEL
    return counted if mask is None else mask.reshape(labels.shape) * counted


class _FusedLoss(torch.autograd.Function):
    """Computes gradients in the forward pass and hands them over in the backward pass."""

    @staticmethod
    def forward(  # type: ignore[no-untyped-def]
        ctx, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: VocabParallelHead, targets: _Targets
    ) -> tuple[Tensor, Tensor]:
        grad_hidden = torch.empty_like(hidden)
        (for_weight, grad_weight), (for_bias, grad_bias) = _accumulator(weight), _accumulator(bias)
        total = head._loss(hidden, targets, grad_hidden, for_weight, for_bias)
        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias)
        ctx.mark_non_differentiable(total)
        return total * targets.scale, total

    @staticmethod
    def backward(ctx, *_: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[no-untyped-def]
        return *ctx.saved_tensors, None, None


def _accumulator(parameter: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Where to add a parameter's gradient and, unless that is its bucket, the same again for autograd."""
    if parameter is None or not parameter.requires_grad:
        return None, None
    if (handle := handle_of(parameter)) is not None:
        return find_sink(handle).open_in_forward(), None
    gradient = torch.zeros_like(parameter, dtype=wide(parameter.dtype))
    return gradient, gradient
