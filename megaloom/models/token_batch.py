"""A microbatch of token sequences, with what attention needs worked out once for all layers."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megaloom.core import torch_private
from megaloom.core.batch import batch_field, required_field
from megaloom.core.context_parallel import ContextParallel
from megaloom.core.context_parallel.context import Mixing, Usual
from megaloom.core.errors import UserError
from megaloom.core.kernels.attention import Scoring
from megaloom.core.microbatch import Microbatch
from megaloom.core.tensor_parallel import TensorParallel
from megaloom.models.architecture import Architecture
from megaloom.models.layer_config import AttentionConfig, RopeConfig
from megaloom.models.layers.rotary import Rotary
from megaloom.models.stage_plan import StagePlan


class Memory(NamedTuple):
    """What an encoder has made of a microbatch."""

    states: Tensor
    score_bias: Tensor | None
    """Hides its padding."""


@dataclass(kw_only=True)
class TokenBatch(Microbatch):
    tp: TensorParallel
    cp: ContextParallel
    shape: tuple[int, int]
    """(sequences, the tokens of each that this context-parallel rank has)"""
    positions: Tensor
    """[sequences or 1, length]"""
    document_starts: Tensor | None
    """Where attention stops: offsets into the flattened tokens, ending with their count."""
    causal: bool = True
    score_bias: Tensor | None = None
    """Added to attention scores. It broadcasts to [sequences, this rank's heads, queries, keys]."""
    memory: Memory | None = None
    _dtype: torch.dtype
    recomputes_attention: bool
    # The rest is for the layer that is running.
    _attention: AttentionConfig
    rotary: Rotary | None
    rotaries: dict[str, Rotary]
    """Those of the layers so far, by `RopeConfig.key`."""

    @classmethod
    def of(cls, microbatch: Microbatch, config: Architecture, stage: StagePlan, causal: bool = True) -> Self:
        """Losses added to the result reach `microbatch`."""
        tokens = tokens_of(microbatch.batch)
        # A single new token can't be split, so in generation each context-parallel rank has whole sequences.
        cp = stage.cp if microbatch.cache is None else ContextParallel(stage.state.alone)
        positions = batch_field(microbatch.batch, "position_ids")
        if positions is None:
            positions = cp.positions(tokens.shape[1], tokens.device)
        positions = positions.reshape(-1, tokens.shape[1])
        starts = _document_starts(microbatch.batch, cp)
        # Padding comes last, where causal attention never looks.
        hidden_keys = None if causal else _padding_bias(microbatch.batch, stage.dtype)
        if starts is not None and hidden_keys is not None:
            raise UserError(
                "An encoder's batch has both documents and a padding_mask. Make the padding a document."
            )
        attention = Architecture.layer_config(config, 0).attention
        return cls(
            **vars(microbatch),
            tp=stage.tp,
            cp=cp,
            shape=(tokens.shape[0], tokens.shape[1]),
            positions=positions,
            document_starts=starts,
            causal=causal,
            score_bias=hidden_keys,
            _dtype=stage.dtype,
            recomputes_attention=stage.recompute == "selective",
            _attention=attention,
            rotary=None,
            rotaries={},
        ).attending(attention, torch.is_grad_enabled())

    def for_layer(self, attention: AttentionConfig, training: bool) -> "TokenBatch":
        """A copy for one call of a block, to which nothing has been added."""
        own = self.blank().attending(attention, training)
        own.cp.mixing = Mixing()
        own.ending = own.frozen = None  # Or a compiled block would depend on them.
        return own

    def attending(self, attention: AttentionConfig, training: bool, memory: Memory | None = None) -> Self:
        """A copy whose `attend` and `rotary` follow that description. With a `memory`, the keys are its tokens."""
        own, tp, rope = dataclasses.replace(self), self.tp, attention.rope
        own._attention = attention
        if rope is None:
            own.rotary = None
        elif self.rotary is None or self._attention.rope is None or rope.key != self._attention.rope.key:
            own.rotary = self._rotary_for(rope)
        # Without sequence parallelism the ranks share one random stream, but their heads need different masks.
        stream = tp.rank if attention.dropout and tp.size > 1 and not tp.sequence_parallel else None
        dropout = attention.dropout if training else 0.0
        scoring = Scoring(
            self.causal and memory is None, attention.window, attention.scale, dropout, attention.soft_cap
        )
        bias = self.score_bias if memory is None else memory.score_bias
        own.cp = self.cp.with_usual(Usual(scoring, self.document_starts, bias, stream))
        return own

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        rotary: Rotary | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attention as the layer's description says, under any layout, within documents, and with the KV cache.

        All are [sequences, this rank's tokens, this rank's heads, size], where the values may have a size of
        their own. `rotary` turns queries and keys first, within what selective recompute repeats. `sinks` has one
        more score for each head's softmax.
        """
        # Attention with a stream of its own or over documents keeps no scores anyway.
        keeps_scores = self.cp.usual.stream is None and self.document_starts is None
        recompute = self.recomputes_attention and keeps_scores
        if recompute and self.cp.size == 1:
            plainly = dataclasses.replace(self, recomputes_attention=False)
            return checkpoint(
                plainly.attend, query, key, value, rotary=rotary, sinks=sinks, use_reentrant=False
            )
        if rotary is not None:
            query, key = rotary.rotate(query), rotary.rotate(key)
        heads, kv_heads, tp = self._attention.num_heads, self._attention.num_kv_heads, self.tp
        shares_kv_heads = kv_heads % tp.size and heads != kv_heads
        if shares_kv_heads and 1 < key.shape[2] == kv_heads // math.gcd(kv_heads, tp.size):
            # This rank's heads are no whole groups, so each gets a copy of its KV head.
            mine = torch.arange(query.shape[2], device=query.device) + tp.rank * query.shape[2]
            key, value = (each[:, :, mine // (heads // kv_heads) % key.shape[2]] for each in (key, value))
        if self.cache is not None:
            return self.cache.attend(query, key, value, self.cp.usual.scoring, sinks)
        return self.cp.attention(query, key, value, recompute=recompute, sinks=sinks)

    def _rotary_for(self, rope: RopeConfig) -> Rotary:
        if torch.compiler.is_compiling():
            return Rotary.at(self.positions, rope, self._dtype)
        if rope.key not in self.rotaries:
            self.rotaries[rope.key] = Rotary.at(self.positions, rope, self._dtype)
        return self.rotaries[rope.key]

    def whole(self, hidden: Tensor) -> Tensor:
        """The residual stream as whole sequences, [sequences, length, features], whatever the layout.

        A loss computed from it must be counted from fields that context parallelism does not slice.
        """
        return self.cp.whole(self.tp.whole(hidden).view(*self.shape, -1))

    def routed_tokens(self) -> tuple[Tensor, Tensor]:
        """For the tokens of `tp.own_tokens`: the number of each one's sequence, and whether it is no padding."""
        count, device = self.shape[0] * self.shape[1], self.positions.device
        padding = batch_field(self.batch, "padding_mask")
        sequences = torch.arange(count, device=device) // self.shape[1]
        is_real = torch.ones_like(sequences, dtype=torch.bool) if padding is None else padding.flatten() == 0
        return sequences.chunk(self.tp.size)[self.tp.rank], is_real.chunk(self.tp.size)[self.tp.rank]


def tokens_of(batch: Any) -> Tensor:
    tokens = required_field(batch, "tokens")
    if not isinstance(tokens, Tensor) or tokens.ndim != 2 or tokens.is_floating_point():
        kind = type(tokens).__name__
        found = f"{tokens.dtype} {tuple(tokens.shape)}" if isinstance(tokens, Tensor) else kind
        raise UserError(f"The batch's 'tokens' must be integers of shape [sequences, length], not {found}.")
    return tokens


def _padding_bias(batch: Any, dtype: torch.dtype) -> Tensor | None:
    padding = batch_field(batch, "padding_mask")
    if padding is None:
        return None
    # Finite, with room for another bias, so that a row of nothing but padding gives no NaN.
    return (padding != 0).to(dtype)[:, None, None] * (torch.finfo(dtype).min / 2)


def _document_starts(batch: Any, cp: ContextParallel) -> Tensor | None:
    starts, documents = batch_field(batch, "cu_seqlens"), batch_field(batch, "document_ids")
    if starts is None and documents is not None:
        if documents.shape == tokens_of(batch).shape:  # A provider may list them among its sequence fields.
            documents = cp.whole(documents)
        # This waits for the device, which is why the built-in loader sends cu_seqlens along.
        begins = documents.diff(prepend=documents[:, :1] - 1).flatten() != 0
        starts = torch.cat([begins, begins.new_ones(1)]).nonzero()[:, 0]
    if starts is None:
        return None
    starts = starts.int()
    torch_private.maybe_mark_dynamic(starts, 0)
    return starts
