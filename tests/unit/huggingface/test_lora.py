"""A LoRA run from its start to its exports."""

import json

import pytest
import torch

from megaloom import pretrain
from megaloom.core.errors import UserError
from megaloom.tools.evaluate import evaluate_saved, with_weights
from megaloom.training.saved_models import open_saved_model
from tests.support.commands import read_metrics, write_corpus
from tests.support.predictor import Predictor
from tests.support.ranks import on_ranks
from tests.unit.huggingface.helpers import (
    assert_same_bits,
    config_from,
    load_in_transformers,
    megaloom,
    our_logits,
    refusal,
    relative_error,
    tensors_in,
)

TOKENS = torch.arange(1, 60, 4)[None]


def lora_config(base, folder, lora=(), parallel=(), **train):
    corpus = folder.parent / "corpus"
    return config_from(
        base,
        run_dir=folder,
        model={"lora": {"rank": 3, "alpha": 5, **dict(lora)}},
        data={"paths": [str(corpus if corpus.with_suffix(".bin").exists() else write_corpus(corpus))]},
        parallel=dict(parallel),
        optimizer={"lr": 0.05},
        train={"steps": 3, **train},
    )


@pytest.fixture(scope="module")
def llama_run(models, tmp_path_factory):
    config = lora_config(models["llama"][1], tmp_path_factory.mktemp("lora") / "run", parallel={"tp": 2})
    on_ranks(2, pretrain, config)
    return config


@torch.no_grad()
def check_exports(run, base, folder, capsys):
    from peft import PeftModel

    ours = Predictor(open_saved_model(str(run)), torch.device("cpu"), torch.float32)
    expected = ours.next_logits(TOKENS[0].tolist())
    megaloom(capsys, "export", run, folder / "merged")
    megaloom(capsys, "export", run, folder / "adapter", "--adapter")
    assert relative_error(load_in_transformers(base)(TOKENS).logits[0, -1], expected) > 0.1
    adapted = PeftModel.from_pretrained(load_in_transformers(base), folder / "adapter")
    for model in (load_in_transformers(folder / "merged"), adapted):
        assert relative_error(model(TOKENS).logits[0, -1], expected) < 1e-5
    config = json.loads((folder / "adapter" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(base)


def test_both_exports_of_fused_layers_give_the_trained_logits(llama_run, models, tmp_path, capsys):
    check_exports(llama_run.run_dir, models["llama"][1], tmp_path, capsys)
    merged, base = tensors_in(tmp_path / "merged"), tensors_in(models["llama"][1])
    assert {name for name in base if not torch.equal(merged[name], base[name])} == {
        name for name in base if "_proj" in name
    }


def test_both_exports_of_transposed_layers_give_the_trained_logits(models, tmp_path, capsys):
    config = lora_config(models["gpt2"][1], tmp_path / "run", {"targets": ["*.qkv", "layers.1.*.output"]})
    on_ranks(1, pretrain, config)
    check_exports(config.run_dir, models["gpt2"][1], tmp_path, capsys)


@pytest.mark.parametrize("strategy", ["zero1", pytest.param("zero3", marks=pytest.mark.slow)])
def test_a_resume_is_exact_and_keeps_its_rank(models, tmp_path, capsys, strategy):
    base, options = models["llama"][1], {"parallel": {"data_parallel": strategy}, "precision": "bf16"}
    on_ranks(2, pretrain, lora_config(base, tmp_path / "unbroken", **options))
    for stop in (2, None):
        on_ranks(2, pretrain, lora_config(base, tmp_path / "resumed", stop_at_step=stop, **options))
    for name in ("unbroken", "resumed"):
        megaloom(capsys, "export", tmp_path / name, tmp_path / f"{name}-out")
    merged = tensors_in(tmp_path / "resumed-out")
    assert_same_bits(merged, tensors_in(tmp_path / "unbroken-out"))
    assert len(read_metrics(tmp_path / "resumed")) == 3
    weight = merged["model.layers.0.mlp.down_proj.weight"]
    assert not torch.equal(weight, weight.bfloat16().float()), "The merge was rounded."
    with pytest.raises(UserError, match=r"model\.lora=.*'rank': 4.* was saved with .*'rank': 3"):
        on_ranks(1, pretrain, lora_config(base, tmp_path / "resumed", {"rank": 4}, steps=4))


def test_a_run_that_starts_from_it_keeps_its_adapters_or_merges_them(llama_run):
    kept, merged = config_from(llama_run.run_dir), config_from(llama_run.run_dir, model={"lora": None})
    assert (kept.model.lora, merged.model.lora) == (llama_run.model.lora, None)
    assert relative_error(our_logits(merged, 1, TOKENS), our_logits(kept, 1, TOKENS)) < 1e-5
    with pytest.raises(UserError, match=r"model\.lora\.alpha=7.0 contradicts"):
        config_from(llama_run.run_dir, model={"lora": {"alpha": 7}})


def test_eval_works_before_and_after_training(llama_run, tmp_path):
    config = llama_run.updated(parallel={"tp": 1})
    before, after = (
        on_ranks(1, evaluate_saved, with_weights(config.updated(run_dir=run)))[0]
        for run in (tmp_path, config.run_dir)
    )
    assert after["valid_loss"] < before["valid_loss"]


def test_what_needs_adapters_or_cannot_take_them_says_so(llama_run, models, tmp_path, capsys):
    assert "has no adapters" in refusal(capsys, "export", models["llama"][1], tmp_path / "out", "--adapter")
    megaloom(capsys, "export", llama_run.run_dir, tmp_path / "out", "--adapter")
    assert "holds only adapters" in refusal(capsys, "generate", tmp_path / "out")
    config = llama_run.run_dir / "config.yaml"
    assert "predicted to fit" in megaloom(capsys, "plan", config, "--gpus", 2, "--hardware", "h100")
    assert megaloom(capsys, "generate", llama_run.run_dir, "--prompt", "a", "--max-new-tokens", 2)
