"""The port of a team's own `pretrain_gpt.py`. docs/migrating.md has the original, and the command."""

from typing import Any

import torch
from torch import Tensor, nn

from megaloom.core.tensor_parallel import VocabParallelHead
from megaloom.data import DataRequest, Datasets
from megaloom.models import MLP, Layer, LlamaProvider, TokenBatch


class DampedMLP(MLP):
    def forward(self, hidden: Tensor, microbatch: TokenBatch) -> Tensor:
        return 0.5 * super().forward(hidden, microbatch)


class WithoutOpenings(torch.utils.data.Dataset[Any]):
    """It has no length, so it is read in the order of the samples that it wraps."""

    def __init__(self, samples: Any, opening: int) -> None:
        self.samples, self.opening = samples, opening

    def __getitem__(self, index: int) -> Any:
        sample = self.samples[index]
        is_counted = torch.arange(len(sample["labels"])) >= self.opening
        return sample | {"loss_mask": sample["loss_mask"] * is_counted}


class PortedProvider(LlamaProvider):
    opening_tokens: int = 4
    end_weight: float = 2.0

    def build_mlp(self, layer: Layer) -> nn.Module:
        return DampedMLP(layer)

    def build_datasets(self, request: DataRequest) -> Datasets:
        sets = request.build()
        return Datasets(WithoutOpenings(sets.train, self.opening_tokens), valid=sets.valid, test=sets.test)

    def loss(self, hidden: Tensor, head: VocabParallelHead, microbatch: TokenBatch) -> None:
        labels, mask = microbatch.batch["labels"], microbatch.batch["loss_mask"]
        weights = mask * torch.where(labels == 0, self.end_weight, 1)
        head.add_cross_entropy(microbatch, "lm", hidden, labels, weights, self.label_smoothing)
