"""What a layer needs to know of context parallelism."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megaloom.core import comm
from megaloom.core.context_parallel import split
from megaloom.core.context_parallel.ring import RingAttention
from megaloom.core.errors import UserError
from megaloom.core.kernels.attention import Scoring, attend, with_one_size
from megaloom.core.tensor_parallel.mappings import Paired, group_key

Method = Literal["ring", "all_to_all"]


_AS_USUAL: Any = object()


class Usual(NamedTuple):
    """What `ContextParallel.attention` takes for the arguments that it is not given."""

    scoring: Scoring = Scoring()
    document_starts: Tensor | None = None
    bias: Tensor | None = None
    stream: int | None = None


@dataclass
class Mixing:
    """Set by whatever brings in the other ranks' tokens, so that a check can tell if nothing did."""

    has_happened: bool = False


class ContextParallel:
    def __init__(self, group: comm.Group, method: Method = "ring", key: str | None = None) -> None:
        self.group, self.size, self.method, self.key = group, group.size, method, key or group_key(group)
        self.mixing, self.usual = Mixing(), Usual()

    def with_usual(self, usual: Usual) -> "ContextParallel":
        bound = ContextParallel(self.group, self.method, self.key)
        bound.mixing, bound.usual = self.mixing, usual
        return bound

    def positions(self, length: int, device: torch.device) -> Tensor:
        """Where this rank's `length` tokens stand in their sequence, as [1, length]."""
        whole = torch.arange(length * self.size, device=device)[None]
        return whole if self.size == 1 else split.take_mine(whole, self.group)

    def whole(self, mine: Tensor) -> Tensor:
        """Whole sequences from [sequences, this rank's tokens, ...]. The gradient is summed over the ranks."""
        if self.size == 1:
            return mine
        self.mixing.has_happened = True
        return split.join(Paired.apply(mine[None], "all_gather", "reduce_scatter", self.key))

    def sum(self, counts: Tensor) -> Tensor:
        return counts if self.size == 1 else Paired.apply(counts, "all_reduce", "keep", self.key)

    def own_heads(self, heads: Tensor) -> Tensor:
        """This rank's share of [heads, ...], as `to_heads` deals them out."""
        return self._by_rank(heads, 0)[self.group.rank]

    def to_heads(self, mine: Tensor) -> Tensor:
        """From [sequences, this rank's tokens, heads, ...] to whole sequences, with this rank's share of the heads.

        This is the all-to-all of Ulysses (Jacobs et al. 2023, arXiv:2309.14509).
        """
        if self.size == 1:
            return mine
        self.mixing.has_happened = True
        return split.join(self._trade(self._by_rank(mine, 2)))

    def to_tokens(self, whole: Tensor) -> Tensor:
        """The inverse of `to_heads`."""
        if self.size == 1:
            return whole
        return self._trade(split.deal(whole, self.size)).movedim(0, 2).flatten(2, 3)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scoring: Scoring = _AS_USUAL,
        *,
        document_starts: Tensor | None = _AS_USUAL,
        bias: Tensor | None = _AS_USUAL,
        stream: int | None = _AS_USUAL,
        recompute: bool = False,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attention for this rank's tokens. `document_starts` counts over whole sequences.

        `recompute` keeps no scores, and repeats no transfer. The ring never keeps any.
        """
        scoring = self.usual.scoring if scoring is _AS_USUAL else scoring
        document_starts = self.usual.document_starts if document_starts is _AS_USUAL else document_starts
        bias = self.usual.bias if bias is _AS_USUAL else bias
        stream = self.usual.stream if stream is _AS_USUAL else stream
        if document_starts is not None and (bias is not None or key.shape[1] != query.shape[1]):
            raise UserError(
                "Attention over packed documents takes no bias, and needs a key for each query. Turn "
                "data.reset_attention_mask off, or pass document_starts=None and a bias that keeps them apart."
            )
        if self.size > 1:
            self.mixing.has_happened = True
            if bias is not None:
                raise UserError(f"Attention with a bias can't run with parallel.cp={self.size}.")
        kernel = partial(checkpoint, attend, use_reentrant=False) if recompute else attend
        if self.size > 1 and self.method == "ring":
            if scoring.dropout or not scoring.causal:
                raise UserError(f"parallel.context_parallel=ring can't do {scoring}. Use all_to_all.")
            if scoring.window is not None and scoring.window < query.shape[1] * self.size:
                return self._within_window(
                    query, key, value, scoring, document_starts, partial(kernel, sinks=sinks)
                )
            *heads, scoring = with_one_size(query, key, value, scoring)
            output = RingAttention.apply(
                *heads, sinks, document_starts, self.key, scoring.scale, scoring.soft_cap
            )
            return output if output.shape[-1] == value.shape[-1] else output[..., : value.shape[-1]]
        query, key, value = self.to_heads(query), self.to_heads(key), self.to_heads(value)
        sinks = None if sinks is None else self.own_heads(sinks)
        options: dict[str, Any] = {"document_starts": document_starts, "bias": bias, "stream": stream}
        return self.to_tokens(kernel(query, key, value, scoring, sinks=sinks, **options))

    def _within_window(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, starts: Tensor | None, kernel: Any
    ) -> Tensor:
        """Most of a ring's blocks would be hidden. So each chunk attends locally, after the keys that it sees."""
        half, key, value, outputs = query.shape[1] // 2, self.whole(key), self.whole(value), []
        chunks = split.chunks_of(self.group.rank, self.size)
        for chunk, queries in zip(chunks, query.chunk(2, 1), strict=True):
            first, stop = max(chunk * half - (scoring.window or 1) + 1, 0), (chunk + 1) * half
            # Kernels want a query for each key. Copies, so that backward doesn't keep the whole sequences.
            padded = F.pad(queries, (0, 0, 0, 0, stop - first - half, 0))
            keys, values = key[:, first:stop].clone(), value[:, first:stop].clone()
            within = None if starts is None else split.starts_within(starts, key.shape[1], first, stop)
            outputs.append(kernel(padded, keys, values, scoring, document_starts=within)[:, -half:])
        return torch.cat(outputs, 1)

    def _trade(self, by_rank: Tensor) -> Tensor:
        return Paired.apply(by_rank, "all_to_all", "all_to_all", self.key)

    def _by_rank(self, heads: Tensor, dim: int) -> Tensor:
        """Heads that several ranks' groups share, as KV heads may be, go to each of them."""
        if (copies := self.size // math.gcd(heads.shape[dim], self.size)) > 1:
            heads = heads.repeat_interleave(copies, dim)
        return heads.unflatten(dim, (self.size, -1)).movedim(dim, 0)
