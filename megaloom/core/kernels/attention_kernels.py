"""The ways to compute attention, and which inputs each takes. `attention.py` chooses among them."""

import inspect
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from megaloom.core.device.transfers import read_offsets
from megaloom.core.kernels import backend, cpu_attention, tracing, transformer_engine
from megaloom.core.kernels.cpu_attention import QUERY_BLOCK
from megaloom.core.kernels.numerics import wide
from megaloom.core.kernels.scoring import Scoring
from megaloom.core.torch_private import flash_attention_forward

CPU_MATMUL_MAX_LENGTH = 512  # Up to here, a CPU in bf16 can afford to keep the scores.
_VARLEN_HAS_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters  # Not in torch 2.11.


def has_flash(query: Tensor) -> bool:
    # torch.compile folds a device's properties into a constant.
    is_ampere = query.is_cuda and torch.cuda.get_device_properties(query.device).major >= 8
    return _fits_flash(query) and (is_ampere or (query.is_meta and not tracing.on_cpu(query)))


def _fits_flash(query: Tensor) -> bool:
    return query.element_size() == 2 and query.shape[-1] % 8 == 0 and query.shape[-1] <= 256


def uses_transformer_engine(query: Tensor, bias: Tensor | None) -> bool:
    """For other cases it has only an unfused fallback, which is slower than torch's kernels."""
    return backend.name_for(query) == "transformer_engine" and bias is None and _fits_flash(query)


def whole_rows(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scoring: Scoring) -> Tensor:
    groups, on_cpu = query.shape[2] // key.shape[2], tracing.on_cpu(query)
    by_matmul = on_cpu and query.dtype == torch.bfloat16 and key.shape[1] <= CPU_MATMUL_MAX_LENGTH
    is_plain = scoring.causal and bias is None and scoring.window is None and not scoring.dropout
    if query.is_cpu and query.dtype == torch.bfloat16 and is_plain and not by_matmul:
        return cpu_attention.attend(query, key, value, scoring.scale or query.shape[-1] ** -0.5)
    query, key, value = (heads.transpose(1, 2) for heads in (query, key, value))
    if scoring.causal and (by_matmul or bias is not None or scoring.window is not None):
        hiding = _hiding(query.shape[2], scoring.window, query)
        bias = hiding if bias is None else bias + hiding
    if by_matmul:
        return _by_blocks(query, key, value, bias, scoring).transpose(1, 2)
    if not on_cpu and (query.element_size() > 2 or bias is not None) and groups > 1:
        # The memory-efficient kernel, which alone takes fp32 or a bias, has no grouped queries.
        key, value, groups = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), 1
    is_causal, is_gqa = scoring.causal and bias is None, groups > 1
    output = F.scaled_dot_product_attention(
        query, key, value, bias, scoring.dropout, is_causal=is_causal, scale=scoring.scale, enable_gqa=is_gqa
    )
    return output.transpose(1, 2)


def _hiding(length: int, window: int | None, like: Tensor) -> Tensor:
    """The bias that hides later keys, and those before the window."""
    positions = torch.arange(length, device=like.device)
    distances = positions[:, None] - positions
    is_hidden = (distances < 0) | (distances >= (window or length))
    return like.new_zeros(length, length).masked_fill(is_hidden, -torch.inf)


def _by_blocks(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scoring: Scoring) -> Tensor:
    """A block of causal queries need not be multiplied with the keys after it."""
    if bias is None or not scoring.causal or query.shape[2] <= QUERY_BLOCK:
        return _by_matmul(query, key, value, bias, scoring)
    outputs = []
    for start in range(0, query.shape[2], QUERY_BLOCK):
        rows, seen = slice(start, start + QUERY_BLOCK), slice(start + QUERY_BLOCK)
        block = query[:, :, rows], key[:, :, seen], value[:, :, seen]
        outputs.append(_by_matmul(*block, bias[..., rows, seen], scoring))
    return torch.cat(outputs, 2)


def _by_matmul(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scoring: Scoring) -> Tensor:
    batch, heads, length, size = query.shape
    # A group's queries are stacked as rows, so keys and values need no repeating.
    scores = query.reshape(batch, key.shape[1], -1, size) @ key.transpose(2, 3)
    scores = scores.view(batch, heads, length, -1).to(wide(query.dtype)) * (scoring.scale or size**-0.5)
    weights = (scores if bias is None else scores + bias).softmax(-1).to(query.dtype)
    weights = F.dropout(weights, scoring.dropout).view(batch, key.shape[1], -1, key.shape[2])
    return (weights @ value).view(batch, heads, length, size)


def row_starts(query: Tensor, length: int) -> Tensor:
    """The documents' offsets where each sequence, of `length` tokens, is one document."""
    return torch.arange(len(query) + 1, dtype=torch.int32, device=query.device) * length


def variable_length(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor | None, scoring: Scoring
) -> Tensor:
    length, groups = query.shape[1], query.shape[2] // key.shape[2]
    if starts is None:
        starts = row_starts(query, length)
    options: dict[str, Any] = {"scale": scoring.scale, "window_size": _reach(scoring)}
    if _VARLEN_HAS_GQA:
        options["enable_gqa"] = groups > 1
    else:
        key, value = key.repeat_interleave(groups, 2), value.repeat_interleave(groups, 2)
    q, k, v = (heads.flatten(0, 1) for heads in (query, key, value))
    output = varlen_attn(q, k, v, starts, starts, length, length, **options)
    assert isinstance(output, Tensor)
    return output.view(query.shape)


def _variable_length_with_dropout(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, scoring: Scoring
) -> Tensor:
    """The kernel beneath `varlen_attn`, which itself offers no dropout."""
    flat = [heads.flatten(0, 1).contiguous() for heads in (query, key, value)]
    length, (before, after) = query.shape[1], _reach(scoring)
    arguments = (*flat, starts, starts, length, length, scoring.dropout, scoring.causal, False)
    output, *_ = flash_attention_forward(
        *arguments, scale=scoring.scale, window_size_left=before, window_size_right=after
    )
    return output.view(query.shape)


def _reach(scoring: Scoring) -> tuple[int, int]:
    """How many keys a query sees before and after its own, or -1 for all."""
    return (scoring.window or 0) - 1, 0 if scoring.causal else -1


def by_document(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, starts: Tensor | None, scoring: Scoring
) -> Tensor:
    if uses_transformer_engine(query, bias):
        return transformer_engine.attention(query, key, value, starts, scoring)
    if starts is None:
        return whole_rows(query, key, value, bias, scoring).contiguous()
    if has_flash(query):
        return _variable_length_with_dropout(query, key, value, starts, scoring)
    # A mask instead of this loop would take length² values for each sequence.
    lengths = [stop - start for start, stop in itertools.pairwise(read_offsets(starts))]
    documents = zip(*(heads.flatten(0, 1).split(lengths) for heads in (query, key, value)), strict=True)
    outputs = [whole_rows(q[None], k[None], v[None], None, scoring)[0] for q, k, v in documents if len(q)]
    return torch.cat(outputs).contiguous().view(query.shape)
