"""Models of transformers under our layouts, against the plain ones, and what is refused."""

import re
from unittest import mock

import pytest
import torch
import transformers
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from benchmarks import census
from benchmarks.census_plain import tiny_configs
from megaloom import UserError
from megaloom.models.auto import initial_values
from megaloom.models.auto.outline import outline_of
from megaloom.models.auto.skeleton import Skeleton
from megaloom.models.auto.survey import survey_of
from megaloom.models.costs import model_flops
from megaloom.tools.verify.logical import local_weights
from megaloom.training.agreement import check_agreement
from megaloom.training.build import stage_layers
from megaloom.training.config.checks import check_run
from megaloom.training.job import joined
from megaloom.training.step import Trainer
from tests.support.ranks import on_ranks
from tests.support.runs import assemble, assert_same_steps, train
from tests.support.tiny import random_weight
from tests.unit.auto.support import SIZES, config_of, keys_of

PACKED = {"reset_attention_mask": True, "reset_position_ids": True}


def errors_of(configs):
    errors = []
    for config in configs:
        with joined(config) as (config, state):
            errors.append(check_agreement(config, state))
    return errors


@pytest.mark.parametrize(
    "kinds",
    [
        ("qwen3_moe", "phi3"),
        pytest.param(
            ("deepseek_v3", "gemma2", "gpt_neox", "llama4_text", "qwen3_next"), marks=pytest.mark.slow
        ),
    ],
)
def test_a_sample_of_the_census(kinds, tmp_path):
    for kind in kinds:
        (tmp_path / kind).mkdir()
        census.save_plain(tmp_path / kind)  # Here, since a job of its own would import transformers anew.
    tasks = [(tmp_path / kind, layout) for kind in kinds for layout in ("zero3", "pp2", "tp2")]
    on_ranks(2, census.on_rank, tasks)
    for folder, layout in tasks:
        assert (folder / layout).read_text().startswith("agrees"), (folder.name, layout)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["granite", "gemma2", "gpt_oss", "olmo2"])
def test_options_together_on_four_ranks(kind):
    lora, sparse = {"lora": {"rank": 2}}, {"ep": 2} if kind == "gpt_oss" else {}
    configs = [
        config_of(
            kind, model=lora, data=PACKED, parallel={"tp": 2, "pp": 2}, train={"recompute": "selective"}
        ),
        config_of(
            kind,
            data=PACKED,
            parallel={"cp": 2, "data_parallel": "zero3", **sparse},
            train={"recompute": "full"},
        ),
        config_of(
            kind,
            data={"reset_attention_mask": True},
            parallel={"cp": 2, "tp": 2, "context_parallel": "all_to_all"},
        ),
        config_of(kind, data={"reset_position_ids": True}, parallel={"pp": 2, "schedule": "zbv", **sparse}),
        config_of(kind, parallel={"tp": 4, "expert_tp": 2, **sparse} if sparse else {"tp": 4}),
    ]
    assert max(on_ranks(4, errors_of, configs)[0]) < 1e-4


def tokens(step, config):
    ids = torch.randint(
        61, (config.train.global_batch_size, 17), generator=torch.Generator().manual_seed(step)
    )
    return {"tokens": ids[:, :-1], "labels": ids[:, 1:]}


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [{"ep": 2, "data_parallel": "zero3"}, {"tp": 2}, {"pp": 2}, {"cp": 2}])
def test_muon_and_the_balance_loss_depend_on_no_layout(parallel):
    sections = {"model": {"balance_loss_weight": 0.5}, "optimizer": {"name": "muon", "eps": 1e-3}}
    expected = train(config_of("mixtral", **sections), 1, tokens)
    assert_same_steps(train(config_of("mixtral", parallel=parallel, **sections), 2, tokens), expected, 2e-3)


@pytest.mark.slow
def test_the_balance_loss_is_that_of_transformers_for_each_layer_and_sequence():
    config = config_of("mixtral", model={"balance_loss_weight": 0.5})
    model = config.model.blueprint.build(torch.float32)
    model.load_state_dict(
        {name: random_weight(name, each.shape) for name, each in model.state_dict().items()}
    )
    by_layer = (
        model(row[None], output_router_logits=True).router_logits for row in tokens(1, config)["tokens"]
    )
    theirs = [load_balancing_loss_func((logits,), 4, 2) / 2 for layers in by_layer for logits in layers]
    assert train(config, 1, tokens)[0].losses["balance"] == pytest.approx(
        torch.stack(theirs).mean().item(), rel=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama4_text", "bloom"])
def test_packing_where_a_model_keeps_its_own_attention(kind):
    config = config_of(tiny_configs(kind)[0], model={"files_from": None}, data=PACKED)
    assert survey_of(config.model.blueprint).reading.attention != "megaloom"
    assert on_ranks(1, errors_of, [config])[0][0] < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
@pytest.mark.parametrize("train_keys", [{"precision": "fp8"}, {"compile": True}])
def test_fp8_and_compilation(kind, train_keys):
    fast, plain, narrow = (
        train(config_of(kind, train=keys), 1, tokens) for keys in (train_keys, {}, {"precision": "bf16"})
    )
    assert fast[0].losses["lm"] == pytest.approx(
        plain[0].losses["lm"], rel=0.03 if "precision" in train_keys else 1e-5
    )
    assert fast[0].grad_norm == pytest.approx(
        plain[0].grad_norm, rel=0.2 if "precision" in train_keys else 1e-4
    )
    assert fast[0].losses != narrow[0].losses


@pytest.mark.slow
def test_bf16_where_a_model_keeps_parameters_in_fp32():
    model = config_of(tiny_configs("inkling2_text")[0], model={"files_from": None}).model
    small = config_of("llama").updated(model=model.shrunken(config_of("llama").parallel, 16))
    narrow, wide = (
        train(small.updated(train={"precision": each}), 1, tokens)[0] for each in ("bf16", "fp32")
    )
    assert narrow.losses["lm"] == pytest.approx(wide.losses["lm"], rel=0.05)


def with_changed_plans(config):
    """The first leaves a norm of each head out, and the second sums a whole gradient."""
    usual = transformers.Qwen3Config.base_model_tp_plan
    lacking = {name: style for name, style in usual.items() if "q_norm" not in name}
    wrong = usual | {"layers.*.input_layernorm": "replicated_with_grad_allreduce"}
    with mock.patch.object(transformers.Qwen3Config, "base_model_tp_plan", lacking):
        errors_of([config_of(config, parallel={"tp": 2})])
    with mock.patch.object(transformers.Qwen3Config, "base_model_tp_plan", wrong):
        errors_of([config_of(config | {"rms_norm_eps": 0.01}, parallel={"tp": 2})])


def test_a_gap_in_a_plan_is_filled_and_a_wrong_plan_refused():
    with pytest.raises(
        UserError, match=r"under parallel.tp=2: the gradient of .*input_layernorm.weight.*zero3"
    ):
        on_ranks(2, with_changed_plans, {"model_type": "qwen3", **SIZES, "head_dim": 8})


@pytest.mark.parametrize(
    ("kind", "sections", "message"),
    [
        (
            "mamba",
            {"data": PACKED},
            r"backbone.layers.0.mixer \(MambaMixer\) would carry one packed document",
        ),
        (
            "mamba",
            {
                "data": {"paths": [], "preferences": "<mock>", "pack": False},
                "train": {"preference": {"loss": "simpo"}},
            },
            "would carry a pair's chosen answer",
        ),
        ("mamba", {"parallel": {"cp": 2}}, "can't run with parallel.cp=2"),
        ("gpt2", {"parallel": {"tp": 2}}, "gpt2 has no plan for parallel.tp.*zero3"),
        ("gpt2", {"parallel": {"ep": 2}}, "no plan for parallel.ep"),
        ("olmo2", {"parallel": {"tp": 2, "sequence_parallel": True}}, "no parallel.sequence_parallel"),
        ("granite", {"parallel": {"tp": 3}}, "does not divide the 4 heads"),
        ("olmo2", {"model": {"hidden_size": 64}}, "model.hidden_size is for megaloom's own families"),
        ("olmo2", {"model": {"config": {"hiden_size": 64}}}, "model.config.hiden_size has no effect"),
        ("olmo2", {"model": {"config": {"hidden_size": "wide"}}}, "transformers refuses the config of olmo2"),
        ("olmo2", {"model": {"config": {"sliding_window": 2}}}, "model.config.sliding_window has no effect"),
        ("mixtral", {"model": {"config": {"router_aux_loss_coef": 1.0}}}, "See model.balance_loss_weight"),
        ("olmo2", {"model": {"balance_loss_weight": 0.1}}, "shows no router's logits"),
        ("olmo2", {"model": {"images": True}}, "no vision tower"),
        ({"model_type": "olmo22"}, {}, "Did you mean olmo2"),
        ({"model_type": "t5"}, {}, "no decoder-only"),
        ({"model_type": "bert", "num_hidden_layers": 1}, {"parallel": {"pp": 2}}, "a token sees later ones"),
    ],
)
def test_refusals(kind, sections, message):
    with pytest.raises(UserError, match=message):
        config = config_of(kind, **sections)
        check_run(config, 6 if config.parallel.tp == 3 else 2)


def test_a_missing_package_is_named():
    with (
        mock.patch.dict("sys.modules", transformers=None),
        pytest.raises(UserError, match=re.escape("[transformers]")),
    ):
        config_of(keys_of("llama", hidden_size=8))


@pytest.mark.parametrize(
    ("kind", "ending", "attention"),
    [
        ("granite", (0.25, None), "megaloom"),
        ("gemma2", (1, 0.5), "megaloom"),
        ("gpt_oss", (1, None), "megaloom"),
    ],
)
def test_the_fused_head_and_our_attention_serve(kind, ending, attention):
    blueprint = config_of(kind).model.blueprint
    assert outline_of(blueprint).ending == pytest.approx(ending)
    assert survey_of(blueprint).reading.attention == attention


def test_flops_are_those_of_our_own_family():
    own = {
        "provider": "llama",
        "num_layers": 3,
        "hidden_size": 32,
        "num_heads": 4,
        "num_kv_heads": 2,
        "ffn_size": 48,
    }
    theirs = config_of("llama")
    assert model_flops(theirs.model, 16) == model_flops(
        theirs.updated(model=type(theirs).from_dict({"model": own | {"vocab_size": 61}}).model).model, 16
    )


def test_no_stage_begins_between_layers_that_share_keys():
    keys = {
        "model_type": "gemma3n_text",
        **SIZES,
        "num_hidden_layers": 6,
        "num_kv_shared_layers": 2,
        "head_dim": 8,
    }
    keys |= {
        "layer_types": ["sliding_attention", "full_attention"] * 3,
        "activation_sparsity_pattern": [0.0] * 6,
    }
    keys |= {"vocab_size_per_layer_input": 61, "hidden_size_per_layer_input": 8, "pad_token_id": 0}
    assert stage_layers(config_of(keys, parallel={"pp": 2})) == [range(2), range(2, 6)]
    with pytest.raises(UserError, match="A stage may begin at 0, 1, 2 or 6"):
        stage_layers(config_of(keys, parallel={"pp": 2, "layers_per_stage": [3, 3]}))


def starts(config):
    with mock.patch.object(initial_values, "SMALL", 0), joined(config) as (config, state):
        return local_weights(Trainer(config, state))


@pytest.mark.slow
def test_large_parameters_start_alike_under_every_layout():
    one, two = (assemble(on_ranks(tp, starts, config_of("gpt_oss", parallel={"tp": tp}))) for tp in (1, 2))
    assert all(one[name].equal(two[name]) for name in one)


def test_large_parameters_start_as_in_transformers():
    with mock.patch.object(initial_values, "SMALL", 0):
        skeleton = Skeleton(
            config_of(keys_of("gpt2", initializer_range=0.1)).model.blueprint, torch.float32, 0
        )
        by_name = {skeleton.names[parameter]: start for parameter, start in skeleton.starts.items()}
    for name, std in (("attn.c_attn", 0.1), ("mlp.c_proj", 0.1 / 2)):  # GPT-2 divides by √(2 × layers).
        by_name[f"transformer.h.0.{name}.weight"](tile := torch.empty(10_000))
        assert tile.std() == pytest.approx(std, rel=0.05)
    assert by_name["transformer.ln_f.weight"].equal(torch.ones(32))
