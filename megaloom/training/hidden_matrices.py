"""Which parameters Muon takes: the weights of the linear layers inside blocks."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from torch import nn

from megaloom.core.errors import UserError
from megaloom.core.expert_parallel import ExpertLinear
from megaloom.core.pipeline import Stage
from megaloom.core.sharding import ShardSpec, describe, is_declared, spec_of
from megaloom.core.tensor_parallel import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from megaloom.core.tensor_parallel.linear import WholeLinear
from megaloom.models.architecture import EMBEDDING, HEAD
from megaloom.training.config.schema import Config

_LINEAR = (ColumnParallelLinear, RowParallelLinear, ExpertLinear, ReplicatedLinear, WholeLinear, nn.Linear)


def mark_hidden(stage: Stage, config: Config) -> None:
    """Note it in their descriptions, from which every rank learns it for every stage."""
    inside = {module for unit in stage.units() for module in unit.modules() if isinstance(module, _LINEAR)}
    linear = {id(module.weight) for module in inside if not hasattr(module, "_is_router")}
    as_megatron = config.optimizer.muon.matrices == "megatron"
    for path, weight in stage.named_parameters():
        if not weight.requires_grad or not (id(weight) in linear or (as_megatron and _is_matrix(weight))):
            continue
        if not is_declared(weight) and config.parallel.tp > 1:
            continue  # Building the model refuses it.
        spec = spec_of(weight) if is_declared(weight) else ShardSpec.replicated(tuple(weight.shape))
        name = spec.name or path
        if not any(fnmatchcase(name, pattern) for pattern in config.optimizer.muon.exclude):
            is_one = as_megatron and not name.endswith(".qkv.weight")
            describe(weight, replace(spec, is_hidden=True, is_one_matrix=is_one))


def _is_matrix(weight: nn.Parameter) -> bool:
    spec = spec_of(weight) if is_declared(weight) else ShardSpec.replicated(tuple(weight.shape))
    return len(spec.shape) - spec.of_experts == 2 and spec.name not in (EMBEDDING, HEAD)


def check_patterns(
    key: str,
    patterns: Iterable[str],
    specs: Mapping[str, ShardSpec],
    matches: Callable[[str, str], bool] = fnmatchcase,
) -> None:
    for pattern in patterns:
        if not any(matches(name, pattern) for name in specs):
            some = ", ".join(list(specs)[:4])
            raise UserError(f"{key}: the pattern {pattern!r} matches no parameter. Names look like {some}.")


def check_hidden(specs: Mapping[str, ShardSpec], config: Config) -> None:
    check_patterns("optimizer.muon.exclude", config.optimizer.muon.exclude, specs)
    if not any(spec.is_hidden for spec in specs.values()):
        reason = "are all frozen or excluded" if config.model.lora is None else "are frozen by model.lora"
        raise UserError(
            f"optimizer.name=muon is for the weights of the blocks' linear layers, which {reason}. Use adamw."
        )
