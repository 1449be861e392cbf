"""`huggingface_weights` against what `megaloom export` writes from a checkpoint of the same step."""

import random
import weakref
from itertools import islice

import pytest
import torch
from torch import nn

from megaloom import Config, UserError
from megaloom.core.checkpoint import open_checkpoint
from megaloom.core.checkpoint.saver import Saver
from megaloom.models import LlamaProvider
from megaloom.tools.export import export
from megaloom.training.config.checks import DTYPES
from megaloom.training.config.config_file import merge
from megaloom.training.inference.weights import huggingface_weights
from megaloom.training.job import joined
from megaloom.training.saved_models import open_saved_model
from megaloom.training.step import Trainer
from tests.support.ranks import on_ranks
from tests.support.runs import feed, load_random_weights
from tests.support.tiny import global_batch, tiny_config
from tests.unit.auto.support import config_of
from tests.unit.families.support import FAMILIES, sections_of
from tests.unit.huggingface.helpers import assert_same_bits, tensors_in

slow = pytest.mark.slow
BF16 = {"train": {"precision": "bf16", "global_batch_size": 4, "micro_batch_size": 1}}
LORA, ZERO3 = {"lora": {"rank": 3, "alpha": 5}}, {"data_parallel": "zero3"}


def config_for(family, **sections):
    return tiny_config(**merge(merge(sections_of(family), BF16), sections))


def step(trainer, number):
    trainer.train_step(number, feed(trainer, global_batch(number, trainer.config)))


def save(trainer, folder, number):
    saver = Saver(folder, trainer.model, trainer.optimizer, trainer.state)
    saver.save(number, config=trainer.config.model_dump(mode="json"), extras={"usage": {}})
    saver.wait()


def take_and_save(config, folder):
    with joined(config) as (config, state):
        trainer = Trainer(config, state)
        if config.parallel.data_parallel != "zero3":
            load_random_weights(trainer)
        if config.model.objective()["name"] == "next_token":
            step(trainer, 1)
            step(trainer, 2)
        found = []
        for name, tensor in huggingface_weights(trainer):
            assert tensor.is_contiguous() and not tensor.requires_grad
            found.append((name, tensor.clone()))
            tensor.fill_(7)  # An alias would carry this into the checkpoint.
        save(trainer, folder, 2)
        return found


def assert_like_export(config, ranks, folder):
    by_rank = on_ranks(ranks, take_and_save, config, folder / "run")
    export(open_saved_model(str(folder / "run")), folder / "out", DTYPES[config.train.precision])
    expected = tensors_in(folder / "out")
    for found in by_rank:
        assert [name for name, _ in found] == [name for name, _ in by_rank[0]] and len(found) == len(expected)
        assert_same_bits(dict(found), expected)
    return expected


@pytest.mark.parametrize(
    ("family", "ranks", "sections"),
    [
        ("llama", 4, {"parallel": {"tp": 2}, "model": LORA}),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("deepseek_v3", 4, {"parallel": {"pp": 2, "ep": 2, **ZERO3}}),
                ("gpt", 4, {"parallel": {"pp": 2, "vpp": 2}, "train": {"precision": "fp32"}}),
                (
                    "qwen3",
                    4,
                    {"parallel": {"tp": 2, "cp": 2}, "model": {"freeze": ["layers.1", "embedding"]}},
                ),
                ("llama", 2, {"parallel": ZERO3, "model": LORA, "optimizer": {"offload": True}}),
                ("gpt_oss", 4, {"parallel": {"tp": 2, "ep": 2, "sequence_parallel": True}}),
                ("mistral", 2, {"parallel": {"data_parallel": "ddp"}, "train": {"precision": "fp16"}}),
            ]
        ),
    ],
)
def test_every_rank_gets_what_an_export_writes(family, ranks, sections, tmp_path):
    expected = assert_like_export(config_for(family, **sections), ranks, tmp_path)
    biases = [tensor for name, tensor in expected.items() if name.endswith("e_score_correction_bias")]
    assert bool(biases) == (family == "deepseek_v3") and all(bias.any() for bias in biases)


@slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family, tmp_path):
    exportable = {"mixtral": {"ffn_size": 12}, "gemma3": {"attention_soft_cap": None}}.get(family, {})
    config = config_for(family, model=exportable, parallel={"tp": 2, "sequence_parallel": True})
    assert_like_export(config, 2, tmp_path)


@slow
@pytest.mark.parametrize(
    ("kind", "sections"),
    [
        ("mixtral", {"parallel": {"ep": 2}}),
        ("gpt_oss", {"parallel": {"pp": 2}}),
        ("gpt2", {"parallel": ZERO3, "model": LORA}),
        ("granite", {"parallel": {"tp": 2}}),
    ],
)
def test_a_model_that_transformers_builds(kind, sections, tmp_path):
    assert_like_export(config_of(kind, **merge(BF16, sections)), 2, tmp_path)


def train_twice(config, folder):
    with joined(config) as (config, state):
        for looks in (False, True):
            trainer = Trainer(config, state)
            for number in (1, 2, 3):
                step(trainer, number)
                if looks:  # The first time, all ranks stop early.
                    list(islice(huggingface_weights(trainer), 3 if number == 1 else None))
            save(trainer, folder / str(looks), 3)


@slow
@pytest.mark.parametrize("parallel", [{}, ZERO3], ids=["zero1", "zero3"])
def test_the_run_is_unchanged(parallel, tmp_path):
    on_ranks(2, train_twice, config_for("llama", parallel=parallel, model={"dropout": 0.1}), tmp_path)
    plain, watched = (open_checkpoint(tmp_path / name) for name in ("False", "True"))
    for section in plain.index.tensors:
        for name in plain.section(section).shapes:
            assert plain.section(section).read(name).equal(watched.section(section).read(name))


class Drawing(LlamaProvider):
    huggingface = LlamaProvider.huggingface

    def build_mlp(self, layer):
        nn.Linear(2, 2), random.random()
        return super().build_mlp(layer)


def use_in_odd_ways():
    with joined(tiny_config(Drawing(), **BF16)) as (config, state):
        trainer = Trainer(config, state)
        step(trainer, 1)
        generators = torch.get_rng_state(), random.getstate()
        tensors = huggingface_weights(trainer)
        assert weakref.ref(next(tensors)[1])() is None
        assert torch.get_rng_state().equal(generators[0]) and random.getstate() == generators[1]

        # As when a callback swaps an average in, and out again.
        parameter = trainer.model.parameters["embedding.weight"]
        master = trainer.optimizer.shards[parameter].master
        values, before = parameter.detach().clone(), master.clone()
        parameter.detach().fill_(3)
        assert dict(huggingface_weights(trainer))["model.embed_tokens.weight"].eq(3).all()
        parameter.detach().copy_(values)
        assert master.equal(before)

        step(trainer, 2)
        with pytest.raises(UserError, match="would come from different steps"):
            next(tensors)

        trainer = Trainer(config.updated(model={"norm_placement": "post"}), state)
        with pytest.raises(UserError, match="can't express"):
            huggingface_weights(trainer)
        trainer = Trainer(config, state)
        Drawing.huggingface = None
        with pytest.raises(UserError, match="Drawing names no Hugging Face family"):
            huggingface_weights(trainer)


def test_it_keeps_nothing_draws_nothing_and_refuses_what_would_be_wrong():
    on_ranks(1, use_in_odd_ways)


def load_with_fewer_rows(config, folder):
    with joined(config) as (config, state):
        trainer = Trainer(config, state, frozen=True)
        saved = open_saved_model(str(folder), type(config.model))
        saved.load_into(trainer.model, trainer.optimizer, state, vocab_size=config.model.vocab_size)
        with pytest.raises(UserError, match=r"model\.vocab_size=101 contradicts"):
            saved.check_fields({"vocab_size": 101})
        return dict(huggingface_weights(trainer))


@pytest.mark.parametrize("provider", ["llama", pytest.param("transformers", marks=slow)])
def test_a_smaller_vocabulary_gets_the_tables_first_rows(models, provider):
    folder = models["llama"][1]
    model = {"provider": provider, "config_from": str(folder), "vocab_size": 101}
    sections = {
        "data": {"seq_length": 8},
        "parallel": {"tp": 2},
        "train": {"precision": "fp32", "device": "cpu"},
    }
    found, _ = on_ranks(2, load_with_fewer_rows, Config.from_dict({"model": model, **sections}), folder)
    assert_same_bits(found, {name: tensor[:101] for name, tensor in tensors_in(folder).items()})
