"""Watches a forward pass, to see how the layers use their matrices."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from megaloom.core.torch_private import TorchDispatchMode, tree_leaves
from megaloom.models.auto.skeleton import Anatomy

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_grouped_mm"}


class Products(TorchDispatchMode):
    """Its sets hold names of the layers' parameters."""

    def __init__(self, anatomy: Anatomy) -> None:
        super().__init__()
        self.routers = {f"{path}.weight" for path in anatomy.routers}
        """Those that transformers calls so, and any other whose product a top-k then chooses from."""
        self.multiplied: set[str] = set()
        self.borrowed: set[str] = set()
        """Those that are used outside their own module's call, where no adapter would be added."""
        self._anatomy = anatomy
        self._matrices = {
            each.untyped_storage(): each for each in anatomy.layers.parameters() if each.ndim > 1
        }
        self._running: list[nn.Module] = []
        self._last: tuple[str, int] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        def leave(*_: Any) -> None:
            self._running.pop()

        with ExitStack() as stack:
            for module in self._anatomy.model.modules():
                stack.enter_context(module.register_forward_pre_hook(lambda it, _: self._running.append(it)))
                stack.enter_context(module.register_forward_hook(leave))
            with self:
                yield

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kind = operation(*args, **(kwargs or {})), operation.overloadpacket.__name__
        if kind == "topk" and self._last and self._last[1] == args[0].shape[-1]:
            self.routers.add(self._last[0])
        if kind in _PRODUCTS:
            self._last = None
        storages = (each.untyped_storage() for each in tree_leaves(args) if isinstance(each, Tensor))
        for matrix in (self._matrices[each] for each in storages if each in self._matrices):
            name = self._anatomy.names[matrix]
            if not any(each is matrix for each in self._running[-1].parameters(recurse=False)):
                self.borrowed.add(name)
            if kind in _PRODUCTS:
                self.multiplied.add(name)
                self._last = name, result.shape[-1]
        return result
