"""Experts, context parallelism, zero-bubble schedules and multi-token prediction, alone and together."""

import itertools
import random

import pytest
import torch

from examples.gated_attention import GatedProvider
from megaloom import UserError, default_data_step
from megaloom.core import comm, parallel_state
from megaloom.core.expert_parallel import ExpertLinear
from megaloom.core.kernels import block_attention
from megaloom.core.kernels.attention import attend as plain_attention
from megaloom.core.sharding import spec_of
from megaloom.models import LlamaProvider, MixtralProvider
from megaloom.models.building import whole_model_plan
from megaloom.models.layers.attention import Attention
from megaloom.models.layers.experts import Router
from megaloom.models.layers.mlp import MLP
from megaloom.models.layers.multi_token import with_lookahead
from megaloom.training.config.checks import check_run
from megaloom.training.evaluation import evaluate
from tests.support.oracle import Reference, train_oracle
from tests.support.ranks import on_ranks
from tests.support.runs import (
    assemble,
    assert_same_steps,
    assert_same_tensors,
    load_random_weights,
    local_weights,
    train,
)
from tests.support.tiny import global_batch, tiny_config
from tests.unit.training.test_step import on_trainers, take_step

SPARSE = {"provider": "mixtral", "num_layers": 3, "num_experts": 4, "ffn_size": 12, "num_kv_heads": 2}
SP, PACKED = {"sequence_parallel": True}, {"reset_attention_mask": True}
SGD = {"name": "sgd", "eps": 1e-8, "lr": 0.5}


def check(ranks, batches=global_batch, tolerance=1e-10, **sections):
    config = tiny_config(**sections)
    assert_same_steps(
        train(config, ranks, batches), train_oracle(Reference(config.model), config, batches), tolerance
    )


AXES = {
    "tp": [1, 2],
    "sequence_parallel": [False, True],
    "pp": [1, 2],
    "schedule": ["gpipe", "1f1b", "interleaved", "zero_bubble", "zbv", "dualpipe_v"],
    "overlaps": [False, True],
    "cp": [None, "ring", "all_to_all"],
    "ep": [1, 2],
    "expert_tp": [1, 2],
    "data_parallel": ["ddp", "fast_ddp", "zero1", "zero3"],
    "recompute": ["none", "selective", "full"],
    "tied": [False, True],
    "offload": [False, True],
}


def ranks_for(case):
    """Two ranks hold each dense weight: they split either the sequences or the batch."""
    return max(case["tp"] * 2, case["ep"] * case["expert_tp"]) * case["pp"]


def pairwise_cases():
    """A seeded set of cases in which each value of an axis meets each value of every other."""
    generator = random.Random(0)
    missing = {
        frozenset(pair)
        for a, b in itertools.combinations(AXES, 2)
        for pair in itertools.product(*([(x, v) for v in AXES[x]] for x in (a, b)))
    }
    while missing:
        tries = [{axis: generator.choice(values) for axis, values in AXES.items()} for _ in range(150)]
        tries = [
            case for case in tries if case["tp"] > 1 or not case["sequence_parallel"] or len(missing) < 20
        ]
        covers = [missing & set(map(frozenset, itertools.combinations(case.items(), 2))) for case in tries]
        best = max(range(len(tries)), key=lambda i: (len(covers[i]), -ranks_for(tries[i])))
        missing -= covers[best]
        yield tries[best]


def sections_of(case):
    parallel = {key: case[key] for key in case.keys() - {"cp", "recompute", "tied", "overlaps", "offload"}}
    if case["overlaps"]:
        parallel["overlap_tp"], parallel["keep_gathered"] = (
            case["sequence_parallel"],
            case["data_parallel"] == "zero3",
        )
        parallel["overlap_ep"] = case["schedule"] in ("1f1b", "interleaved")
    parallel |= {"cp": 2, "context_parallel": case["cp"]} if case["cp"] else {}
    parallel |= {"vpp": 2} if case["schedule"] == "interleaved" else {}
    model = SPARSE | {
        "tie_embeddings": case["tied"],
        "bias": True,
        "dense_layers": [1],
        "z_loss_weight": 0.01,
    }
    train_section = {"recompute": case["recompute"], "steps": 2, "global_batch_size": 8}
    sections = {"train": train_section, "data": PACKED, "optimizer": {"offload": case["offload"]}}
    return {"model": model, "parallel": parallel, **sections}


def name_of(case):
    return "-".join(map(str, case.values()))


CASES = list(pairwise_cases())


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[pytest.mark.slow] * (n % 2)) for n, case in enumerate(CASES)],
    ids=name_of,
)
def test_every_pair_of_choices_matches_the_oracle(case):
    check(ranks_for(case), **sections_of(case))


@pytest.mark.slow
def test_sixteen_ranks_with_every_axis_above_one():
    parallel = {"tp": 2, "pp": 2, "cp": 2, "ep": 2, "schedule": "zbv", **SP}
    model = SPARSE | {"shared_ffn_size": 8, "mtp_depth": 1}
    check(16, model=model, parallel=parallel, train={"steps": 2, "global_batch_size": 8})


def padded_batch(step, config):
    batch = global_batch(step, config)
    batch["padding_mask"] = torch.arange(12) >= torch.arange(len(batch["tokens"]))[:, None] % 11 + 2
    batch["loss_mask"] = batch["loss_mask"] * ~batch["padding_mask"]
    return batch


ROUTING = {
    "four ways, one kv head": (4, {"num_kv_heads": 1, "bias": True}, {"ep": 4, "tp": 2, "expert_tp": 1}),
    "tensor parallel with no expert parallelism": (2, {"bias": True, "activation": "gelu"}, {"tp": 2}),
    "sigmoid, bias updates and a shared expert": (
        4,
        {"router_score": "sigmoid", "router_bias_rate": 0.05, "balance_loss_weight": 0, "shared_ffn_size": 8},
        {"ep": 2, "tp": 2, **SP},
    ),
    "top 1, not normalised": (2, {"top_k": 1, "normalize_top_k": False, "z_loss_weight": 0.1}, {"ep": 2}),
    "a heavy balance loss": (4, {"balance_loss_weight": 100}, {"tp": 2, "cp": 2, "ep": 2}),
    "balance over the microbatch": (
        4,
        {"balance_loss_weight": 1, "balance_loss_scope": "microbatch"},
        {"cp": 2},
    ),
    "a capacity": (2, {"capacity_factor": 0.8}, {"ep": 2}),
    "a capacity on one rank": (1, {"capacity_factor": 0.8}, {}),
    "a capacity for the first positions": (2, {"capacity_factor": 0.8, "drop_policy": "position"}, {"ep": 2}),
    "a capacity for the weightiest": (1, {"capacity_factor": 0.8, "drop_policy": "weight"}, {}),
    "Megatron's counts": (
        1,
        {
            "router_counts": "megatron",
            "router_score": "sigmoid",
            "router_bias_rate": 0.2,
            "capacity_factor": 1,
        },
        {},
    ),
    "Sinkhorn, top 1": (
        2,
        {"sinkhorn": True, "top_k": 1, "router_score": "sigmoid", "normalize_top_k": False},
        {"ep": 2},
    ),
    "Sinkhorn, top 2": (1, {"sinkhorn": True, "normalize_top_k": False}, {}),
    "replicas on both sides of the pipeline": (8, {}, {"cp": 2, "pp": 2, "order": "tp-cp-ep-pp-dp"}),
    "a stage with no experts": (4, {"dense_layers": [0, 1]}, {"pp": 2, "ep": 2, "layers_per_stage": [2, 1]}),
}


@pytest.mark.parametrize("case", ROUTING)
def test_routing_with_padding(case):
    ranks, model, parallel = ROUTING[case]
    sections = {"global_batch_size": 8, "recompute": "full" if "bias updates" in case else "none"}
    model = model if "pp" in parallel else model | {"num_layers": 2}
    check(ranks, padded_batch, model=SPARSE | model, parallel=parallel, train=sections, optimizer=SGD)


def test_microbatches_can_weigh_alike():
    sections = {"global_batch_size": 8, "loss_mean": "microbatches"}
    check(4, padded_batch, model=SPARSE, parallel={"cp": 2}, train=sections, optimizer=SGD)


def test_the_grouped_multiply_in_fp32():
    check(2, tolerance=1e-5, model=SPARSE, parallel={"ep": 2}, train={"precision": "fp32"})


def test_an_expert_bias_sums_its_gradient_in_fp32():
    state = whole_model_plan(MixtralProvider(), torch.device("cpu"), torch.bfloat16).state
    layer = ExpertLinear(state, 2, 8, 8, init=0.0, bias=True).to_empty(device="cpu").bfloat16()
    rows = torch.zeros(1024, 8, dtype=torch.bfloat16)
    layer(rows, torch.tensor([1024, 1024], dtype=torch.int32)).sum().backward()
    assert layer.bias.grad[:, 0].tolist() == [1024, 0]


@pytest.mark.slow
def test_experts_ring_attention_and_deferred_weight_gradients_under_inductor():
    parallel = {"cp": 2, "ep": 2, "schedule": "zbv"}
    model = SPARSE | {"num_layers": 2, "dense_layers": [0]}
    check(2, tolerance=1e-5, model=model, parallel=parallel, train={"precision": "fp32", "compile": True})


class StarvingProvider(MixtralProvider):
    """Sends every token to the first expert, in the second step only."""

    def after_step(self, stages, tallies):
        for router in (
            module for stage in stages for module in stage.modules() if isinstance(module, Router)
        ):
            router.bias[0] = 10 - router.bias[0]


class StarvingReference(Reference):
    def after_step(self):
        for bias in self.router_biases.values():
            bias[0] = 10 - bias[0]


@pytest.mark.parametrize(
    ("strategy", "precision", "tolerance"), [("zero1", "fp64", 1e-10), ("zero3", "fp32", 1e-5)]
)
def test_a_rank_that_gets_no_tokens(strategy, precision, tolerance):
    config = tiny_config(
        StarvingProvider(),
        model=SPARSE | {"top_k": 1, "normalize_top_k": False, "router_bias_rate": 1, "bias": True},
        parallel={"ep": 2, "data_parallel": strategy},
        train={"global_batch_size": 8, "precision": precision},
    )
    expected = train_oracle(StarvingReference(config.model), config)
    assert not expected[1].gradients["layers.0.mlp.up.weight"][1:].any()
    assert_same_steps(train(config, 4), expected, tolerance)


def biases_and_loads(trainer, evaluates):
    load_random_weights(trainer)
    samples = [{key: value[0] for key, value in global_batch(9, trainer.config).items()}]
    for step in (1, 2):
        if evaluates:
            evaluate(trainer, {"": samples}, "valid")
        metrics = trainer.provider.tally_metrics(take_step(trainer, step).tallies)
    buffers = {
        name: buffer.tolist()
        for stage in trainer.model.stages.values()
        for name, buffer in stage.named_buffers()
    }
    return buffers, metrics


def test_evaluation_and_recompute_leave_the_loads_and_biases_alone():
    model = SPARSE | {"router_bias_rate": 0.01, "dense_layers": [0]}
    ((buffers, metrics),) = on_trainers(1, tiny_config(model=model), biases_and_loads, False)
    parallel = {"pp": 2, "ep": 2, "layers_per_stage": [1, 2], "data_parallel": "zero3"}
    ranks = on_trainers(
        4, tiny_config(model=model, parallel=parallel, train={"recompute": "full"}), biases_and_loads, True
    )
    assert ranks == [({}, metrics)] * 2 + [(buffers, metrics)] * 2
    assert any(buffers["layers.1.mlp.router.bias"])
    assert sum(metrics[f"expert_load/{expert}"] for expert in range(4)) == pytest.approx(1)


def weights_and_norm_of_ones(trainer):
    buckets = trainer.optimizer.buckets
    buckets.finish()
    for bucket in buckets.buckets:
        bucket.owned_gradients.fill_(1)
    return local_weights(trainer), buckets.replicas.gradient_norm().item() ** 2


@pytest.mark.parametrize(
    "parallel", [{"tp": 2, "ep": 2, "expert_tp": 1}, {"ep": 2, "expert_tp": 2, "data_parallel": "zero3"}]
)
def test_experts_start_the_same_and_count_once_under_any_layout(parallel):
    model = SPARSE | {"bias": True}
    one = assemble(on_trainers(1, tiny_config(model=model), local_weights))
    config = tiny_config(model=model, parallel=parallel, train={"global_batch_size": 8})
    weights, squares = zip(*on_trainers(4, config, weights_and_norm_of_ones), strict=True)
    assert_same_tensors(assemble(weights), one, 0)
    assert len(one["layers.0.mlp.up.weight"].unique(dim=0)) == 4
    assert squares == pytest.approx([sum(weight.numel() for weight in one.values())] * 4)


def masked_shards(step, config):
    """One rank's tokens are all masked, then a whole microbatch, then the batch."""
    batch = global_batch(step, config)
    batch["loss_mask"][{1: (slice(None), slice(3, 9)), 2: slice(0, 2), 3: slice(None)}[step]] = 0
    return batch


@pytest.mark.parametrize("method", ["ring", "all_to_all"])
def test_context_parallelism_with_masked_shards_and_learned_positions(method):
    check(
        2,
        masked_shards,
        model={"provider": "gpt", "num_kv_heads": 1, "num_layers": 2},
        parallel={"cp": 2, "context_parallel": method},
        train={"recompute": "selective"},
    )


@pytest.mark.parametrize("method", ["ring", "all_to_all"])
def test_three_context_ranks_with_grouped_queries_and_documents(method):
    model = {"num_heads": 6, "num_kv_heads": 2, "num_layers": 2}
    check(3, model=model, parallel={"cp": 3, "context_parallel": method}, data=PACKED)


class SlicedDocumentsProvider(LlamaProvider):
    def sequence_fields(self):
        return [*super().sequence_fields(), "document_ids"]


def test_document_ids_may_be_sliced_like_the_tokens():
    config = tiny_config(SlicedDocumentsProvider(), model={"num_layers": 1}, parallel={"cp": 2}, data=PACKED)
    assert_same_steps(train(config, 2), train_oracle(Reference(config.model), config), 1e-10)


def test_a_custom_loss_on_whole_sequences_under_context_parallelism():
    from tests.unit.training.test_custom_providers import GatedReference

    sections = {"model": {"num_layers": 3}, "train": {"global_batch_size": 4}}
    config = tiny_config(GatedProvider(), parallel={"cp": 2, "tp": 2, **SP}, **sections)
    assert_same_steps(train(config, 4), train_oracle(GatedReference(config.model), config), 1e-10)


class PlainAttention(Attention):
    def attend(self, query, key, value, microbatch):
        return plain_attention(query, key, value)


class PlainAttentionProvider(LlamaProvider):
    def build_attention(self, layer):
        return PlainAttention(layer)


def test_attention_that_ignores_the_other_context_ranks_is_refused():
    config = tiny_config(PlainAttentionProvider(), model={"num_layers": 1}, parallel={"cp": 2})
    with pytest.raises(UserError, match="saw only this rank's tokens"):
        train(config, 2)


def ring_events(trainer):
    events, exchange, attend = [], comm.exchange, block_attention.forward
    comm.exchange = lambda *args: comm.Work(
        [events.append("send") or exchange(*args)], lambda: events.append("wait")
    )
    block_attention.forward = lambda *args: events.append("attend") or attend(*args)
    take_step(trainer)
    return events[:11]


def test_ring_transfers_run_beside_attention_and_all_ranks_work_alike():
    expected = ["send", *["attend"] * 3, "wait", "send", *["attend"] * 2, "wait", *["attend"] * 2]
    assert (
        on_trainers(3, tiny_config(model={"num_layers": 1}, parallel={"cp": 3}), ring_events)
        == [expected] * 3
    )


def slice_a_batch():
    parallel_state.initialize_model_parallel(context_parallel_size=2)
    batch = {
        "ids": torch.arange(8)[None],
        "aux": {"tags": torch.arange(8)[None] + 10},
        "whole": torch.arange(8)[None],
    }
    sliced = default_data_step(iter([batch]), sequence_fields=["ids", "aux.tags"])
    return sliced["ids"][0].tolist(), sliced["aux"]["tags"][0].tolist(), sliced["whole"].shape[1]


def test_the_default_data_step_slices_the_fields_that_it_is_given():
    assert on_ranks(2, slice_a_batch) == [
        ([0, 1, 6, 7], [10, 11, 16, 17], 8),
        ([2, 3, 4, 5], [12, 13, 14, 15], 8),
    ]


@pytest.mark.parametrize(
    ("ranks", "shared", "parallel"),
    [
        (4, True, {"pp": 2, "vpp": 2}),
        (4, True, {"pp": 2, "schedule": "zbv"}),
        (6, False, {"pp": 3, "schedule": "zero_bubble"}),
        (4, True, {"pp": 2, "cp": 2, "schedule": "zbv", "data_parallel": "zero3"}),
        (4, False, {"tp": 2, **SP}),
    ],
)
def test_multi_token_prediction(ranks, shared, parallel):
    model = {
        "num_layers": 4,
        "mtp_depth": 3,
        "mtp_shared": shared,
        "mtp_loss_weight": 0.5,
        "tie_embeddings": shared,
    }
    sections = {"data": PACKED, "train": {"micro_batch_size": 3, "steps": 2}}
    check(ranks, model=model, parallel=parallel | {"bucket_size": 1}, **sections)


class WideEmbeddingProvider(LlamaProvider):
    @property
    def embedding_init(self):
        return 3.0


def test_the_lookahead_starts_from_the_same_embedding_as_the_first_stage():
    config = tiny_config(WideEmbeddingProvider(), model={"mtp_depth": 1})
    stage = config.model.build_model(whole_model_plan(config.model, torch.device("cpu"), torch.float32))
    assert spec_of(stage.mtp.embedding.weight).init == spec_of(stage.embedding.weight).init == 3


def test_lookahead_stops_at_documents_that_only_cu_seqlens_marks():
    batch = global_batch(1, tiny_config(data=PACKED))
    expected = with_lookahead(batch, 2)["mtp_mask"]
    begins = batch.pop("document_ids").diff(prepend=torch.full((12, 1), -1)).flatten() != 0
    batch["cu_seqlens"] = torch.cat([begins.nonzero()[:, 0], torch.tensor([len(begins)])]).int()
    assert torch.equal(with_lookahead(batch, 2)["mtp_mask"], expected)


def reductions_and_weight_gradients(trainer):
    from megaloom.core.kernels import matmul

    events, scatter, accumulate = [], comm.reduce_scatter, matmul.accumulate_weight_gradient
    comm.reduce_scatter = lambda *args: events.append("reduce") or scatter(*args)
    matmul.accumulate_weight_gradient = lambda *args: events.append("multiply") or accumulate(*args)
    take_step(trainer)
    return events


class PromptedMLP(MLP):
    """Gives a linear layer a parameter as its input."""

    def __init__(self, layer):
        super().__init__(layer)
        self.prompt = layer.tp.parameter((1, layer.config.hidden_size), init=0.0, used_on="whole")

    def forward(self, hidden, microbatch):
        return super().forward(hidden, microbatch) + super().forward(self.prompt, microbatch)


class PromptedProvider(LlamaProvider):
    def build_mlp(self, layer):
        return PromptedMLP(layer)


def test_a_deferred_weight_gradient_outlives_a_freed_parameter():
    def steps(**parallel):
        sections = {"model": {"num_layers": 3}, "train": {"steps": 1, "global_batch_size": 4}}
        return train(tiny_config(PromptedProvider(), parallel=parallel, **sections), 2)

    assert_same_steps(steps(data_parallel="zero3", schedule="zbv"), steps(), 1e-10)


def test_under_zbv_buckets_leave_while_weight_gradients_are_still_computed():
    for events in on_trainers(
        4, tiny_config(parallel={"pp": 2, "schedule": "zbv"}), reductions_and_weight_gradients
    ):
        assert "multiply" in events[events.index("reduce") :]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"parallel": {"ep": 2}}, "need a model with experts"),
        ({"model": SPARSE, "parallel": {"ep": 3}}, "does not divide model.num_experts=4"),
        ({"model": SPARSE, "parallel": {"expert_tp": 8}}, "does not divide model.expert_ffn_size=12"),
        ({"model": {"expert_ffn_size": 8}}, "no effect with model.num_experts=0"),
        ({"model": {"top_k": 3}}, "no effect with model.num_experts=0"),
        ({"parallel": {"cp": 4}}, "8 must divide data.seq_length=12"),
        ({"model": {"dropout": 0.1}, "parallel": {"cp": 2}}, "no attention dropout"),
        ({"parallel": {"cp": 3, "context_parallel": "all_to_all"}}, "divide model.num_heads=4"),
        ({"parallel": {"schedule": "zero_bubble", "vpp": 2}}, "needs parallel.vpp=1"),
    ],
)
def test_combinations_that_cannot_work_are_refused_before_launch(sections, message):
    with pytest.raises(UserError, match=message):
        check_run(tiny_config(**sections), 24)


@pytest.mark.parametrize(("ranks", "ep"), [(4, 1), pytest.param(8, 2, marks=pytest.mark.slow)])
def test_context_parallelism_with_the_pipeline_inside_the_replicas(ranks, ep):
    parallel = {"order": "tp-cp-ep-pp-dp", "cp": 2, "pp": 2, "ep": ep, "data_parallel": "zero3"}
    check(ranks, model=SPARSE, parallel=parallel, train={"steps": 2})
