"""Knowledge distillation (Hinton et al. 2015, arXiv:1503.02531). A provider can have these four methods too."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megaloom.core.batch import batch_field, required_field
from megaloom.core.tensor_parallel.vocabulary import token_weights
from megaloom.models import ModelProvider, TokenBatch
from megaloom.training.config.losses import DistillConfig


@dataclass(frozen=True)
class Distillation:
    provider: ModelProvider
    section: DistillConfig

    def frozen_model(self) -> str:
        return self.section.teacher

    def loss_weights(self) -> dict[str, float]:
        weights, share = self.provider.loss_weights(), self.section.weight
        # The divergence's gradient falls with the temperature's square.
        return weights | {"lm": (1 - share) * weights["lm"], "kl": share * self.section.temperature**2}

    def loss_counts(self, batch: Any) -> dict[str, Tensor | float]:
        counts = self.provider.loss_counts(batch)
        return counts | {"kl": counts["lm"]}

    def loss(self, hidden: Tensor, head: Any, microbatch: TokenBatch) -> None:
        # With no weight, the cross-entropy is only logged.
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.section.weight < 1):
            self.provider.loss(hidden, head, microbatch)
        batch = microbatch.batch
        mask = token_weights(required_field(batch, "labels"), batch_field(batch, "loss_mask"))
        head.add_divergence(microbatch, "kl", hidden, microbatch.frozen, mask, self.section.temperature)
