"""Follows values through a forward pass, to see what else than the residual stream a layer needs."""

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from megaloom.core.torch_private import TorchDispatchMode, tree_leaves

Origins = frozenset[str | int]
"""Parameters by name, and the residual stream at a cut by that cut's number."""


class Following(TorchDispatchMode):
    """Unlike autograd it also follows integers, such as the keys that one layer chooses for the next."""

    def __init__(self) -> None:
        super().__init__()
        self._origins = WeakIdKeyDictionary()

    def label(self, tensor: Tensor, origin: str | int) -> Tensor:
        self._origins[tensor.untyped_storage()] = frozenset([origin])
        return tensor

    def origins(self, *values: Any) -> Origins:
        tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor))
        return frozenset().union(*(self._origins.get(each.untyped_storage(), ()) for each in tensors))

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operation(*args, **(kwargs or {})), operation.overloadpacket.__name__
        takes_only_a_shape = name.startswith("new_") or name.endswith("_like")
        if not takes_only_a_shape and (origins := self.origins(args, kwargs)):
            for tensor in (each for each in tree_leaves(result) if isinstance(each, Tensor)):
                self._origins[tensor.untyped_storage()] = origins | self.origins(tensor)
        return result
