"""Muon against its equations on whole matrices, worked through singular values, and against torch's."""

import math
from fnmatch import fnmatch

import pytest
import torch

from megaloom.core.errors import UserError
from megaloom.core.optimizer import whole_matrices
from megaloom.core.optimizer.muon import Muon
from megaloom.models.building import whole_model_plan
from megaloom.tools.verify.logical import local_weights
from megaloom.training.build import build_model
from tests.support import runs
from tests.support.family_oracle import family_batch
from tests.support.oracle import Reference
from tests.support.ranks import on_ranks
from tests.support.runs import assemble, assert_same_steps, assert_same_tensors, train
from tests.support.tiny import random_weight, tiny_config
from tests.unit.checkpoint.helpers import load, save, take_step, trainer_of

EXPERTS = {"num_experts": 4, "shared_ffn_size": 8, "dense_layers": [0]}
QUINTICS = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]


def muon_config(model=(), optimizer=(), train=(), **sections):
    model = {"num_layers": 2, "num_kv_heads": 2, "bias": True, **dict(model)}
    optimizer, train = {"name": "muon", **dict(optimizer)}, {"steps": 2, "micro_batch_size": 1, **dict(train)}
    return tiny_config(model=model, optimizer=optimizer, train=train, **sections)


def matrices_in(name, tensor, config):
    """Views of the matrices that Muon should take."""
    model, layer = config.model, name.removesuffix(".weight").rpartition(".")[2]
    muon = config.optimizer.muon
    layers = ["qkv", "output", "up", "down", *["router"] * (muon.matrices == "megatron")]
    if layer not in layers or any(fnmatch(name, pattern) for pattern in muon.exclude):
        return []
    heads = [count * model.head_size for count in (model.num_heads, model.num_kv_heads, model.num_kv_heads)]
    rows = {"qkv": heads, "up": tensor.shape[-2] // (1 + (muon.matrices == "linear"))}.get(
        layer, tensor.shape[-2]
    )
    return [matrix for expert in tensor.view(-1, *tensor.shape[-2:]) for matrix in expert.split(rows)]


def orthogonalized(matrix, muon):
    left, values, right = torch.linalg.svd(matrix / max(matrix.norm(), 1e-7), full_matrices=False)
    for step in range(muon.iterations):
        a, b, c = QUINTICS[step % 5] if muon.coefficients == "quintic" else (3.4445, -4.7750, 2.0315)
        values = a * values + b * values**3 + c * values**5
    rows, columns = matrix.shape
    size = 0.2 * max(rows, columns) ** 0.5 if muon.scale == "adamw" else max(1, rows / columns) ** 0.5
    return muon.gain * size * (left * values) @ right


def check_updates(steps, config):
    """From each step's raw gradients to its weights."""
    section, muon = config.optimizer, config.optimizer.muon
    weights = {name: random_weight(name, weight.shape) for name, weight in steps[0].weights.items()}
    first, second = ({name: torch.zeros_like(weight) for name, weight in weights.items()} for _ in range(2))
    for number, step in enumerate(steps, 1):
        norm = math.hypot(*(gradient.norm() for gradient in step.gradients.values()))
        assert norm > section.clip_grad
        for name, weight in weights.items():
            gradient = step.gradients[name] * section.clip_grad / (norm + 1e-6)
            lr, decay = section.lr, section.weight_decay * (weight.ndim > 1 and not name.endswith("bias"))
            for override in section.overrides:
                lr, decay = (
                    (override.lr, override.weight_decay) if fnmatch(name, override.pattern) else (lr, decay)
                )
            weight *= 1 - lr * decay
            if weight.ndim > 1 and matrices_in(name, weight, config):
                first[name] = muon.momentum * first[name] + gradient
                direction = gradient + muon.momentum * first[name] if muon.nesterov else first[name]
                for matrix, part in zip(
                    *(matrices_in(name, t, config) for t in (weight, direction)), strict=True
                ):
                    matrix -= lr * orthogonalized(part, muon)
            else:
                first[name] = 0.9 * first[name] + 0.1 * gradient
                second[name] = 0.95 * second[name] + 0.05 * gradient**2
                spread = (second[name] / (1 - 0.95**number)).sqrt() + section.eps
                weight -= lr * first[name] / (1 - 0.9**number) / spread
        assert_same_tensors(step.weights, weights, 1e-10, f"step {number}:")


LAYOUTS = {
    "other settings": (
        1,
        {
            "optimizer": {
                "muon": {
                    "nesterov": False,
                    "momentum": 0.8,
                    "iterations": 3,
                    "scale": "aspect",
                    "exclude": "*.down.*",
                },
                "overrides": [{"pattern": "layers.1.*", "lr": 0.03, "weight_decay": 0.5}],
            }
        },
    ),
    "as in Megatron": (
        2,
        {
            "model": EXPERTS,
            "parallel": {"tp": 2},
            "optimizer": {
                "muon": {"matrices": "megatron", "coefficients": "quintic", "gain": 2, "iterations": 6}
            },
        },
    ),
    "tp with one kv head, zero1": (4, {"model": {"num_kv_heads": 1}, "parallel": {"tp": 2}}),
    "experts, zero3": (
        4,
        {"model": EXPERTS, "parallel": {"ep": 2, "data_parallel": "zero3", "shard_size": 2}},
    ),
    "split experts, ddp": (4, {"model": EXPERTS, "parallel": {"tp": 2, "data_parallel": "ddp"}}),
}
SLOW_LAYOUTS = {
    "tp4": (4, {"parallel": {"tp": 4, "sequence_parallel": True}}),
    "three ranks": (3, {"model": {"mtp_depth": 1}, "parallel": {"bucket_size": 5000}}),
    "fast_ddp and cp": (4, {"model": EXPERTS, "parallel": {"cp": 2, "ep": 2, "data_parallel": "fast_ddp"}}),
    "all at once": (8, {"model": EXPERTS, "parallel": {"tp": 2, "pp": 2, "ep": 2, "expert_tp": 1}}),
}


def in_small_rounds(config, batches):
    whole_matrices.ROUND_SIZE = 1500
    return runs.train_rank(config, batches)


@pytest.mark.parametrize(
    "name", [*LAYOUTS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_LAYOUTS)]
)
def test_updates_are_those_of_whole_matrices(name, monkeypatch):
    ranks, sections = (LAYOUTS | SLOW_LAYOUTS)[name]
    monkeypatch.setattr(runs, "train_rank", in_small_rounds)
    config = muon_config(**sections)
    check_updates(train(config, ranks), config)


def test_a_layer_that_stages_share_moves_as_on_one_process():
    model = {"provider": "bert", "share_layers": True}
    whole, cut = muon_config(model), muon_config(model, parallel={"pp": 2})
    assert_same_steps(train(cut, 4, family_batch), train(whole, 1, family_batch), 1e-10)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_updates_are_torchs_within_its_rounding(precision):
    config = muon_config(optimizer={"clip_grad": None, "lr": 0.2}, train={"precision": precision})
    steps = train(config, 1)
    for name, weight in Reference(config.model).weights.items():
        weight = weight.detach().to(torch.bfloat16 if precision == "bf16" else torch.float32).float()
        for index, start in enumerate(matrices_in(name, weight, config) if weight.ndim > 1 else ()):
            theirs = start.clone()
            optimizer = torch.optim.Muon([theirs], lr=0.2, adjust_lr_fn="match_rms_adamw")
            for step in steps:
                theirs.grad = matrices_in(name, step.gradients[name], config)[index].float()
                optimizer.step()
            ours = matrices_in(name, steps[-1].weights[name], config)[index]
            assert (ours - theirs).norm() < 0.06 * (theirs - start).norm(), name


def snapshot(trainer):
    optimizer = trainer.optimizer
    moments = [tensor for state in optimizer.optimizer.state.values() for tensor in state.values()]
    return [tensor.clone() for tensor in (*(shard.master for shard in optimizer.shards.values()), *moments)]


def momentum(trainer):
    states = trainer.optimizer.optimizer.state.values()
    return torch.cat([state["momentum_buffer"] for state in states if "momentum_buffer" in state])


def overflow_once(config):
    with trainer_of(config) as trainer:
        scale = trainer.optimizer.loss_scale.value
        scale.fill_(2.0**60)
        assert not take_step(trainer, 1).grad_norm.isfinite()
        scale.fill_(2.0**4)
        take_step(trainer, 1)
        before = snapshot(trainer)
        scale.fill_(2.0**60)
        assert not take_step(trainer, 2).grad_norm.isfinite()
        assert all(torch.equal(*pair) for pair in zip(before, snapshot(trainer), strict=True))
        return momentum(trainer)


def momentum_after_one_step(config):
    with trainer_of(config) as trainer:
        take_step(trainer, 1)
        return momentum(trainer)


def test_a_skipped_step_changes_nothing_and_the_loss_scale_is_divided_out():
    half, full = (
        muon_config(optimizer={"clip_grad": None}, train={"precision": p}) for p in ("fp16", "fp32")
    )
    for found, expected in zip(
        on_ranks(2, overflow_once, half), on_ranks(2, momentum_after_one_step, full), strict=True
    ):
        assert (found - expected).norm() < 0.01 * expected.norm()


def save_and_go_on(config, folder):
    with trainer_of(config) as trainer:
        take_step(trainer, 1)
        save(trainer, folder, 1)
        take_step(trainer, 2)
        unbroken = local_weights(trainer)
    return unbroken, go_on(config, folder)


def go_on(config, folder):
    with trainer_of(config) as trainer:
        load(trainer, folder)
        take_step(trainer, 2)
        return local_weights(trainer)


def test_a_resume_is_exact_and_goes_on_under_another_layout(tmp_path):
    by_rank = on_ranks(2, save_and_go_on, muon_config(EXPERTS), tmp_path)
    unbroken, resumed = map(assemble, zip(*by_rank, strict=True))
    assert_same_tensors(resumed, unbroken, 0)
    moved = assemble(on_ranks(2, go_on, muon_config(EXPERTS, parallel={"tp": 2}), tmp_path))
    assert_same_tensors(moved, unbroken, 1e-10)
    # A matrix that changes hands starts its moments afresh.
    excluding = muon_config(EXPERTS, optimizer={"muon": {"exclude": "*.qkv.*"}})
    changed = assemble(on_ranks(1, go_on, excluding, tmp_path))
    differing = {name for name in changed if (changed[name] - unbroken[name]).norm() > 1e-10}
    assert differing == {f"layers.{layer}.attention.qkv.weight" for layer in range(2)}


def shapes_worked_on(config):
    shapes, orthogonalize = [], Muon._orthogonalize
    Muon._orthogonalize = lambda self, stack: (
        shapes.extend(m.shape for m in stack) or orthogonalize(self, stack)
    )
    with trainer_of(config) as trainer:
        take_step(trainer, 1)
        trainer.optimizer.await_parameters()
    return shapes


def test_each_matrix_is_worked_on_by_one_rank():
    by_rank = on_ranks(4, shapes_worked_on, muon_config(parallel={"tp": 2, "data_parallel": "ddp"}))
    assert [len(shapes) for shapes in by_rank] == [
        4,
        4,
        3,
        3,
    ]  # Two layers of q, k, v, output, gate, up, down.


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": {"lora": {}}}, "frozen by model.lora"),
        ({"optimizer": {"muon": {"exclude": "q_proj"}}}, "'q_proj' matches no parameter"),
        ({"optimizer": {"muon": {"exclude": "*"}}}, "all frozen or excluded"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(sections, message):
    config = muon_config(**sections)
    with pytest.raises(UserError, match=message):
        build_model(config, whole_model_plan(config.model, torch.device("cpu"), torch.float32).state)
