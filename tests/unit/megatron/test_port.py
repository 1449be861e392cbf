"""The manual's port of a `pretrain_gpt.py`, against the equations of the script that it replaces."""

import pytest
import torch
from torch.utils.data import default_collate

from megaloom import pretrain
from megaloom.core.checkpoint import open_checkpoint
from megaloom.models import LlamaProvider
from megaloom.training.datasets import open_datasets
from scripts.flag_reference import PAGE
from tests.support.commands import ROOT, read_metrics, write_corpus
from tests.support.oracle import Reference, token_loss
from tests.support.ranks import on_ranks
from tests.unit.megatron.helpers import config_of

PORT = ROOT / "examples/ported_pretrain_gpt.py"
FLAGS = """--position-embedding-type rope --global-batch-size 4 --eval-iters 0 --log-interval 1 --save-interval 1
    --attention-dropout 0 --hidden-dropout 0 --init-method-std 0.3 --train.precision fp64"""


class Original(Reference):
    def mlp(self, x, name):
        return 0.5 * super().mlp(x, name)

    def logits(self, x):
        self.last_logits = super().logits(x)
        return self.last_logits

    def loss(self, batch):
        self.losses(batch)
        mask = batch["loss_mask"].clone()
        mask[:, :4] = 0
        weighted = batch | {"loss_mask": mask * (1 + (batch["labels"] == 0))}
        return token_loss(self.last_logits, weighted)[0] / mask.sum()


def quietly(config):
    pretrain(config, loggers=[])


def test_the_port_computes_the_originals_loss_on_its_samples(tmp_path):
    parts = {"data": f"--data-path {write_corpus(tmp_path / 'corpus')}", "length": "--train-iters 3"}
    own = f"--model.provider {PORT}:PortedProvider --tensor-model-parallel-size 2 --save {tmp_path}/run"
    on_ranks(2, quietly, config_of(f"{FLAGS} {own}", world_size=2, **parts))

    stock = config_of(FLAGS, **parts)
    assert type(stock.model) is LlamaProvider
    original, saved = Original(stock.model), open_checkpoint(tmp_path / "run/checkpoints/step_00000002")
    original.weights.update({name: saved.weights.read(name) for name in original.weights})
    samples = open_datasets(stock).train
    batch = default_collate([samples[index] for index in range(8, 12)])
    assert torch.any(batch["labels"][:, 4:] == 0)
    assert read_metrics(tmp_path / "run")[2]["loss"] == pytest.approx(original.loss(batch).item(), abs=1e-10)


def test_the_manual_shows_the_port_as_it_is():
    assert PORT.read_text().partition("TokenBatch\n\n\n")[2] in PAGE.read_text()
