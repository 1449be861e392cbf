"""Whole eager steps on CUDA, against the same steps in fp64 on the CPU."""

import pytest
import torch

from megaloom import Config, prepare_model, pretrain
from megaloom.core.kernels.kv_cache import KVCache
from megaloom.models.families.registry import BUILT_IN
from megaloom.tools.generate import Sampling, generate_tokens
from megaloom.training.saved_models import open_saved_model
from tests.cuda.steps import (
    FAMILIES,
    LEAN,
    ON_STAND_IN,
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
from tests.support.predictor import Predictor
from tests.support.ranks import on_ranks
from tests.support.runs import assert_same_steps, assert_same_tensors, train
from tests.unit.training import test_rollback as rollback

pytestmark = pytest.mark.cuda


def test_no_family_is_left_out():
    assert FAMILIES.keys() == BUILT_IN.keys()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family):
    model, precisions = FAMILIES[family], ("fp32", "bf16", "fp16")
    runs, _ = in_a_rank(train_each, *(small(precision, model=model) for precision in precisions))
    for precision, steps in zip(precisions, runs, strict=True):
        assert_near_fp64(steps, precision, model=model)


@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_recompute_repeats_dropout_in_packed_documents(recompute):
    sections = {"model": {"dropout": 0.2}, **PACKED}
    configs = [small("bf16", train={"recompute": kind}, **sections) for kind in (recompute, "none")]
    (recomputed, kept), _ = in_a_rank(train_each, *configs)
    assert_same_tensors(recomputed[0].gradients, kept[0].gradients, 0.01)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_lora(precision):
    model = {"lora": {"rank": 8, "alpha": 4}}  # The tests' random adapters would dwarf the weights.
    (steps,), _ = in_a_rank(train_each, small(precision, model=model))
    assert all("lora" in name for name in steps[0].gradients)
    assert_near_fp64(steps, precision, model=model)


@pytest.mark.parametrize("ranks", [1, 2])
def test_muon(ranks):
    sections = {"optimizer": {"name": "muon"}, "train": {"steps": 2}}
    found, expected = train(small("fp32", **sections), ranks), train(small("fp64", **sections), 1)
    updates = [
        {name: last.weights[name] - first.weights[name] for name in last.weights}
        for first, last in (found, expected)
    ]
    assert_same_tensors(*updates, 0.1)  # A GPU orthogonalises in bf16.


@pytest.mark.parametrize(
    ("kernels", "precision", "family", "tolerance", "used"),
    [
        ("apex", "fp32", "gpt", 1e-5, {"norm", "accumulate", "adam"}),
        ("transformer_engine", "fp32", "qwen3", 1e-5, {"norm"}),
        ("transformer_engine", "bf16", "mistral", 0.05, {"norm", "attention"}),
    ],
)
def test_libraries_agree_with_torch(kernels, precision, family, tolerance, used):
    sections = {"model": FAMILIES[family], "train": {"steps": 2}}
    runs, counts = in_a_rank(train_each, *(small(precision, name, **sections) for name in (kernels, "torch")))
    assert_same_steps(*runs, tolerance)
    assert not ON_STAND_IN or set(counts) == used


@pytest.mark.parametrize("precision", ["fp8"])
@pytest.mark.parametrize("kernels", ["torch", "transformer_engine"])
def test_fp8_gradients(kernels, precision):
    runs, counts = in_a_rank(train_each, *(small(name, kernels) for name in ("fp8", "bf16")))
    assert_near_fp64(runs[0], precision)
    with pytest.raises(AssertionError, match="is off by"):
        assert_same_tensors(runs[0][0].gradients, runs[1][0].gradients, 0.05)
    # Three multiplies of four linear layers, in two blocks and two microbatches. The head has none.
    assert not ON_STAND_IN or kernels == "torch" or counts["gemm"] == 3 * 4 * 2 * 2


@pytest.mark.parametrize("precision", ["fp8"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_fp8_learns_as_bf16_does(device, precision, tmp_path):
    train_section = {"device": device, "compile": False, "steps": 40, "micro_batch_size": 8}
    path = write_config(tmp_path, model={"num_layers": 1}, train=train_section, optimizer={"lr": 0.02})
    runs, _ = in_a_rank(pretrain_each, path, *((name, {"precision": name}) for name in ("fp8", "bf16")))
    narrow, wide = (sum(losses(rows)[-10:]) / 10 for rows in runs.values())
    assert wide < 0.6 * runs["bf16"][0]["loss"]
    assert narrow != wide and narrow == pytest.approx(wide, rel=0.05)


@pytest.mark.parametrize(("precision", "state"), [("bf16", {}), ("fp16", {}), ("fp8", {}), ("fp16", LEAN)])
def test_a_resumed_run_has_the_same_bits(precision, state, tmp_path):
    train_section = {"device": "cuda", "precision": precision, "compile": False, "deterministic": True}
    path = write_config(
        tmp_path, model={"num_layers": 2, "dropout": 0.1}, train=train_section, **PACKED_CORPUS, **state
    )
    runs, _ = in_a_rank(pretrain_each, path, ("whole", {}), ("cut", {"stop_at_step": 2}), ("cut", {}))
    assert losses(runs["cut"]) == losses(runs["whole"])
    assert runs["cut"][-1]["grad_norm"] == runs["whole"][-1]["grad_norm"] > 0


@pytest.mark.parametrize("kernels", ["apex", "transformer_engine"])
def test_a_run_goes_on_under_other_kernels(kernels, tmp_path):
    train_section = {"device": "cuda", "compile": False, "steps": 6, "micro_batch_size": 8}
    path = write_config(
        tmp_path, model={"num_layers": 1}, train=train_section, optimizer={"lr": 0.02, "eps": 1e-3}
    )
    turns = [{"stop_at_step": 2}, {"stop_at_step": 4, "kernels": kernels}, {}]
    runs, _ = in_a_rank(pretrain_each, path, ("torch", {}), *(("mixed", turn) for turn in turns))
    assert losses(runs["mixed"]) == pytest.approx(losses(runs["torch"]), rel=1e-5)


def own_loop(strategy, precision):
    """Both ranks see the same data, so with no strategy one plain process gives the answer."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.LayerNorm(32), torch.nn.Linear(32, 8)]
    model, batches, device = torch.nn.Sequential(*layers), torch.randn(3, 16, 8), "cpu"
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    if strategy is not None:
        model, optimizer = prepare_model(model, optimizer, strategy, precision=precision, bucket_size=100)
        device = "cuda"
    for batch in batches.to(device):
        (model(batch).float() - batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = model.state_dict() if strategy is None else model.full_state_dict()
    return weights and torch.cat([tensor.cpu().float().flatten() for tensor in weights.values()]) - before


@pytest.mark.parametrize(
    ("strategy", "precision", "tolerance"),
    [("ddp", None, 1e-4), ("fast_ddp", None, 1e-4), ("zero1", "bf16", 0.06), ("zero3", None, 1e-4)],
)
def test_prepare_model(strategy, precision, tolerance):
    found, expected = on_ranks(2, own_loop, strategy, precision)[0], own_loop(None, None)
    assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("family", ["gpt", "mistral", "qwen3_moe", "qwen3_5", "gpt_oss"])
def test_generation(family, tmp_path):
    model = {**FAMILIES[family], "num_layers": 2, "max_positions": 32}
    path = write_config(tmp_path, model=model, train={"steps": 30}, optimizer={"lr": 0.02})
    on_ranks(1, pretrain, Config.load(path))
    saved, prompt = open_saved_model(str(tmp_path / "run"), None), [3, 5, 7, 9, 11, 13, 15]
    exact, wide, narrow = (
        Predictor(saved, torch.device(device), dtype)
        for device, dtype in [("cpu", torch.float64), ("cuda", torch.float32), ("cuda", torch.bfloat16)]
    )
    tokens = list(generate_tokens(exact.passes, prompt, Sampling(8)))
    assert list(generate_tokens(wide.passes, prompt, Sampling(8))) == tokens
    cache = KVCache()
    for count in range(8):
        expected = exact.next_logits(prompt + tokens[:count], KVCache())
        assert (narrow.next_logits(prompt + tokens[:count], cache) - expected).norm() < 0.06 * expected.norm()


def test_sinkhorn_routing():
    model = FAMILIES["mixtral"] | {"sinkhorn": True, "top_k": 1, "normalize_top_k": False}
    (steps,), _ = in_a_rank(train_each, small("fp32", model=model))
    assert_near_fp64(steps, "fp32", model=model)


def roll_back(config):
    rollback.job(config, rollback.Poison(9))
    [(first, last, _)] = rollback.decisions(config)
    assert first <= 9 < last
    rollback.assert_as_told(config, f"{first}-{last}")


@pytest.mark.parametrize("state", [{}, LEAN], ids=["plain", "offloaded"])
def test_a_rollback_ends_as_a_run_told_to_skip(state, tmp_path):
    keys = {"steps": 24, "global_batch_size": 2, "micro_batch_size": 1, "rollback": {"skip_steps": 2}}
    keys |= {"device": "cuda", "precision": "bf16", "compile": False, "deterministic": True}
    sections = {"model": {"num_layers": 1, "dropout": 0.1}, "checkpoint": {"interval": 5}, **state}
    in_a_rank(roll_back, Config.load(write_config(tmp_path, train=keys, **sections)))
