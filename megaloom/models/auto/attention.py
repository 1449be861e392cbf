"""Our attention behind transformers' interface, and so packing and context parallelism.

Where a model asks for a mask it gets a `Pattern`, which its layers hand on to the attention function.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from megaloom.core.comm import Group
from megaloom.core.context_parallel import ContextParallel
from megaloom.core.kernels.kv_cache import KVCache
from megaloom.core.kernels.scoring import Scoring
from megaloom.models.auto.blueprint import library

OURS = "megaloom"

_NO_PART_OF_SCORES = ("position_ids", "cache_position", "position_embeddings", "token_type_ids")
_ALONE = Group("alone", (0,), 0, None)  # type: ignore[arg-type]


class Unsupported(Exception):
    """The model's attention is more than our kernels do, so it keeps its own."""


@dataclass(frozen=True)
class Pattern:
    """Causal attention within documents and a window."""

    document_starts: Tensor | None = None
    cp: ContextParallel = field(default_factory=lambda: ContextParallel(_ALONE))
    stream: int | None = None
    recompute: bool = False
    cache: KVCache | None = None
    is_trial: bool = False
    """Whether to make sure that the mask which was asked for says no more."""
    window: int | None = None


_pattern: ContextVar[Pattern] = ContextVar("pattern")


@contextmanager
def attending(pattern: Pattern) -> Iterator[None]:
    transformers, token = library(), _pattern.set(pattern)
    transformers.AttentionInterface.register(OURS, _attend)
    transformers.AttentionMaskInterface.register(OURS, _describe_mask)
    try:
        yield
    finally:
        _pattern.reset(token)


@contextmanager
def masks_within_documents(attention: str, text_config: Any, starts: Tensor | None) -> Iterator[None]:
    """For a model that keeps its own attention: the masks that it asks for also keep documents apart."""
    masking = library("masking_utils")
    makers = masking.ALL_MASK_ATTENTION_FUNCTIONS
    usual = makers[attention]

    def make(batch_size: int, q_length: int, mask_function: Any, **others: Any) -> Any:
        if others.get("config") is text_config and starts is None:
            others["attention_mask"] = None  # Ours is all ones, and the host would wait to be told so.
        elif others.get("config") is text_config and starts is not None:
            tokens = torch.arange(batch_size * q_length, device=starts.device).view(batch_size, -1)
            same = masking.packed_sequence_mask_function(torch.bucketize(tokens, starts.long(), right=True))
            mask_function, others["allow_is_causal_skip"] = masking.and_masks(mask_function, same), False
        return usual(batch_size=batch_size, q_length=q_length, mask_function=mask_function, **others)

    makers[attention] = make
    try:
        yield
    finally:
        del makers[attention]


def _describe_mask(mask_function: Callable[..., Any], local_size: int | None = None, **_: Any) -> Pattern:
    pattern = _pattern.get()
    if pattern.is_trial:
        # Beyond the sample's length too, where a window or a chunk that wasn't shrunk would show.
        keys = torch.arange(3 * (local_size or 64))[None]
        queries, first = keys.T[:: max(len(keys.T) // 64, 1)], torch.zeros(1, 1, dtype=torch.int64)
        expected = (keys <= queries) & (queries - keys < (local_size or keys.numel()))
        if not mask_function(first, first, queries, keys).equal(expected):
            raise Unsupported
    return replace(pattern, window=local_size)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Pattern,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [sequences, heads, length, size], and gives [sequences, length, heads, size]."""
    pattern = attention_mask
    has_more = any(
        isinstance(each, Tensor) for name, each in others.items() if name not in _NO_PART_OF_SCORES
    )
    if not isinstance(pattern, Pattern) or has_more or key.shape[2] != query.shape[2]:
        raise Unsupported
    query, key, value = (heads.transpose(1, 2) for heads in (query, key, value))
    scoring = Scoring(True, pattern.window, scaling, dropout, softcap)
    if pattern.cache is not None:
        return pattern.cache.attend(query, key, value, scoring, s_aux).contiguous(), None
    output = pattern.cp.attention(
        query,
        key,
        value,
        scoring,
        document_starts=pattern.document_starts,
        bias=None,
        stream=pattern.stream if dropout else None,
        recompute=pattern.recompute and pattern.document_starts is None,
        sinks=s_aux,
    )
    return output.contiguous(), None
