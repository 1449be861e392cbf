"""Which of a model's matrices LoRA, Muon and fp8 reach, and what is said of the others."""

import contextlib
import io
from unittest import mock

import pytest

from benchmarks import census
from benchmarks.census_plain import tiny_configs
from megaloom import UserError
from megaloom.models.auto.limits import check_fp8, out_of_reach
from megaloom.models.auto.survey import survey_of
from megaloom.models.building import parameter_shapes
from megaloom.models.layers.lora import adapted_layers
from megaloom.training.agreement import check_agreement
from megaloom.training.job import joined
from megaloom.training.step import Trainer
from tests.support.ranks import on_ranks
from tests.unit.auto.support import config_of, keys_of

LORA = {"lora": {"rank": 2}}


def adapted(kind):
    layers = adapted_layers(parameter_shapes(config_of(kind, model=LORA).model))
    return {name.rpartition(".")[2] for name in layers}


def test_a_layer_with_as_many_outputs_as_there_are_experts_is_no_router():
    assert adapted(keys_of("mixtral", num_local_experts=16)) == {"q_proj", "k_proj", "v_proj", "o_proj"}


def test_a_weight_that_the_model_multiplies_itself_gets_no_adapter():
    assert adapted("mamba") == {"in_proj", "x_proj", "out_proj"}
    blueprint = config_of("mamba").model.blueprint
    assert out_of_reach(blueprint, of_muon=False) == ["backbone.layers.*.mixer.dt_proj.weight"]
    assert out_of_reach(blueprint, of_muon=True) == []
    with pytest.raises(UserError, match=r"matches backbone.layers.0.mixer.dt_proj.*can't be adapted"):
        parameter_shapes(config_of("mamba", model={"lora": {"targets": "*.dt_proj"}}).model)


def test_fp8_is_refused_where_it_would_reach_nothing():
    blueprint = config_of("olmo2").model.blueprint
    with (
        mock.patch.object(survey_of(blueprint), "linear_kinds", set()),
        pytest.raises(UserError, match="fp8 does nothing"),
    ):
        check_fp8(blueprint)


def test_selective_recompute_is_refused_where_nothing_attends():
    assert survey_of(config_of("olmo2").model.blueprint).calls_our_attention
    with pytest.raises(UserError, match="selective does nothing: mamba has no attention"):
        check_agreement(config_of("mamba", train={"recompute": "selective"}), state=None)


def test_a_model_that_changes_its_weights_to_evaluate_is_refused():
    keys = {"model_type": "rwkv", "num_hidden_layers": 2}
    survey_of(config_of(keys | {"rescale_every": 0}).model.blueprint)
    with pytest.raises(UserError, match=r"changes rwkv.blocks.1.attention.output.weight.*rescale_every=0"):
        survey_of(config_of(keys | {"rescale_every": 1}).model.blueprint)


def hidden_and_said(config):
    with contextlib.redirect_stderr(said := io.StringIO()), joined(config) as (config, state):
        specs = Trainer(config, state).model.specs
    return [name for name, spec in specs.items() if spec.is_hidden], said.getvalue()


@pytest.mark.slow
def test_muon_takes_no_router_and_names_the_experts_that_it_leaves():
    config = config_of(tiny_configs("jetmoe")[0])
    config = config.updated(model=config.model.shrunken(config.parallel, 16), optimizer={"name": "muon"})
    [(hidden, said)] = on_ranks(1, hidden_and_said, config)
    assert {name.split(".")[-2] for name in hidden} == {"kv_proj"}
    assert "warning: optimizer.name=muon leaves model.layers.*.mlp.input_linear.weight" in said


@pytest.mark.slow
def test_a_sample_of_the_census():
    """Falcon adds in place to a layer's output, and LongCat reads the weight of its router's layer."""
    features = ["recompute", "lora", "muon", "fp8"]
    for kind, outcomes in census.census_of(["falcon", "longcat_flash", "mamba"], features).items():
        assert all(outcomes[feature].startswith("agrees") for feature in features), (kind, outcomes)
