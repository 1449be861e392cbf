"""One linear layer for each of a rank's experts, in one grouped GEMM."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from megaloom.core.gradient_sink import find_sink, handle_of
from megaloom.core.kernels import backend, fp8, grouped, grouped_fp8
from megaloom.core.kernels.numerics import rows_of
from megaloom.core.sharding import Init, ShardSpec
from megaloom.core.state import ParallelState
from megaloom.core.tensor_parallel.context import Part, declare, split_spec
from megaloom.core.torch_private import EffectType


class ExpertLinear(nn.Module):
    """The weight is [experts, out, in]. Given `out_features` as parts, it splits them over the experts' own
    tensor-parallel ranks. Otherwise it splits the inputs, and gives partial sums."""

    def __init__(
        self,
        state: ParallelState,
        num_experts: int,
        in_features: int,
        out_features: int | Sequence[Part],
        *,
        init: Init,
        bias: bool = False,
    ) -> None:
        super().__init__()
        tp, count = state.expert_tp, num_experts // state.ep.size

        def declare_mine(spec: ShardSpec, init: Init) -> nn.Parameter:
            local_shape, first = (count, *spec.local_shape[1:]), state.ep.rank * count
            return declare(replace(spec, local_shape=local_shape, first_expert=first, init=init))

        if isinstance(out_features, int):
            weight = split_spec((num_experts, out_features, in_features), 2, [Part(in_features)], tp)
            whole = ShardSpec.replicated((out_features,), tp.size, partial=True)
            shape = (num_experts, out_features)
            bias_spec = replace(whole, shape=shape, local_shape=shape, dim=1)
            self.bias_share = float(tp.rank == 0)  # The partial sums must hold it once.
        else:
            total = sum(part.size for part in out_features)
            weight = split_spec((num_experts, total, in_features), 1, out_features, tp)
            bias_spec, self.bias_share = split_spec((num_experts, total), 1, out_features, tp), 1.0
        self.weight = declare_mine(weight, init)
        self.bias = declare_mine(bias_spec, 0.0) if bias else None

    def alignment(self, tokens: Tensor) -> int:
        return fp8.ALIGNMENT if self._in_fp8(tokens) else 1

    def _in_fp8(self, rows: Tensor) -> bool:
        return "fp8" in backend.multiplies_for(rows, in_block=True) and grouped_fp8.takes(self.weight)

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        """`ends` says where each expert's rows end. Each must have a multiple of `alignment`."""
        is_trained = self.weight.requires_grad and torch.is_grad_enabled()
        output = _Grouped.apply(
            rows, self.weight, ends, handle_of(self.weight), self._in_fp8(rows), is_trained
        )
        if self.bias is None:
            return output
        experts = torch.bucketize(torch.arange(rows.shape[0], device=rows.device), ends, right=True)
        return output + rows_of(self.bias * self.bias_share, experts)


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(  # type: ignore[no-untyped-def]
        ctx, rows: Tensor, weight: Tensor, ends: Tensor, handle: Tensor | None, in_fp8: bool, is_trained: bool
    ) -> Tensor:
        by_rows, by_columns = _operands(rows, in_fp8, is_trained)
        ctx.save_for_backward(weight, handle, *by_columns)
        # A saved tensor may come back as another object, without what was read from it.
        ctx.ends, ctx.in_fp8 = ends, in_fp8
        return _forward(by_rows, weight, ends, torch.compiler.is_compiling())

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[no-untyped-def]
        weight, handle, *rows = ctx.saved_tensors
        operands = _operands(grad.contiguous(), ctx.in_fp8, bool(rows))
        grad_rows, grad_weight = _backward(
            *operands, rows, weight, ctx.ends, handle, torch.compiler.is_compiling()
        )
        return grad_rows, grad_weight if rows and handle is None else None, None, None, None, None


def _operands(rows: Tensor, in_fp8: bool, by_columns: bool) -> fp8.Layouts:
    return grouped_fp8.quantize_rows(rows, True, by_columns) if in_fp8 else ([rows], [rows] * by_columns)


def _product(
    rows: Sequence[Tensor], weight: Tensor, ends: Tensor, is_gradient: bool, compiled: bool
) -> Tensor:
    if len(rows) > 1:
        return grouped_fp8.matmul(rows, weight, ends, is_gradient, fuse=compiled and weight.is_cuda)
    return grouped.matmul(rows[0], weight if is_gradient else weight.mT, ends)


def _add_weight_gradient(
    total: Tensor, grad: Sequence[Tensor], rows: Sequence[Tensor], ends: Sequence[Tensor]
) -> None:
    if len(rows) > 1:
        grouped_fp8.accumulate_weight_gradient(total, grad, rows, *ends)
    else:
        grouped.accumulate_weight_gradient(total, *grad, *rows, *ends)


@torch.library.custom_op("megaloom::grouped_linear", mutates_args=())
def _forward(rows: Sequence[Tensor], weight: Tensor, ends: Tensor, compiled: bool) -> Tensor:
    return _product(rows, weight, ends, False, compiled)


@_forward.register_fake
def _(rows: Sequence[Tensor], weight: Tensor, *_: object) -> Tensor:
    return weight.new_empty(rows[0].shape[0], weight.shape[1])


@torch.library.custom_op("megaloom::grouped_linear_backward", mutates_args=())
def _backward(
    by_rows: Sequence[Tensor],
    by_columns: Sequence[Tensor],
    rows: Sequence[Tensor],
    weight: Tensor,
    ends: Tensor,
    handle: Tensor | None,
    compiled: bool,
) -> tuple[Tensor, Tensor]:
    """The first two are the output's gradient. With no `rows`, the weight needs none."""
    grad_weight = weight.new_zeros(weight.shape if rows and handle is None else 0)
    if handle is not None:
        reused = [*by_columns, *rows, ends] * compiled
        find_sink(handle).add_product(_add_weight_gradient, by_columns, rows, [ends], reused=reused)
    elif rows:
        _add_weight_gradient(grad_weight, by_columns, rows, [ends])
    return _product(by_rows, weight, ends, True, compiled), grad_weight


@_backward.register_fake
def _(by_rows: Sequence[Tensor], *arguments: Any) -> tuple[Tensor, Tensor]:
    _, rows, weight, _, handle, _ = arguments
    grad_weight = weight.new_empty(weight.shape if rows and handle is None else 0)
    return weight.new_empty(by_rows[0].shape[0], weight.shape[2]), grad_weight


_backward.register_effect(EffectType.ORDERED)
