"""Data parallelism (DDP, ZeRO-1, or ZeRO-3 as in FSDP) for a user's own module and loop."""

import atexit
import functools
import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from megaloom.core import comm, parallel_state
from megaloom.core.comm import gloo
from megaloom.core.comm.group import join_world
from megaloom.core.data_parallel import Options, StrategyName, distribute
from megaloom.core.data_parallel.choose import check_options
from megaloom.core.data_parallel.sharded import run_unit
from megaloom.core.data_parallel.units import LeafPattern, choose_units, outside_units
from megaloom.core.device.tuning import keep_freed_memory, tune_process
from megaloom.core.errors import UserError
from megaloom.core.local_model import LocalModel
from megaloom.core.optimizer.user_checks import check_optimizer
from megaloom.core.optimizer.user_optimizer import UserOptimizer
from megaloom.core.optimizer.user_state_dict import attach_state_dict
from megaloom.core.rank_grid import Layout
from megaloom.core.sharding import ShardSpec, describe, is_declared
from megaloom.core.state import ParallelState
from megaloom.core.structures import map_tensors
from megaloom.training.own_loop.as_plain import Parts, pickle_as_plain
from megaloom.training.own_loop.from_files import FromFiles, set_data
from megaloom.training.own_loop.prepared import PreparedModel, check_parameters

OptimizerT = TypeVar("OptimizerT", bound=torch.optim.Optimizer | None)

_TIMEOUT = timedelta(minutes=30)
_WRAPPERS = (PreparedModel, nn.DataParallel, DistributedDataParallel, FSDPModule, FullyShardedDataParallel)


def prepare_model(
    module: nn.Module,
    optimizer: OptimizerT = None,  # type: ignore[assignment]
    strategy: StrategyName = "zero1",
    *,
    precision: Literal["bf16"] | None = None,
    leaf_modules: Sequence[LeafPattern] = (),
    bucket_size: int | None = None,
    shard_size: int | None = None,
    overlap: bool = True,
    reduce_in_bf16: bool = False,
    weights: str | os.PathLike[str] | None = None,
) -> tuple[PreparedModel, OptimizerT]:
    """Train `module` on all ranks of the job, starting from rank 0's weights and buffers.

    Returns the same module, on its device and with the methods of `PreparedModel`, and the same optimizer.
    With no optimizer, the module is frozen for evaluation. All ranks must call this.

    With `weights`, a safetensors file or a Hugging Face name or folder, the module may be on the meta device. Each
    rank then reads one tensor at a time.
    """
    _check_module(module, optimizer, strategy, precision, has_files=weights is not None)
    state = _join()
    files = None if weights is None else FromFiles(module, weights, speaks=state.world.rank == 0)
    options = Options(strategy, bucket_size, overlap, reduce_in_bf16, shard_size, own_loop=True)
    check_options(options, state.dp.size)
    patterns = [leaf_modules] if isinstance(leaf_modules, (str, type)) else leaf_modules
    options = replace(options, units=choose_units(module, patterns, options.bucket_elements(state.device)))
    if optimizer is None:
        module.eval().requires_grad_(False)
    _check_ranks_agree(module, state)
    tune_process(state.device)

    dtypes = {parameter: parameter.dtype for parameter in module.parameters()}
    own_marks = {parameter: set(vars(parameter)) for parameter in dtypes}
    model = _place(module, state, precision, strategy != "zero3", files)
    buckets = distribute(model, state, options)
    keep_freed_memory(state.device)
    distributed = None
    if optimizer is not None:
        check = functools.partial(check_parameters, model, to_step=True)
        distributed = UserOptimizer(optimizer, buckets, check)
        attach_state_dict(distributed)
        atexit.register(gloo.finish_transfers)  # The last step leaves its gather in flight.
    if strategy == "zero3":
        for part in (module, *options.units, *outside_units(module, options.units)):
            part.forward = _GatheringForward(part)
    for bucket in buckets.buckets:
        bucket.count_views()
    for parameter, marks in own_marks.items():
        pickle_as_plain(parameter, dtypes[parameter], vars(parameter).keys() - marks)
    cast = None
    if precision == "bf16":
        cast = module.register_forward_pre_hook(_inputs_to_bf16, with_kwargs=True)

    # The class keeps its name, which transformers and checkpoints of others go by.
    kind = type(module)
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    module.__class__ = type(kind.__name__, (PreparedModel, kind), names)
    assert isinstance(module, PreparedModel)
    module._parts = Parts(model, buckets, distributed, state, dtypes, cast)
    return module, optimizer


def _check_module(
    module: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    strategy: str,
    precision: str | None,
    has_files: bool,
) -> None:
    if not isinstance(module, nn.Module):
        raise UserError(f"prepare_model takes a torch.nn.Module, not a {type(module).__name__}.")
    if precision not in (None, "bf16"):
        raise UserError(f"precision={precision!r} must be 'bf16', or None to keep the module's own dtypes.")
    for name, child in module.named_modules():
        if wrapper := next((kind for kind in _WRAPPERS if isinstance(child, kind)), None):
            raise UserError(
                f"{name or 'The model'} is already wrapped, as a {wrapper.__name__}. Pass the plain module."
            )
    for name in vars(PreparedModel):
        if not name.startswith("_") and hasattr(module, name):
            raise UserError(f"The model has its own {name}, which prepare_model would hide. Rename it.")
    for name, parameter in module.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter) or (parameter.is_meta and not has_files):
            raise UserError(
                f"{name} has no values yet. Load or initialise the module first, or pass weights=."
            )
        if type(parameter) is not nn.Parameter and type(parameter.data) is not Tensor:
            raise UserError(f"{name} is a {type(parameter).__name__}, which can't be put in a bucket.")
        if is_declared(parameter):
            raise UserError(
                f"{name} belongs to a model that is already prepared. Prepare one module that holds both."
            )
    if optimizer is None:
        return

    check_optimizer(optimizer, is_sharded=strategy not in ("ddp", "fast_ddp"))
    listed = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if not listed <= set(module.parameters()):
        raise UserError("The optimizer has parameters that the module lacks. Register them in the module.")
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and parameter not in listed:
            raise UserError(
                f"{name} is not in the optimizer. Add it, or freeze it with requires_grad_(False)."
            )


def _join() -> ParallelState:
    if not parallel_state.is_initialized():
        device = join_world(_TIMEOUT)
        return ParallelState.create(Layout(dist.get_world_size()), device, _TIMEOUT)
    state = parallel_state.current()
    if state.dp.size != state.world.size:
        raise UserError("prepare_model is data parallelism alone. For tp, pp or cp, write a ModelProvider.")
    return state


def _check_ranks_agree(module: nn.Module, state: ParallelState) -> None:
    tensors = [*module.named_parameters(), *module.named_buffers()]
    mine = [f"{name} {list(t.shape)} {t.dtype}{' frozen' * (not t.requires_grad)}" for name, t in tensors]
    # Ranks that agree cost no more than one.
    if len(comm.merge_objects({tuple(mine): None}, state.host)) == 1:
        return
    first, *others = comm.all_gather_objects(mine, state.host)
    for rank, theirs in enumerate(others, 1):
        if differing := sorted(set(theirs) ^ set(first)) or (theirs != first and ["their order"]):
            raise UserError(f"Ranks 0 and {rank} built different models: they differ in {differing[0]}.")


def _place(
    module: nn.Module, state: ParallelState, precision: str | None, keep_frozen: bool, files: FromFiles | None
) -> LocalModel[nn.Module]:
    """Values reach the device one at a time, as their buckets ask, so it need never hold them all."""

    def from_first_rank(tensor: Tensor) -> Tensor:
        tensor = tensor.detach().to(state.device).contiguous()
        comm.broadcast(tensor.view(-1).view(torch.uint8), state.world).wait()
        return tensor

    for buffer in module.buffers():
        buffer.data = from_first_rank(buffer)
    # Batch norm needs its weights in the dtype of its statistics.
    norms = [child for child in module.modules() if getattr(child, "track_running_stats", False)]
    stay_wide = {parameter for norm in norms for parameter in norm.parameters()}
    parameters, specs = dict(module.named_parameters()), {}
    values: dict[Tensor, Callable[[], Tensor]] = {}

    def from_files(name: str, dtype: torch.dtype) -> Tensor:
        assert files is not None
        return files.read(name).to(state.device, dtype).contiguous()

    for name, parameter in parameters.items():
        narrows = precision == "bf16" and parameter.is_floating_point() and parameter not in stay_wide
        dtype = torch.bfloat16 if narrows else parameter.dtype
        specs[name] = replace(ShardSpec.replicated(tuple(parameter.shape)), name=name)
        describe(parameter, specs[name]).grad = None
        if files is None:
            values[parameter] = functools.partial(from_first_rank, parameter.data)
        else:
            values[parameter] = functools.partial(from_files, name, parameter.dtype)
        if keep_frozen and not parameter.requires_grad:
            set_data(parameter, values.pop(parameter)().to(dtype))
        else:
            set_data(parameter, torch.zeros((), dtype=dtype, device=state.device).expand(parameter.shape))
    return LocalModel({0: module}, parameters, specs, lambda asked: values.pop(asked)())


class _GatheringForward:
    def __init__(self, module: nn.Module) -> None:
        functools.update_wrapper(self, module.forward)
        self._module, self._forward = module, module.forward
        self.__code__ = self.__call__.__code__  # torch.export reads it.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return run_unit(self._module, lambda: self._forward(*args, **kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module gets its own plain forward(). A function would go on running the original."""
        return operator.getitem, ([self._forward], 0)


def _inputs_to_bf16(_: nn.Module, args: Any, kwargs: Any) -> Any:
    return tuple(map(_to_bf16, args)), {name: _to_bf16(value) for name, value in kwargs.items()}


def _to_bf16(argument: Any) -> Any:
    """Not a copy unless it has to be, since the model may write to it, as to a cache."""
    changed = False

    def narrow(tensor: Tensor) -> Tensor:
        nonlocal changed
        narrowed = tensor.bfloat16() if tensor.is_floating_point() else tensor
        changed |= narrowed is not tensor
        return narrowed

    converted = map_tensors(argument, narrow)
    return converted if changed else argument
