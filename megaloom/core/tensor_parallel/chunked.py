"""Functions of each token's logits, and their gradients, a chunk of tokens at a time. No rank holds all logits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from megaloom.core import comm
from megaloom.core.gradient_sink import GradientSink, find_sink, handle_of
from megaloom.core.kernels import cross_entropy, divergence
from megaloom.core.kernels.matmul import accumulate_weight_gradient, matmul
from megaloom.core.kernels.numerics import wide


class Projection(NamedTuple):
    """This rank's rows of an output head."""

    weight: Tensor
    bias: Tensor | None
    start: int
    length: int
    """The weight's further rows are padding."""
    vocab_size: int
    group: comm.Group
    soft_cap: float | None
    fuse: bool

    def chunks(self, hidden: Tensor) -> Iterator[slice]:
        size = cross_entropy.rows_per_chunk(len(hidden), len(self.weight), hidden)
        return (slice(start, start + size) for start in range(0, len(hidden), size))

    def padded_logits(self, hidden: Tensor) -> Tensor:
        """Before the soft cap."""
        logits = matmul(hidden, self.weight.T)
        return logits if self.bias is None else logits.add_(self.bias)

    def by_rank(self, local: Tensor) -> Tensor:
        gathered = local.new_empty(self.group.size, *local.shape)
        comm.all_gather(gathered, local, self.group).wait()
        return gathered


class Term(Protocol):
    def measure(self, head: Projection, logits: Tensor, rows: slice) -> tuple[Tensor, Any]:
        """Each row's value, which is the same on all ranks, and what its gradient needs."""

    def to_gradient_(self, head: Projection, logits: Tensor, rows: slice, kept: Any, weights: Tensor) -> None:
        """Overwrite the logits with the gradient of the values, each times its weight."""


@dataclass(frozen=True)
class CrossEntropy:
    labels: Tensor
    """Counted from the start of this rank's slice of the vocabulary."""
    smoothing: float = 0.0

    def measure(self, head: Projection, logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        smoothing = self.smoothing
        local = cross_entropy.softmax_statistics(
            logits, self.labels[rows], smoothing, head.fuse, head.soft_cap
        )
        by_rank = head.by_rank(local)
        log_total, (picked, summed) = by_rank[:, 0].logsumexp(0), by_rank[:, 1:].sum(0)
        return log_total - (1 - smoothing) * picked - smoothing / head.vocab_size * summed, log_total

    def to_gradient_(self, head: Projection, logits: Tensor, rows: slice, kept: Any, weights: Tensor) -> None:
        how = self.smoothing, head.vocab_size, head.fuse, head.soft_cap
        cross_entropy.to_gradient_(logits, self.labels[rows], kept, weights, *how)


@dataclass(frozen=True)
class Divergence:
    teacher: Callable[[slice], Tensor]
    """Its logits for some rows, in this rank's slice of the vocabulary."""
    teacher_cap: float | None
    temperature: float

    def measure(self, head: Projection, logits: Tensor, rows: slice) -> tuple[Tensor, Any]:
        teacher, caps = self.teacher(rows), (head.soft_cap, self.teacher_cap)
        by_rank = head.by_rank(divergence.statistics(logits, teacher, self.temperature, caps, head.fuse))
        log_totals = by_rank[:, :2].logsumexp(0)
        shares = (by_rank[:, 1] - log_totals[1]).exp()
        return (shares * by_rank[:, 2]).sum(0) + log_totals[0] - log_totals[1], (teacher, log_totals)

    def to_gradient_(self, head: Projection, logits: Tensor, rows: slice, kept: Any, weights: Tensor) -> None:
        caps = head.soft_cap, self.teacher_cap
        divergence.to_gradient_(logits, kept[0], kept[1], weights, self.temperature, caps, head.fuse)


class _Gradients:
    """Collects those of the hidden states and the head's parameters from chunks of the logits' gradient."""

    def __init__(self, head: Projection, hidden: Tensor, opened: Callable[[GradientSink], Tensor]) -> None:
        self._head, self._hidden, self._of_hidden = head, hidden, torch.empty_like(hidden)
        (self._of_weight, weight), (self._of_bias, bias) = (
            _accumulator(parameter, opened) for parameter in (head.weight, head.bias)
        )
        self.for_autograd = self._of_hidden, weight, bias

    def add(self, rows: slice, padded: Tensor) -> None:
        padded[:, self._head.length :] = 0
        self._of_hidden[rows] = matmul(padded, self._head.weight)
        if self._of_weight is not None:
            accumulate_weight_gradient(self._of_weight, padded, self._hidden[rows])
        if self._of_bias is not None:
            self._of_bias += padded.sum(0, dtype=self._of_bias.dtype)


def _accumulator(
    parameter: Tensor | None, opened: Callable[[GradientSink], Tensor]
) -> tuple[Tensor | None, Tensor | None]:
    """Where to add a parameter's gradient and, unless that is its bucket, the same again for autograd."""
    if parameter is None or not parameter.requires_grad:
        return None, None
    if (handle := handle_of(parameter)) is not None:
        return opened(find_sink(handle)), None
    gradient = torch.zeros_like(parameter, dtype=wide(parameter.dtype))
    return gradient, gradient


def weighted_sum(
    head: Projection, hidden: Tensor, term: Term, weights: Tensor, scale: Tensor
) -> tuple[Tensor | None, Tensor]:
    """A root for the backward pass, which includes the `scale`, and the sum without a gradient."""
    inputs = hidden, head.weight, head.bias
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs):
        return _WeightedSum.apply(*inputs, head, term, weights, scale)
    return None, _sum(head, hidden, term, weights, scale)


def _sum(
    head: Projection,
    hidden: Tensor,
    term: Term,
    weights: Tensor,
    scale: Tensor,
    gradients: _Gradients | None = None,
) -> Tensor:
    total = hidden.new_zeros((), dtype=torch.float64)
    for rows in head.chunks(hidden):
        padded = head.padded_logits(hidden[rows])
        values, kept = term.measure(head, padded[:, : head.length], rows)
        total += torch.where(weights[rows] != 0, values * weights[rows], 0).sum(dtype=torch.float64)
        if gradients is not None:
            term.to_gradient_(head, padded[:, : head.length], rows, kept, weights[rows] * scale)
            gradients.add(rows, padded)
        del padded, kept  # Or two chunks would be alive during the next multiply.
    return total


class _WeightedSum(torch.autograd.Function):
    """Computes gradients in the forward pass and hands them over in the backward pass."""

    @staticmethod
    def forward(  # type: ignore[no-untyped-def]
        ctx,
        hidden: Tensor,
        _: Tensor,
        __: Tensor | None,
        head: Projection,
        term: Term,
        weights: Tensor,
        scale: Tensor,
    ) -> tuple[Tensor, Tensor]:
        gradients = _Gradients(head, hidden, lambda sink: sink.open_in_forward())
        total = _sum(head, hidden, term, weights, scale, gradients)
        ctx.save_for_backward(*gradients.for_autograd)
        ctx.mark_non_differentiable(total)
        return total * scale, total

    @staticmethod
    def backward(ctx, *_: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[no-untyped-def]
        return *ctx.saved_tensors, None, None, None, None


def each_token(head: Projection, hidden: Tensor, term: CrossEntropy) -> Tensor:
    """For a loss that is no weighted sum. Its gradient isn't known yet, so backward computes the logits again."""
    return _EachToken.apply(hidden, head.weight, head.bias, head, term)


class _EachToken(torch.autograd.Function):
    @staticmethod
    def forward(  # type: ignore[no-untyped-def]
        ctx, hidden: Tensor, weight: Tensor, _: Tensor | None, head: Projection, term: CrossEntropy
    ) -> Tensor:
        values, log_totals = (hidden.new_empty(len(hidden), dtype=wide(hidden.dtype)) for _ in range(2))
        for rows in head.chunks(hidden):
            logits = head.padded_logits(hidden[rows])[:, : head.length]
            values[rows], log_totals[rows] = term.measure(head, logits, rows)
            del logits
        ctx.save_for_backward(
            hidden, log_totals, weight
        )  # Autograd then checks that the weight is still there.
        ctx.head, ctx.term = head, term
        return values

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[no-untyped-def]
        (hidden, log_totals, _), head = ctx.saved_tensors, ctx.head
        # A split backward pass can't put the weight's gradient off, since every chunk would have to be kept.
        gradients = _Gradients(head, hidden, lambda sink: sink.open_in_backward())
        for rows in head.chunks(hidden):
            padded = head.padded_logits(hidden[rows])
            ctx.term.to_gradient_(head, padded[:, : head.length], rows, log_totals[rows], grad[rows])
            gradients.add(rows, padded)
            del padded
        return *gradients.for_autograd, None, None


@torch.no_grad()
def with_likeliest(head: Projection, hidden: Tensor, term: CrossEntropy) -> tuple[Tensor, Tensor]:
    """Each token's value, and the id with the largest logit. Of equal ones it is the first."""
    values, likeliest = [], []
    for rows in head.chunks(hidden):
        logits = head.padded_logits(hidden[rows])[:, : head.length]
        values.append(term.measure(head, logits, rows)[0])
        local = logits.new_full((2, len(logits)), -torch.inf, dtype=torch.float64)
        if head.length:
            local[0], local[1] = logits.max(1)
        local[1] += head.start
        by_rank = head.by_rank(local)
        likeliest.append(by_rank[:, 1].gather(0, by_rank[:, 0].argmax(0)[None])[0].long())
        del logits
    return torch.cat(values), torch.cat(likeliest)
