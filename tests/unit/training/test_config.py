import re
from pathlib import Path

import pytest

from examples.gated_attention import GatedProvider
from megaloom import Config, pretrain
from megaloom.cli import main
from megaloom.models.families.registry import BUILT_IN
from megaloom.training.config.checks import with_model_sizes
from megaloom.training.config.optimizer import OptimizerConfig
from megaloom.training.config.train import TrainConfig
from tests.support.commands import ROOT, read_metrics, write_config


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.num_layer 2", r"model\.num_layer is not a config key\. Did you mean model\.num_layers\?"),
        ("--train.lr 0.1", r"train\.lr is not a config key\. .*optimizer\.lr\b"),
        ("--paralel.tp 2", r"paralel is not a config key\. Did you mean parallel\?"),
        ("--steps 2", r"steps is not a config key\. .*train\.steps\b"),
        ("--train.steps many", r"train\.steps=many: it should be a valid integer\."),
        ("--train.steps", r"train\.steps=true: it should be a valid integer"),
        ("--train.precision fp4", r"train\.precision=fp4: it should be 'auto', 'bf16'"),
        ("--optimizer.lr nan", r"optimizer\.lr=nan"),
        ("--model.hidden_size 0", r"model\.hidden_size=0"),
        ("--model.provider lama", r"Did you mean llama\?"),
        ("--model.provider nowhere:Thing", "there is no module nowhere"),
        ("--model.num_kv_heads 3", r"model\.num_kv_heads=3 does not divide model\.num_heads=4"),
        (
            "--parallel.tp 3 --nproc 3",
            r"parallel\.tp=3 does not divide model\.num_heads=4\. Use tp 1, 2 or 4\.",
        ),
        ("--parallel.tp 2 --parallel.pp 2 --nproc 2", r"needs a multiple of 4 processes, but this job has 2"),
        ("--nproc 3", r"train\.global_batch_size=8 is not a multiple of .* × 3"),
        ("--parallel.pp 2 --parallel.layers_per_stage 1 2 --nproc 2", "adds up to 3"),
        ("--parallel.schedule interleaved", "needs parallel.vpp"),
        ("--optimizer.momentum 0.9", "no effect with optimizer.name=adamw"),
        ("--checkpoint.save false --checkpoint.keep 5", "checkpoint.keep has no effect"),
        ("--data.paths [a", "not valid YAML"),
        ("--data.paths missing --nproc 2", "missing"),
        ("--model.vocab_size 40 --nproc 2", r"model\.vocab_size=40"),
        ("--model.vocab_size null", r"model\.vocab_size is not set"),
        ("--model.provider gpt --model.max_positions 8", r"beyond model\.max_positions=8"),
    ],
)
def test_a_bad_run_gets_one_line_before_anything_starts(flags, message, tmp_path, capsys):
    assert main(["train", str(write_config(tmp_path)), *flags.split(" ")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line), line
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"train:\n  steps: 1\n  steps: 2\n", "line 3: steps is given twice"),
        (b"train:\n\tsteps: 1\n", "Indent with spaces"),
        ("seed:\xa01\ntrain: {}\n".encode(), "no-break spaces"),
        (b"# nothing yet\n", "is empty"),
        (b"- train\n", "must hold sections"),
        (
            b"version: 2\nmodel: {provider: later}\nlater: 1\n",
            "has version 2, and this megaloom reads version 1",
        ),
        (b"train: 5\n", "train is a section"),
        ("run_dir: café\n".encode("latin-1"), "Save it as UTF-8"),
        (b"seed: !!python/object/apply:os.getpid []\n", "line 1"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(text, message, tmp_path, capsys):
    (tmp_path / "bad.yaml").write_bytes(text)
    assert main(["train", str(tmp_path / "bad.yaml")]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, tmp_path):
    text = "run_dir: 2026-01-01\r\nseed: 010\r\nparallel:\r\noptimizer: {lr: 1e-4}\r\n"
    text += "train:\r\n  steps: 10_000\r\n  compile: yes"
    (tmp_path / "é config.yaml").write_bytes(text.encode(encoding))
    config = Config.load(tmp_path / "é config.yaml")
    found = (str(config.run_dir), config.seed, config.optimizer.lr, config.train.steps, config.train.compile)
    assert found == ("2026-01-01", 10, 1e-4, 10_000, True)


def test_lists_of_numbers_in_flags():
    flags = "--optimizer.betas 0.8,0.9 --parallel.layers_per_stage 12 --data.paths a,b c --data.weights 1 2"
    config = Config.load(None, flags.split())
    assert (config.optimizer.betas, config.parallel.layers_per_stage) == ((0.8, 0.9), [12])
    assert (config.data.paths, config.data.weights) == (["a,b", "c"], [1, 2])


def test_derived_fields_follow_their_sources_through_an_update():
    config = Config.load(
        None, ["--model.provider=llama", "--model.dropout", "0.2", "--model.hidden-dropout", "0"]
    )
    model = config.updated(model={"hidden_size": 4096, "num_heads": 32}).model
    assert (model.ffn_size, model.head_size, model.num_kv_heads) == (10880, 128, 32)
    assert (model.attention_dropout, model.hidden_dropout) == (0.2, 0)


def test_a_run_with_a_provider_object_stores_a_config_that_loads_again(tmp_path):
    config = Config.load(write_config(tmp_path, train={"log_interval": 3, "precision": "auto"}))
    last = pretrain(config, provider=GatedProvider(span_weight=0.5))
    stored = Config.load(tmp_path / "run/config.yaml")
    assert type(stored.model) is GatedProvider
    assert (stored.model.span_weight, stored.model.num_layers, stored.model.max_positions) == (0.5, 4, 16)
    assert stored.train.precision != "auto"
    assert [row["step"] for row in read_metrics(tmp_path / "run")] == [3, 4]
    assert last["loss"] == pytest.approx(last["loss/lm"] + 0.5 * last["loss/span"])


@pytest.mark.parametrize("provider", BUILT_IN)
def test_a_stored_config_leaves_nothing_to_the_defaults(provider, tmp_path):
    flags = "--model.vocab_size 500 --optimizer.name muon --train.tokens 1e6 --checkpoint.resume_from ./100"
    config = with_model_sizes(Config.load(None, [*flags.split(), "--model.provider", provider]))
    (tmp_path / "config.yaml").write_text(config.to_yaml())
    stored = Config.load(tmp_path / "config.yaml")
    assert stored.model_dump(exclude_unset=True) == config.model_dump()
    assert config.to_yaml().startswith("version: 1\n") and stored.checkpoint.resume_from == Path("100")


def test_a_users_config_in_the_run_folder_is_not_lost(tmp_path):
    path = write_config(tmp_path, run_dir=str(tmp_path), model={"num_layers": 1})
    path.write_text(text := f"# Notes\n{path.read_text()}")
    for stop in ("1", "2"):
        assert main(["train", str(path), "--train.stop_at_step", stop]) == 0
    assert (tmp_path / "config.given.yaml").read_text() == text


def test_a_loss_scale_is_refused_outside_fp16(tmp_path, capsys):
    assert main(["train", str(write_config(tmp_path)), "--train.loss_scale_window", "5"]) == 2
    assert "train.loss_scale_window has no effect with train.precision=fp32" in capsys.readouterr().err


def test_a_tilde_in_a_folder_means_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    config = Config.from_dict({"run_dir": "~/new", "checkpoint": {"resume_from": "~/old"}})
    assert (config.run_dir, config.checkpoint.resume_from) == (tmp_path / "new", tmp_path / "old")


def test_a_provider_file_brings_its_own_fields():
    name = f"{ROOT}/examples/gated_attention.py:GatedProvider"
    config = Config.load(None, ["--model.provider", name, "--model.span_length", "8"])
    assert config.model.span_length == 8
    assert config.model_dump()["model"]["provider"] == name


@pytest.mark.parametrize(
    ("section", "rates"),
    [
        ({"schedule": "constant"}, [0.5, 1, 1, 1, 1, 1, 1]),
        ({"schedule": "linear", "min_lr": 0.2}, [0.5, 1, 1, 0.8, 0.6, 0.4, 0.2]),
        ({"schedule": "cosine"}, [0.5, 1, 1, 0.853553, 0.5, 0.146447, 0]),
        ({"schedule": "cosine", "decay_steps": 4, "min_lr": 0.1}, [0.5, 1, 1, 0.55, 0.1, 0.1, 0.1]),
        ({"schedule": "inverse_sqrt", "min_lr": 0.6}, [0.5, 1, 0.816497, 0.707107, 0.632456, 0.6, 0.6]),
        ({"schedule": "wsd", "wsd_decay_steps": 2}, [0.5, 1, 1, 1, 1, 0.5, 0]),
        (
            {"schedule": "wsd", "wsd_decay_steps": 3, "wsd_decay_style": "cosine"},
            [0.5, 1, 1, 1, 0.75, 0.25, 0],
        ),
        (
            {"schedule": "wsd", "wsd_decay_steps": 2, "wsd_decay_style": "exponential"},
            [0.5, 1, 1, 1, 1, 0.414214, 0],
        ),
        (
            {"schedule": "wsd", "wsd_decay_steps": 2, "wsd_decay_style": "minus_sqrt"},
            [0.5, 1, 1, 1, 1, 0.292893, 0],
        ),
        (
            {"schedule": "inverse_sqrt", "decay_steps": 3, "min_lr": 0.1},
            [0.5, 1, 0.816497, 0.707107, 0.1, 0.1, 0.1],
        ),
    ],
)
def test_learning_rate_schedules(section, rates):
    optimizer = OptimizerConfig(lr=1, warmup_steps=2, **section)
    assert [optimizer.lr_factor(step, TrainConfig(steps=6)) for step in range(1, 8)] == pytest.approx(
        rates, abs=1e-6
    )
