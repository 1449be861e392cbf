"""Sees every operation of a step on the meta device."""

import traceback
from collections.abc import Callable, Hashable, Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megaloom.core.costs.memory import LiveMemory
from megaloom.core.torch_private import OpOverload, TorchDispatchMode, kernel_of, name_of

Replay = Callable[[tuple[Any, ...]], Any]
"""From an operation's arguments to its result."""

# They stand for one fused kernel, whichever way they take here.
_KERNELS = ("attention", "attention_backward", "merged_attention", "merged_attention_backward")
_COMPOSITE = ("matmul", "einsum")  # Inside an operation of ours, nothing has taken them apart yet.
_NEEDS_VALUES = ("meta tensor", "Meta tensors", "data-independent")  # How torch words it.
_replays: dict[Hashable, Replay] = {}


class MetaObserver(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.memory = LiveMemory()

    def __torch_dispatch__(
        self, operation: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(operation), kwargs or {}
        if operation.is_view:
            return operation(*args, **kwargs)
        if operation.namespace == "c10d":
            result = self.communicate(operation, args)
        elif name in _COMPOSITE or (operation.namespace == "megaloom" and name not in _KERNELS):
            # The body holds GEMMs, collectives and temporaries, which the operation's shape rule would skip.
            key = f"Composite{'Implicit' if name in _COMPOSITE else 'Explicit'}Autograd"
            with self:
                result = kernel_of(operation)(getattr(torch.DispatchKey, key), *args, **kwargs)
        else:
            result = self._compute(operation, args, kwargs)
            self.count(operation, args, result)
        for tensor in meta_tensors(result):
            self.memory.note(tensor)
        return result

    def communicate(self, operation: OpOverload, args: tuple[Any, ...]) -> Any:
        raise RuntimeError("It calls torch.distributed by itself")

    def count(self, operation: OpOverload, args: tuple[Any, ...], result: Any) -> None:
        """Called after each kernel."""

    def _compute(self, operation: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operation is torch.ops.aten.addmm.dtype_out:
            return kwargs["out"]  # torch 2.11's shape rule takes the dtype for a factor.
        # torch works out most shapes in Python, slowly, and a model repeats the same few operations.
        key = (operation, _signature(args), _signature(tuple(kwargs.items())))
        if (replay := _replays.get(key)) is not None:
            return replay((*args, *kwargs.values()))
        result = operation(*args, **kwargs)
        changes_shapes = torch.Tag.inplace_view in operation.tags
        if not changes_shapes and (replay := _replay_of(result, (*args, *kwargs.values()))) is not None:
            _replays[key] = replay
        return result


def describe_failure(error: BaseException) -> str:
    """torch's complaint, with the line of the model that caused it."""
    libraries = (Path(torch.__file__).parent, Path(__file__).parents[1])
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, libraries))]
    culprit, message = (outside or frames)[-1], str(error).strip().partition("\n")[0].rstrip(".")
    place = f"{culprit.filename}, line {culprit.lineno} ({culprit.line})"
    if not any(sign in message for sign in _NEEDS_VALUES):
        return f"{place}: {message}."
    return (
        f"{place} needs a tensor's values, and here there are only shapes. On a GPU it would make the host "
        "wait. Avoid it, or skip it where tensor.is_meta."
    )


def meta_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, list | tuple):
        for member in value:
            yield from meta_tensors(member)
    elif isinstance(value, Tensor) and value.is_meta:
        yield value


def _signature(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value


def _replay_of(result: Any, args: tuple[Any, ...]) -> Replay | None:
    """How to get `result` again, if it consists of arguments and fresh meta tensors."""
    if isinstance(result, tuple):
        parts: list[Any] = [_replay_of(member, args) for member in result]
        return None if None in parts else lambda given: tuple(part(given) for part in parts)
    if not isinstance(result, Tensor) or not result.is_meta:
        return None
    for position, arg in enumerate(args):
        if arg is result:
            return itemgetter(position)
    if any(arg.untyped_storage() is result.untyped_storage() for arg in meta_tensors(args)):
        return None
    shape, stride, dtype = result.shape, result.stride(), result.dtype
    return lambda _: torch.empty_strided(shape, stride, dtype=dtype, device="meta")
