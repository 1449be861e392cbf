"""The manual's port of a `pretrain_gpt.py`, against the equations of the script that it replaces."""

import pytest
import torch
from torch.utils.data import default_collate

from megaloom import UserError, pretrain
from megaloom.core.checkpoint import open_checkpoint
from megaloom.data.loader import TrainLoader
from megaloom.models import LlamaProvider
from megaloom.training.datasets import open_datasets
from megaloom.training.megatron.checkpoint import MegatronCheckpoint
from scripts.flag_reference import PAGE
from tests.support.commands import ROOT, read_metrics, write_corpus
from tests.support.oracle import Reference, token_loss
from tests.support.ranks import on_ranks
from tests.unit.megatron.helpers import config_of
from tests.unit.megatron.unbroken import curve

PORT = ROOT / "examples/ported_pretrain_gpt.py"
PROVIDER = f"--model.provider {PORT}:PortedProvider"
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


def launch(flags, parts):
    """A provider from a file is loaded by each rank."""
    pretrain(config_of(flags, world_size=2, **parts), loggers=[])


def original_loss(stock, saved):
    """Of the step after the checkpoint, which reads 4 samples."""
    original, samples = Original(stock.model), open_datasets(stock).train
    original.weights.update({name: saved.weights.read(name).double() for name in original.weights})
    batch = default_collate([samples[4 * saved.step + index] for index in range(4)])
    assert torch.any(batch["labels"][:, 4:] == 0)
    return original.loss(batch).item()


def test_the_port_computes_the_originals_loss_on_its_samples(tmp_path):
    parts = {"data": f"--data-path {write_corpus(tmp_path / 'corpus')}", "length": "--train-iters 3"}
    on_ranks(2, launch, f"{FLAGS} {PROVIDER} --tensor-model-parallel-size 2 --save {tmp_path}/run", parts)
    stock, saved = config_of(FLAGS, **parts), open_checkpoint(tmp_path / "run/checkpoints/step_00000002")
    assert type(stock.model) is LlamaProvider
    assert read_metrics(tmp_path / "run")[2]["loss"] == pytest.approx(original_loss(stock, saved), abs=1e-10)


def test_the_port_takes_a_run_over_and_resumes_it(unbroken, tmp_path):
    (run := unbroken("rope")).write(theirs := tmp_path / "theirs")
    flags = f"{run.flags} {PROVIDER} --load {theirs} --save {theirs} --save-interval 9 --exit-interval 4"
    for _ in range(2):
        on_ranks(2, launch, flags, {"data": f"--data-path {run.corpus}"})
    rows = curve(tmp_path / "theirs-megaloom")
    assert list(rows) == [4, 5, 6]
    assert rows[4][0] == pytest.approx(original_loss(run.config(""), run.saved), rel=1e-5)


def test_a_data_set_that_we_would_shuffle_cannot_go_on_where_megatron_stopped(unbroken, tmp_path):
    position = MegatronCheckpoint(unbroken("gpt").write(tmp_path)).extras["data"]
    with pytest.raises(UserError, match="neither __len__ nor __iter__"):
        TrainLoader(range(99), dp_rank=0, dp_size=1, micro_batch_size=1, global_batch_size=1, state=position)


def test_the_manual_shows_the_port_as_it_is():
    assert PORT.read_text().partition("TokenBatch\n\n\n")[2] in PAGE.read_text()
