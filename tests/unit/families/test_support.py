"""Every family under every feature, against one plain process."""

import pytest

from megaloom.models.families.registry import BUILT_IN
from tests.support.commands import ROOT
from tests.support.family_oracle import family_batch
from tests.support.runs import assert_same_steps, assert_same_tensors, train
from tests.support.tiny import tiny_config
from tests.unit.families.support import CASES, FAMILIES, runs, sections_of, table

# `make test` has time for one case of each family that brings layers of its own.
QUICK = {(family, "tp-ring") for family in ("qwen3_5", "deepseek_v3", "gemma3", "gpt_oss", "nemotron_h")}
QUICK |= {(family, "sp-zero_bubble") for family in ("qwen3_next", "deepseek_v3", "nemotron_h")}
QUICK |= {("gpt_oss", "all_to_all-zero3")}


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


@pytest.mark.parametrize("family", [slow_unless(family == "qwen3_5", family) for family in FAMILIES])
def test_fp8_is_near_fp64(family):
    sections = sections_of(family)
    config = tiny_config(**sections | {"train": {"steps": 1, "global_batch_size": 4}})
    if config.model.num_experts:
        config = config.updated(model=config.model.all_experts())
    narrow = [
        train(config.updated(train={"precision": each}), 1, family_batch)[0] for each in ("fp8", "bf16")
    ]
    [expected] = train(config, 1, family_batch)
    assert narrow[0].losses != narrow[1].losses
    assert narrow[0].losses == pytest.approx(expected.losses, rel=0.02)
    assert_same_tensors(narrow[1].gradients, expected.gradients, 0.15)
    fp8, exact = narrow[0].gradients, expected.gradients
    assert sum((fp8[name] - exact[name]).square().sum() for name in exact) ** 0.5 < 0.35 * expected.grad_norm


def test_the_manuals_table_is_that_of_these_tests():
    assert list(FAMILIES) == list(BUILT_IN)
    assert table() in (ROOT / "docs/models.md").read_text(encoding="utf-8"), table()
