"""What all data-parallel strategies share: buckets, gradient accumulation, and the reductions that end a step."""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from megaloom.core import comm
from megaloom.core.data_parallel import passes
from megaloom.core.data_parallel.bucket import Bucket
from megaloom.core.data_parallel.placeholders import Placeholders
from megaloom.core.data_parallel.replicas import Replicas
from megaloom.core.errors import UserError
from megaloom.core.gradient_sink import Backlog, GradientSink, sink_of
from megaloom.core.local_model import LocalModel
from megaloom.core.sharding import spec_of
from megaloom.core.state import ParallelState
from megaloom.core.torch_private import DisableTorchFunctionSubclass

StrategyName = Literal["ddp", "fast_ddp", "zero1", "zero3"]

# Elements. NCCL needs large messages to reach its bandwidth. On a CPU small ones start earlier and cost no more.
_DEFAULT_BUCKET_SIZE = {"cpu": 2**22, "cuda": 2**25}


@dataclass(frozen=True)
class Options:
    strategy: StrategyName = "zero1"
    bucket_size: int | None = None
    overlap: bool = True
    """Whether gradients are reduced while the backward pass runs."""
    reduce_in_bf16: bool = False
    shard_size: int | None = None
    """For zero3: how many ranks share one copy of the model. Default: all."""
    keep_gathered: bool = False
    """For zero3 in a step that looks ahead: all-gather and reduce-scatter each unit only once."""
    offload: bool = False
    """Keep the master weights in the host's memory."""
    units: Sequence[nn.Module] = ()
    """For zero3: the modules inside the stages that are gathered and freed by themselves."""
    check_order: bool = True
    """For zero3: make sure that all ranks run the same unit before they gather it."""
    own_loop: bool = False
    """The user calls backward() on a local mean, as with torch's DDP. So gradients are averaged."""

    def bucket_elements(self, device: torch.device) -> int:
        return self.bucket_size or _DEFAULT_BUCKET_SIZE[device.type]


class DataParallel(ABC):
    """Holds a model's gradients. After `finish`, each bucket's owned ones are those of the whole step."""

    def __init__(self, model: LocalModel[Any], state: ParallelState, options: Options) -> None:
        if any(sink_of(parameter) for parameter in model.parameters.values()):
            raise UserError(
                "This model's gradients are in buckets already. Build a new model for new buckets."
            )
        self.state, self.options = state, options
        self.syncs = True
        """In the user's own loop: whether the next backward pass may be the step's last."""
        self._averages = options.own_loop and state.dp_cp.size > 1
        self.backlog = Backlog()
        self._in_pass = self._finished = False
        self._outermost: float = math.inf
        self._pending_end: weakref.ref[Callable[[], None]] | None = None
        self.all_buckets = self._make_buckets(model)
        for parameter in set(model.parameters.values()).difference(*(b.spans for b in self.all_buckets)):
            # Or the first save would do it, and kernels would round differently from then on.
            parameter.data = parameter.data.contiguous()
        for bucket in self.all_buckets:
            bucket.is_watched = options.own_loop
        self.buckets = [bucket for bucket in self.all_buckets if bucket.is_trained]
        self.replicas = Replicas(self.buckets, model.specs, state)
        self._sinks = {p: Sink(p, bucket, self) for bucket in self.buckets for p in bucket.spans}
        self._placeholders = Placeholders(self._sinks if options.own_loop else ())

    def backward(
        self,
        roots: Sequence[Tensor | GradientEdge],
        gradients: Sequence[Tensor] | None = None,
        stage: int = 0,
        is_last: bool = False,
        defer: bool = False,
    ) -> Callable[[], None]:
        """Run a stage's backward pass, which may be its last of this step.

        With `defer`, all that touches the buckets, weight gradients included, is left to the function that
        this returns. A stage's functions must be called in the order of its passes.
        """
        self._in_pass, self.backlog = True, Backlog(defer)
        self._begin_pass(stage, is_last)
        self._outermost = math.inf
        self.expect_backward(roots)
        try:
            if roots:
                torch.autograd.backward(roots, gradients)  # type: ignore[arg-type]
            self.backlog.catch_up()
            self._end_pass()
            return self.backlog.finish
        finally:
            self._in_pass, self.backlog = False, Backlog()

    def look_ahead(self, passes: Sequence[tuple[int, bool]]) -> None:  # noqa: B027
        """Before a pass: the stage of each that comes next in this step, and whether it is a backward pass."""

    def expect_backward(self, outputs: Iterable[object]) -> None:
        """The pass that reaches the model's `outputs` is the outermost. A reentrant checkpoint's runs inside it."""
        if passes.in_backward():  # The caller's own checkpoint is running the model again.
            self._note_outermost()
            return
        for output in outputs:
            if node := output.node if isinstance(output, GradientEdge) else getattr(output, "grad_fn", None):
                node.register_prehook(lambda _: self._note_outermost())

    def _note_outermost(self) -> None:
        self._outermost = min(self._outermost if self._in_pass else math.inf, passes.current())

    def finish(self) -> None:
        """Complete every sum. A second call does nothing."""
        self._check_pass()
        self._take_back_placeholders()
        if not self._finished:
            self._reduce()
            self.replicas.sum_gradients()
            if self._averages:
                self.scale(1 / self.state.dp_cp.size)
            self._finished = True
        self._placeholders.show()

    def scale(self, factor: Tensor | float) -> None:
        """Multiply the finished gradients."""
        for bucket in self.buckets:
            bucket.owned_gradients.mul_(factor)

    def zero_grad(self) -> None:
        self._placeholders.clear()
        self._clear()
        self._in_pass, self._finished, self.backlog = False, False, Backlog()

    @property
    def absent(self) -> set[nn.Parameter]:
        """In the user's own loop: the parameters whose .grad was set to None after this rank's last pass."""
        return self._placeholders.absent

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Inside, all parameters can be read and written. All ranks must enter, and write the same."""
        for bucket in self.buckets if self.options.own_loop else ():
            bucket.await_values()  # Or a tracer would record the wait.
        yield

    def note_backward(self, name: object) -> None:
        """Called whenever autograd touches the model."""
        if self._in_pass:
            self._check_pass()
            return
        if not self.options.own_loop:
            raise UserError(
                f"A backward pass that is not the step's own would add to the gradient of {name}. "
                "Add the term to a named loss instead of calling backward() or autograd.grad()."
            )
        self._take_back_placeholders()
        self._reopen()
        self.absent.clear()
        self._in_pass = True
        self._begin_pass(0, self.syncs)
        end = self._end_own_pass
        self._pending_end = weakref.ref(end)
        passes.after_backward(end)

    @abstractmethod
    def accumulator(self, sink: "Sink") -> Tensor:
        """Where to add to a parameter's gradient now."""

    def frees(self, tensor: Tensor) -> bool:
        """Whether the tensor lies in parameters that are freed after use."""
        return False

    def check_arrival(self, sink: "Sink") -> None:  # noqa: B027
        """Refuse a gradient that comes at a time when it would be lost."""

    def on_gradient(self, sink: "Sink") -> None:  # noqa: B027
        """Autograd is done with a parameter in this pass, however often it was used."""

    @abstractmethod
    def _make_buckets(self, model: LocalModel[Any]) -> list[Bucket]:
        """Filled, and in the order in which a backward pass is likely to finish them."""

    def _begin_pass(self, stage: int, is_last: bool) -> None:  # noqa: B027
        pass

    def _end_pass(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def _reduce(self) -> None:
        """Complete the sums over the data-parallel ranks."""

    @abstractmethod
    def _unreduce(self) -> None:
        """If sums have begun, turn them back into terms that add up to the same."""

    @abstractmethod
    def _clear(self) -> None: ...

    def _reopen(self) -> None:
        """Let gradients go on accumulating after their reduction, as torch's DDP does."""
        if self._finished and self._averages:
            self.scale(self.state.dp_cp.size)
        self._unreduce()
        self._finished = False

    def _check_pass(self) -> None:
        # Autograd drops the callbacks of a pass that fails. No placeholder shows then, to tell of module.zero_grad().
        if self._in_pass and self._pending_end is not None and self._pending_end() is None:
            raise UserError("A backward pass failed and left partial gradients. Call optimizer.zero_grad().")

    def _end_own_pass(self) -> None:
        self._in_pass, self._outermost = False, math.inf
        self.backlog.catch_up()
        self._end_pass()
        self._placeholders.show()

    def _take_back_placeholders(self) -> None:
        if dropped := self._placeholders.hide():
            if len(dropped) == len(self._sinks):
                self.zero_grad()
                return
            self._reopen()
            for parameter in dropped:
                self._forget(self._sinks[parameter])

    def _forget(self, sink: "Sink") -> None:
        sink.bucket.gradient(sink.parameter).zero_()

    def _start_sum(self, gradients: Tensor, bucket: Bucket, scatter: bool) -> comm.Work:
        """All-reduce a bucket's gradients over its replicas or, to `scatter`, reduce-scatter them over its shards."""
        sent = gradients.bfloat16() if self.options.reduce_in_bf16 else gradients
        if scatter:
            kept = slice(bucket.owned.start, bucket.owned.stop)
            work = comm.reduce_scatter(sent[kept], sent, bucket.shards)
        else:
            work, kept = comm.all_reduce(sent, bucket.replicas), slice(None)
        return work if sent is gradients else comm.Work([work], lambda: gradients[kept].copy_(sent[kept]))


class Sink(GradientSink):
    def __init__(self, parameter: nn.Parameter, bucket: Bucket, owner: DataParallel) -> None:
        super().__init__(parameter)
        self.parameter, self.bucket, self._owner = parameter, bucket, owner
        self.name = spec_of(parameter).name

    def watch(self) -> None:
        """Move each gradient that autograd delivers into the bucket."""
        # A node's hook fires even where a layer wrote to the bucket itself and returned no gradient.
        # The parameter keeps its node only while someone else holds it.
        with DisableTorchFunctionSubclass():
            self._node = get_gradient_edge(self.parameter).node
        self._node.register_prehook(lambda _: self._owner.note_backward(self.name))
        self._node.register_hook(self._after_accumulation)

    def add(self, accumulate: Callable[[Tensor], object]) -> None:
        self._owner.note_backward(self.name)
        self._owner.check_arrival(self)
        self.backlog.add(lambda: accumulate(self._owner.accumulator(self)))

    @property
    def backlog(self) -> Backlog:
        return self._owner.backlog

    def is_freed_early(self, tensor: Tensor) -> bool:
        return self._owner.frees(tensor)

    def open_in_forward(self) -> Tensor:
        self._owner.check_arrival(self)
        return self._owner.accumulator(self)

    def _after_accumulation(self, *_: object) -> None:
        if (gradient := self.parameter.grad) is not None:
            self.parameter.grad = None
            self.add(lambda total: total.add_(gradient))
        self._owner.on_gradient(self)


def group_parameters(parameters: Sequence[nn.Parameter], size: float) -> list[list[nn.Parameter]]:
    """Runs of about `size` elements, each of parameters that can share a bucket."""
    groups: list[list[nn.Parameter]] = []
    filling: dict[object, tuple[list[nn.Parameter], int]] = {}
    for parameter in parameters:
        spec = spec_of(parameter)
        # Alone in its bucket, a tied parameter is cut into the same parts on every stage that holds it.
        alone = len(spec.pipeline_ranks) > 1 or parameter.numel() >= size
        kind = (parameter.dtype, parameter.requires_grad, spec.of_experts, spec.name if alone else None)
        group, filled = filling.get(kind, ([], 0))
        if not group or filled >= size:
            group, filled = [], 0
            groups.append(group)
        group.append(parameter)
        filling[kind] = group, filled + parameter.numel()
    # A bucket is ready only when its last parameter is.
    position = {parameter: index for index, parameter in enumerate(parameters)}
    return sorted(groups, key=lambda group: position[group[-1]])
