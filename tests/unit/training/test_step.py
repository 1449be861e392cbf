"""Properties of the step that an oracle can't show: init, randomness, overlap, precision and evaluation."""

import math

import pytest
import torch
from torch import nn

from megaloom import UserError
from megaloom.core import comm
from megaloom.core.kernels import attention, attention_kernels
from megaloom.core.sharding import spec_of
from megaloom.models import MLP, LlamaProvider
from megaloom.tools.verify import logical
from megaloom.training.evaluation import evaluate
from megaloom.training.job import joined
from megaloom.training.step import Trainer
from tests.support.oracle import Reference, train_oracle
from tests.support.ranks import on_ranks
from tests.support.runs import (
    assemble,
    assert_same_steps,
    assert_same_tensors,
    feed,
    load_random_weights,
    local_weights,
    train,
)
from tests.support.tiny import global_batch, tiny_config

SP = {"sequence_parallel": True}


def with_trainer(config, function, *args):
    with joined(config) as (config, state):
        trainer = Trainer(config, state)
        result = function(trainer, *args)
        trainer.optimizer.await_parameters()
        return result


def on_trainers(ranks, config, function, *args):
    return on_ranks(ranks, with_trainer, config, function, *args)


def take_step(trainer, step=1):
    return trainer.train_step(step, feed(trainer, global_batch(step, trainer.config)))


def test_initial_weights_depend_on_the_seed_but_not_on_the_layout():
    # The vocabulary spans several tiles of the random stream.
    model = {"provider": "gpt", "vocab_size": 2501, "num_kv_heads": 1, "hidden_size": 64, "num_layers": 8}
    one = assemble(on_trainers(1, tiny_config(model=model), local_weights))
    many = assemble(
        on_trainers(8, tiny_config(model=model, parallel={"tp": 4, "pp": 2, "vpp": 2}), local_weights)
    )
    other = assemble(on_trainers(1, tiny_config(model=model, seed=1), local_weights))
    assert_same_tensors(many, one, 0)
    assert len(one["embedding.weight"].unique(dim=0)) == 2501
    assert not torch.equal(one["embedding.weight"], other["embedding.weight"])
    assert not torch.equal(one["layers.0.mlp.up.weight"], one["layers.1.mlp.up.weight"])
    assert one["layers.0.mlp.up.weight"].std() == pytest.approx(0.02, rel=0.05)
    assert one["layers.0.mlp.down.weight"].std() == pytest.approx(0.02 / 4, rel=0.05)
    assert (one["final_norm.weight"] == 1).all() and not one["layers.0.mlp.up.bias"].any()


class PlainMLP(nn.Linear):
    def forward(self, hidden, microbatch):
        return super().forward(hidden)


class PlainProvider(LlamaProvider):
    def build_mlp(self, layer):
        mlp = PlainMLP(self.hidden_size, self.hidden_size)
        nn.init.constant_(mlp.bias, 7)
        return mlp


def test_plain_torch_modules_keep_their_own_init_under_any_pipeline():
    one = assemble(on_trainers(1, tiny_config(PlainProvider()), local_weights))
    assert_same_tensors(
        assemble(on_trainers(4, tiny_config(PlainProvider(), parallel={"pp": 2}), local_weights)), one, 0
    )
    assert (one["layers.3.mlp.bias"] == 7).all()


def norm_of_ones(trainer):
    buckets = trainer.optimizer.buckets
    buckets.finish()
    for bucket in buckets.buckets:
        bucket.gradients.fill_(1)
    return buckets.replicas.gradient_norm().item()


@pytest.mark.parametrize(
    ("ranks", "parallel"),
    [(8, {"tp": 4, "pp": 2, **SP}), (6, {"tp": 2, "data_parallel": "ddp"}), (6, {"pp": 3, "vpp": 2})],
)
def test_the_norm_counts_each_logical_value_once(ranks, parallel):
    config = tiny_config(model={"provider": "gpt", "num_kv_heads": 2}, parallel=parallel)
    count = sum(weight.numel() for weight in Reference(config.model).weights.values())
    assert on_trainers(ranks, config, norm_of_ones) == pytest.approx([math.sqrt(count)] * ranks, rel=1e-12)


def record_events(trainer):
    events = []
    start = comm.reduce_scatter
    comm.reduce_scatter = lambda *args: events.append("reduce") or start(*args)
    first_block = trainer.model.stages[0].layers["0"]

    def watch(module, args, output):
        output.register_hook(lambda _: events.append("backward reaches layer 0"))

    first_block.register_forward_hook(watch)
    take_step(trainer)
    return events, len(trainer.optimizer.buckets.buckets)


@pytest.mark.parametrize(("vpp", "overlap"), [(1, True), (2, True), (1, False)])
def test_buckets_leave_once_and_during_the_last_backward_pass_of_the_first_step(vpp, overlap):
    config = tiny_config(parallel={"vpp": vpp, "overlap_grad_reduce": overlap})
    for events, buckets in on_trainers(2, config, record_events):
        passes = [i for i, event in enumerate(events) if event != "reduce"]
        assert len(passes) == 3 and events.count("reduce") == buckets
        early = events[: passes[-1]].count("reduce")
        assert early > buckets / 2 if overlap else early == 0


class StrayDrawProvider(LlamaProvider):
    def data_step(self, iterator, device):
        torch.rand(torch.distributed.get_rank())
        return super().data_step(iterator, device)


@pytest.mark.parametrize("sequence_parallel", [pytest.param(False, marks=pytest.mark.slow), True])
def test_dropout_is_replayed_by_recompute_and_ignores_stray_draws(sequence_parallel):
    def run(recompute, provider=None, dropout=0.5):
        parallel = {"tp": 2, "pp": 2, "sequence_parallel": sequence_parallel}
        # `train` also checks that the tensor-parallel replicas stay equal.
        return train(
            tiny_config(
                provider,
                model={"dropout": dropout},
                parallel=parallel,
                train={"recompute": recompute, "steps": 2, "global_batch_size": 6},
            ),
            4,
        )

    plain = run("none")
    assert_same_steps(run("full", StrayDrawProvider()), plain, 0)
    assert_same_steps(run("selective"), plain, 0)
    config = tiny_config(train={"steps": 1, "global_batch_size": 6})
    assert abs(plain[0].grad_norm / train_oracle(Reference(config.model), config)[0].grad_norm - 1) > 0.01


def record_masks(trainer):
    masks = {"hidden": [], "attention": []}

    def probe(module, args):
        masks["hidden"].append(tuple(torch.rand(4).tolist()))

    def whole_rows(query, *args, original=attention_kernels.whole_rows):
        masks["attention"].append(tuple(torch.rand(4).tolist()))
        return original(query, *args)

    attention.whole_rows = attention_kernels.whole_rows = whole_rows
    for stage in trainer.model.stages.values():
        for module in stage.modules():
            if isinstance(module, MLP):
                module.register_forward_pre_hook(probe)
    for step in (1, 2):
        take_step(trainer, step)
    return masks


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_random_streams_are_shared_only_by_ranks_that_hold_the_same_values(sequence_parallel):
    parallel = {"tp": 2, "pp": 2, "sequence_parallel": sequence_parallel}
    ranks = on_trainers(8, tiny_config(model={"dropout": 0.5}, parallel=parallel), record_masks)
    uses = 2 * 6 * 5  # steps × microbatches × layers
    assert len({mask for rank in ranks for mask in rank["attention"]}) == 2 * uses
    assert len({mask for rank in ranks for mask in rank["hidden"]}) == (2 if sequence_parallel else 1) * uses
    assert (ranks[0]["hidden"] == ranks[1]["hidden"]) != sequence_parallel


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.05), ("fp16", 0.01)])
def test_half_precision_follows_the_oracle(precision, tolerance):
    train_section = {"precision": precision, "initial_loss_scale": 1024}
    config = tiny_config(model={"num_layers": 2}, parallel={"tp": 2, "pp": 2, **SP}, train=train_section)
    ours = train(config, 8)
    assert_same_steps(ours, train_oracle(Reference(config.model), config), tolerance)


def train_with_one_ranks_rounding(trainer):
    """As when ranks tune a kernel differently, or it sums atomically."""
    for name, parameter in logical.each_parameter(trainer):
        if name.endswith("norm.weight") and trainer.state.tp.rank == 1:
            parameter.register_hook(lambda gradient: gradient * (1 + 1e-6))
    for step in (1, 2, 3):
        take_step(trainer, step)
    return local_weights(trainer)


@pytest.mark.parametrize("strategy", ["zero1", "zero3"])
def test_copies_under_tp_keep_the_same_bits_when_their_gradients_round_differently(strategy):
    config = tiny_config(model={"num_layers": 2}, parallel={"tp": 2, "data_parallel": strategy})
    weights = logical.assemble(on_trainers(4, config, train_with_one_ranks_rounding))
    assert weights.disagreements == {} and (weights.tensors["final_norm.weight"] != 1).all()


def accumulate_many(trainer):
    batch = {key: value[:1].repeat(512, 1) for key, value in global_batch(1, trainer.config).items()}
    batch["loss_mask"].fill_(1)
    return trainer.train_step(1, feed(trainer, batch)).grad_norm.item()


def test_bf16_gradients_accumulate_in_fp32():
    # In bf16 a sum of equal terms stops growing after 256 of them.
    def norm(size):
        train_section = {"precision": "bf16", "global_batch_size": size, "micro_batch_size": 1}
        return on_trainers(1, tiny_config(model={"num_layers": 1}, train=train_section), accumulate_many)[0]

    assert norm(512) == pytest.approx(norm(1), rel=1e-4)


def validate(trainer, sizes):
    load_random_weights(trainer)
    take_step(trainer)
    batch = global_batch(9, trainer.config)
    samples = [{key: value[row] for key, value in batch.items()} for row in range(12)]
    return evaluate(trainer, {"a": samples[: sizes[0]], "b": samples[-sizes[1] :]}, "valid")


@pytest.mark.parametrize(
    ("ranks", "parallel", "micro_batch_size"),
    [(2, {}, 1), (4, {"pp": 2, "vpp": 2}, 3), (4, {"tp": 2, **SP}, 2)],
)
def test_validation_counts_each_sample_once_on_uneven_data(ranks, parallel, micro_batch_size):
    config = tiny_config(parallel=parallel, train={"micro_batch_size": micro_batch_size, "steps": 1})
    oracle, batch = Reference(config.model), global_batch(9, config)
    train_oracle(oracle, config)
    a, b = (
        oracle.losses({key: value[rows] for key, value in batch.items()})["lm"]
        for rows in (slice(5), slice(11, 12))
    )
    together = ((a[0] + b[0]) / (a[1] + b[1])).item()
    expected = {"valid_loss": together, "valid_perplexity": math.exp(together)}
    expected |= {"valid_loss_on/a": (a[0] / a[1]).item(), "valid_loss_on/b": (b[0] / b[1]).item()}
    assert on_trainers(ranks, config, validate, (5, 1)) == [pytest.approx(expected, rel=1e-10)] * ranks


def modes_around_validation(trainer):
    stage = trainer.model.stages[0]
    stage.layers["1"].eval()
    before = [module.training for module in stage.modules()]
    validate(trainer, (1, 1))
    return before == [module.training for module in stage.modules()]


def test_validation_leaves_each_module_in_its_own_mode():
    assert on_trainers(1, tiny_config(), modes_around_validation) == [True]


def step_on_bad_id(trainer, key):
    batch = global_batch(1, trainer.config)
    batch[key], batch["loss_mask"] = batch[key].clone(), torch.ones_like(batch["loss_mask"])
    batch[key][7, 3] = 37
    trainer.train_step(1, feed(trainer, batch))


@pytest.mark.parametrize("key", ["tokens", "labels"])
def test_an_id_in_the_vocabularys_padding_is_refused(key):
    with pytest.raises(UserError, match=r"37, but model\.vocab_size=37 allows 0 to 36"):
        on_trainers(2, tiny_config(parallel={"tp": 2}), step_on_bad_id, key)


def rates_and_decays(trainer, step=1):
    take_step(trainer, step)
    names = {id(shard.master): spec_of(p).name for p, shard in trainer.optimizer.shards.items()}
    groups = trainer.optimizer.optimizer.param_groups
    return {
        names[id(master)]: (group["lr"], group["weight_decay"])
        for group in groups
        for master in group["params"]
    }


def test_rates_and_decay_by_name_pattern():
    overrides = [{"pattern": "layers.1.*", "lr": 0.04}, {"pattern": "*.mlp.*", "weight_decay": 0.5}]
    (found,) = on_trainers(
        1, tiny_config(optimizer={"overrides": overrides, "warmup_steps": 2}), rates_and_decays
    )
    assert found["embedding.weight"] == (0.005, 0.1)
    assert found["layers.1.mlp_norm.weight"] == (0.02, 0)
    assert found["layers.1.mlp.up.weight"] == (0.02, 0.5)
    with pytest.raises(UserError, match="matches no parameter"):
        on_trainers(1, tiny_config(optimizer={"overrides": [{"pattern": "mlp", "lr": 1}]}), rates_and_decays)


def test_a_pattern_may_end_at_a_rate_of_its_own():
    overrides = [
        {"pattern": "embedding.*", "lr": 0.04, "min_lr": 0.003},
        {"pattern": "layers.1.*", "lr": 0.02},
    ]
    optimizer = {"overrides": overrides, "schedule": "linear", "min_lr": 0.001, "decay_steps": 1}
    (found,) = on_trainers(1, tiny_config(optimizer=optimizer), rates_and_decays, 2)
    rates = [found[name][0] for name in ("embedding.weight", "layers.1.mlp.up.weight", "final_norm.weight")]
    assert rates == pytest.approx([0.003, 0.002, 0.001])


def count_compilations(trainer):
    from torch._dynamo.utils import counters

    norms = [take_step(trainer, step).grad_norm.item() for step in (1, 2, 3)]
    return counters["stats"]["unique_graphs"], len(counters["graph_break"]), norms


@pytest.mark.slow
def test_blocks_share_one_compilation_with_dropout_and_packed_documents():
    sections = {
        "model": {"attention_dropout": 0.3, "num_layers": 3},
        "data": {"reset_attention_mask": True},
        "parallel": {"tp": 2},
    }
    compiled, eager = (
        on_trainers(
            2, tiny_config(**sections, train={"precision": "fp32", "compile": on}), count_compilations
        )
        for on in (True, False)
    )
    for (graphs, breaks, norms), (_, _, eager_norms) in zip(compiled, eager, strict=True):
        # One graph for all blocks, and two for the halves of the loss.
        assert (graphs, breaks) == (3, 0)
        assert norms == pytest.approx(eager_norms, rel=1e-5)
