"""Gives Triton's kernels their values. Each is compiled for sm_90 and launched, and then interpreted."""

import copy
import ctypes
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language import core
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from megaloom.core.torch_private import TRITON_MAX_BLOCK, CachingAutotuner, DisableTorchDispatch
from megaloom.core.torch_private import inductor_config as inductor
from megaloom.tools.cuda_stand_in import driver

_BLOCK_ELEMENTS = 2**17
# numpy lacks these, so the interpreter keeps their bits in integers.
_NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_LIBDEVICE: dict[str, Callable[..., torch.Tensor]] = {
    "fast_tanhf": torch.tanh,
    "nearbyint": torch.round,
    "mul_rn": torch.mul,
    "fma": lambda x, y, z: x * y + z,
    "erfcx": torch.special.erfcx,
    "llrint": lambda x: x.round().long(),
}
_NAMED_ALIKE = """acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor
    fmod hypot isinf isnan lgamma log log10 log1p log2 nextafter pow rsqrt signbit sin sinh sqrt tan tanh trunc"""
_LIBDEVICE |= {name: getattr(torch, name) for name in _NAMED_ALIKE.split()}


def install() -> None:
    # Both would read the device while compiling, when no values are supplied.
    inductor.joint_graph_constant_folding = inductor.shape_padding = False
    _around(CachingAutotuner, "__init__", _with_one_config)
    _around(CachingAutotuner, "run", _run_inductors)
    _around(JITFunction, "run", _run_users)
    _around(InterpreterBuilder, "binary_op", _binary_op)
    _around(InterpreterBuilder, "create_atomic_rmw", _atomic)
    _around(InterpreterBuilder, "create_dot", _dot)
    InterpreterBuilder.cast_impl = lambda self, source, kind: _handle(_tensor(source), kind.scalar)
    InterpreterBuilder.create_fp_to_fp = lambda self, source, kind, rounding: self.cast_impl(source, kind)
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # As inductor compiles.
    interpreter.ReduceOps.generic_reduce = _reduce_by_halves


def _around(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    setattr(owner, name, functools.partialmethod(_call, wrapper, getattr(owner, name)))


def _call(self: Any, wrapper: Callable[..., Any], original: Any, /, *args: Any, **kwargs: Any) -> Any:
    return wrapper(original.__get__(self), self, *args, **kwargs)


def _with_one_config(initialize: Any, tuner: Any, *args: Any, **kwargs: Any) -> None:
    """There is no time to tune by."""
    initialize(*args, **kwargs)
    tuner.configs = tuner.configs[:1]


def _run_inductors(run: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    with driver.checks_only():
        result = run(*args, **kwargs)
    if tuner.fn.fn is None:  # It came from the cache without its source.
        tuner.fn = tuner._reload_kernel().fn
    config = _with_large_blocks(tuner)
    args, grid = tuner._interpret_args_grid(args, config)
    constants = {**tuner.triton_meta.get("constants", {}), **config.kwargs}
    constants = {each.name: constants[each.name] for each in tuner.fn.params if each.is_constexpr}
    names = [name for name in tuner.fn.arg_names if name not in constants]
    _interpret(tuner.fn, grid, dict(zip(names, args, strict=True)) | constants)
    return result


def _with_large_blocks(tuner: Any) -> Any:
    """The interpreter's time goes by programs, and inductor writes these kernels for any size of block."""
    config, sizes = copy.copy(tuner.launchers[0].config), tuner.size_hints
    if tuner.inductor_meta.get("grid_type") == "Grid1D" and "XBLOCK" in config.kwargs:
        most = _BLOCK_ELEMENTS * sizes["x"] // math.prod(sizes.values())
        block = max(min(sizes["x"], TRITON_MAX_BLOCK["X"], most), config.kwargs["XBLOCK"])
        config.kwargs = config.kwargs | {"XBLOCK": block}
    return config


def _run_users(run: Any, kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    with driver.checks_only():
        result = run(*args, grid=grid, warmup=warmup, **kwargs)
    if not warmup:
        bound = kernel.signature.bind(*args, **{k: v for k, v in kwargs.items() if k in kernel.arg_names})
        bound.apply_defaults()
        _interpret(kernel, grid(bound.arguments) if callable(grid) else grid, bound.arguments)
    return result


def _interpret(kernel: Any, grid: Sequence[int], arguments: Mapping[str, Any]) -> None:
    """Device memory is the host's, so the interpreter works in place."""
    grid, builder = (*grid, 1, 1)[:3], interpreter.interpreter_builder
    constants = {each.name for each in kernel.params if each.is_constexpr}
    try:
        with _interpreted_language(), np.errstate(all="ignore"):
            given = {name: each if name in constants else _argument(each) for name, each in arguments.items()}
            builder.set_grid_dim(*grid)
            for program in itertools.product(*map(range, grid)):
                builder.set_grid_idx(*program)
                kernel(**given)
    except Exception as error:
        raise driver.BeyondStandIn(f"the Triton kernel {kernel.__name__} ({error!r})") from error


def _argument(value: Any) -> Any:
    return core.to_tensor(value) if isinstance(value, float) else interpreter._implicit_cvt(value)


@contextmanager
def _interpreted_language() -> Iterator[None]:
    """Only for the length of a launch, since the compiler reads the same names."""
    with ExitStack() as stack:
        scope = interpreter._patch_lang(_interpret)  # It patches the modules that a function can see.
        stack.callback(scope.restore)
        stack.enter_context(DisableTorchDispatch())
        scope.set_attr(JITFunction, "__call__", lambda self, *args, **kwargs: _body(self.fn)(*args, **kwargs))
        # Triton 3.6's own calls int() on an array of one element, which numpy 2.5 refuses.
        scope.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
        for name, member in list(vars(tl.tensor).items()):
            if isinstance(member, JITFunction):
                scope.set_attr(tl.tensor, name, functools.partialmethod(_body(member.fn)))
        for name, function in _LIBDEVICE.items():
            scope.set_attr(libdevice, name, functools.partial(_elementwise, function))
        yield


@functools.cache
def _body(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.InterpretedFunction(function).rewrite()


def _tensor(handle: Any) -> torch.Tensor:
    values = torch.from_numpy(np.array(handle.data))
    kind = _NARROW.get(handle.dtype.scalar.name)
    return values if kind is None else values.view(kind).float()


def _handle(values: torch.Tensor, kind: Any) -> Any:
    """The interpreter's own casts cut bf16 off, and round fp8 unlike a GPU."""
    stored = interpreter._get_np_dtype(kind)
    if kind.name not in _NARROW:
        return TensorHandle(values.numpy().astype(stored), kind)
    narrow = values.to(_NARROW[kind.name])
    bits = narrow.view(torch.int16 if narrow.itemsize == 2 else torch.int8)
    return TensorHandle(bits.numpy().view(stored), kind)


def _elementwise(function: Callable[..., torch.Tensor], *operands: Any) -> Any:
    tensors = [core.to_tensor(operand) for operand in operands]
    values = function(*(_tensor(each.handle) for each in tensors))
    kind = {torch.bool: tl.int1, torch.int64: tl.int64}.get(values.dtype, tensors[0].dtype)
    is_block = any(each.type.is_block() for each in tensors)
    return tl.tensor(_handle(values, kind), tl.block_type(kind, list(values.shape)) if is_block else kind)


def _binary_op(compute: Any, builder: Any, left: Any, right: Any, function: Any) -> Any:
    if left.dtype.scalar.name not in _NARROW:
        return compute(left, right, function)
    values = torch.from_numpy(np.asarray(function(_tensor(left).numpy(), _tensor(right).numpy())))
    return _handle(values, tl.int1 if values.dtype == torch.bool else left.dtype.scalar)


def _dot(multiply: Any, builder: Any, left: Any, right: Any, *rest: Any) -> Any:
    """The interpreter would multiply the integers that hold bf16's bits."""
    return multiply(*(builder.cast_impl(each, tl.float32) for each in (left, right)), *rest)


def _atomic(apply: Any, builder: Any, kind: Any, pointers: Any, terms: Any, mask: Any, *rest: Any) -> Any:
    """The interpreter has no atomic sum in bf16."""
    if terms.dtype.scalar != tl.bfloat16:
        return apply(kind, pointers, terms, mask, *rest)
    before = np.zeros_like(terms.data)
    for place in zip(*mask.data.nonzero(), strict=True):
        cell = ctypes.c_uint16.from_address(int(pointers.data[place]))
        before[place] = cell.value
        pair = (TensorHandle(each[place][None], tl.bfloat16) for each in (before, terms.data))
        cell.value = builder.binary_op(*pair, operator.add).data.item()
    return TensorHandle(before, tl.bfloat16)


def _reduce_by_halves(self: Any, inputs: Sequence[Any]) -> list[Any]:
    """The interpreter's own combines one element at a time. A block's sizes are powers of two."""
    flat, axis = self.unravel(inputs, self.axis)
    kinds, arrays = [each.dtype for each in flat], [each.handle.data for each in flat]
    while arrays[0].shape[axis] > 1:
        left, right = zip(*(np.split(array, 2, axis) for array in arrays), strict=True)
        combined = self.combine_fn(*map(self.to_tensor, left, kinds), *map(self.to_tensor, right, kinds))
        arrays = [each.handle.data for each in (combined if isinstance(combined, tuple) else [combined])]
    rank = len(inputs[0].shape)
    if self.keep_dims:
        arrays = [array.reshape([1] * rank) if self.axis is None else array for array in arrays]
    else:
        arrays = [array.squeeze(axis) for array in arrays]
    return [self.to_tensor(array, kind) for array, kind in zip(arrays, kinds, strict=True)]
