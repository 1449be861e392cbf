"""NVIDIA's Transformer Engine: FP8 GEMMs, norms and attention.

GEMMs and norms call the functions beneath its modules. The modules own their weights, keep state of their
own in checkpoints, and tie the two gradients together, which a split backward pass must part.
"""

import importlib
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from megaloom.core.kernels.fp8 import ALIGNMENT, GRADIENTS, VALUES, padded
from megaloom.core.kernels.matmul import Multiplies, Operand, written
from megaloom.core.kernels.scoring import Scoring

MODULES = ("transformer_engine",)
INSTALL = 'Run pip install --no-build-isolation "transformer_engine[pytorch]>=2.18"'
_OLDEST = (2, 18)
_SPARE_SMS, _ZERO_CENTERED = 0, False


@cache
def load() -> SimpleNamespace:
    version = importlib.import_module("transformer_engine").__version__
    if tuple(int(number) for number in version.split(".")[:2]) < _OLDEST:
        raise ImportError(f"version {version} is too old")
    return SimpleNamespace(
        top=importlib.import_module("transformer_engine.pytorch"),
        functions=importlib.import_module("transformer_engine.pytorch.cpp_extensions"),
        dtypes=importlib.import_module("transformer_engine.pytorch.constants").TE_DType,
    )


class ScaledMultiplies(Multiplies):
    """Its layouts are cuBLAS's, so the operands come in reverse order."""

    def output(self, inputs: Operand, weight: Tensor, out: Tensor | None = None) -> Tensor:
        [rows] = inputs
        if not rows.numel():
            return super().output(inputs, weight, out)
        # No view, since autograd would then forbid a model to add to it in place.
        return written(_gemm(weight, rows, "TN", rows.dtype)[: len(rows), : len(weight)], out).data

    def input_gradient(self, grad_output: Operand, weight: Tensor, out: Tensor | None = None) -> Tensor:
        [rows] = grad_output
        if not rows.numel():
            return super().input_gradient(grad_output, weight, out)
        return written(_gemm(weight, rows, "NN", rows.dtype)[: len(rows), : weight.shape[1]], out)

    def add_weight_gradient(self, total: Tensor, grad_output: Operand, inputs: Operand) -> None:
        [grad], [rows] = grad_output, inputs
        if not rows.numel():
            return
        is_aligned = not any(size % ALIGNMENT for size in total.shape)
        if total.dtype == torch.float32 and total.is_contiguous() and is_aligned:
            _gemm(rows, grad, "NT", total.dtype, total)
        else:
            total.add_(_gemm(rows, grad, "NT", torch.float32)[: len(total), : total.shape[1]])


def _gemm(
    first: Tensor, second: Tensor, layout: str, dtype: torch.dtype, total: Tensor | None = None
) -> Tensor:
    is_gradient = layout != "TN"
    return load().functions.general_gemm(
        _quantize(first, VALUES, columnwise=layout[0] == "N"),
        _quantize(second, GRADIENTS if is_gradient else VALUES, columnwise=layout[1] == "T"),
        out_dtype=dtype,
        layout=layout,
        out=total,
        accumulate=total is not None,
        grad=is_gradient,
        use_split_accumulator=is_gradient,
    )[0]


def _quantize(matrix: Tensor, dtype: torch.dtype, columnwise: bool) -> Any:
    quantizer = load().top.Float8CurrentScalingQuantizer(
        fp8_dtype=load().dtypes[dtype], device=matrix.device, rowwise=True, columnwise=columnwise
    )
    quantizer.internal = True  # Bare storage, where a tensor subclass would only cost time.
    return quantizer(padded(matrix.detach()).contiguous())


def norm(rows: Tensor, gain: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor | None, Tensor]:
    functions = load().functions
    options = (eps, None, None, load().dtypes[rows.dtype], _SPARE_SMS, _ZERO_CENTERED)
    if bias is not None:
        return functions.layernorm_fwd(rows, gain, bias, *options)
    output, _, rstd = functions.rmsnorm_fwd(rows, gain, *options)
    return output, None, rstd


def norm_backward(
    grad: Tensor, rows: Tensor, gain: Tensor, bias: Tensor | None, mean: Tensor, rstd: Tensor, eps: float
) -> list[Tensor]:
    functions = load().functions
    if bias is None:
        return functions.rmsnorm_bwd(grad, rows, rstd, gain, _SPARE_SMS, _ZERO_CENTERED)
    return functions.layernorm_bwd(grad, rows, mean, rstd, gain, _SPARE_SMS, _ZERO_CENTERED)


def attention(query: Tensor, key: Tensor, value: Tensor, starts: Tensor | None, scoring: Scoring) -> Tensor:
    """Differentiable, but not for a compiled graph."""
    length, is_cross = query.shape[1], key.shape[1] != query.shape[1]
    module = _attention(*query.shape[2:], key.shape[2], starts is not None, is_cross, scoring)
    # It infers a layout from the operands' addresses, and views of one fused projection fit none.
    heads = [tensor.contiguous() for tensor in (query, key, value)]
    if starts is None:
        return module(*heads).view(query.shape)
    flat = (tensor.flatten(0, 1) for tensor in heads)
    # Without the longest length it would read one from the device.
    output = module(
        *flat, cu_seqlens_q=starts, cu_seqlens_kv=starts, max_seqlen_q=length, max_seqlen_kv=length
    )
    return output.view(query.shape)


@cache
def _attention(
    heads: int, size: int, kv_heads: int, is_packed: bool, is_cross: bool, scoring: Scoring
) -> Any:
    causal, window, scale, dropout, _ = scoring
    masks = ("padding", "padding_causal") if is_packed else ("no_mask", "causal")
    return load().top.DotProductAttention(
        num_attention_heads=heads,
        kv_channels=size,
        num_gqa_groups=kv_heads,
        attention_dropout=dropout,
        qkv_format="thd" if is_packed else "bshd",
        attn_mask_type=masks[causal],
        window_size=((window or 0) - 1, 0) if causal else (-1, -1),
        attention_type="cross" if is_cross else "self",
        softmax_scale=scale,
    )
