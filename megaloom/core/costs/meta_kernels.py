"""Lets the meta device stand in for a GPU, or for a CPU.

Meta tensors have shapes and no values. Unlike fake CPU tensors they leave the host's own tensors real, and
they refuse to mix with them, as a GPU's do.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from megaloom.core import torch_private
from megaloom.core.kernels import tracing
from megaloom.core.torch_private import scaled_dot_product_attention_math, scoped_library, sdpa_flash

aten = torch.ops.aten


@contextmanager
def kernels_of(device_type: str) -> Iterator[None]:
    """Make meta tensors take the memory that they take in that device's kernels, where that differs much."""
    kernels: dict[str, Any] = {"scaled_dot_product_attention": _attention, "logsumexp": _logsumexp}
    kernels |= {} if device_type == "cpu" else {"rms_norm": _rms_norm, "dropout": _dropout}
    # torch has fused Adam for the meta device, but leaves it off the list that it checks.
    kernels["_fused_sgd_"] = lambda *_, **__: None
    fused_devices = mock.patch(torch_private.path_of("fused_devices"), return_value=["meta"])
    with scoped_library("aten", "IMPL") as library, fused_devices, tracing.acting_as(device_type):
        for name, kernel in kernels.items():
            library.impl(name, kernel, "AutogradMeta")
        yield


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    sizes_match = key.shape[-1] == query.shape[-1] and key.shape[-2] == value.shape[-2]
    if not sizes_match or query.shape[-3] % key.shape[-3]:
        shapes = ", ".join(str(tuple(heads.shape)) for heads in (query, key, value))
        raise RuntimeError(f"Queries, keys and values of shapes {shapes} can't attend to each other")
    if dropout_p and tracing.on_cpu(query):  # A CPU's flash kernel has no dropout.
        arguments = (query, key, value, attn_mask, dropout_p, is_causal)
        return scaled_dot_product_attention_math(*arguments, **options)[0]
    if not tracing.attention_flops:  # A model's own call.
        tracing.note_attention(query.transpose(-3, -2), key.transpose(-3, -2), value, is_causal)
    return sdpa_flash(query, key, value, dropout_p, is_causal)[0]


def _rms_norm(
    inputs: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    return _FusedNorm.apply(inputs, shape, weight)


class _FusedNorm(torch.autograd.Function):
    """Keeps its input and one number a row."""

    @staticmethod
    def forward(ctx, inputs: Tensor, shape: list[int], weight: Tensor | None) -> Tensor:  # type: ignore[no-untyped-def]
        if list(inputs.shape[-len(shape) :]) != list(shape):
            raise RuntimeError(f"A norm over {tuple(shape)} got an input of shape {tuple(inputs.shape)}")
        rstd = inputs.new_empty(inputs.shape[: -len(shape)], dtype=torch.float32)
        ctx.save_for_backward(inputs, weight, rstd)
        return torch.empty_like(inputs)

    @staticmethod
    def backward(ctx, _: Tensor) -> tuple[Tensor, None, Tensor | None]:  # type: ignore[no-untyped-def]
        inputs, weight, _ = ctx.saved_tensors
        return torch.empty_like(inputs), None, None if weight is None else torch.empty_like(weight)


def _dropout(inputs: Tensor, probability: float, train: bool) -> Tensor:
    return aten.native_dropout(inputs, probability, train)[0] if train and probability else inputs


def _logsumexp(inputs: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    """The kernel makes a temporary of its input's size, which in a loss is large."""
    return (inputs - inputs.detach().amax(dim, keepdim=True)).exp_().sum(dim, keepdim).log()
