"""Compilation that keeps operations with an effect, such as collectives, in the order of the source.

inductor files that order under buffers' names and looks for it under operations' (torch 2.13 and 2.14). It may then
wait for an all-to-all before it starts it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from megaloom.core import torch_private


def compile_in_order(function: Callable[..., Any], fullgraph: bool) -> Callable[..., Any]:
    _chain_effects()
    # A chain leaves that pass little to do. The option also keeps graphs from before the chain out of the cache.
    return torch.compile(function, fullgraph=fullgraph, options={"reorder_for_peak_memory": False})


@cache
def _chain_effects() -> None:
    lower = torch_private.lowerings[torch_private.with_effects]

    def after_the_last(*args: Any, **kwargs: Any) -> Any:
        graph = torch_private.inductor_state.graph
        last, count = graph.effectful_ops.get(torch_private.EffectType.ORDERED), len(graph.operations)
        result = lower(*args, **kwargs)
        for operation in graph.operations[count:]:
            if last is not None and isinstance(operation, torch_private.FallbackKernel):
                # These only order, and keep no memory alive.
                graph.additional_buffer_deps[operation.get_operation_name()].add(last.get_name())
        return result

    torch_private.lowerings[torch_private.with_effects] = after_the_last
