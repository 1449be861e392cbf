from dataclasses import astuple
from unittest.mock import patch

import pytest
import torch
from torch import nn

from megaloom.core.errors import UserError
from megaloom.core.pipeline import TensorSpec
from megaloom.models.families.llama import LlamaProvider
from megaloom.models.transformer import Transformer
from megaloom.tools.dry_run import dry_run
from megaloom.tools.dry_run.sampling import sampled_counts
from megaloom.tools.dry_run.summary import summarize
from tests.support.ranks import on_ranks
from tests.unit.plan.helpers import dry_runs, large_config


class Narrowing(nn.Module):
    def forward(self, hidden, microbatch):
        return hidden @ hidden.new_ones(7, 7)


class WrongShape(LlamaProvider):
    def build_mlp(self, layer):
        return Narrowing() if layer.index == 3 else super().build_mlp(layer)


class Peeking(nn.Module):
    def forward(self, hidden, microbatch):
        return hidden / hidden.max().item()


class ReadsValues(LlamaProvider):
    def build_mlp(self, layer):
        return Peeking()


class OnTheHost(nn.Module):
    def forward(self, hidden, microbatch):
        return hidden * torch.ones(hidden.shape[1])


class ForgetsTheDevice(LlamaProvider):
    def build_mlp(self, layer):
        return OnTheHost()


class Widened(Transformer):
    def input_specs(self, microbatch):
        return tuple(TensorSpec(spec.shape, torch.float32) for spec in super().input_specs(microbatch))

    def run_layers(self, hidden, microbatch):
        return super().run_layers(hidden.to(self.stage.dtype), microbatch)


class ExpectsOtherInputs(LlamaProvider):
    def build_model(self, stage):
        return Widened(self, stage)


PIPELINE = {"parallel": {"pp": 2}}
CASES = {
    "dense": (large_config(parallel={"tp": 2, "pp": 2, "sequence_parallel": True}), 8),
    "zero3": (large_config(parallel={"data_parallel": "zero3"}, train={"global_batch_size": 32768}), 16384),
    "experts": (large_config(model={"provider": "mixtral"}, parallel={"ep": 4}), 8),
    "chunked": (large_config(parallel={"tp": 2, "pp": 2, "sequence_parallel": True, "overlap_tp": True}), 8),
    "by turns": (large_config(model={"provider": "mixtral"}, parallel={"ep": 2, "overlap_ep": True}), 2),
    "experts in fp16": (large_config(model={"provider": "mixtral"}, train={"precision": "fp16"}), 8),
    "shape": (large_config(WrongShape(), **PIPELINE), 2),
    "values": (large_config(ReadsValues()), 1),
    "device": (large_config(ForgetsTheDevice()), 1),
    "specs": (large_config(ExpectsOtherInputs(), **PIPELINE), 2),
    "layout": (large_config(parallel={"tp": 3}), 3),
    "ramp": (large_config(train={"batch_ramp": [{"batch_size": 4, "until_steps": 5}]}), 8),
}


@pytest.fixture(scope="module")
def runs():
    return dry_runs(CASES)


def test_traffic_is_what_the_layout_implies(runs):
    first, _ = runs["dense"].ranks
    flows, microbatches, residual = first.traffic.flows, 4, 2 * 4096 * 1024 * 2
    assert flows["pp", "send"].calls == microbatches
    assert flows["pp", "send"].sent_bytes == microbatches * residual / 2
    # Two in a layer's forward pass, two in its backward pass, and the embedding's.
    scatters = microbatches * (4 * first.layers + 1)
    assert flows["tp", "reduce_scatter"].calls == scatters
    assert flows["tp", "reduce_scatter"].sent_bytes == scatters * residual / 2
    assert flows["dp", "reduce_scatter"].sent_bytes == first.memory.gradients / 2
    assert flows["dp", "all_gather"].sent_bytes == first.memory.weights / 2


def test_exposed_traffic_is_counted_apart(runs):
    def flow(name, *key):
        return runs[name].ranks[0].traffic.flows[key]

    # Only in the backward pass is there a weight gradient to compute meanwhile.
    whole, layers = flow("dense", "tp", "reduce_scatter"), runs["dense"].ranks[0].layers
    assert whole.exposed_bytes == pytest.approx(whole.sent_bytes * (2 * layers + 1) / (4 * layers + 1))
    assert flow("chunked", "tp", "send").exposed_bytes == 0 < flow("chunked", "tp", "send").sent_bytes
    alone, paired = (flow(name, "ep", "all_to_all") for name in ("experts", "by turns"))
    assert alone.exposed_bytes == alone.sent_bytes
    # Of four microbatches, the first forward pass and the last backward pass have no partner.
    assert paired.exposed_bytes == pytest.approx(paired.sent_bytes / 4, rel=1e-3)


def test_zero3_keeps_only_its_shard_in_a_huge_world(runs):
    run = runs["zero3"]
    assert 1 <= run.ranks[0].memory.gradients / (4 * run.parameters / 16384) < 1.1


def test_routing_is_taken_to_be_balanced(runs):
    rows = 2 * 4096 * 2 * 1024 * 2
    # Four layers, each there and back in both passes, and a quarter of the rows stay.
    sent = runs["experts"].ranks[0].traffic.flows["ep", "all_to_all"].sent_bytes
    assert sent == pytest.approx(4 * 4 * rows * 3 / 4, rel=1e-4)
    assert runs["experts in fp16"].parameters == runs["experts"].parameters


def test_the_summary_calls_its_figures_predictions(runs):
    text, peak = summarize(runs["dense"]), max(rank.memory.total for rank in runs["dense"].ranks)
    assert (
        f"Predicted peak: {peak / 2**20:.1f} MiB" in text or f"Predicted peak: {peak / 2**30:.1f} GiB" in text
    )
    assert "Predicted memory" in text and "Predicted traffic" in text


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("shape", ["pipeline rank 1", "test_dry_run.py", "hidden.new_ones(7, 7)", "1024"]),
        ("values", ["test_dry_run.py", "hidden.max().item()", "needs a tensor's values"]),
        ("device", ["torch.ones(hidden.shape[1])", "device"]),
        ("specs", ["Pipeline rank 0 sends", "bfloat16", "float32"]),
        ("layout", ["parallel.tp=3 does not divide"]),
        ("ramp", ["batch_ramp.batch_size=4 is not a multiple"]),
    ],
)
def test_a_faulty_run_is_named(runs, case, words):
    assert isinstance(runs[case], UserError)
    assert all(word in str(runs[case]) for word in words), runs[case]


def sampled_and_whole(config, ranks):
    sampled = dry_run(config, ranks)
    with patch("megaloom.tools.dry_run.run.sampled_counts", lambda *args: args[-1:]):
        return sampled, dry_run(config, ranks)


LONG_STEPS = [
    {"pp": 3},
    {"pp": 2, "vpp": 2},
    {"data_parallel": "zero3"},
    {"pp": 3, "schedule": "zero_bubble"},
    {"pp": 3, "schedule": "zbv"},
    {"pp": 3, "schedule": "dualpipe_v"},
    {"pp": 3, "overlap_ep": True},
    {"pp": 3, "vpp": 2, "overlap_ep": True},
    {"pp": 3, "data_parallel": "zero3"},
    {"overlap_ep": True},
]


@pytest.mark.parametrize(
    "parallel",
    [pytest.param(each, marks=[pytest.mark.slow] * (index > 0)) for index, each in enumerate(LONG_STEPS)],
    ids=str,
)
def test_two_short_steps_stand_for_a_long_one(parallel):
    model = {"provider": "mixtral", "num_layers": 6}
    config = large_config(model=model, parallel=parallel | {"ep": 2}, train={"global_batch_size": 24 * 4})
    layout = config.parallel
    assert len(sampled_counts(layout.pass_order, layout.pp, 0, layout.vpp, 24)) == 2
    [(sampled, whole)] = on_ranks(1, sampled_and_whole, config, 2 * layout.pp)
    for ours, exact in zip(sampled.ranks, whole.ranks, strict=True):
        assert ours.memory == pytest.approx(exact.memory, rel=1e-3)
        assert ours.traffic.sent == exact.traffic.sent
        assert ours.traffic.flows.keys() == exact.traffic.flows.keys()
        for key, flow in exact.traffic.flows.items():
            assert astuple(ours.traffic.flows[key]) == pytest.approx(astuple(flow), rel=1e-9), key


def test_a_step_that_never_repeats_itself_runs_whole():
    assert sampled_counts("gpipe", 4, 0, 1, 100) == (100,)
    assert sampled_counts("interleaved", 4, 0, 2, 101) == (101,)
