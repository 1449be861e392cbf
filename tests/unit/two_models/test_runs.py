"""Distillation and preferences in whole runs, and in the tools around them."""

import json
import math
import shutil

import pytest
import torch
import torch.nn.functional as F

from megaloom import Config, UserError, pretrain
from megaloom.cli import main
from megaloom.data.corpus.mock import MOCK
from megaloom.models import LlamaProvider
from megaloom.testing import check_layout
from megaloom.tools.dry_run import dry_run
from megaloom.tools.plan.hardware import load_hardware
from megaloom.tools.plan.prediction import predict
from megaloom.tools.show_data import step_samples
from megaloom.training.config.checks import with_model_sizes
from megaloom.training.job import joined
from megaloom.training.job_checks import check_job
from megaloom.training.step import Trainer
from tests.support.commands import read_metrics
from tests.support.ranks import on_ranks
from tests.support.tiny import tiny_config
from tests.unit.huggingface.helpers import config_from, megaloom, saved, tiny_gpt2, tiny_llama
from tests.unit.two_models.helpers import SGD, assert_stepped_down, one_step, preference_config, shaken


def distill_config(folder, student, teacher, **section):
    teacher = saved(teacher, folder / "teacher")
    train = {"steps": 1, "distill": {"teacher": teacher, **section}}
    source = saved(student, folder / "student")
    return config_from(source, run_dir=folder / "run", data={"paths": [MOCK]}, train=train, optimizer=SGD)


def tiny_olmo2():
    from transformers import Olmo2Config, Olmo2ForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return shaken(
        Olmo2ForCausalLM(Olmo2Config(vocab_size=270, eos_token_id=256, initializer_range=0.3, **sizes))
    )


@pytest.mark.parametrize(
    ("teacher", "weight", "ranks"),
    [(tiny_gpt2, 0.7, 1), pytest.param(tiny_olmo2, 1.0, 2, marks=pytest.mark.slow)],
)
def test_distillation_follows_its_equation(teacher, weight, ranks, tmp_path):
    student, teacher = tiny_llama(), teacher()
    config = distill_config(tmp_path, student, teacher, weight=weight, temperature=2.0)
    row, after = one_step(config.updated(parallel={"pp": ranks}), ranks)
    samples = list(step_samples(config, 1))
    tokens, labels = (
        torch.stack([torch.as_tensor(each[key]) for each in samples]) for key in ("tokens", "labels")
    )
    ours = student(tokens).logits.flatten(0, 1)
    theirs = teacher(tokens).logits.flatten(0, 1).detach()[:, : ours.shape[1]]
    divergence = F.kl_div(
        *((x / 2).log_softmax(1) for x in (ours, theirs)), reduction="batchmean", log_target=True
    )
    entropy = F.cross_entropy(ours, labels.flatten())
    (loss := (1 - weight) * entropy + weight * 4 * divergence).backward()
    expected = loss.item(), entropy.item(), divergence.item()
    assert (row["loss"], row["loss/lm"], row["loss/kl"]) == pytest.approx(expected, rel=1e-5)
    assert_stepped_down(after, student)


def held(config):
    with joined(config) as (config, state):
        trainer = Trainer(config, state)
        frozen = trainer.frozen_model
        own = {*trainer.model.parameters.values()}
        parameters = {each for stage in frozen.model.stages.values() for each in stage.parameters()}
        buckets = frozen.buckets.all_buckets if frozen.buckets else []
        assert not any(each.requires_grad for each in parameters) and not any(b.is_trained for b in buckets)
        return len(parameters - own), sum(bucket.owned_values.numel() for bucket in buckets)


@pytest.mark.slow
def test_zero3_shards_a_teacher_and_lora_needs_no_second_copy(tmp_path):
    teacher = tiny_gpt2(n_embd=256)
    config = distill_config(tmp_path, tiny_llama(), teacher).updated(parallel={"data_parallel": "zero3"})
    for _, elements in on_ranks(2, held, config):
        assert 0.5 <= elements / teacher.num_parameters() < 0.52
    assert on_ranks(1, held, preference_config(tmp_path / "student", tmp_path, {}, model={"lora": {}})) == [
        (0, 0)
    ]


@pytest.mark.parametrize("model", [{}, pytest.param({"lora": {"rank": 2}}, marks=pytest.mark.slow)])
def test_dpo_keeps_its_reference_through_a_resume_and_in_eval(model, tmp_path, capsys):
    source = saved(tiny_llama(), tmp_path / "model")
    config = preference_config(source, tmp_path, {}, model=model, train={"steps": 3, "eval_interval": 3})
    config = config.updated(data={"valid_paths": config.data.preferences}, optimizer={"lr": 0.05})
    whole = pretrain(config.updated(run_dir=tmp_path / "whole"))
    pretrain(config.updated(train={"stop_at_step": 1}))
    resumed, first = pretrain(config), read_metrics(config.run_dir)[0]
    assert (first["loss"], first["margin"]) == (
        pytest.approx(math.log(2), abs=1e-6),
        pytest.approx(0, abs=1e-6),
    )
    assert resumed["valid_margin"] == whole["valid_margin"] > 0 and resumed["valid_accuracy"] > 0.5
    measured = json.loads(megaloom(capsys, "eval", config.run_dir / "config.yaml", "--json").splitlines()[-1])
    assert measured["valid_margin"] == pytest.approx(whole["valid_margin"], rel=1e-4)

    longer, evaluate = config.updated(train={"steps": 4}), ("eval", config.run_dir / "config.yaml", "--json")
    if model:  # With adapters, the checkpoint holds the reference.
        shutil.rmtree(source)
        assert json.loads(megaloom(capsys, *evaluate).splitlines()[-1]) == measured
        assert pretrain(Config.load(evaluate[1], ["--train.steps", "4"]))["margin"] > 0
        return
    other = saved(shaken(tiny_llama()), tmp_path / "other")
    with pytest.raises(UserError, match="no longer has the weights"):
        pretrain(longer.updated(model={"init_from": other}))
    saved(shaken(tiny_llama()), source)
    assert main([*map(str, evaluate)]) and "no longer has the weights" in capsys.readouterr().err
    for sections in ({}, {"train": {"preference": {"reference": f"{source}/"}}}):
        with pytest.raises(UserError, match="no longer has the weights"):
            pretrain(longer.updated(**sections))
    pretrain(longer.updated(train={"preference": {"reference": other}}, model={"hidden_dropout": 0.1}))
    warnings = capsys.readouterr().err
    assert "no longer with the weights of" in warnings and "runs without model.hidden_dropout" in warnings


def test_a_teacher_that_init_from_names_too_has_none_of_the_runs_changes(tmp_path):
    config = distill_config(tmp_path, tiny_llama(), tiny_llama())
    changes = {"model": {"rope_theta": 7.0}, "train": {"distill": {"teacher": config.model.init_from}}}
    assert pretrain(config.updated(**changes, checkpoint={"save": False}))["loss"] > 1e-3


class Smaller(LlamaProvider):
    pass


@pytest.mark.slow
def test_a_teacher_is_built_only_by_its_own_provider(tmp_path):
    pretrain(tiny_config(Smaller(), run_dir=tmp_path, data={"paths": [MOCK]}, train={"steps": 1}))
    distill = {"distill": {"teacher": tmp_path}}
    assert type(check_job(tiny_config(Smaller(), train=distill), 1).config.model) is Smaller
    for provider in (None, type("Other", (LlamaProvider,), {"__module__": __name__})()):
        with pytest.raises(UserError, match="Train with that provider or a subclass"):
            check_job(tiny_config(provider, train=distill), 1)


class Penalised(LlamaProvider):
    """A loss of one's own over both models' sequence log-probabilities."""

    anchor: str = MOCK

    def frozen_model(self):
        return self.anchor

    def loss_weights(self):
        return {"drift": 1.0}

    def loss_counts(self, batch):
        return {"drift": len(batch["labels"])}

    def loss(self, hidden, head, microbatch):
        labels, frozen = microbatch.batch["labels"], microbatch.frozen
        ratios = head.log_probs(hidden, labels) - frozen.head.log_probs(frozen.hidden, labels)
        microbatch.add_loss("drift", microbatch.cp.whole(ratios).sum(1).square().sum())


@pytest.mark.slow
def test_verify_checks_losses_over_two_models(tmp_path):
    check_layout(
        tiny_config(Penalised(anchor="not/here"), parallel={"tp": 2, "cp": 2}, data={"paths": [MOCK]})
    )
    config = preference_config(saved(tiny_llama(), tmp_path / "model"), tmp_path, {})
    check_layout(config.updated(parallel={"pp": 2}))


@pytest.mark.slow
def test_plans_and_dry_runs_count_the_teachers_weights(tmp_path):
    teacher = tiny_gpt2(n_embd=128, n_layer=4, n_inner=512)
    config = distill_config(tmp_path, tiny_llama(), teacher).updated(
        parallel={"tp": 2}, train={"precision": "bf16"}
    )
    configs, share = (config, config.updated(train={"distill": None})), teacher.num_parameters()
    planned = [predict(each, 2, load_hardware("h100")).memory.weights for each in configs]
    assert planned[0] - planned[1] == pytest.approx(share, rel=0.1)
    traced = [on_ranks(1, dry_run, each, 2)[0].ranks[0].memory.weights for each in configs]
    assert traced[0] - traced[1] == pytest.approx(share, rel=0.1)


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"data": {"preferences": "a.jsonl"}}, "would learn the rejected answers too"),
        ({"train": {"preference": {"loss": "simpo"}}}, "needs pairs of answers"),
        ({"train": {"preference": {}}, "data": {"preferences": "a.jsonl"}}, "needs a reference model"),
        ({"train": {"preference": {"gamma": 1}}}, "gamma has no effect"),
        ({"train": {"preference": {"loss": "simpo", "reference": "a"}}}, "reference has no effect"),
        ({"train": {"preference": {}, "distill": {"teacher": MOCK}}}, "are both set"),
        (
            {"train": {"distill": {"teacher": MOCK}}, "model": {"label_smoothing": 0.1}},
            "label_smoothing has no",
        ),
        ({"train": {"distill": {"teacher": MOCK}}, "provider": Penalised()}, "takes the place of the loss"),
        ({"train": {"distill": {"teacher": "/no/such"}}}, "The teacher, /no/such: "),
        ({"train": {"distill": {"teacher": "s3://a:b@c/d"}}}, "teacher has credentials"),
    ],
)
def test_what_would_be_passed_over_is_refused(sections, words):
    with pytest.raises(UserError, match=words):
        check_job(with_model_sizes(tiny_config(**sections)), 1)


def test_a_teacher_that_does_not_suit_the_run_is_named(tmp_path):
    config = with_model_sizes(distill_config(tmp_path, tiny_llama(), tiny_gpt2(n_head=3)))
    for sections, words in [
        ({"parallel": {"tp": 2}}, "teacher: parallel.tp=2 does not divide model.num_heads=3"),
        ({"data": {"seq_length": 64}}, "teacher: It has 40 positions"),
        ({"model": {"vocab_size": 300}}, "teacher: It has 26. tokens"),
    ]:
        with pytest.raises(UserError, match=words):
            check_job(config.updated(**sections), 2)
    path = tmp_path / "teacher" / "tokenizer.json"
    content = json.loads(path.read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(content))
    with pytest.raises(UserError, match="Its token 97 is 'b', but that of"):
        check_job(config, 1)
