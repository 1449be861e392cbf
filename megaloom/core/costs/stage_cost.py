"""What one micro-batch costs in one stage, from a trace of its forward and backward pass."""

import inspect
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from megaloom.core.costs.memory import storage_bytes
from megaloom.core.costs.tracer import BACKWARD, WEIGHTS, Collective, Effort, Tracer
from megaloom.core.errors import UserError
from megaloom.core.gradient_sink import Backlog, GradientSink
from megaloom.core.kernels.numerics import wide
from megaloom.core.microbatch import Microbatch
from megaloom.core.pipeline import Stage
from megaloom.core.sharding import ShardSpec, is_declared, spec_of
from megaloom.core.torch_private import DisableTorchFunctionSubclass, tree_leaves


@dataclass(frozen=True)
class Held:
    """A parameter. Its description has a name only if other stages may share it."""

    spec: ShardSpec
    is_trained: bool
    in_block: bool


@dataclass(frozen=True)
class StageCost:
    parameters: tuple[Held, ...] = ()
    efforts: tuple[Effort, ...] = (Effort(),) * 3
    """By phase."""
    transfers: Counter[Collective] = field(default_factory=Counter)
    blocks: int = 0
    # The rest is in bytes.
    kept: int = 0
    """The activations that its blocks save for backward."""
    kept_outside: int = 0
    """What it saves outside them, such as RoPE tables, which more blocks would share."""
    queued: int = 0
    """The operands of the weight gradients, with all their tokens."""
    temporaries: int = 0
    """The most that a pass adds to what is kept."""
    sent: int = 0
    """Its outputs."""

    @property
    def flops(self) -> float:
        """Without activation checkpointing, these are model FLOPs: attention's backward counts as twice its forward."""
        gemms = sum(effort.gemm_flops + effort.fp8_flops for effort in self.efforts)
        return gemms + 3 * self.efforts[0].attention_flops


def trace_stage(stage: Stage, microbatch: Microbatch, dtype: torch.dtype, tracer: Tracer) -> StageCost:
    """`stage` is newly built on `tracer.state()`, and of no use afterwards."""
    held, backlog, queued = _move_to_meta(stage, dtype), Backlog(), weakref.WeakSet[Any]()
    tracer.begin()
    sinks = [_Sink(each, tracer, backlog, queued) for each in stage.parameters() if each.requires_grad]
    try:
        with tracer, torch.enable_grad():
            cost = _passes(stage, microbatch, tracer)
            backlog.finish()
    finally:
        for tensor in tracer.survivors():
            tensor.__class__ = _LeftOver if type(tensor) is Tensor else type(tensor)
    return replace(
        cost,
        parameters=held,
        efforts=tuple(tracer.efforts),
        transfers=tracer.transfers,
        blocks=len(stage.units()),
        queued=sum(sink.queued for sink in sinks),
    )


def _passes(stage: Stage, microbatch: Microbatch, tracer: Tracer) -> StageCost:
    memory, outside = tracer.memory, weakref.WeakSet[Any]()

    def before_block(_: nn.Module, args: tuple[Any, ...]) -> None:
        if not outside and args and isinstance(args[0], Tensor):
            outside.update(tensor.untyped_storage() for tensor in tracer.survivors())
            outside.discard(args[0].untyped_storage())

    for block in stage.units():
        block.register_forward_pre_hook(before_block)
    anchor = torch.empty(0, requires_grad=True)
    inputs = (_Received.apply(anchor, *spec) for spec in stage.input_specs(microbatch))
    outputs = [*stage(tuple(inputs), microbatch)]
    sent = sum(output.nbytes for output in outputs)
    outputs += [*microbatch.scaled, *(total for _, total in microbatch.sums)]
    # Edges don't keep the outputs' memory alive.
    roots = [(get_gradient_edge(each), each.shape, each.dtype) for each in outputs if each.requires_grad]
    del outputs
    kept, shared = memory.now, sum(storage.nbytes() for storage in outside)
    if roots:
        with tracer.phase(BACKWARD):
            gradients = [torch.empty(shape, dtype=dtype, device="meta") for _, shape, dtype in roots]
            torch.autograd.backward([edge for edge, *_ in roots], gradients)
    return StageCost(kept=kept - shared, kept_outside=shared, temporaries=memory.peak - kept, sent=sent)


def _move_to_meta(stage: Stage, dtype: torch.dtype) -> tuple[Held, ...]:
    in_blocks, held = {parameter for block in stage.units() for parameter in block.parameters()}, {}
    by_name: dict[object, nn.Parameter] = {}
    for module in stage.modules():
        for attribute, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            spec = spec_of(old) if is_declared(old) else ShardSpec.replicated(tuple(old.shape))
            if (key := spec.name or id(old)) not in by_name:
                value = torch.empty_like(old, dtype=dtype if old.is_floating_point() else None, device="meta")
                by_name[key] = nn.Parameter(value, old.requires_grad)
                vars(by_name[key]).update(vars(old), was_traced=True)
                held[old] = Held(replace(spec, init=None), old.requires_grad, old in in_blocks)
            setattr(module, attribute, by_name[key])
        for attribute, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, attribute, buffer.to("meta"))
    return tuple(held.values())


class _Received(torch.autograd.Function):
    """An input that lives only as long as the stage keeps it, as a block's does."""

    @staticmethod
    def forward(_, anchor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:  # type: ignore[no-untyped-def]
        return torch.empty(shape, dtype=dtype, device="meta")

    @staticmethod
    def backward(_, *gradients: Tensor) -> tuple[None, ...]:  # type: ignore[no-untyped-def]
        return None, None, None


class _Sink(GradientSink):
    def __init__(
        self, parameter: nn.Parameter, tracer: Tracer, backlog: Backlog, queued: weakref.WeakSet[Any]
    ) -> None:
        super().__init__(parameter)
        self._total, self._tracer = torch.empty_like(parameter, dtype=wide(parameter.dtype)), tracer
        tracer.memory.leave_out(self._total)
        self._backlog, self._seen, self.queued = backlog, queued, 0
        parameter.register_post_accumulate_grad_hook(self._take)

    def add(self, accumulate: Callable[[Tensor], object]) -> None:
        captured = tree_leaves(inspect.getclosurevars(accumulate).nonlocals)
        operands = [each for each in captured if isinstance(each, Tensor)]
        self.queued += storage_bytes(each for each in operands if each.untyped_storage() not in self._seen)
        self._seen.update(each.untyped_storage() for each in operands)
        self.backlog.add(self._tracer.phase(WEIGHTS)(lambda: accumulate(self._total)))

    @property
    def backlog(self) -> Backlog:
        return self._backlog

    def is_freed_early(self, tensor: Tensor) -> bool:
        return False

    def open_in_forward(self) -> Tensor:
        return self._total

    def _take(self, parameter: Tensor) -> None:
        if (gradient := parameter.grad) is not None:
            parameter.grad = None
            self.add(lambda total: total.add_(gradient))


class _LeftOver(Tensor):
    """A tensor that outlived its trace. Some of torch's kernels would take it beside real ones, and say nothing."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(each, Tensor) and type(each) is not cls and not each.is_meta for each in args):
            raise UserError(
                "The model uses a tensor that it cached while it was traced on the meta device. Keep the cache "
                "on the module, or key it by device."
            )
        with DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))
