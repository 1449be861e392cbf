"""Column- and row-parallel linear layers (Shoeybi et al. 2019, arXiv:1909.08053).

Their weight gradients go straight into the buckets.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from megaloom.core import comm
from megaloom.core.gradient_sink import Backlog, find_sink, handle_of
from megaloom.core.kernels import backend
from megaloom.core.kernels.matmul import Multiplies
from megaloom.core.sharding import Init
from megaloom.core.tensor_parallel import mappings, overlap
from megaloom.core.tensor_parallel.context import Part, TensorParallel
from megaloom.core.torch_private import EffectType


class ColumnParallelLinear(nn.Module):
    """From the residual stream to this rank's share of the output features."""

    def __init__(
        self,
        tp: TensorParallel,
        in_features: int,
        out_features: int | Sequence[Part],
        *,
        init: Init,
        bias: bool = False,
    ) -> None:
        super().__init__()
        parts = [Part(out_features)] if isinstance(out_features, int) else out_features
        total = sum(part.size for part in parts)
        self.tp = tp
        self.weight = tp.parameter((total, in_features), init=init, split=0, parts=parts)
        self.bias = tp.parameter((total,), init=0.0, split=0, parts=parts) if bias else None

    def forward(self, residual: Tensor) -> Tensor:
        output = linear(residual, self.weight, self.tp, before=self.tp.entering, in_block=True)
        return output if self.bias is None else output + self.bias


class RowParallelLinear(nn.Module):
    """From this rank's share of the input features to the residual stream."""

    def __init__(
        self, tp: TensorParallel, in_features: int, out_features: int, *, init: Init, bias: bool = False
    ) -> None:
        super().__init__()
        self.tp = tp
        self.weight = tp.parameter((out_features, in_features), init=init, split=1)
        self.bias = tp.parameter((out_features,), init=0.0, used_on="residual") if bias else None

    def forward(self, sharded: Tensor) -> Tensor:
        output = linear(sharded, self.weight, self.tp, after=self.tp.leaving, in_block=True)
        # After the sum over ranks, or it would be added once for each.
        return output if self.bias is None else output + self.bias


class ReplicatedLinear(nn.Module):
    """A layer that every tensor-parallel rank holds whole. `used_on` is the kind of activation that it takes."""

    def __init__(
        self,
        tp: TensorParallel,
        in_features: int,
        out_features: int,
        *,
        init: Init,
        bias: bool = False,
        used_on: Literal["sharded", "residual", "whole"] = "residual",
    ) -> None:
        super().__init__()
        self.weight = tp.parameter((out_features, in_features), init=init, used_on=used_on)
        self.bias = tp.parameter((out_features,), init=0.0, used_on=used_on) if bias else None

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs, self.weight, self.bias)


class WholeLinear(nn.Module):
    """A block's layer that no rank splits, on the residual stream. Unlike `ReplicatedLinear`, it takes fp8 and LoRA."""

    def __init__(
        self, tp: TensorParallel, in_features: int, out_features: int, *, init: Init, bias: bool = False
    ) -> None:
        super().__init__()
        self.tp = tp
        self.weight = tp.parameter((out_features, in_features), init=init, used_on="residual")
        self.bias = tp.parameter((out_features,), init=0.0, used_on="residual") if bias else None

    def forward(self, inputs: Tensor) -> Tensor:
        output = linear(inputs, self.weight, self.tp, in_block=True)
        return output if self.bias is None else output + self.bias


def linear(
    inputs: Tensor,
    weight: Tensor,
    tp: TensorParallel,
    before: tuple[str, str] = ("keep", "keep"),
    after: tuple[str, str] = ("keep", "keep"),
    *,
    in_block: bool = False,
) -> Tensor:
    """`inputs @ weight.T`, with a pair of moves (forward, backward) before it and another after it.

    `in_block` lets a run in fp8 multiply in 8 bits, which a head or an adapter should not.
    """
    rows = inputs.reshape(-1, inputs.shape[-1])
    kernels = backend.multiplies_for(rows, in_block)
    is_trained = weight.requires_grad and torch.is_grad_enabled()
    options = (is_trained, tp.overlap and in_block, kernels, tp.key, *before, *after)
    output = _Linear.apply(rows, weight, handle_of(weight), *options)
    if inputs.ndim == 2 or len(output) != len(rows):
        return output
    return output.view(*inputs.shape[:-1], len(weight))


class _Linear(torch.autograd.Function):
    """A matrix that is multiplied as it is becomes its operands out here, where a compiler can fuse their cast."""

    @staticmethod
    def forward(  # type: ignore[no-untyped-def]
        ctx, inputs: Tensor, weight: Tensor, handle: Tensor | None, is_trained: bool, *options: Any
    ) -> Tensor:
        ctx.options = overlaps, kernels, key, before, _, after, _ = options
        # Only this rank's tokens are kept. Backward gathers the others again.
        early = backend.MULTIPLIES["torch" if overlaps or before != "keep" else kernels]
        by_rows, by_columns = early.operands(inputs, False, True, is_trained)
        ctx.save_for_backward(weight, handle, *by_columns)
        return _forward(by_rows, weight, overlaps, kernels, key, before, after)

    @staticmethod
    def backward(ctx, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[no-untyped-def]
        weight, handle, *inputs = ctx.saved_tensors
        for_inputs, for_weight = ctx.needs_input_grad[:2]
        overlaps, kernels, key, before, before_back, _, after_back = ctx.options
        early = backend.MULTIPLIES["torch" if overlaps or after_back != "keep" else kernels]
        by_rows, by_columns = early.operands(grad_output, True, for_inputs, for_weight)
        options = (overlaps, kernels, key, before, before_back, after_back, torch.compiler.is_compiling())
        grad_inputs, grad_weight = _backward(by_rows, by_columns, inputs, weight, handle, *options)
        returns_weight = for_weight and handle is None
        return grad_inputs if for_inputs else None, grad_weight if returns_weight else None, *[None] * 9


def _in_chunks(multiplies: Multiplies, weight: Tensor, is_gradient: bool) -> overlap.Multiply:
    product = multiplies.input_gradient if is_gradient else multiplies.output
    return lambda rows, out: product(multiplies.operands(rows, is_gradient, True, False)[0], weight, out)


@torch.library.custom_op("megaloom::linear", mutates_args=())
def _forward(
    inputs: Sequence[Tensor], weight: Tensor, overlaps: bool, kernels: str, key: str, before: str, after: str
) -> Tensor:
    multiplies = backend.MULTIPLIES[kernels]
    if overlaps:
        chunked = inputs[0], _in_chunks(multiplies, weight, False), len(weight), mappings.find_group(key)
        if before == "all_gather":
            return overlap.gather_and_multiply(*chunked)[1]
        output, reducing = overlap.multiply_and_scatter(*chunked)
        reducing.wait()
        return output
    if before != "keep":
        inputs, _ = multiplies.operands(mappings.run(before, inputs[0], key), False, True, False)
    return mappings.run(after, multiplies.output(inputs, weight), key)


@_forward.register_fake
def _(inputs: Sequence[Tensor], weight: Tensor, *options: Any) -> Tensor:
    key, before, after = options[2:]
    rows = mappings.rows_after(after, mappings.rows_after(before, inputs[0].shape[0], key), key)
    return weight.new_empty(rows, weight.shape[0])


@torch.library.custom_op("megaloom::linear_backward", mutates_args=())
def _backward(
    by_rows: Sequence[Tensor],
    by_columns: Sequence[Tensor],
    inputs: Sequence[Tensor],
    weight: Tensor,
    handle: Tensor | None,
    overlaps: bool,
    kernels: str,
    key: str,
    before: str,
    before_back: str,
    after_back: str,
    compiled: bool,
) -> tuple[Tensor, Tensor]:
    """The first two are the output's gradient: for that of the inputs, and of the weight. Either may be empty.

    Each collective overlaps a GEMM that doesn't need it. Where this layer has no use for its weight gradient's,
    `overlaps` leaves that to the next layer.
    """
    multiplies, for_inputs, for_weight = backend.MULTIPLIES[kernels], bool(by_rows), bool(by_columns)
    grad_inputs, grad_weight, reducing = weight.new_empty(0), weight.new_empty(0), comm.Work()
    backlog = Backlog() if handle is None else find_sink(handle).backlog
    reused = [*by_rows, *by_columns, *inputs] * compiled
    whole_inputs, gathering = mappings.start(before, inputs[0], key) if for_weight else (weight, comm.Work())
    if overlaps and for_inputs:
        [grad] = by_rows
        chunked = grad, _in_chunks(multiplies, weight, True), weight.shape[1], mappings.find_group(key)
        if after_back == "all_gather":
            grad, grad_inputs = overlap.gather_and_multiply(*chunked, backlog.catch_up)
        else:
            grad_inputs, reducing = overlap.multiply_and_scatter(*chunked)
        _, by_columns = multiplies.operands(grad, True, False, for_weight)
    else:
        if overlaps or after_back != "keep":
            grad = mappings.run(after_back, (by_rows or by_columns)[0], key)
            by_rows, by_columns = multiplies.operands(grad, True, for_inputs, for_weight)
        if for_inputs:
            grad_inputs, reducing = mappings.start(
                before_back, multiplies.input_gradient(by_rows, weight), key
            )
    backlog.catch_up()
    gathering.wait()

    if for_weight and (overlaps or before != "keep"):
        _, inputs = multiplies.operands(whole_inputs, False, False, True)
    if handle is not None:
        later = overlaps and (before == "keep" or _hides_its_collectives(weight, key))
        find_sink(handle).add_product(
            multiplies.add_weight_gradient, by_columns, inputs, reused=reused, later=later
        )
    elif for_weight:
        grad_weight = torch.zeros_like(weight, memory_format=torch.contiguous_format)
        multiplies.add_weight_gradient(grad_weight, by_columns, inputs)
    reducing.wait()
    return grad_inputs, grad_weight


def _hides_its_collectives(weight: Tensor, key: str) -> bool:
    """Whether a column-parallel layer's input gradient alone is long enough: an MLP's is, and attention's isn't."""
    return len(weight) * mappings.find_group(key).size > 3 * weight.shape[1]


@_backward.register_fake
def _(by_rows: Sequence[Tensor], by_columns: Sequence[Tensor], *arguments: Any) -> tuple[Tensor, Tensor]:
    _, weight, handle, _, _, key, _, before_back, after_back, _ = arguments
    grad_weight = weight.new_empty(weight.shape if by_columns and handle is None else 0)
    if not by_rows:
        return weight.new_empty(0), grad_weight
    rows = mappings.rows_after(before_back, mappings.rows_after(after_back, by_rows[0].shape[0], key), key)
    return weight.new_empty(rows, weight.shape[1]), grad_weight


# Without the effects, the compiler may reorder collectives, and drops the backward of a layer whose input
# needs no gradient.
_forward.register_effect(EffectType.ORDERED)
_backward.register_effect(EffectType.ORDERED)
