"""Grouped GEMM: each run of rows has a matrix of its own. `ends` says where the runs end."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from megaloom.core.device.transfers import read_offsets
from megaloom.core.kernels import matmul as plain
from megaloom.core.kernels import tracing

# oneDNN, which multiplies in 16 bits on a CPU, generates a kernel for each shape. For a small expert that takes
# several times as long as the product, so runs are lengthened to a multiple of this.
_ROWS_ON_CPU = 16


def matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """`matrices` is [runs, in, out]."""
    if _wants_few_shapes(rows):
        output = rows.new_empty(len(rows), matrices.shape[2])
        for run, matrix in zip(_runs(ends, len(rows)), matrices, strict=True):
            longer = slice(run.start, run.stop + _missing_rows(run))  # The next runs overwrite the excess.
            torch.mm(rows[longer], matrix, out=output[longer])
        return output
    if _kernel_takes(rows, matrices):
        return F.grouped_mm(rows, matrices, offs=ends)
    runs = zip(_runs(ends, len(rows)), matrices, strict=True)
    return torch.cat([plain.matmul(rows[run], matrix) for run, matrix in runs])


def accumulate_weight_gradient(totals: Tensor, grad_output: Tensor, inputs: Tensor, ends: Tensor) -> None:
    """`totals` is [runs, out, in]."""
    if not tracing.on_cpu(totals) and _kernel_takes(grad_output, inputs):
        add_runs(totals, F.grouped_mm(grad_output.T, inputs, offs=ends), ends)
        return
    # On a CPU the kernel is a loop too, and this one adds each product while it is still in the cache.
    for run, total in zip(_runs(ends, len(inputs)), totals, strict=True):
        if run.stop > run.start:
            operands = grad_output[run], inputs[run]
            if _wants_few_shapes(inputs) and (missing := _missing_rows(run)):
                operands = F.pad(operands[0], (0, 0, 0, missing)), F.pad(operands[1], (0, 0, 0, missing))
            plain.accumulate_weight_gradient(total, *operands)


def add_runs(totals: Tensor, terms: Tensor, ends: Tensor) -> None:
    """What a kernel writes for an empty run is not defined."""
    is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
    totals.add_(terms.masked_fill_(is_empty[:, None, None], 0))


def _wants_few_shapes(rows: Tensor) -> bool:
    return rows.is_cpu and rows.element_size() == 2


def _missing_rows(run: slice) -> int:
    return (run.start - run.stop) % _ROWS_ON_CPU


def _kernel_takes(*operands: Tensor) -> bool:
    """It serves fp32 on a CPU and bf16 on CUDA, and needs rows of a multiple of 16 bytes, on CUDA aligned."""
    first = operands[0]
    dtype = torch.float32 if first.is_cpu else torch.bfloat16
    steps = [stride for operand in operands for stride in operand.stride() if stride != 1]
    if not first.is_cpu:
        steps += [int(operand.storage_offset()) for operand in operands]
    aligned = all(step * first.element_size() % 16 == 0 for step in steps) and min(operands[1].shape[-2:]) > 1
    return first.dtype == dtype and len(first) > 0 and aligned


def _runs(ends: Tensor, rows: int) -> list[slice]:
    # A dry run has no values, and assumes equal runs.
    count = len(ends)
    stops = [rows * (run + 1) // count for run in range(count)] if ends.is_meta else read_offsets(ends)
    return [slice(start, stop) for start, stop in itertools.pairwise([0, *stops])]
