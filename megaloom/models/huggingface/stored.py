"""The tensors in a model's files, with any quantisation undone. Each is read a box at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megaloom.core.checkpoint import boxes
from megaloom.core.checkpoint.boxes import Box
from megaloom.core.checkpoint.stored_safetensors import tensors_in_store
from megaloom.core.errors import UserError
from megaloom.core.stores.path import Place, StorePath
from megaloom.models.huggingface.keys import unsupported

QUANTIZATION = "quantization_config"

_MX_BLOCK, _MX_EXPONENT_BIAS = 32, 127
_E2M1 = [sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


class StoredTensor(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def code(self) -> str:
        """safetensors' name of its dtype."""

    def read(self, box: Box) -> Tensor: ...


@dataclass(frozen=True)
class _InFile:
    path: Path
    key: str
    shape: tuple[int, ...]
    code: str

    def read(self, box: Box) -> Tensor:
        # Opened for each read: the pages of a mapping that stayed open would count as this rank's memory.
        with _open(self.path) as file:
            return file.get_slice(self.key)[box]


@dataclass(frozen=True)
class _BlockFP8:
    """DeepSeek-V3's form: each block of a matrix has a factor. The last blocks may be short."""

    values: StoredTensor
    factors: StoredTensor
    block: tuple[int, int]
    code = "F32"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def read(self, box: Box) -> Tensor:
        sides = zip(box[-2:], self.block, strict=True)
        rows, columns = (torch.arange(side.start, side.stop, device="cpu") // size for side, size in sides)
        factors = self.factors.read((*box[:-2], *boxes.whole(self.factors.shape[-2:]))).float()
        return self.values.read(box).float() * factors[..., rows, :][..., columns]


@dataclass(frozen=True)
class _MXFP4:
    """gpt-oss's form: [experts, out, in] in runs of 32 four-bit values, two a byte, with a power of two for each run.

    It stands for a tensor of [experts, in, out].
    """

    blocks: StoredTensor
    exponents: StoredTensor
    code = "BF16"

    @property
    def shape(self) -> tuple[int, ...]:
        experts, outputs, runs = self.exponents.shape
        return experts, runs * _MX_BLOCK, outputs

    def read(self, box: Box) -> Tensor:
        experts, inputs, outputs = box
        where = (experts, outputs, slice(inputs.start // _MX_BLOCK, -(-inputs.stop // _MX_BLOCK)))
        pairs = self.blocks.read((*where, slice(0, _MX_BLOCK // 2)))
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).int()
        factors = (self.exponents.read(where).float() - _MX_EXPONENT_BIAS).exp2().bfloat16()
        values = torch.tensor(_E2M1, dtype=torch.bfloat16, device="cpu")[codes] * factors[..., None]
        return values.flatten(2).narrow(2, inputs.start % _MX_BLOCK, inputs.stop - inputs.start).mT


def tensors_in(path: Place) -> Iterator[tuple[str, StoredTensor]]:
    if isinstance(path, StorePath):
        yield from tensors_in_store(path)
        return
    with _open(path) as file:
        for key in file.keys():  # noqa: SIM118
            header = file.get_slice(key)
            yield key, _InFile(path, key, tuple(header.get_shape()), header.get_dtype())


def check_quantization(config: Mapping[str, Any]) -> None:
    section = config.get(QUANTIZATION)
    if section and _fp8_block(section) is None and not _is(section, "mxfp4"):
        method = {"quant_method": section.get("quant_method")} if isinstance(section, dict) else section
        raise unsupported(QUANTIZATION, method, "It reads fp8 with a weight_block_size, and mxfp4.")


def dequantized(tensors: Mapping[str, StoredTensor], config: Mapping[str, Any]) -> dict[str, StoredTensor]:
    """Each quantised tensor and its factors become one tensor, under the name that it would have otherwise."""
    result, section = dict(tensors), config.get(QUANTIZATION)
    block = _fp8_block(section)
    for name, tensor in tensors.items():
        if block is not None and tensor.code == "F8_E4M3" and len(tensor.shape) >= 2:
            counts = (-(-size // side) for size, side in zip(tensor.shape[-2:], block, strict=True))
            factors = _take(result, f"{name}_scale_inv", (*tensor.shape[:-2], *counts), name)
            if not factors.code.startswith(("F", "BF")):
                raise UserError(f"{name}_scale_inv is stored as {factors.code}, and not as floating point.")
            result[name] = _BlockFP8(tensor, factors, block)
        elif _is(section, "mxfp4") and name.endswith("_scales") and len(tensor.shape) == 3:
            plain = name.removesuffix("_scales")
            blocks = _take(result, f"{plain}_blocks", (*tensor.shape, _MX_BLOCK // 2), name)
            if {blocks.code, tensor.code} != {"U8"} or plain in result:
                raise UserError(f"{plain} must be stored once, as blocks and scales of U8.")
            result[plain] = _MXFP4(blocks, result.pop(name))
    return result


def _take(tensors: dict[str, StoredTensor], name: str, shape: tuple[int, ...], partner: str) -> StoredTensor:
    if name not in tensors or tensors[name].shape != shape:
        found = f"it has the shape {tensors[name].shape}" if name in tensors else "there is none"
        raise UserError(f"{partner} is quantised and needs a {name} of shape {shape}, but {found}.")
    return tensors.pop(name)


def _is(section: Any, method: str) -> bool:
    return isinstance(section, dict) and section.get("quant_method") == method


def _fp8_block(section: Any) -> tuple[int, int] | None:
    match section.get("weight_block_size") if _is(section, "fp8") else None:
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    return None


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        hint = "Copy the file again; after a git clone, run `git lfs pull`."
        raise UserError(f"{path} is not a whole safetensors file ({error}). {hint}") from None
