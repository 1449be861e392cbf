"""In the place of our head, for a model whose logits take more than a linear layer. Every rank has all of them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megaloom.core.kernels.numerics import wide
from megaloom.core.microbatch import Microbatch, Output
from megaloom.core.tensor_parallel.vocabulary import token_weights


class WholeLogits:
    """Its methods are those of `VocabParallelHead`."""

    def __call__(self, logits: Tensor) -> Tensor:
        return logits

    def add_cross_entropy(
        self,
        microbatch: Microbatch,
        name: str,
        logits: Tensor,
        labels: Tensor,
        mask: Tensor | None = None,
        smoothing: float = 0.0,
    ) -> None:
        microbatch.add_loss(name, _cross_entropies(logits, labels, mask, smoothing).sum())

    def add_divergence(
        self,
        microbatch: Microbatch,
        name: str,
        logits: Tensor,
        teacher: Output,
        mask: Tensor,
        temperature: float = 1.0,
    ) -> None:
        both = logits, teacher.head(teacher.hidden).detach()
        ours, theirs = ((each.to(wide(each.dtype)) / temperature).log_softmax(1) for each in both)
        divergences = torch.where(theirs == -torch.inf, 0, theirs.exp() * (theirs - ours)).sum(1)
        microbatch.add_loss(name, torch.where(mask.flatten() != 0, divergences * mask.flatten(), 0).sum())

    def log_probs(self, logits: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        return -_cross_entropies(logits, labels, mask).view(labels.shape)

    def _scores(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return self.log_probs(logits, labels), logits.argmax(1).view(labels.shape)

    def _logits_beside(self, student: Any, logits: Tensor) -> tuple[Callable[[slice], Tensor], float | None]:
        return lambda rows: logits.detach()[rows, student.start : student.start + student.length], None


def _cross_entropies(logits: Tensor, labels: Tensor, mask: Tensor | None, smoothing: float = 0.0) -> Tensor:
    weights, logits = token_weights(labels, mask).flatten(), logits.to(wide(logits.dtype))
    labels = labels.flatten().long().masked_fill(weights == 0, 0)
    losses = F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
    return torch.where(weights != 0, losses * weights, 0)
