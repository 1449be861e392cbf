"""Tensors that are only a recipe. transformers converts them as it would real ones, and a box is read afterwards.

Through stacking, joining, cutting and transposing, a box leads to boxes of the sources. Any other operation is
computed whole when it is first read.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from megaloom.core.checkpoint import boxes
from megaloom.core.checkpoint.boxes import Box
from megaloom.core.errors import UserError
from megaloom.core.torch_private import make_wrapper_subclass, tree_map_only

Read = Callable[[Box], Tensor]

aten = torch.ops.aten


class Deferred(Tensor):
    read: Read

    @staticmethod
    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, read: Read) -> "Deferred":
        tensor = make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device="cpu")
        tensor.read = read
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operation.overloadpacket.__name__.endswith("_"):
            raise UserError(f"Converting these weights takes {operation}, which changes a tensor in place.")
        call = args, kwargs or {}
        empty_args, empty_kwargs = tree_map_only(Tensor, _on_meta, call)
        result = operation(*empty_args, **empty_kwargs)
        if isinstance(result, Tensor):
            return cls(result.shape, result.dtype, _reader(operation, call, result, None))
        return [
            cls(each.shape, each.dtype, _reader(operation, call, result, n)) for n, each in enumerate(result)
        ]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred{tuple(self.shape)}"


def _on_meta(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="meta")


def _reader(operation: Any, call: Any, result: Any, number: int | None) -> Read:
    (first, *others), kwargs = call
    kind, dim = operation.overloadpacket, kwargs.get("dim", others[0] if others else 0)
    if kind in (aten.clone, aten.alias, aten.detach):
        return first.read
    if kind in (aten.transpose, aten.t) and first.ndim > 1:
        return partial(_transposed, first, *(others or (0, 1)))
    if kind in (aten.cat, aten.stack) and all(isinstance(each, Deferred) for each in first):
        return partial(_joined, first, dim % result.ndim, kind is aten.stack)
    if kind in (aten.split, aten.split_with_sizes):
        dim = kwargs.get("dim", others[1] if len(others) > 1 else 0) % first.ndim
        return partial(_shifted, first, dim, sum(each.shape[dim] for each in result[:number]))
    if operation is aten.squeeze.dim and result.ndim < first.ndim:
        dim %= first.ndim
        return lambda box: first.read((*box[:dim], slice(0, 1), *box[dim:])).squeeze(dim)
    whole = partial(_computed, operation, call)
    return lambda box: (_last(whole) if number is None else _last(whole)[number])[box]


def _transposed(source: Deferred, first: int, second: int, box: Box) -> Tensor:
    sides = list(box)
    sides[first], sides[second] = sides[second], sides[first]
    return source.read(tuple(sides)).transpose(first, second)


def _shifted(source: Deferred, dim: int, offset: int, box: Box) -> Tensor:
    return source.read((*box[:dim], slice(box[dim].start + offset, box[dim].stop + offset), *box[dim + 1 :]))


def _joined(sources: Sequence[Deferred], dim: int, is_stacked: bool, box: Box) -> Tensor:
    if is_stacked:
        return torch.stack([each.read((*box[:dim], *box[dim + 1 :])) for each in sources[box[dim]]], dim)
    parts, offset = [], 0
    for source in sources:
        side = slice(max(box[dim].start - offset, 0), min(box[dim].stop - offset, source.shape[dim]))
        if side.start < side.stop:
            parts.append(source.read((*box[:dim], side, *box[dim + 1 :])))
        offset += source.shape[dim]
    return torch.cat(parts, dim)


def _computed(operation: Any, call: Any) -> Any:
    args, kwargs = tree_map_only(Deferred, lambda each: each.read(boxes.whole(each.shape)).contiguous(), call)
    return operation(*args, **kwargs)


@lru_cache(maxsize=1)
def _last(compute: Callable[[], Any]) -> Any:
    """A tensor's boxes are read one after another."""
    return compute()


def forget_last() -> None:
    """Free the tensor that was last computed whole."""
    _last.cache_clear()
