"""The full-size recipes of the families with layers of their own."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from megaloom import Config
from megaloom.tools.verify import verify
from tests.unit.plan.helpers import EXAMPLES, dry_runs

pytestmark = pytest.mark.slow

RANKS = {
    "deepseek_v3_671b": 2048,
    "glm4_5_air": 128,
    "gemma3_27b": 64,
    "gpt_oss_20b": 32,
    "nemotron3_nano_30b_a3b": 32,
    "qwen3_5_27b": 64,
    "qwen3_5_35b_a3b": 32,
    "qwen3_next_80b_a3b": 128,
}


@pytest.mark.parametrize("recipe", RANKS)
def test_a_dry_run_counts_the_parameters_that_transformers_does(recipe):
    config = Config.load(EXAMPLES / f"{recipe}.yaml")
    run = dry_runs({recipe: (config, RANKS[recipe])})[recipe]
    model = run.config.model
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**model.huggingface.write_config(model))
        )
    assert run.parameters == sum(parameter.numel() for parameter in theirs.parameters())
    assert max(rank.memory.total for rank in run.ranks) < 80 * 2**30


@pytest.mark.parametrize("recipe", RANKS)
def test_a_recipe_passes_verify(recipe):
    verdict = verify(Config.load(EXAMPLES / f"{recipe}.yaml"))
    assert verdict.passed, str(verdict)
