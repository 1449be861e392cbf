"""Calls a provider's builders."""

import dataclasses
from typing import Any

import torch

from megaloom.core.comm import Group
from megaloom.core.errors import UserError
from megaloom.core.pipeline import Stage
from megaloom.core.rank_grid import Layout
from megaloom.core.sharding import is_declared, spec_of
from megaloom.core.state import ParallelState
from megaloom.core.tensor_parallel import TensorParallel
from megaloom.models.layers.experts import Router
from megaloom.models.stage_plan import StagePlan


def build_stage(provider: Any, plan: StagePlan) -> Stage:
    """The provider's stage, with its adapters."""
    stage = provider.build_model(plan)
    is_trace = plan.state.tp.recorder is not None
    for parameter in stage.parameters():
        was_traced = getattr(parameter, "was_traced", False)
        if (is_declared(parameter) and not parameter.is_meta) if is_trace else was_traced:
            raise UserError(
                f"{type(provider).__name__} returns modules that it built for another model, but its builders are "
                "also called to trace costs. Keep shared modules on the provider, not on its class or globally."
            )
    if provider.lora is not None:
        provider.lora.adapt(stage)
    for path, parameter in stage.named_parameters() if provider.freeze else ():
        if provider._freezes((is_declared(parameter) and spec_of(parameter).name) or path):
            parameter.requires_grad_(False)
    return stage


def whole_model_plan(provider: Any, device: torch.device, dtype: torch.dtype) -> StagePlan:
    """The plan of one stage that holds everything. It needs no process group, and ignores any there is."""
    alone = Group("alone", (0,), 0, None)  # type: ignore[arg-type]
    groups: Any = {field.name: alone for field in dataclasses.fields(ParallelState) if field.type is Group}
    state = ParallelState(Layout(1), device, _factory=None, **groups)  # type: ignore[arg-type]
    return StagePlan(0, 1, range(provider.num_layers), state, TensorParallel(alone), dtype, seed=0)


def parameter_shapes(provider: Any) -> dict[str, tuple[int, ...]]:
    """Each parameter's logical name and shape. Declared parameters get no storage, so any size is cheap."""
    model = build_stage(provider, whole_model_plan(provider, torch.device("cpu"), torch.float32))
    shapes = {}
    for path, parameter in model.named_parameters():
        spec = spec_of(parameter) if is_declared(parameter) else None
        shapes[(spec and spec.name) or path] = spec.shape if spec else tuple(parameter.shape)
    return shapes


def router_biases(provider: Any) -> dict[str, tuple[int, ...]]:
    """The names and shapes of the buffers that steer routing. They are learned, though by no gradient."""
    if (stated := provider._stored_buffers()) is not None:
        return stated
    if not any(experts.bias_rate or experts.keeps_bias for experts in provider.sparse_passes):
        return {}
    model = build_stage(provider, whole_model_plan(provider, torch.device("cpu"), torch.float32))
    routers = ((path, module) for path, module in model.named_modules() if isinstance(module, Router))
    return {f"{path}.bias": tuple(router.bias.shape) for path, router in routers if router.bias is not None}


def built_in_base(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base.__module__.startswith("megaloom."))
