"""Autograd inside an opaque operation, where torch turns it off."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from megaloom.core.torch_private import (
    DispatchKey,
    DispatchKeySet,
    ForceDispatchKeyGuard,
    excluded_dispatch_keys,
    included_dispatch_keys,
)

_AUTOCAST = DispatchKeySet(DispatchKey.AutocastCPU) | DispatchKeySet(DispatchKey.AutocastCUDA)


def as_outside() -> Any:
    """Turns on what an operation's dispatch has turned off: autograd, and all that compiling needs."""
    return ForceDispatchKeyGuard(included_dispatch_keys(), excluded_dispatch_keys() & _AUTOCAST)


@contextmanager
def recording(*tensors: Tensor | None) -> Iterator[list[Any]]:
    """Gives the tensors as new leaves. What is saved for them stays out of sight of any enclosing recompute."""
    keep_saved = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with as_outside(), torch.enable_grad(), keep_saved:
        yield [None if tensor is None else tensor.detach().requires_grad_() for tensor in tensors]
