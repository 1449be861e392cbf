"""Compiled steps. On the stand-in each kernel is built for sm_90, and Triton's interpreter gives its values."""

import gc

import pytest
import torch

from megaloom.core.optimizer.lean import LeanAdamW
from megaloom.training import build
from megaloom.training.config.config_file import merge
from tests.cuda.steps import (
    FAMILIES,
    GRADIENT_TOLERANCE,
    LEAN,
    PACKED,
    PACKED_CORPUS,
    assert_near_fp64,
    in_a_rank,
    losses,
    pretrain_each,
    small,
    train_each,
)
from tests.support.commands import write_config
from tests.support.family_oracle import family_batch
from tests.support.ranks import on_ranks
from tests.support.runs import assemble, assert_same_tensors, train, train_rank

pytestmark = pytest.mark.cuda


def train_compiled(config):
    """The steps, the number of graphs, the reasons for breaks in them, and the GPUs that kernels were built for."""
    from torch._dynamo.utils import counters
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    (steps,) = train_each(config)
    kernels = [
        each for each in gc.get_objects() if issubclass(type(each), CachingAutotuner) and each.launchers
    ]
    targets = {kernel.device_props.cc for kernel in kernels}
    return steps, counters["stats"]["unique_graphs"], list(counters["graph_break"]), targets


# Their blocks are made of what the others compile, and a compilation takes a minute.
MIXTURES = ("qwen2", "qwen3_moe", "qwen3_5_moe", "glm4_moe")


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in MIXTURES])
def test_each_familys_block_compiles(family):
    model = FAMILIES[family]
    (steps, _, breaks, targets), _ = in_a_rank(
        train_compiled, small("bf16", model=model, train={"compile": True})
    )
    major, minor = torch.cuda.get_device_capability()
    assert targets == {10 * major + minor}
    assert breaks == []
    assert_near_fp64(steps, "bf16", model=model)


@pytest.mark.parametrize(
    ("kernels", "precision"),
    [("torch", "fp32"), ("torch", "fp8"), ("transformer_engine", "fp8"), ("apex", "bf16")],
)
def test_packed_documents_with_recompute_and_a_split_backward(kernels, precision):
    sections = {"train": {"compile": True, "recompute": "full"}, "parallel": {"schedule": "zbv"}}
    (steps, graphs, breaks, _), _ = in_a_rank(train_compiled, small(precision, kernels, **sections, **PACKED))
    # One for the blocks and two for the loss. torch's fp8 casts have at most one for each format and layout.
    assert not breaks and graphs in (range(4, 8) if (kernels, precision) == ("torch", "fp8") else [3])
    assert_near_fp64(steps, precision, **PACKED)


SHARED = FAMILIES["mixtral"] | {"shared_ffn_size": 32, "num_layers": 1}
OVERLAPPED = {
    "tp": (
        "bf16",
        {"num_layers": 2, "ffn_size": 64},
        {"tp": 2, "sequence_parallel": True, "overlap_tp": True},
    ),
    "ep": ("bf16", SHARED, {"ep": 2, "overlap_ep": True}),
    "ep-fp8": ("fp8", SHARED, {"ep": 2}),
}


def compiled_on_a_rank(config):
    from torch._dynamo.utils import counters

    return train_rank(config, family_batch)[0].gradients, list(counters["graph_break"])


@pytest.mark.parametrize(("precision", "model", "parallel"), OVERLAPPED.values(), ids=OVERLAPPED)
def test_a_block_that_communicates_compiles_whole(precision, model, parallel):
    config = small(precision, model=model, parallel=parallel, train={"compile": True, "micro_batch_size": 1})
    gradients, breaks = zip(*on_ranks(2, compiled_on_a_rank, config), strict=True)
    (expected,) = train(small("fp64", model=model), 1, family_batch)
    assert breaks == ([], [])
    assert_same_tensors(assemble(gradients), expected.gradients, GRADIENT_TOLERANCE[precision])


def lean_updates(config, fuse):
    """Only the update is compiled, so both ways get the same gradients."""
    build.LeanAdamW = lambda *args, **options: LeanAdamW(*args, **options | {"fuse": fuse})
    return train_each(config)[0]


def test_the_compiled_update_rounds_as_the_eager_one_does():
    config = small("fp32", model={"num_layers": 1}, train={"steps": 3}, **LEAN)
    [fused], [eager] = (on_ranks(1, lean_updates, config, fuse) for fuse in (True, False))
    assert_same_tensors(fused[-1].weights, eager[-1].weights, 1e-5)


DROPOUT = {"model": {"attention_dropout": 0.5, "hidden_dropout": 0.0}, "train": {"recompute": "selective"}}


def test_attentions_dropout_keeps_its_seeds_under_compiled_selective_recompute():
    configs = [small("bf16", **merge(DROPOUT, {"train": {"compile": each}})) for each in (True, False)]
    (compiled, eager), _ = in_a_rank(train_each, *configs)
    assert_same_tensors(compiled[0].gradients, eager[0].gradients, 0.06)


@pytest.mark.parametrize("data", [{}, PACKED_CORPUS], ids=["rows", "packed"])
def test_a_compiled_run_with_dropout_resumes_with_the_same_bits(data, tmp_path):
    train = {"device": "cuda", "precision": "bf16", "compile": True, "deterministic": True}
    sections = {"model": {"num_layers": 2, "dropout": 0.3}, "train": train | {"recompute": "selective"}}
    path = write_config(tmp_path, **sections, **data)
    whole, _ = in_a_rank(pretrain_each, path, ("whole", {}), ("cut", {"stop_at_step": 2}))
    resumed, _ = in_a_rank(pretrain_each, path, ("cut", {}))
    assert losses(resumed["cut"]) == losses(whole["whole"])
    assert resumed["cut"][-1]["grad_norm"] == whole["whole"][-1]["grad_norm"]
