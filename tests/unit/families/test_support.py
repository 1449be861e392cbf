"""Every family under every feature, against one plain process."""

import pytest

from megaloom.models.families.registry import BUILT_IN
from tests.support import runs as runs_module
from tests.support.commands import ROOT
from tests.support.family_oracle import family_batch
from tests.support.ranks import on_ranks
from tests.support.runs import assemble, assert_same_steps, assert_same_tensors, train
from tests.support.tiny import tiny_config
from tests.unit.families.support import CASES, FAMILIES, runs, sections_of, table

# `make test` has time for one case of each family that brings layers of its own.
QUICK = {(family, "tp-ring") for family in ("qwen3_5", "deepseek_v3", "gemma3", "gpt_oss", "nemotron_h")}
QUICK |= {("qwen3_next", "sp-zero_bubble")}


def slow_unless(is_quick, *values):
    return pytest.param(*values, marks=[pytest.mark.slow] * (not is_quick))


@pytest.mark.parametrize(
    ("family", "case"),
    [
        slow_unless((family, case) in QUICK, family, case)
        for family in FAMILIES
        for case in CASES
        if runs(family, case)
    ],
)
def test_a_layout_equals_one_process(family, case):
    sections = sections_of(family, case)
    plain = sections | {"parallel": {}, "train": sections["train"] | {"recompute": "none", "compile": False}}
    ours = train(tiny_config(**sections), CASES[case][1], family_batch)
    assert_same_steps(ours, train(tiny_config(**plain), 1, family_batch), 1e-10)


def first_steps(configs):
    """From the usual initial weights. The tests' large ones would magnify 8 bits' rounding."""
    runs_module.load_random_weights = lambda trainer: None
    return [runs_module.train_rank(config, family_batch)[0] for config in configs]


@pytest.mark.parametrize("family", [slow_unless(family == "qwen3_5", family) for family in FAMILIES])
def test_fp8_is_near_fp64(family):
    config = tiny_config(**sections_of(family) | {"train": {"steps": 1, "global_batch_size": 4}})
    if config.model.num_experts:
        config = config.updated(model=config.model.all_experts() | {"expert_ffn_size": 16, "hidden_size": 32})
    if config.model.activation == "relu":  # Rounding would move some inputs across its kink.
        config = config.updated(model={"activation": "gelu"})
    configs = [config.updated(train={"precision": each}) for each in ("fp8", "bf16", "fp64")]
    [[fp8, bf16, exact]] = on_ranks(1, first_steps, configs)
    assert fp8.losses != bf16.losses and fp8.losses == pytest.approx(exact.losses, rel=0.02)
    for step, tolerance in ((bf16, 0.06), (fp8, 0.35)):
        assert_same_tensors(assemble([step.gradients]), assemble([exact.gradients]), tolerance)


def test_the_manuals_table_is_that_of_these_tests():
    assert list(FAMILIES) == list(BUILT_IN)
    assert table() in (ROOT / "docs/models.md").read_text(encoding="utf-8"), table()
