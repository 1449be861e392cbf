"""A linear layer's GEMMs in FP8 (Micikevicius et al. 2022, arXiv:2209.05433), through torch's scaled matmul.

Current scaling: each tensor, or each block of one (DeepSeek-AI 2024, arXiv:2412.19437), is scaled by its own largest
magnitude (amax), so there is no state to save or replay. cuBLAS takes 8-bit operands only with the summed dimension
contiguous, so an operand by columns is the transposed matrix. A non-finite value makes its scale so too.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megaloom.core import torch_private
from megaloom.core.errors import UserError
from megaloom.core.kernels.matmul import Multiplies, Operand, written
from megaloom.core.torch_private import (
    AutoDispatchBelowADInplaceOrView,
    DisableTorchFunctionSubclass,
    force_stride_order,
    scaled_mm,
    version_of,
)

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
ALIGNMENT, BLOCK = 16, 128
_LEAST_MAGNITUDE = 2.0**-60  # Keeps the scale of a tensor of zeros finite.
_compiled = cache(torch.compile)

Layouts = tuple[Operand, Operand]
"""By rows, and by columns."""

_cast_weights: dict[Any, dict[object, tuple[int, Layouts]]] = {}


def check_gpu(device: torch.device, by_block: bool) -> None:
    major, minor = torch.cuda.get_device_capability(device)
    found = f"this {torch.cuda.get_device_name(device)} has {major}.{minor}"
    if (major, minor) < (8, 9):
        raise UserError(
            f"train.precision=fp8 needs a GPU of compute capability 8.9 or more, but {found}. Use auto."
        )
    cuda = torch.version.cuda or "0"
    if by_block and (major != 9 or [*map(int, cuda.split("."))] < [12, 9]):
        raise UserError(
            f"train.fp8_scaling=block needs compute capability 9 and CUDA 12.9 or more, but {found}, with CUDA "
            f"{cuda}. Use tensor."
        )


@contextmanager
def weights_cast_once(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Inside, these keep their 8-bit copies, in both layouts. Outside, a write may go unseen, so nothing is kept."""
    with DisableTorchFunctionSubclass():
        _cast_weights.update({parameter.untyped_storage(): {} for parameter in parameters})
    try:
        yield
    finally:
        _cast_weights.clear()


def weight_operand(weight: Tensor, by_columns: bool, cast: Callable[[bool, bool], Layouts]) -> Operand:
    """`cast` is told which layouts to make."""
    if (known := _cast_weights.get(weight.untyped_storage())) is None:
        return cast(not by_columns, by_columns)[by_columns]
    place = weight.storage_offset(), weight.shape, weight.stride()
    if place not in known or known[place][0] != version_of(weight):
        known[place] = version_of(weight), cast(True, True)
    return known[place][1][by_columns]


def cast_by(quantize: Callable[..., Layouts], matrix: Tensor, *options: object, fuse: bool) -> Layouts:
    """`fuse` compiles the cast, which in eager code moves more bytes than the multiply saves."""
    matrix = matrix.detach()
    if not fuse or torch.compiler.is_compiling() or not matrix.numel():
        return quantize(matrix, *options)
    # One compilation for each format and layout, whatever the sizes, and whichever of autograd's
    # dispatch keys the caller has turned off.
    torch_private.maybe_mark_dynamic(matrix, [*range(matrix.ndim)])
    with AutoDispatchBelowADInplaceOrView():
        return _compiled(quantize)(matrix, *options)


def scale_of(amax: Tensor, dtype: torch.dtype) -> Tensor:
    return amax.float().clamp(min=_LEAST_MAGNITUDE) / torch.finfo(dtype).max


def padded(matrix: Tensor, rows: int = ALIGNMENT, columns: int = ALIGNMENT) -> Tensor:
    """With zeros up to multiples of those sizes. They change neither a scale nor a product."""
    rows, columns = -matrix.shape[0] % rows, -matrix.shape[1] % columns
    return F.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix


def row_major(tensor: Tensor) -> Tensor:
    """Also in a compiled graph, which would hand an operation with an effect any layout."""
    tensor = tensor.contiguous()
    return force_stride_order(tensor, tensor.stride()) if torch.compiler.is_compiling() else tensor


def quantize_whole(matrix: Tensor, dtype: torch.dtype, by_rows: bool, by_columns: bool) -> Layouts:
    scale = scale_of(matrix.abs().amax() if matrix.numel() else matrix.new_zeros(()), dtype)
    scaled = matrix.float() / scale
    return _layouts(scaled, lambda rows: [row_major(padded(rows, 1).to(dtype)), scale], by_rows, by_columns)


def quantize_blocks(matrix: Tensor, height: int, by_rows: bool, by_columns: bool) -> Layouts:
    """Blocks have `height` rows. Their scales are so close that gradients too can have the more exact format."""

    def operand(rows: Tensor) -> Operand:
        # cuBLAS reads the scales of squares in rows of a multiple of 4, which torch doesn't always check.
        blocks = padded(rows, height, 4 * BLOCK).unflatten(1, (-1, BLOCK)).unflatten(0, (-1, height))
        scales = scale_of(blocks.abs().amax((1, 3)), VALUES)
        values = (blocks.float() / scales[:, None, :, None]).to(VALUES).flatten(2).flatten(0, 1)
        return [row_major(values[: rows.shape[0]]), row_major(scales.T if height == 1 else scales)]

    return _layouts(matrix, operand, by_rows, by_columns)


def _layouts(
    matrix: Tensor, operand: Callable[[Tensor], Operand], by_rows: bool, by_columns: bool
) -> Layouts:
    return operand(matrix) if by_rows else [], operand(matrix.T) if by_columns else []


class ScaledMultiplies(Multiplies):
    """With one scale for each tensor."""

    def __init__(self, fuse: bool) -> None:
        self.fuse = fuse

    def operands(
        self, matrix: Tensor, is_gradient: bool, by_rows: bool = True, by_columns: bool = True
    ) -> Layouts:
        return cast_by(
            quantize_whole, matrix, GRADIENTS if is_gradient else VALUES, by_rows, by_columns, fuse=self.fuse
        )

    def output(self, inputs: Operand, weight: Tensor, out: Tensor | None = None) -> Tensor:
        # No view, since autograd would then forbid a model to add to it in place.
        return written(self._with_weight(inputs, weight, by_columns=False), out).data

    def input_gradient(self, grad_output: Operand, weight: Tensor, out: Tensor | None = None) -> Tensor:
        return written(self._with_weight(grad_output, weight, by_columns=True), out)

    def add_weight_gradient(self, total: Tensor, grad_output: Operand, inputs: Operand) -> None:
        if inputs[0].numel():
            total.add_(self._product(grad_output, inputs, torch.float32, is_weight=False))

    def _with_weight(self, rows: Operand, weight: Tensor, by_columns: bool) -> Tensor:
        if not rows[0].numel():
            return weight.new_zeros(len(rows[0]), weight.shape[by_columns])
        right = weight_operand(weight, by_columns, lambda *wanted: self._weight_operands(weight, *wanted))
        return self._product(rows, right, weight.dtype, is_weight=True)

    def _weight_operands(self, weight: Tensor, *wanted: bool) -> Layouts:
        return self.operands(weight, False, *wanted)

    def _product(self, left: Operand, right: Operand, dtype: torch.dtype, is_weight: bool) -> Tensor:
        """`left @ right.T`"""
        (first, first_scale), (second, second_scale) = left, right
        # Fast accumulation drops low bits of long sums, which only the forward pass can bear.
        options = {"out_dtype": dtype, "use_fast_accum": first.dtype == VALUES}
        return scaled_mm(first, _aligned(second).T, first_scale, second_scale, **options)[:, : len(second)]


class BlockScaledMultiplies(ScaledMultiplies):
    def operands(
        self, matrix: Tensor, is_gradient: bool, by_rows: bool = True, by_columns: bool = True
    ) -> Layouts:
        return cast_by(quantize_blocks, matrix, 1, by_rows, by_columns, fuse=self.fuse)

    def _weight_operands(self, weight: Tensor, *wanted: bool) -> Layouts:
        return cast_by(quantize_blocks, weight, BLOCK, *wanted, fuse=self.fuse)

    def _product(self, left: Operand, right: Operand, dtype: torch.dtype, is_weight: bool) -> Tensor:
        (first, first_scales), (second, second_scales) = left, right
        rows, columns = len(first), len(second)
        first_scales = padded(first_scales, 1).T
        second_scales = second_scales.T if is_weight else padded(second_scales, 1)
        operands = _aligned(first), _aligned(second).T, first_scales, second_scales
        product = by_blocks(*operands).to(dtype) if first.is_cpu else scaled_mm(*operands, out_dtype=dtype)
        return product[:rows, :columns]


def by_blocks(first: Tensor, second: Tensor, first_scales: Tensor, second_scales: Tensor) -> Tensor:
    """What the kernel for blocks computes. A CPU has none."""
    width = 1 if second_scales.shape[1] == second.shape[1] else BLOCK
    spread = second_scales.repeat_interleave(BLOCK, 0).repeat_interleave(width, 1)[:, : second.shape[1]]
    return (first.float() * first_scales.repeat_interleave(BLOCK, 1)) @ (second.float() * spread)


def _aligned(values: Tensor) -> Tensor:
    return padded(values.view(torch.uint8)).view(values.dtype)
