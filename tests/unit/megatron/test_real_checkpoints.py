"""Checkpoints that Megatron itself wrote, with the steps that it went on to. They lie outside the project."""

import json
import shlex

import pytest

from megaloom import pretrain
from megaloom.tools.megatron import translate
from tests.support.commands import ROOT, read_metrics
from tests.support.ranks import on_ranks

FOLDER = ROOT.parent / "shared/fixtures/megatron-checkpoints"
NAMES = sorted(path.parent.name for path in FOLDER.glob("*/expected.json"))
ONE_PROCESS = """--tensor-model-parallel-size 1 --pipeline-model-parallel-size 1 --expert-model-parallel-size 1
    --parallel.vpp 1"""


def quietly(config):
    pretrain(config, loggers=[])


def go_on(name, run_dir, flags="", ranks=None):
    expected = json.loads((FOLDER / name / "expected.json").read_text())
    own = f"--load {FOLDER / name}/checkpoint --data-path {FOLDER}/corpus --save {run_dir} {flags}"
    ranks = ranks or expected["ranks"]
    config = translate("gpt", shlex.split(f"{(FOLDER / name / 'flags.txt').read_text()} {own}"), ranks).config
    on_ranks(ranks, quietly, config)
    return expected


def assert_as_expected(run_dir, expected):
    rows = read_metrics(run_dir)
    assert [row["step"] for row in rows] == [row["step"] for row in expected["next"]]
    for ours, theirs in zip(rows, expected["next"], strict=True):
        found = ours.get("loss/lm", ours["loss"]), ours["grad_norm"]
        assert found == pytest.approx((theirs["loss"], theirs["grad_norm"]), abs=expected["tolerance"])


@pytest.mark.parametrize("name", NAMES)
def test_it_goes_on_under_its_own_layout(name, tmp_path):
    assert_as_expected(tmp_path, go_on(name, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_goes_on_in_one_process(name, tmp_path):
    assert_as_expected(tmp_path, go_on(name, tmp_path, ONE_PROCESS, ranks=1))
