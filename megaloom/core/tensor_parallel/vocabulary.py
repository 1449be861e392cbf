"""The embedding and the output head, each split along the vocabulary."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megaloom.core.data_parallel import passes
from megaloom.core.errors import UserError
from megaloom.core.gradient_sink import find_sink, handle_of
from megaloom.core.kernels import cross_entropy
from megaloom.core.kernels.numerics import check_indices, wide
from megaloom.core.microbatch import Microbatch, Output
from megaloom.core.sharding import Init, ShardSpec, Slice, spec_of
from megaloom.core.tensor_parallel import chunked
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
        if name == "lm" and self.asks_smoothing and not smoothing:
            raise UserError(
                "model.label_smoothing has no effect, since the provider's loss() doesn't pass it on. Call "
                "add_cross_entropy(..., smoothing=self.label_smoothing)."
            )
        weights = token_weights(labels, mask).flatten()
        term = self._cross_entropy(labels, weights, smoothing)
        self._add(microbatch, name, self._entered(residual, weights), term, weights)

    def add_divergence(
        self,
        microbatch: Microbatch,
        name: str,
        residual: Tensor,
        teacher: Output,
        mask: Tensor,
        temperature: float = 1.0,
    ) -> None:
        """Like `add_cross_entropy`, for KL(teacher ‖ this model) once both logits are divided by `temperature`."""
        weights = mask.flatten()
        logits, cap = teacher.head._logits_beside(self, teacher.hidden)
        term = chunked.Divergence(logits, cap, temperature)
        self._add(microbatch, name, self._entered(residual, weights), term, weights)

    def log_probs(self, residual: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        """Each label's log-probability times its `mask`, in at least fp32, and 0 for a label of -100.

        It has the labels' shape and a gradient, and is the same on all tensor-parallel ranks. No logits are kept.
        """
        weights = token_weights(labels, mask).flatten()
        term = self._cross_entropy(labels, weights)
        losses = chunked.each_token(self._projection, self._entered(residual, weights), term)
        return torch.where(weights != 0, -losses * weights, 0).view(labels.shape)

    def _scores(self, residual: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Without a gradient: `log_probs`, and the likeliest tokens."""
        weights = token_weights(labels, None).flatten()
        term = self._cross_entropy(labels, weights)
        losses, likeliest = chunked.with_likeliest(self._projection, self._entered(residual, weights), term)
        return (-losses * weights).view(labels.shape), likeliest.view(labels.shape)

    def _logits_beside(
        self, student: Any, residual: Tensor
    ) -> tuple[Callable[[slice], Tensor], float | None]:
        """As a teacher: how to get some rows' logits in the student's slice of the vocabulary, and their cap."""
        head, hidden = self._projection, self.tp.enter(residual.detach().reshape(-1, residual.shape[-1]))
        return lambda rows: head.padded_logits(hidden[rows])[:, : head.length], self._soft_cap

    @property
    def _projection(self) -> chunked.Projection:
        share = self.start, self.length, self.vocab_size, self.tp.group
        return chunked.Projection(self.weight, self.bias, *share, self._soft_cap, self.fuse)

    def _cross_entropy(self, labels: Tensor, weights: Tensor, smoothing: float = 0.0) -> chunked.CrossEntropy:
        labels = labels.flatten().long().masked_fill(weights == 0, 0)
        check_indices(labels, self.vocab_size, "label", "model.vocab_size")
        return chunked.CrossEntropy(labels - self.start, smoothing)

    def _entered(self, residual: Tensor, weights: Tensor) -> Tensor:
        hidden = self.tp.enter(residual.reshape(-1, residual.shape[-1]))
        if len(hidden) != len(weights):
            raise UserError(f"The head got {len(hidden)} tokens but {len(weights)} labels.")
        return hidden

    def _add(
        self, microbatch: Microbatch, name: str, hidden: Tensor, term: chunked.Term, weights: Tensor
    ) -> None:
        if passes.in_backward():
            raise UserError(
                "add_cross_entropy can't be recomputed, nor can add_divergence. Call it from the provider's loss()."
            )
        weights, scale = weights.to(wide(hidden.dtype)), microbatch.scale(name)
        root, total = chunked.weighted_sum(self._projection, hidden, term, weights, scale)
        if root is not None:
            microbatch.scaled.append(root)
        microbatch.add_loss(name, total)


def token_weights(labels: Tensor, mask: Tensor | None) -> Tensor:
    """How much each token counts in a loss."""
    counted = labels != IGNORED_LABEL
    return counted if mask is None else mask.reshape(labels.shape) * counted
