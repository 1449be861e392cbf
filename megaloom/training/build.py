"""From a config to this rank's model and optimizer."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch

from megaloom.core.data_parallel import distribute
from megaloom.core.errors import UserError
from megaloom.core.kernels import backend
from megaloom.core.local_model import LocalModel, build_local_model
from megaloom.core.optimizer import DistributedOptimizer, LossScale
from megaloom.core.optimizer.lean import LeanAdamW
from megaloom.core.optimizer.muon import Muon
from megaloom.core.pipeline import Stage
from megaloom.core.pipeline.partition import balance_costs
from megaloom.core.pipeline.schedules import stage_owners
from megaloom.core.sharding import ShardSpec, spec_of
from megaloom.core.state import ParallelState
from megaloom.core.tensor_parallel import TensorParallel
from megaloom.models import MLP, Block
from megaloom.models.building import build_stage
from megaloom.models.costs import model_flops
from megaloom.models.provider import names_part
from megaloom.models.stage_plan import StagePlan
from megaloom.training.config.checks import DTYPES
from megaloom.training.config.schema import Config
from megaloom.training.hidden_matrices import check_hidden, mark_hidden

# The embedding multiplies nothing. Moving one feature costs about as long as this many FLOPs.
_EMBEDDING_FLOPS_PER_FEATURE = 1000


def stage_layers(config: Config) -> list[range]:
    """The layers of each stage of the pipeline."""
    model, parallel = config.model, config.parallel
    owners = stage_owners(parallel.schedule, parallel.pp, parallel.vpp)
    counts = parallel.layers_per_stage or [model.num_layers]
    if len(counts) != len(owners):
        first, *layers, last = model_flops(model, config.data.seq_length).by_piece
        lookups = min(_EMBEDDING_FLOPS_PER_FEATURE * model.hidden_size * config.data.seq_length, last)
        first += lookups + model._flops_beside_text(config.data.seq_length) * any(layers)
        counts = balance_costs([flops or 1 for flops in layers], owners, first, last * any(layers))
    *cuts, end = itertools.accumulate(counts)
    cuts = cuts and model._possible_cuts(cuts, is_given=counts is parallel.layers_per_stage)
    return [range(start, stop) for start, stop in itertools.pairwise([0, *cuts, end])]


def build_model(config: Config, state: ParallelState, defer: bool = False) -> LocalModel[Stage]:
    layers, train, parallel = stage_layers(config), config.train, config.parallel
    backend.select(train.kernels, train.precision, state.device, train.fp8_scaling == "block")
    tp = TensorParallel(state.tp, parallel.sequence_parallel, parallel.overlap_tp)
    dtype = DTYPES[train.precision]
    choices = train.recompute, train.compile is True, parallel.context_parallel
    mlps: set[type | None] = set()
    trained: list[bool] = []

    def build(index: int) -> Stage:
        plan = StagePlan(index, len(layers), layers[index], state, tp, dtype, config.seed, *choices)
        stage = build_stage(config.model, plan)
        mlps.update(type(unit.mlp) if isinstance(unit, Block) else None for unit in stage.units())
        trained.append(any(parameter.requires_grad for parameter in stage.parameters()))
        if config.optimizer.name == "muon":
            mark_hidden(stage, config)
        return stage

    owners = stage_owners(parallel.schedule, parallel.pp, parallel.vpp)
    model = build_local_model(build, owners, state, seed=config.seed, dtype=dtype, defer=defer)
    if config.model.sparse_passes and mlps - {type(None)} == {MLP}:
        raise UserError(
            f"model.num_experts={config.model.num_experts} has no effect, since the provider builds a plain MLP in "
            "every layer. Build MoE(layer) where is_sparse(layer.index), or set the key to 0."
        )
    if config.model.lora is not None:
        config.model.lora.check_targets(model.specs)
    _check_patterns("model.freeze", config.model.freeze, model.specs, names_part)
    if config.model.freeze and not any(trained):
        raise UserError(f"model.freeze={config.model.freeze} leaves nothing to train.")
    if config.optimizer.name == "muon":
        _check_patterns("optimizer.muon.exclude", config.optimizer.muon.exclude, model.specs)
        check_hidden(model.specs, config)
    return model


def build_optimizer(config: Config, model: LocalModel[Stage], state: ParallelState) -> DistributedOptimizer:
    section, parallel, train = config.optimizer, config.parallel, config.train
    groups = _parameter_groups(config, model)
    optimizer: torch.optim.Optimizer
    adamw = partial(
        backend.adamw, lr=section.lr, betas=section.betas, eps=section.eps, weight_decay=section.weight_decay
    )
    if section.name == "adamw":
        optimizer = adamw(groups)
    elif section.name == "muon":
        optimizer = Muon(groups, section.muon, adamw)
    else:
        optimizer = torch.optim.SGD(
            groups, section.lr, section.momentum, weight_decay=section.weight_decay, fused=True
        )
    for group in optimizer.param_groups:
        group["peak_lr"] = group["lr"]

    stages = model.stages.values()
    units = [unit for stage in stages for unit in stage.units()]
    options = replace(parallel.data_parallel_options(), offload=section.offload)
    buckets = distribute(model, state, replace(options, units=units, check_order=any(map(_may_vary, stages))))
    if isinstance(optimizer, Muon):
        optimizer.connect(buckets, model.specs)
    loss_scale = None
    if train.precision == "fp16":
        loss_scale = LossScale(state.device, train.initial_loss_scale, train.loss_scale_window)
    arguments = optimizer, buckets, section.clip_grad, loss_scale, parallel.overlap_param_gather
    if (in_bf16 := section.state_precision == "bf16") or section.offload:
        return LeanAdamW(*arguments, in_bf16=in_bf16, seed=config.seed, fuse=train.compile is True)
    return DistributedOptimizer(*arguments)


def _check_patterns(
    key: str,
    patterns: Iterable[str],
    specs: Mapping[str, ShardSpec],
    matches: Callable[[str, str], bool] = fnmatchcase,
) -> None:
    for pattern in patterns:
        if not any(matches(name, pattern) for name in specs):
            some = ", ".join(list(specs)[:4])
            raise UserError(f"{key}: the pattern {pattern!r} matches no parameter. Names look like {some}.")


def _may_vary(stage: Stage) -> bool:
    """Our own stages call their blocks in one order, whatever the data and whatever is inside the blocks."""
    methods = (getattr(type(stage), name, _may_vary) for name in ("forward", "run_layers"))
    return not all(method.__module__.startswith("megaloom.") for method in methods)


def _parameter_groups(config: Config, model: LocalModel[Stage]) -> list[dict[str, Any]]:
    """The provider's groups, split further wherever `optimizer.overrides` tells parameters apart."""
    overrides = config.optimizer.overrides
    _check_patterns("optimizer.overrides", [override.pattern for override in overrides], model.specs)

    trainable = {name: parameter for name, parameter in model.parameters.items() if parameter.requires_grad}
    groups: dict[tuple[object, ...], dict[str, Any]] = {}
    for number, group in enumerate(config.model.param_groups(trainable)):
        for parameter in group["params"]:
            changes: dict[str, float] = {}
            for override in overrides:
                if fnmatchcase(str(spec_of(parameter).name), override.pattern):
                    changes |= override.model_dump(exclude={"pattern"}, exclude_none=True)
            key = (number, *changes.items())
            groups.setdefault(key, {**group, **changes, "params": []})["params"].append(parameter)
    return list(groups.values()) or [{"params": []}]
