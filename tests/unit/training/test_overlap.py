"""Communication that runs beside computation: the order of events, and results that equal one process's."""

import itertools
from collections import Counter

import pytest
import torch

from megaloom import UserError
from megaloom.core import comm, settings, turns
from megaloom.core.comm import collectives
from megaloom.core.kernels import grouped
from megaloom.core.kernels.matmul import Multiplies
from megaloom.core.randomness import seeded
from megaloom.training.config.checks import check_run
from tests.support.runs import assert_same_steps, train
from tests.support.tiny import tiny_config
from tests.unit.training.test_gpu_speed import BLOCKS, LAYERS, PASSES, TABLE, even_config, recorded
from tests.unit.training.test_sparse_and_long import PACKED, SP, SPARSE, check
from tests.unit.training.test_step import on_trainers, take_step

CHUNKED, ZERO3 = {"overlap_tp": True, **SP}, {"data_parallel": "zero3"}
SHARED = SPARSE | {"shared_ffn_size": 8, "bias": True}
CPU = torch.device("cpu")

CASES = {
    "tp 2": (2, {"bias": True}, {"tp": 2, **CHUNKED}, "none"),
    "tp 3, whose chunks cut through ranks": (
        3,
        {"num_heads": 6, "ffn_size": 42},
        {"tp": 3, **CHUNKED},
        "full",
    ),
    "tp 4, one kv head": (4, {"num_kv_heads": 1}, {"tp": 4, "schedule": "zbv", **CHUNKED}, "none"),
    "tp 2, a wide MLP, dp 2": (4, {"ffn_size": 64}, {"tp": 2, "bucket_size": 100, **CHUNKED}, "none"),
    "tp 2, a wide MLP, zero3": (4, {"ffn_size": 64}, {"tp": 2, **CHUNKED, **ZERO3}, "full"),
    "tp 2, experts by turns": (
        2,
        SHARED,
        {"tp": 2, "ep": 2, "expert_tp": 1, "overlap_ep": True, **CHUNKED},
        "none",
    ),
    "experts by turns": (2, SHARED, {"ep": 2, "overlap_ep": True}, "none"),
    "experts by turns, with a capacity": (
        2,
        SHARED | {"capacity_factor": 0.8},
        {"ep": 2, "overlap_ep": True},
        "full",
    ),
    "experts by turns under zero3": (2, SHARED, {"ep": 2, "overlap_ep": True, **ZERO3}, "full"),
    "experts by turns, interleaved": (4, SHARED, {"ep": 2, "pp": 2, "vpp": 2, "overlap_ep": True}, "none"),
    "dualpipe": (4, SHARED, {"ep": 2, "pp": 2, "schedule": "dualpipe_v"}, "none"),
    "dualpipe, dense": (3, {"num_layers": 7}, {"pp": 3, "schedule": "dualpipe_v"}, "none"),
    "zero3 that keeps": (4, {}, {"pp": 2, "schedule": "zbv", "keep_gathered": True, **ZERO3}, "none"),
}


SLOW = ("tp 4, one kv head", "experts by turns, with a capacity", "experts by turns, interleaved")


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (case in SLOW)) for case in CASES]
)
def test_it_matches_the_equations(case):
    ranks, model, parallel, recompute = CASES[case]
    sections = {"recompute": recompute, "steps": 2, "global_batch_size": 8, "micro_batch_size": 1}
    if parallel.get("pp") == 2:
        sections["global_batch_size"] = 10
    check(ranks, model={"num_layers": 2} | model, parallel=parallel, train=sections, data=PACKED)


def test_passes_that_take_turns_draw_the_masks_that_they_would_alone():
    def steps(overlap):
        model, sections = SHARED | {"dropout": 0.3}, {"recompute": "full", "steps": 2}
        return train(tiny_config(model=model, parallel={"ep": 2, "overlap_ep": overlap}, train=sections), 2)

    assert_same_steps(steps(True), steps(False), 1e-10)


def transfers_and_gemms(trainer):
    """For each transfer of activations in the blocks: its name, and the GEMMs between its start and its wait."""
    gemms, transfers = [], []

    def counting(owner, name):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args: gemms.append(name) or original(*args))

    def watching(owner, function, label):
        original = getattr(owner, function)

        def watched(*args):
            work, start = original(*args), len(gemms)
            return comm.Work([work], lambda: transfers.append((label(*args), gemms[start:])))

        setattr(owner, function, watched)

    for name in ("output", "input_gradient", "add_weight_gradient"):
        counting(Multiplies, name)
    counting(grouped, "matmul")
    watching(comm, "exchange", lambda *_: "chunk")
    watching(
        collectives,
        "_collective",
        lambda name, _, output, *__: (
            name if output.ndim == 2 and output.is_floating_point() and output.shape[1] == 128 else None
        ),
    )
    with settings.override(checked_comm=False):
        take_step(trainer)
    return [(name, beside) for name, beside in transfers if name]


def test_under_overlap_tp_every_chunk_travels_beside_a_gemm():
    transfers = on_trainers(2, even_config(tp=2, **CHUNKED), transfers_and_gemms)[0]
    chunks = [beside for name, beside in transfers if name == "chunk"]
    # Four linear layers, in both directions, in two chunks.
    assert len(chunks) == PASSES * LAYERS * 4 * 2 * 2 and all(chunks)
    # What is left is for the embedding and the head.
    assert sum(not beside for name, beside in transfers if name != "chunk") == PASSES * 4


def test_under_overlap_tp_a_weight_gradient_waits_for_the_collective_that_needs_it():
    config = even_config(model={"ffn_size": 256}, tp=2, **CHUNKED)
    transfers = on_trainers(2, config, transfers_and_gemms)[0]
    backward = [beside for name, beside in transfers if name == "chunk" and "input_gradient" in beside]
    # The first of each layer's two chunks, for the MLP's second and first layer, then attention's.
    counts = [beside.count("add_weight_gradient") for beside in backward[::2]]
    assert counts == [0, 1, 1, 2] * PASSES * LAYERS


def sparse(shared=0, **parallel):
    config = even_config(
        2, {"provider": "mixtral", "num_experts": 4, "shared_ffn_size": shared}, ep=2, **parallel
    )
    return [beside for name, beside in on_trainers(2, config, transfers_and_gemms)[0] if name == "all_to_all"]


def test_the_shared_expert_runs_beside_the_dispatch_both_ways():
    forward, backward = ("output",) * 2, ("input_gradient", "add_weight_gradient") * 2
    each = PASSES * LAYERS
    assert Counter(map(tuple, sparse(shared=64))) == {forward: each, backward: each, (): 2 * each}


def test_an_all_to_all_runs_beside_another_microbatchs_gemms():
    assert not any(sparse())
    # Only the first forward pass and the last backward pass have no partner.
    assert sum(not beside for beside in sparse(overlap_ep=True)) == 4 * LAYERS


def test_zero3_has_gathered_the_first_block_of_a_pass_before_it_begins():
    names = [name for name, _ in recorded(even_config(2, {"num_layers": 3}, **ZERO3))]
    # The ends once, each block for the first pass, and all but its first for each later one.
    assert names.count("all_gather") == 1 + 3 + (2 * PASSES - 1) * 2


def test_zero3_that_keeps_its_parameters_sends_what_zero1_does():
    sent = Counter()
    for name, size in recorded(even_config(2, keep_gathered=True, **ZERO3)):
        sent[name] += size
    for name in ("all_gather", "reduce_scatter"):
        assert sent[name] == pytest.approx((BLOCKS + TABLE) / 2, rel=0.01)


def whole_after_a_step(trainer):
    take_step(trainer)
    return [bucket.values.untyped_storage().nbytes() for bucket in trainer.optimizer.buckets.all_buckets]


def test_nothing_stays_gathered_between_steps():
    config = even_config(2, vpp=2, keep_gathered=True, **ZERO3)
    assert set(on_trainers(2, config, whole_after_a_step)[0]) == {0}


@pytest.mark.parametrize(
    ("parallel", "message"),
    [
        ({"tp": 2, "overlap_tp": True}, "needs parallel.sequence_parallel"),
        ({"overlap_ep": True}, "needs a model with experts"),
        ({"overlap_ep": True, "schedule": "gpipe"}, "can't pair the passes of gpipe"),
        ({"keep_gathered": True}, "is for zero3"),
        ({"schedule": "dualpipe_v", "vpp": 3}, "needs parallel.vpp=2"),
    ],
)
def test_a_switch_that_would_do_nothing_is_refused(parallel, message):
    with pytest.raises(UserError, match=message):
        check_run(tiny_config(parallel=parallel), 2)


def taking_turns(name, count, events, failure=None):
    def run():
        with seeded(name):
            try:
                for _ in range(count):
                    events.append((name, torch.rand(()).item()))
                    turns.give_way()
            finally:
                events.append((f"{name} ends", 0))
        if failure:
            raise failure

    return run


@pytest.mark.parametrize(("first", "second"), list(itertools.product((0, 1, 3), repeat=2)))
def test_two_passes_alternate_and_keep_their_own_random_streams(first, second):
    events, alone, state = [], [], torch.get_rng_state()
    turns.alternate(taking_turns("a", first, events), taking_turns("b", second, events), CPU)
    for name, count in (("a", first), ("b", second)):
        taking_turns(name, count, alone)()
    assert sorted(events) == sorted(alone) and torch.equal(state, torch.get_rng_state())
    shared = min(first, second)
    assert [name for name, _ in events[: 2 * shared]] == ["a", "b"] * shared


@pytest.mark.parametrize(("first", "second"), [(1, 3), (3, 1)])
@pytest.mark.parametrize("failing", "ab")
def test_a_failure_of_either_pass_ends_both(first, second, failing):
    events = []
    counts = {"a": first, "b": second}
    passes = [
        taking_turns(name, n, events, KeyError(name) if name == failing else None)
        for name, n in counts.items()
    ]
    with pytest.raises(KeyError, match=failing):
        turns.alternate(*passes, CPU)
    assert {"a ends", "b ends"} <= {name for name, _ in events}
