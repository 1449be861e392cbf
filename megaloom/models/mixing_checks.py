"""Tries a provider's own modules once, to see how they mix tokens: not across documents, and across cp ranks."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from megaloom.core.device.transfers import read_offsets
from megaloom.core.errors import UserError
from megaloom.core.kernels import backend
from megaloom.core.randomness import seeded
from megaloom.models.layers.attention import Attention
from megaloom.models.layers.block import Block
from megaloom.models.layers.latent_attention import LatentAttention
from megaloom.models.layers.recurrent import RECURRENT
from megaloom.models.stage_plan import Layer
from megaloom.models.token_batch import TokenBatch

MIXERS = (Attention, LatentAttention, *RECURRENT.values())
"""Our own, which need no trying."""

# Shares of the change in the tokens that were changed. fp8's shared scales pass on about 0.02.
_LEAK, _LEAK_IN_FP8 = 1e-4, 0.1


class MixingChecks:
    def __init__(self, block: nn.Module, forward: Callable[..., Any], layer: Layer) -> None:
        self._block, self._forward, self._layer = block, forward, layer
        parts = list(block.modules())
        attending = {each.attention for each in parts if isinstance(each, Block)}
        attending |= {each for each in parts if isinstance(each, Attention)}
        self._own = [each for each in parts if each in attending and type(each) not in MIXERS]
        self._own = self._own if attending else [block]
        self._checks_context = layer.stage.cp.size > 1 and layer.stage.cp.group.recorder is None
        # Ranks meet documents at different times, so a whole block is tried only if it needs no other's tokens.
        self._checks_documents = bool(attending) or layer.stage.state.ep.size == 1

    def run(self, hidden: Tensor, microbatch: TokenBatch, args: Any, kwargs: Any) -> None:
        """Each check does nothing once it has passed. A block with further arguments can't be tried."""
        if not self._own or not hidden.numel() or microbatch.cache is not None:
            return
        if self._block in self._own and (args or kwargs):
            return
        if self._checks_context:
            self._check_context(hidden, microbatch)
            self._checks_context = False
        starts = microbatch.document_starts
        has_documents = starts is not None and len(starts) - 1 > microbatch.shape[0]
        if self._checks_documents and has_documents and not hidden.is_meta:
            self._check_documents(hidden, microbatch)
            self._checks_documents = False

    def _check_context(self, hidden: Tensor, microbatch: TokenBatch) -> None:
        is_odd = torch.arange(len(hidden), device=hidden.device) % 2 == 1
        for module in self._own:
            leaks, has_mixed = self._probe(module, hidden, is_odd, microbatch)
            if not has_mixed and (leaks or isinstance(module, Attention)):
                raise UserError(
                    f"{type(module).__name__}{'.attend' * isinstance(module, Attention)} saw only this rank's "
                    f"tokens, with parallel.cp={microbatch.cp.size}. Call microbatch.attend or microbatch.whole in it."
                )

    def _check_documents(self, hidden: Tensor, microbatch: TokenBatch) -> None:
        for module in self._own:
            if self._probe(module, hidden, _in_odd_documents(microbatch), microbatch)[0]:
                raise UserError(
                    f"{type(module).__name__} lets tokens see other documents of their sample, though the run keeps "
                    "documents apart (data.reset_attention_mask, or conversations). Attend through "
                    "microbatch.attend, or stop at microbatch.document_starts."
                )

    @torch.no_grad()
    def _probe(
        self, module: nn.Module, like: Tensor, is_odd: Tensor, microbatch: TokenBatch
    ) -> tuple[bool, bool]:
        """Whether negating the odd tokens changes the rest, and whether other ranks' tokens were asked for."""
        modes = {each: each.training for each in module.modules()}
        # A gate or an output that starts at zero would hide a leak until it has trained.
        weights = {name: torch.where(p.any(), p, _noise(p) / 10) for name, p in module.named_parameters()}
        inputs, outputs, runner = _noise(like), [], self._block.forward
        module.eval()
        self._block.forward = self._forward
        try:
            for hidden in (inputs, torch.where(is_odd[:, None], inputs, -inputs)):
                own = microbatch.for_layer(self._layer.description.attention, training=False)
                buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
                with seeded("probe", device=like.device):
                    outputs.append(functional_call(module, (weights, buffers), (hidden, own)))
        finally:
            self._block.forward = runner
            for each, was_training in modes.items():
                each.training = was_training
        if like.is_meta or not isinstance(outputs[0], Tensor):
            return False, own.cp.mixing.has_happened
        change = (outputs[0].float() - outputs[1].float()).norm(dim=-1)
        # A rank may have only unchanged tokens, so the outputs' own size is a floor.
        size = change.max().clamp(min=outputs[0].float().norm(dim=-1).mean())
        is_fp8 = "fp8" in backend.multiplies_for(like, in_block=True)
        limit = _LEAK_IN_FP8 if is_fp8 else _LEAK + torch.finfo(like.dtype).eps
        return bool((change * is_odd).max() > limit * size), own.cp.mixing.has_happened


def _in_odd_documents(microbatch: TokenBatch) -> Tensor:
    """For each of this rank's rows of the residual stream."""
    starts, tp, (sequences, length) = microbatch.document_starts, microbatch.tp, microbatch.shape
    assert starts is not None
    lengths = [stop - start for start, stop in itertools.pairwise(read_offsets(starts))]
    is_odd = (torch.arange(len(lengths)) % 2 == 1).repeat_interleave(torch.tensor(lengths))
    mine = is_odd.view(sequences, -1)[:, microbatch.cp.positions(length, torch.device("cpu"))[0]].flatten()
    return (mine.chunk(tp.size)[tp.rank] if tp.sequence_parallel else mine).to(starts.device)


def _noise(like: Tensor) -> Tensor:
    if like.is_meta:
        return torch.empty_like(like)
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like)
