"""Gives a block what the run asks for: its random stream, recompute, compilation, zero3's all-gather, and checks."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megaloom.core import torch_private
from megaloom.core.data_parallel import arriving, passes
from megaloom.core.data_parallel.sharded import unit_scope
from megaloom.core.kernels.ordering import compile_in_order
from megaloom.core.microbatch import Added, Microbatch
from megaloom.core.randomness import seeded
from megaloom.core.torch_private import functorch_config
from megaloom.models.mixing_checks import MixingChecks
from megaloom.models.stage_plan import Layer, StagePlan
from megaloom.models.token_batch import TokenBatch

_MOST_GRAPHS = 64  # Each kind of layer has a few, which in a hybrid is more than torch's own limit of 8.


def random_scope(stage: StagePlan, microbatch: Microbatch, site: object) -> AbstractContextManager[None]:
    # Ranks that hold the same tokens must draw the same masks, and ranks that don't must not.
    shard = stage.tp.rank if stage.tp.sequence_parallel else 0
    return seeded(*microbatch.seed, site, shard, device=stage.state.device)


def attach(block: nn.Module, layer: Layer, site: object) -> nn.Module:
    """Make `block(hidden, microbatch)` right for whoever calls it. `site` names its random stream.

    A block that serves several layers comes back as a twin, with the same parameters, buffers and children.
    """
    forward: Any = block.forward
    if isinstance(forward, _Runner):
        original, block, forward = block, copy.copy(block), forward.forward
        if getattr(forward, "__self__", None) is original:
            forward = MethodType(forward.__func__, block)
    block.forward = _Runner(block, forward, layer, site)
    return block


class _Runner:
    def __init__(self, block: nn.Module, forward: Callable[..., Any], layer: Layer, site: object) -> None:
        self.block, self.forward, self.layer, self.site = block, forward, layer, site
        self._checks = MixingChecks(block, forward, layer)

    def __call__(
        self, hidden: Tensor, microbatch: TokenBatch, *args: Any, _site: object = None, **kwargs: Any
    ) -> Any:
        block, stage, forward = self.block, self.layer.stage, self.forward
        # Evaluation stays eager: its last microbatch is ragged, and it is too short to repay a compilation.
        if stage.compile and (torch.is_grad_enabled() or microbatch.is_steady):
            breaks_graph = any(getattr(module, "breaks_graph", False) for module in block.modules())
            forward = partial(_compiled(fullgraph=not breaks_graph), forward)

        def attempt() -> tuple[Any, Added]:
            arriving.wait_for(block.parameters())
            self._checks.run(hidden, microbatch, args, kwargs)
            # Each attempt collects losses of its own, so a recompute adds none twice.
            own = microbatch.for_layer(self.layer.description.attention, block.training)
            with random_scope(stage, microbatch, _site or self.site):
                return forward(hidden, own, *args, **kwargs), own.added

        compute = attempt
        if stage.recomputes(self.layer.index) and torch.is_grad_enabled():  # Activation checkpointing
            compute = partial(checkpoint, attempt, use_reentrant=False, preserve_rng_state=False)
        with unit_scope(block) as mark:
            output, added = mark(compute())
        if not passes.in_backward():  # The caller may recompute it too.
            microbatch.extend(added)
        return output


def _call(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


@cache
def _compiled(fullgraph: bool) -> Any:
    """The block's forward() is an argument, so all blocks of one kind share a compilation."""
    # Or dropout that the graph recomputes would draw from a generator that `random_scope` doesn't seed.
    seeded_by_us = functorch_config.patch(graphsafe_rng_functionalization=False)
    sized_by_routing = torch_private.dynamo_config.patch(capture_dynamic_output_shape_ops=True)
    for_every_kind = torch_private.dynamo_config.patch(recompile_limit=_MOST_GRAPHS)
    return seeded_by_us(sized_by_routing(for_every_kind(compile_in_order(_call, fullgraph))))
