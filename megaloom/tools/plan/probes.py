"""Small pieces of a training step, to be timed. Each method returns a function that runs the piece."""

import itertools
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from megaloom.core import comm
from megaloom.core.kernels import cross_entropy
from megaloom.core.kernels.attention import Scoring, attend
from megaloom.core.kernels.matmul import accumulate_weight_gradient, matmul
from megaloom.core.kernels.numerics import wide
from megaloom.models.building import whole_model_plan
from megaloom.models.layer_config import GATED
from megaloom.training.config.checks import DTYPES
from megaloom.training.config.schema import Config
from megaloom.training.step import Trainer

Probe = Callable[[], object]


class Probes:
    def __init__(self, config: Config, device: torch.device) -> None:
        self._config, self._model, self._device = config, config.model, device
        self._shape = config.train.micro_batch, config.data.seq_length
        self._tokens = math.prod(self._shape)
        self._dtype = DTYPES[config.train.precision]

    def matmuls(self) -> Probe:
        """The three GEMMs of each linear layer of a block: forward, dgrad and wgrad."""
        model, hidden = self._model, self._model.hidden_size
        queries, keys = model.num_heads * model.head_size, model.num_kv_heads * model.head_size
        up = model.ffn_size * (2 if model.activation in GATED else 1)
        sizes = (hidden, queries + 2 * keys), (queries, hidden), (hidden, up), (model.ffn_size, hidden)
        operands = [
            (self._random(self._tokens, inputs), self._random(outputs, inputs), self._random(outputs, inputs))
            for inputs, outputs in sizes
        ]
        operands = [(inputs, weight, total.to(wide(self._dtype))) for inputs, weight, total in operands]

        def run() -> None:
            for inputs, weight, total in operands:
                outputs = matmul(inputs, weight.T)
                matmul(outputs, weight)
                accumulate_weight_gradient(total, outputs, inputs)

        return run

    def attention(self) -> Probe:
        model = self._model
        query, key, value = heads = [
            self._random(*self._shape, count, model.head_size).requires_grad_()
            for count in (model.num_heads, model.num_kv_heads, model.num_kv_heads)
        ]
        scoring = Scoring(dropout=model.attention_dropout)
        return lambda: torch.autograd.grad(attend(query, key, value, scoring), heads, query.detach())

    def loss(self) -> Probe:
        vocab = self._model.vocab_size or 1
        logits = self._random(self._tokens, vocab)
        labels = torch.zeros(self._tokens, dtype=torch.int64, device=self._device)

        def run() -> None:
            log_total = cross_entropy.softmax_statistics(logits, labels, 0, fuse=False)[0]
            cross_entropy.to_gradient_(logits, labels, log_total, torch.ones_like(log_total), 0, vocab, False)

        return run

    def passes_and_update(self) -> tuple[Probe, Probe]:
        """One micro-batch through the real blocks, and the optimizer's step. Call them in turn."""
        train = self._config.train.model_copy(update={"preference": None, "distill": None})
        config = self._config.model_copy(update={"train": train})
        trainer = Trainer(config, whole_model_plan(config.model, self._device, self._dtype).state)
        tokens = torch.randint(self._config.model.vocab_size or 1, self._shape)
        batches = itertools.repeat({"tokens": tokens, "labels": tokens})
        return partial(trainer.compute_gradients, 1, batches), trainer.optimizer.step

    def copy(self, size: int) -> Probe:
        source = torch.ones(size, dtype=torch.uint8, device=self._device)
        return partial(torch.zeros_like(source).copy_, source)

    def all_reduce(self, size: int, group: comm.Group) -> Probe:
        values = torch.zeros(size // self._dtype.itemsize, dtype=self._dtype, device=self._device)
        return lambda: comm.all_reduce(values, group).wait()

    def _random(self, *shape: int) -> Tensor:
        return (0.1 * torch.randn(shape, device=self._device)).to(self._dtype)
