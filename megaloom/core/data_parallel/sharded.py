"""ZeRO-3, or FSDP (Rajbhandari et al. 2019, arXiv:1910.02054): units are all-gathered in turn, and freed after use.

Autograd works through calls in the reverse of their order. So when it reaches the outputs of one call of a
unit, it is done with every other call but those around it. No collective then depends on which parameters
got a gradient, and a child that a rank did not run contributes zeros.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from megaloom.core import comm
from megaloom.core.data_parallel import arriving, passes
from megaloom.core.data_parallel.bucket import Bucket, cut, overlap
from megaloom.core.data_parallel.prefetch import Prefetcher
from megaloom.core.data_parallel.sharded_bucket import ShardedBucket
from megaloom.core.data_parallel.strategy import DataParallel, Options, Sink, group_parameters
from megaloom.core.data_parallel.unit_call import Call, Marker
from megaloom.core.data_parallel.unit_order import UnitOrder
from megaloom.core.data_parallel.units import Unit, find_units, outside_units
from megaloom.core.errors import UserError
from megaloom.core.local_model import LocalModel
from megaloom.core.sharding import spec_of
from megaloom.core.state import ParallelState
from megaloom.core.structures import map_tensors

T = TypeVar("T")


def run_unit(module: nn.Module, compute: Callable[[], T]) -> T:
    """Call `compute` with `module`'s parameters at hand. It must return all that backward may start from."""
    run = vars(module).get("_run_as_unit")
    return compute() if run is None else run(compute)


def unit_scope(module: nn.Module) -> AbstractContextManager[Callable[[T], T]]:
    """`run_unit` as a `with` block, outside compiled code. What it gives must be applied to the outputs."""
    scope = vars(module).get("_unit_scope")
    return nullcontext(lambda outputs: outputs) if scope is None else scope()


def share_unit(module: nn.Module, twin: nn.Module) -> None:
    """Let a module with the same parameters gather them as `module` does."""
    vars(twin).update({name: vars(module).get(name) for name in ("_run_as_unit", "_unit_scope")})


class _UnitRunner(functools.partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a module has parameters of its own, and is no unit."""
        return type(None), ()


class ShardedUnits(DataParallel):
    def __init__(self, model: LocalModel[Any], state: ParallelState, options: Options) -> None:
        self._groups = {False: _shards_and_replicas(state, options.shard_size, of_experts=False)}
        if any(spec.of_experts for spec in model.specs.values()):
            self._groups[True] = _shards_and_replicas(state, options.shard_size, of_experts=True)
        self._units = find_units(model.stages.values(), options.units)
        runs = _runs(state.dp_cp.size, options.shard_size)
        self._order = UnitOrder(state.subgroup("dp-cp", runs, lane="host"), options.check_order)
        self._running: dict[bool, list[Call]] = {False: [], True: []}
        self._backward: list[Call] = []
        self._unreduced: set[ShardedBucket] = set()
        self._is_last_pass = True
        self._reductions: list[comm.Work] = []
        self._lenders = 0
        self._anchor = torch.empty(0, device=state.device, requires_grad=True)
        super().__init__(model, state, options)
        self._note_storages()
        by_module = {unit.module: unit for unit in self._units}
        roots = {index: by_module[stage] for index, stage in model.stages.items()}
        # A stage's own parameters and their gradients are whole throughout each pass anyway.
        self._kept = {
            b for unit in (self._units if options.keep_gathered else roots.values()) for b in unit.buckets
        }
        self._prefetcher = Prefetcher(roots, list(self._kept), self._sharded)
        for sink in self._sinks.values():
            sink.watch()
        for unit in self._units:
            vars(unit.module)["_run_as_unit"] = _UnitRunner(self._run, unit)
            if not options.own_loop:
                vars(unit.module)["_unit_scope"] = _UnitRunner(self._scope, unit)
        if options.own_loop:
            for module in outside_units(self._units[0].module, options.units):
                vars(module)["_run_as_unit"] = _UnitRunner(self._run_part, self._units[0])

    def look_ahead(self, passes: Sequence[tuple[int, bool]]) -> None:
        self._prefetcher.look_ahead(passes)

    def accumulator(self, sink: Sink) -> Tensor:
        return sink.bucket.gradient(sink.parameter)

    def frees(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._storages

    def check_arrival(self, sink: Sink) -> None:
        if not any(sink.bucket in call.buckets for call in (*self._backward, *self._forward)):
            raise UserError(
                f"A gradient for {sink.name} arrived outside the backward pass of any module that uses it. "
                "Use parameters only inside the model's forward(), and return what the loss needs from it."
            )

    @contextmanager
    def gathered(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._note_storages)
            for bucket in self._sharded:
                bucket.hold()
                bucket.is_lent = self.options.own_loop
                stack.callback(bucket.release)
            self._lenders += 1
            try:
                yield
            finally:
                self._lenders -= 1

    @property
    def _forward(self) -> list[Call]:
        """The running calls of this thread's pass. A forward pass may take turns with another's recompute."""
        return self._running[passes.in_backward()]

    def _note_storages(self) -> None:
        self._storages = {bucket.values.untyped_storage() for bucket in self._sharded}

    def _make_buckets(self, model: LocalModel[Any]) -> list[Bucket]:
        # Parameters share a bucket only if the same units hold them, so a tied one has its own.
        by_holders: dict[tuple[Unit, ...], list[nn.Parameter]] = {}
        for parameter in model.parameters.values():
            holders = tuple(unit for unit in self._units if parameter in unit.parameters)
            by_holders.setdefault(holders, []).append(parameter)
        self._sharded: list[ShardedBucket] = []
        for holders, parameters in by_holders.items():
            for group in group_parameters(parameters, math.inf):
                bucket = ShardedBucket(group, *self._groups[spec_of(group[0]).of_experts])
                bucket.fill(model.take_value, self.options.offload)
                bucket.shard(functools.partial(self._adopt, bucket))
                self._sharded.append(bucket)
                for unit in holders:
                    unit.buckets.append(bucket)
        return [*reversed(self._sharded)]

    def _run(self, unit: Unit, compute: Callable[[], T]) -> T:
        if self._lenders and not self._forward and not torch.is_grad_enabled():
            return compute()  # It needs no other rank, so one may evaluate alone.
        call = self._enter(unit)
        try:
            output = self._mark(compute(), call)
        finally:
            self._leave(call)
        self._end_forward()
        return output

    @contextmanager
    def _scope(self, unit: Unit) -> Iterator[Callable[[T], T]]:
        call = self._enter(unit)
        try:
            yield functools.partial(self._mark, call=call)
        finally:
            self._leave(call)
        self._end_forward()

    def _run_part(self, root: Unit, compute: Callable[[], T]) -> T:
        """A part of the model that is called by itself, as generate() calls an encoder, counts as the model."""
        return compute() if self._is_inside_root() else self._run(root, compute)

    @torch.compiler.disable
    def _is_inside_root(self) -> bool:
        recomputes = passes.in_backward() and any(call.unit is self._units[0] for call in self._backward)
        return recomputes or bool(self._forward)

    @torch.compiler.disable
    def _enter(self, unit: Unit) -> Call:
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise UserError(
                "Under zero3 a trace or an export would record the gathers. Use copy.deepcopy(model), made "
                "inside `with model.gathered():`."
            )
        call = Call(unit, list(unit.buckets), list(self._forward))
        recomputes = passes.in_backward()
        # A recompute inside the unit's own backward pass gathers nothing, so ranks may differ in it.
        if not any(open_call.unit is unit for open_call in self._backward):
            self._order.agree(unit, backward=recomputes)
        for bucket in call.buckets:
            bucket.hold()
        self._forward.append(call)
        if not recomputes:
            self._prefetcher.after(unit, backward=False)
        return call

    @torch.compiler.disable
    def _leave(self, call: Call) -> None:
        self._forward.pop()
        for bucket in call.buckets:
            bucket.release()

    @torch.compiler.disable
    def _end_forward(self) -> None:
        if not self._forward and not passes.in_backward():
            self._order.agree(None, backward=False)
            self._prefetcher.end_pass(backward=False)

    def _adopt(self, bucket: ShardedBucket) -> None:
        """A parameter is used outside its own unit, so the running one takes it on."""
        name = spec_of(next(iter(bucket.spans))).name
        if not self._forward:
            raise UserError(
                f"Under zero3 the values of {name} and its neighbours are here only while the model runs. Call "
                "the model itself, use model.full_state_dict(), or enter `with model.gathered():` on all ranks."
            )
        self._order.agree(self._forward[-1].unit, backward=False, borrows=self._sharded.index(bucket))
        bucket.hold()
        self._forward[-1].buckets.append(bucket)

    @torch.compiler.disable
    def _mark(self, output: T, call: Call) -> T:
        """Route the outputs through a node that tells when the backward pass reaches this call."""
        storages = {bucket.values.untyped_storage() for bucket in call.buckets}
        tensors: dict[Tensor, Tensor] = {}

        def collect(tensor: Tensor) -> Tensor:
            if tensor not in tensors:
                arriving.wait_for([tensor])
                # A view of a parameter would lose its memory with the bucket.
                is_borrowed = tensor.layout == torch.strided and tensor.untyped_storage() in storages
                tensors[tensor] = tensor.clone() if is_borrowed else tensor
            return tensor

        map_tensors(output, collect)
        if torch.is_grad_enabled() and call.buckets:
            marked = [old for old, new in tensors.items() if new.requires_grad]
            if not marked and any(bucket.is_trained for bucket in call.buckets):
                # This rank used none of the parameters, but must still take part in their backward pass.
                marked = [tensor for tensor in tensors if tensor.is_floating_point()]
            if marked:
                reach, inputs = functools.partial(self._reach, call), [tensors[old] for old in marked]
                results = Marker.apply(reach, list(map(call.made, inputs)), self._anchor, *inputs)
                tensors.update(zip(marked, results, strict=True))
        if all(old is new for old, new in tensors.items()):
            return output
        return map_tensors(output, tensors.__getitem__)

    def _reach(self, call: Call) -> None:
        if torch.is_grad_enabled():
            raise UserError(
                "zero3 frees parameters after the backward pass, so create_graph=True can't work. Use zero1."
            )
        self.note_backward(call.unit.name)
        self._order.agree(call.unit, backward=True)
        others = (other for other in self._backward if other not in call.callers)
        finished = [other for other in others if call.unit not in other.unit.inside]
        self._backward.append(call)
        for bucket in call.buckets:
            bucket.hold()
        # The all-gather goes first, since the backward pass will wait for it.
        self._prefetcher.after(call.unit, backward=True)
        self._close(finished)

    def _close(self, calls: Sequence[Call]) -> None:
        if not calls:
            return
        # Only one unit's whole gradients are in flight at a time.
        self.backlog.add(self._await_reductions)
        for call in reversed(calls):
            self._backward.remove(call)
            for bucket in call.buckets:
                bucket.release()
                if bucket.is_trained and not any(bucket in other.buckets for other in self._backward):
                    is_due = self._is_last_pass or bucket not in self._kept
                    self.backlog.add(
                        functools.partial(self._start_scatter if is_due else self._unreduced.add, bucket)
                    )
        if not self.options.overlap:
            self.backlog.add(self._await_reductions)

    def _start_scatter(self, bucket: ShardedBucket) -> None:
        self._unreduced.discard(bucket)
        gradients = bucket.take_gradients()
        summing = self._start_sum(gradients, bucket, scatter=True)
        owned = cut(gradients, bucket.owned)
        self._reductions.append(comm.Work([summing], lambda: bucket.owned_gradients.add_(owned)))

    def _await_reductions(self) -> None:
        while self._reductions:
            self._reductions.pop(0).wait()

    def _begin_pass(self, stage: int, is_last: bool) -> None:
        self._is_last_pass = is_last or self.options.own_loop

    def _end_pass(self) -> None:
        self._order.agree(None, backward=True)
        self._prefetcher.end_pass(backward=True)
        self._close(list(self._backward))

    def _reduce(self) -> None:
        for bucket in self._sharded:
            if bucket in self._unreduced:  # The last pass didn't come to it.
                self._start_scatter(bucket)
        self._await_reductions()
        for work in [comm.all_reduce(bucket.owned_gradients, bucket.replicas) for bucket in self.buckets]:
            work.wait()

    def _unreduce(self) -> None:
        for bucket in self.buckets:
            if self._finished and bucket.replicas.rank:
                bucket.owned_gradients.zero_()

    def _forget(self, sink: Sink) -> None:
        self._await_reductions()
        bucket = sink.bucket
        bucket.own(bucket.owned_gradients, overlap(bucket.spans[sink.parameter], bucket.owned)).zero_()

    def _clear(self) -> None:
        self._await_reductions()
        while self._backward:  # Left by a backward pass that failed.
            for bucket in self._backward.pop().buckets:
                bucket.release()
        self._unreduced.clear()
        for bucket in self._sharded:
            bucket.live_gradients = None
        for trained in self.buckets:
            trained.owned_gradients.zero_()


def _runs(ranks: int, shard_size: int | None) -> list[range]:
    size = math.gcd(shard_size or ranks, ranks)  # Experts may have fewer ranks than a shard asks for.
    return [range(start, start + size) for start in range(0, ranks, size)]


def _shards_and_replicas(
    state: ParallelState, shard_size: int | None, of_experts: bool
) -> tuple[comm.Group, comm.Group]:
    runs = _runs(state.data_group(of_experts).size, shard_size)
    cut_into = functools.partial(state.subgroup, "dp-cp", lane="buckets", of_experts=of_experts)
    return cut_into(runs), cut_into(zip(*runs, strict=True))
