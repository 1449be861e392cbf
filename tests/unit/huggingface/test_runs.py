"""Runs that start from saved models, and the demo's sample."""

import pytest
import torch

from megaloom import Config, pretrain
from megaloom.models import MLP, LlamaProvider
from megaloom.tools.demo_sample import demo_sample
from megaloom.tools.predictor import load_predictor
from megaloom.training.saved_models import open_saved_model
from tests.support.commands import read_metrics, write_corpus
from tests.support.ranks import on_ranks
from tests.unit.huggingface.helpers import assert_same_bits, config_from, megaloom, tensors_in, trained_run


def test_a_run_starts_from_another_runs_weights_under_another_layout(tmp_path, capsys):
    first = trained_run(tmp_path, None, 2, parallel={"tp": 2}, model={"dropout": 0.1})
    sections = {"data": {"paths": [str(tmp_path / "corpus")]}, "optimizer": {"lr": 0}, "train": {"steps": 2}}
    config = config_from(first, run_dir=tmp_path / "second", seed=5, parallel={"pp": 2}, **sections)
    on_ranks(2, pretrain, config)

    assert config.model.hidden_dropout == 0
    assert [row["step"] for row in read_metrics(config.run_dir)] == [1, 2]
    for run in (first, config.run_dir):
        megaloom(capsys, "export", run, tmp_path / f"{run.name}-out")
    assert_same_bits(tensors_in(tmp_path / "second-out"), tensors_in(tmp_path / "run-out"))


def test_a_resume_does_not_go_back_to_the_initial_weights_nor_need_them(copy_of, tmp_path):
    folder, data = copy_of("llama"), {"paths": [str(write_corpus(tmp_path / "corpus"))]}
    for name, stop in (("unbroken", None), ("resumed", 2)):
        train = {"steps": 4, "stop_at_step": stop}
        on_ranks(1, pretrain, config_from(folder, run_dir=tmp_path / name, data=data, train=train))
    folder.rename(tmp_path / "gone")
    flags = ["--train.stop_at_step", "null", "--data.tokenizer", str(tmp_path / "resumed" / "tokenizer")]
    on_ranks(1, pretrain, Config.load(tmp_path / "resumed" / "config.yaml", flags))

    unbroken, resumed = ([row["loss"] for row in read_metrics(tmp_path / n)] for n in ("unbroken", "resumed"))
    assert resumed == unbroken and len(resumed) == 4


class CountingMLP(MLP):
    def __init__(self, layer):
        super().__init__(layer)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, hidden, microbatch):
        self.calls += self.training
        return super().forward(hidden, microbatch)


class Counting(LlamaProvider):
    def build_mlp(self, layer):
        return CountingMLP(layer)


def test_a_runs_buffers_come_with_its_weights(tmp_path):
    saved = open_saved_model(str(trained_run(tmp_path, Counting())), Counting)
    assert load_predictor(saved, torch.device("cpu"), torch.float32).stages[0].layers["3"].mlp.calls == 4


def test_an_encoder_ends_the_demo_with_no_sample(tmp_path):
    model = {"provider": "bert", "num_layers": 1, "vocab_size": None}
    run = trained_run(tmp_path, model=model, data={"tokenizer": "bytes"})
    assert demo_sample(Config.load(run / "config.yaml")) is None


@pytest.mark.parametrize("stop", [1, None])
def test_the_demo_ends_with_a_sample_unless_it_only_paused(tmp_path, capsys, stop):
    flags = f"--run_dir {tmp_path / 'demo'} --data.paths {write_corpus(tmp_path / 'corpus')} --train.steps 2 "
    flags += "--data.tokenizer bytes --data.seq_length 8 --train.eval_interval null --model.hidden_size 16 "
    output = megaloom(capsys, "train", "--nproc", 2, *flags.split(), "--train.stop_at_step", stop or "null")
    if stop:
        assert "sample" not in output.replace(str(tmp_path), "")
    else:
        again = megaloom(capsys, "generate", tmp_path / "demo", "--prompt=def", "--top-p=0.9", "--seed=1234")
        assert output.endswith(f"\n\n{again}") and len(again) > len("def\n")
