"""What saves memory: moments in bf16, state on the host, recompute of some layers, and the automatic micro-batch."""

from collections import Counter
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch

from megaloom import Config, UserError, pretrain
from megaloom.core.expert_parallel import ExpertLinear
from megaloom.core.kernels import fp8
from megaloom.core.kernels.rounding import hashed, to_bf16
from megaloom.data.corpus.writer import token_dtype, write_corpus
from megaloom.tools.dry_run import dry_run
from megaloom.training.config.checks import with_model_sizes
from megaloom.training.footprint.micro_batch import with_micro_batch_size
from tests.support.commands import ROOT, write_config
from tests.support.ranks import on_ranks
from tests.support.runs import assert_same_steps, assert_same_tensors, train
from tests.support.tiny import tiny_config
from tests.unit.training.test_sparse_and_long import SP, SPARSE, check
from tests.unit.training.test_step import on_trainers, take_step

BF16 = {"state_precision": "bf16"}


def test_stochastic_rounding_is_unbiased_and_keeps_what_is_exact():
    bits = hashed(torch.arange(200_000))
    for value in (1 + 2**-10, -3.3, 1e-20):
        for some in (bits, bits >> 16):
            rounded = to_bf16(torch.full((200_000,), value), some).double()
            assert len(rounded.unique()) == 2 and rounded.mean().item() == pytest.approx(value, rel=4e-5)
    exact = torch.tensor([0.0, -1.5, 2.0**100])
    assert torch.equal(to_bf16(exact, torch.full((3,), 0xFFFF)).float(), exact)


@pytest.mark.parametrize(
    ("ranks", "parallel"),
    [
        (3, {"data_parallel": "zero3"}),
        (4, {"tp": 2, "ep": 2, **SP}),
        (4, {"tp": 2, "pp": 2, "expert_tp": 1, "data_parallel": "ddp"}),
    ],
)
def test_no_layout_changes_the_rounding(ranks, parallel):
    def steps(ranks, parallel, optimizer):
        model = SPARSE | {"num_layers": 2, "num_kv_heads": 1, "bias": True}
        return train(
            tiny_config(
                model=model,
                parallel=parallel,
                optimizer=optimizer,
                train={"global_batch_size": 6, "micro_batch_size": 1},
            ),
            ranks,
        )

    alone = steps(1, {}, BF16)
    assert_same_steps(steps(ranks, parallel, BF16 | {"offload": True}), alone, 1e-10)
    with pytest.raises(AssertionError):
        assert_same_steps(steps(1, {}, {}), alone, 1e-6)


def test_offloaded_state_gives_adamws_equations():
    overrides = [{"pattern": "layers.0.*", "lr": 0.003, "weight_decay": 0.5}]
    check(2, optimizer={"offload": True}, model={"num_layers": 2})
    plain, offloaded = (
        train(tiny_config(optimizer={"offload": each, "overrides": overrides}, model={"num_layers": 2}), 1)
        for each in (False, True)
    )
    assert_same_steps(offloaded, plain, 1e-10)


def state_after_a_failed_step(trainer):
    def state():
        held = [bucket.values for bucket in trainer.optimizer.buckets.buckets]
        return [
            each.clone()
            for each in held + [t for s in trainer.optimizer.optimizer.state.values() for t in s.values()]
        ]

    take_step(trainer)
    before = state()
    trainer.optimizer.buckets.buckets[0].gradients[0] = torch.nan
    assert not take_step(trainer, 2).grad_norm.isfinite()
    return all(map(torch.equal, before, state())), {each.dtype for each in before if each.ndim}


def test_a_skipped_step_changes_nothing():
    config = tiny_config(
        model={"num_layers": 1}, optimizer=BF16 | {"offload": True}, train={"precision": "bf16"}
    )
    assert on_trainers(1, config, state_after_a_failed_step) == [(True, {torch.bfloat16})]


def run_to(path, name, **sections):
    return pretrain(Config.load(path).updated(run_dir=path.parent / name, **sections), loggers=[])["loss"]


def test_a_run_resumes_exactly_and_may_change_how_it_keeps_its_state(tmp_path):
    lean = BF16 | {"offload": True}
    path = write_config(tmp_path, optimizer=lean, train={"precision": "bf16", "steps": 6})
    whole = run_to(path, "whole")
    for name in ("same", "changed"):
        run_to(path, name, train={"stop_at_step": 3})
    assert run_to(path, "same", optimizer={"offload": False}) == whole
    assert run_to(path, "changed", optimizer={"state_precision": "fp32"}) == pytest.approx(whole, rel=1e-3)


@pytest.mark.slow
def test_500_steps_with_moments_in_bf16_end_as_those_in_fp32_do(tmp_path):
    """On Python's manual, a byte a token."""
    with write_corpus(tmp_path / "manual", token_dtype(256)) as writer:
        for text in topics.values():
            writer.add_document(np.frombuffer(text.encode(), np.uint8))
    sections = {
        "model": {"provider": "llama", "num_layers": 2, "hidden_size": 64, "num_heads": 4, "vocab_size": 256},
        "data": {"paths": [str(tmp_path / "manual")], "seq_length": 64},
        "train": {"steps": 500, "log_interval": 50, "micro_batch_size": 16, "precision": "fp32"},
        "optimizer": {"lr": 0.001, "betas": [0.9, 0.999], "warmup_steps": 20},
    }
    config = Config.from_dict(sections)
    wide, nudged, narrow = (
        pretrain(config.updated(run_dir=tmp_path / str(number), optimizer=change), loggers=[])["loss"]
        for number, change in enumerate([{}, {"lr": 0.0010001}, BF16])
    )
    # At three times this rate the run is chaotic, and that nudge alone moves the loss by up to 2%.
    assert wide < 2.5 and nudged == pytest.approx(wide, rel=0.001)
    assert narrow != wide and narrow == pytest.approx(wide, rel=0.005)


def test_an_8b_model_fits_one_gpu_with_its_state_on_the_host():
    sections = {"train": {"global_batch_size": 1, "recompute": "full"}, "optimizer": {"offload": True}}
    config = Config.load(ROOT / "examples/llama3_8b.yaml").updated(
        parallel={"tp": 1, "sequence_parallel": False}, **sections
    )
    [result] = on_ranks(1, dry_run, config, 1)
    memory = result.ranks[0].memory
    assert memory.optimizer < 2**20 and memory.total < 0.8 * 80e9


@pytest.mark.parametrize("key", [BF16, {"offload": True}])
def test_other_optimizers_refuse_them(key):
    with pytest.raises(UserError, match="has no effect with"):
        tiny_config(optimizer={"name": "muon", **key})


def runs_of_each_layer(trainer):
    runs = Counter()
    for stage in trainer.model.stages.values():
        for index, block in stage.layers.items():
            block.attention.register_forward_pre_hook(lambda *_, index=index: runs.update([int(index)]))
    take_step(trainer)
    return dict(runs)


def test_a_number_recomputes_the_first_layers_of_each_stage():
    config = tiny_config(
        parallel={"vpp": 2, "layers_per_stage": [3, 2]}, train={"recompute": "1", "micro_batch_size": 12}
    )
    assert on_trainers(1, config, runs_of_each_layer) == [{0: 2, 1: 1, 2: 1, 3: 2, 4: 1}]
    check(1, train={"recompute": 2})
    for bad in (True, -1, 1.5, "some"):
        with pytest.raises(UserError, match="or a number of layers"):
            tiny_config(train={"recompute": bad})


def test_auto_takes_the_largest_micro_batch_that_fits_and_divides_the_batch():
    config = with_model_sizes(tiny_config(train={"micro_batch_size": "auto", "global_batch_size": 24}))
    layout = config.parallel.layout(2)

    def chosen(usable):
        return with_micro_batch_size(config, layout, usable).train.micro_batch_size

    with pytest.raises(UserError, match="even one sequence"):
        chosen(1000)
    sizes = [chosen(usable * 1e5) for usable in (12, 18, 30, 1000)]
    assert (
        sizes == sorted(sizes) and sizes[0] < 4 and sizes[-1] == 12 and all(12 % size == 0 for size in sizes)
    )


def test_a_run_with_auto_trains_on_the_same_batches(tmp_path):
    path = write_config(tmp_path, train={"precision": "fp64", "global_batch_size": 6})
    found = run_to(path, "auto", train={"micro_batch_size": "auto"})
    assert found == pytest.approx(run_to(path, "one", train={"micro_batch_size": 1}), rel=1e-10)
    assert Config.load(tmp_path / "auto/config.yaml").train.micro_batch_size == 6


def test_auto_passes_over_a_stage_of_the_ramp_that_the_ranks_cant_share():
    ramp = [{"batch_size": 1, "until_steps": 1}, {"batch_size": 8, "until_steps": 2}]
    config = tiny_config(train={"micro_batch_size": "auto", "global_batch_size": 24, "batch_ramp": ramp})
    chosen = with_micro_batch_size(with_model_sizes(config), config.parallel.layout(2), 1e9).train
    assert chosen.micro_batch_size == 4
    chosen.check_batches(2, first_step=2)
    with pytest.raises(UserError, match=r"batch_ramp\.batch_size=1 is not a multiple"):
        chosen.check_batches(2, first_step=1)
    with pytest.raises(UserError, match="or 'auto'"):
        tiny_config(train={"micro_batch_size": "Auto"})


def casts_in_a_step(trainer):
    casts, weights, cast_by = (
        Counter(),
        {p.data_ptr() for p in trainer.model.parameters.values()},
        fp8.cast_by,
    )

    def counting(quantize, matrix, *options, **more):
        casts["weight" if matrix.data_ptr() in weights else "other"] += 1
        return cast_by(quantize, matrix, *options, **more)

    fp8.cast_by = counting
    for step in (1, 2):
        take_step(trainer, step)
    return dict(casts)


@pytest.mark.parametrize("scaling", ["tensor", "block"])
def test_fp8_casts_each_tensor_once_and_each_weight_once_a_step(scaling):
    sections = {"precision": "fp8", "fp8_scaling": scaling, "global_batch_size": 6}
    steps, linears, microbatches = 2, 4, 3
    found = on_trainers(1, tiny_config(model={"num_layers": 1}, train=sections), casts_in_a_step)
    assert found == [{"weight": steps * linears, "other": steps * linears * microbatches * 2}]


@pytest.mark.parametrize(("ranks", "parallel"), [(1, {}), (4, {"ep": 4})])
def test_experts_in_fp8_follow_those_in_fp64(ranks, parallel):
    def gradients(ranks, parallel, precision):
        # Every token takes every expert, or rounding would pick others.
        model = SPARSE | {"num_layers": 1, "hidden_size": 32, "ffn_size": 16, "top_k": 4, "bias": True}
        sections = {"precision": precision, "steps": 1, "micro_batch_size": 3}
        return train(tiny_config(model=model, parallel=parallel, train=sections), ranks)[0].gradients

    assert_same_tensors(gradients(ranks, parallel, "fp8"), gradients(1, {}, "fp64"), 0.3)


@pytest.mark.parametrize(("ranks", "model"), [(1, {}), (4, {"top_k": 1, "capacity_factor": 0.3})])
def test_filling_each_experts_rows_changes_nothing(ranks, model):
    config = tiny_config(
        model=SPARSE | {"num_layers": 1, "bias": True} | model,
        parallel={"ep": ranks},
        train={"steps": 1, "micro_batch_size": 1},
    )
    [filled, *_], [plain, *_] = (on_trainers(ranks, config, each) for each in (filled_norm, plain_norm))
    assert filled == pytest.approx(plain, rel=1e-12)


def plain_norm(trainer):
    return [take_step(trainer, step).grad_norm.item() for step in (1, 2)]


def filled_norm(trainer):
    ExpertLinear.alignment = lambda *_: 16
    return plain_norm(trainer)
