"""Preferences, distillation, scoring and generation on CUDA."""

import pytest
import torch

from megaloom.data.corpus.mock import MOCK
from megaloom.training.config.config_file import merge
from tests.cuda.steps import FAMILIES, GRADIENT_TOLERANCE, PACKED, small
from tests.cuda.test_steady_step import config_in, watch_a_step
from tests.support.ranks import on_ranks
from tests.support.runs import assert_same_tensors, train
from tests.unit.training.test_inference import asked
from tests.unit.two_models.test_layouts import paired_batch

pytestmark = pytest.mark.cuda

DPO = {
    "train": {"preference": {"reference": MOCK}},
    "data": {"paths": [], "preferences": MOCK, "eod_token": 0},
}
DISTILL = {"train": {"distill": {"teacher": MOCK, "weight": 0.5, "temperature": 2.0}}}


@pytest.mark.parametrize("sections", [DPO, DISTILL], ids=["dpo", "distill"])
def test_a_pipeline_of_two_models_never_waits(sections, tmp_path):
    assert on_ranks(2, watch_a_step, config_in(tmp_path, parallel={"pp": 2}, **sections)) == [{}] * 2


@pytest.mark.parametrize(
    ("sections", "compiles"), [(DPO, False), (DISTILL, True)], ids=["dpo", "compiled-distill"]
)
def test_gradients_are_near_fp64s(sections, compiles):
    sections = merge(merge(PACKED, sections), {"model": {"num_layers": 1, "init_std": 0.2}})
    [expected] = train(small("fp64", **sections), 1, paired_batch)
    [ours] = train(small("bf16", **merge(sections, {"train": {"compile": compiles}})), 1, paired_batch)
    assert_same_tensors(ours.gradients, expected.gradients, GRADIENT_TOLERANCE["bf16"])


def first_answers(config):
    log_probs, *texts = asked(config)[0][0]
    return log_probs.device.type, log_probs.cpu().double(), texts


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp8", 0.1)])
def test_scores_and_samples_are_the_cpus(precision, tolerance, tmp_path):
    model = FAMILIES["mixtral"] | {"num_layers": 1, "init_std": 0.2}
    sections = {"model": model, "data": {"paths": [MOCK]}, "checkpoint": {"save": False}}
    sections["train"] = {"initial_loss_scale": 2.0**16}
    [(_, expected, texts)] = on_ranks(1, first_answers, small("fp64", run_dir=tmp_path / "cpu", **sections))
    [(device, ours, drawn)] = on_ranks(1, first_answers, small(precision, run_dir=tmp_path, **sections))
    assert device == "cuda" and (ours - expected).norm() < tolerance * expected.norm()
    assert drawn == texts or precision == "fp8"
    assert torch.tensor(drawn[0]).shape == (7, 3)
