"""What the census tries on each model, and what each result is compared with."""

import contextlib
import io
import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from benchmarks.census_plain import LENGTH, RATE, SEQUENCES, STEPS, Plain, batches, gradients_when_rounded
from megaloom import Config
from megaloom.core import comm
from megaloom.core.data_parallel import passes
from megaloom.core.kernels import fp8
from megaloom.models.layers.lora import A, B, adapted_layers
from megaloom.tools.verify.logical import (
    assemble,
    each_parameter,
    local_weights,
    owned_gradients,
    relative_error,
    size_floor,
)
from megaloom.tools.verify.on_cuda import TOLERANCES
from megaloom.training.config.config_file import merge
from megaloom.training.job import joined
from megaloom.training.run.initial_weights import load_initial_weights
from megaloom.training.step import Trainer

TOLERANCE = 2e-3
_FLOOR = 1e-2  # Of the largest tensor

Tensors = dict[str, Tensor]


class Finding(NamedTuple):
    errors: dict[str, float]
    tolerance: float = TOLERANCE
    reached: Collection[str] | None = None
    """The weights that a feature was seen to act on."""
    rounding: float = 0.0
    """How far rounding alone moves plain transformers."""


class Trial(NamedTuple):
    ranks: int
    sections: dict[str, Any]
    compare: Callable[[Trainer, Plain], Finding]


def config_for(folder: Path, trial: Trial) -> Config:
    size = SEQUENCES // trial.ranks
    train = {"steps": STEPS, "micro_batch_size": size, "global_batch_size": SEQUENCES, "precision": "fp32"}
    optimizer = {"name": "sgd", "lr": RATE, "min_lr": RATE, "weight_decay": 0, "warmup_steps": 0}
    base = {
        "model": {"provider": "transformers", "init_from": str(folder)},
        "data": {"seq_length": LENGTH},
        "train": train,
        "optimizer": optimizer | {"clip_grad": None} | trial.sections.get("optimizer", {"momentum": 0}),
        "parallel": {"timeout_minutes": 1},
    }
    return Config.from_dict(merge(base, trial.sections))


def outcome_of(config: Config, trial: Trial, plain: Plain) -> str:
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        joined(config) as (config, state),
    ):
        load_initial_weights(trainer := Trainer(config, state))
        start, gradients, end = (
            _as_ours(each, trainer) for each in (plain.start, plain.gradients, plain.end)
        )
        ours = plain._replace(start=start, gradients=gradients, end=end)
        errors, tolerance, reached, rounding = trial.compare(trainer, ours)
    worst = max(errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name])
    if tolerance < errors[worst] <= 2 * rounding and reached:
        return f"unclear {errors[worst]:.1e}, where rounding moves plain transformers by {rounding:.1e}"
    if not errors[worst] <= tolerance:
        return f"WRONG {worst} by {errors[worst]:.1e}" + f" (rounding: {rounding:.1e})" * bool(rounding)
    if reached is None:
        return f"agrees {errors[worst]:.0e}"
    if not reached:
        return "WRONG since it has no effect"
    inside = f"{config.model.skeleton.path}."  # type: ignore[attr-defined]
    shapes = {name: plain.start[name].shape for name in trainer.model.specs if name in plain.start}
    sizes = {name: shape.numel() for name, shape in shapes.items() if name.startswith(inside) and shape[1:]}
    share = sum(sizes[name] for name in sizes if name in reached) / sum(sizes.values())
    return f"agrees {errors[worst]:.0e}, on {share:.0%} of the layers' matrices"


def _three_steps(trainer: Trainer, plain: Plain) -> Finding:
    losses = [_step(trainer, step) for step in range(STEPS)]
    trainer.optimizer.await_parameters()
    weights = assemble(comm.all_gather_objects(local_weights(trainer), trainer.state.host)).tensors
    found, expected = (
        {name: end[name].double() - plain.start[name] for name in weights} for end in (weights, plain.end)
    )
    worst = max(abs(ours / theirs - 1) for ours, theirs in zip(losses, plain.losses, strict=True))
    return Finding(_errors(found, expected) | {"the loss": worst})


def _recompute(trainer: Trainer, plain: Plain) -> Finding:
    """A layer was recomputed if one of its modules is called in the backward pass."""
    again = set()
    for layer in (layer for stage in trainer.model.stages.values() for layer in stage.units()):
        for module in layer.modules():
            module.register_forward_pre_hook(
                lambda *_, layer=layer: again.add(layer) if passes.in_backward() else None
            )
    finding, within = _three_steps(trainer, plain), {each for layer in again for each in layer.parameters()}
    return finding._replace(
        reached={name for name, each in trainer.model.parameters.items() if each in within}
    )


def _lora(trainer: Trainer, plain: Plain) -> Finding:
    """Random adapters are taken off the weights. Their sum is the plain model, whose gradients give theirs."""
    lora, expected = trainer.provider.lora, {}
    assert lora is not None
    weights, layers = dict(each_parameter(trainer)), adapted_layers(trainer.model.specs)
    with torch.no_grad():
        for layer in layers:
            a, b = (weights[layer + factor].normal_(std=0.1) for factor in (A, B))
            weights[f"{layer}.weight"].addmm_(b, a, alpha=-lora.scale)
            gradient = lora.scale * plain.gradients[f"{layer}.weight"]
            expected |= {layer + A: b.T @ gradient, layer + B: gradient @ a.T}
    loss, gradients = _first_step(trainer)
    errors = _errors(gradients, expected) | {"the loss": abs(loss / plain.losses[0] - 1)}
    return Finding(errors, reached={f"{layer}.weight" for layer in layers})


def _muon(trainer: Trainer, plain: Plain) -> Finding:
    """The gradients must be the plain ones, and the update what the equations make of ours.

    torch's own Muon iterates in bf16, whose rounding it magnifies in a gradient of low rank, such as an expert's.
    """
    skeleton, eps = trainer.provider.skeleton, trainer.config.optimizer.eps  # type: ignore[attr-defined]
    hidden = {name for name, spec in trainer.model.specs.items() if spec.is_hidden}
    fused = {f"{path}.gate_up_proj" for path, each in skeleton.experts.items() if each.is_concatenated}
    _, gradients = _first_step(trainer)
    trainer.optimizer.await_parameters()
    found, expected = {}, {}
    for name, gradient in gradients.items():
        found[f"the update of {name}"] = (
            plain.start[name] - trainer.model.parameters[name][: len(gradient)].detach()
        ) / RATE
        if name in hidden:
            update = torch.cat([*map(_newton_schulz, gradient.chunk(1 + (name in fused), -2))], -2)
        else:
            update = gradient / (gradient.abs() + eps)  # AdamW's first
        expected[f"the update of {name}"] = update
    return Finding(_errors(gradients, plain.gradients) | _errors(found, expected), reached=hidden)


def _newton_schulz(gradient: Tensor) -> Tensor:
    x = gradient * (1 - 0.95**2)  # The first step's momentum, with Nesterov's
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return 0.2 * math.sqrt(max(x.shape[-2:])) * x


def _fp8(trainer: Trainer, plain: Plain) -> Finding:
    with mock.patch.object(fp8, "weight_operand", wraps=fp8.weight_operand) as casting:
        loss, gradients = _first_step(trainer)
    cast = {call.args[0].data_ptr() for call in casting.call_args_list}
    reached = {name for name, each in trainer.model.parameters.items() if each.data_ptr() in cast}
    errors = _coarse_errors(gradients, plain.gradients) | {"the loss": abs(loss / plain.losses[0] - 1)}
    finding = Finding(errors, TOLERANCES["fp8"], reached)
    if max(errors.values()) <= finding.tolerance:
        return finding
    provider: Any = trainer.provider
    rounded = gradients_when_rounded(type(provider.skeleton.model), provider.init_from, reached)
    noise = _coarse_errors(_as_ours({name: rounded[name] for name in gradients}, trainer), plain.gradients)
    return finding._replace(rounding=max(noise.values()))


def _coarse_errors(gradients: Tensors, plain: Tensors) -> dict[str, float]:
    """One small tensor may be mostly rounding, but that has no direction, so its part along the true one counts."""
    expected = {name: plain[name].double() for name in gradients}
    floor, errors = size_floor(expected, _FLOOR), {}
    for name, each in expected.items():
        errors[name] = (
            abs(((gradients[name] - each) * each).sum().item()) / max(each.norm().item(), floor) ** 2
        )
    wholes = (torch.cat([each.flatten() for each in own.values()]) for own in (gradients, expected))
    errors["the whole gradient"] = relative_error(*wholes)
    return errors


def _step(trainer: Trainer, step: int) -> float:
    dp = trainer.state.dp
    mine = batches(step)[dp.rank :: dp.size].split(trainer.config.train.micro_batch)
    data = ({"tokens": each[:, :-1], "labels": each[:, 1:]} for each in mine)
    return trainer.train_step(step + 1, data).losses.means()["lm"]


def _first_step(trainer: Trainer) -> tuple[float, Tensors]:
    """Its loss and gradients, on one process."""
    gradients, update = {}, trainer.optimizer.step

    def look_and_update() -> Tensor:
        gradients.update(assemble([owned_gradients(trainer)]).tensors)
        return update()

    with mock.patch.object(trainer.optimizer, "step", look_and_update):
        return _step(trainer, 0), gradients


def _as_ours(tensors: Tensors, trainer: Trainer) -> Tensors:
    """With every matrix as [out, in]."""
    turned = trainer.provider.skeleton.transposed  # type: ignore[attr-defined]
    return {name: each.mT if name in turned else each for name, each in tensors.items()}


def _errors(found: Tensors, expected: Tensors) -> dict[str, float]:
    floor = size_floor({name: expected[name] for name in found}, _FLOOR)
    return {name: relative_error(each, expected[name], floor) for name, each in found.items()}


TRIALS = {
    "zero3": Trial(2, {"parallel": {"data_parallel": "zero3"}}, _three_steps),
    "pp2": Trial(2, {"parallel": {"pp": 2}}, _three_steps),
    "tp2": Trial(2, {"parallel": {"tp": 2}}, _three_steps),
    "ep2": Trial(2, {"parallel": {"ep": 2}}, _three_steps),
    "cp2": Trial(2, {"parallel": {"cp": 2}}, _three_steps),
    "recompute": Trial(1, {"train": {"recompute": "full"}}, _recompute),
    "lora": Trial(1, {"model": {"lora": {"rank": 2}}}, _lora),
    "muon": Trial(1, {"optimizer": {"name": "muon"}}, _muon),
    "fp8": Trial(1, {"train": {"precision": "fp8"}}, _fp8),
}
