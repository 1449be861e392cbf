"""Writes a model's weights as Hugging Face's safetensors files, with one tensor in memory at a time."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megaloom.core.checkpoint.header import safetensors_header
from megaloom.core.checkpoint.reader import as_bytes
from megaloom.core.checkpoint.source import TensorSource
from megaloom.core.errors import UserError
from megaloom.core.kernels.numerics import wide
from megaloom.models.huggingface.folder import INDEX, WEIGHTS
from megaloom.models.huggingface.names import Counterpart


def write_weights(
    folder: Path, source: TensorSource, pieces: Sequence[Counterpart], dtype: torch.dtype, shard_bytes: int
) -> int:
    """Returns the number of bytes in the tensors. One that exceeds `shard_bytes` gets a file of its own."""
    shards: list[list[Counterpart]] = []
    room = 0
    for piece in pieces:
        if _size(piece, dtype) > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(piece)
        room -= _size(piece, dtype)

    if (count := len(shards)) <= 1:
        [shard] = shards
        return write_shard(folder / WEIGHTS, source, shard, dtype)
    files = {f"model-{n:05d}-of-{count:05d}.safetensors": shard for n, shard in enumerate(shards, 1)}
    total = sum(write_shard(folder / name, source, shard, dtype) for name, shard in files.items())
    places = {piece.theirs: name for name, shard in files.items() for piece in shard}
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})
    return total


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def write_shard(path: Path, source: TensorSource, pieces: Sequence[Counterpart], dtype: torch.dtype) -> int:
    with path.open("wb") as file:
        file.write(
            safetensors_header(
                ((piece.theirs, _dtype_of(piece, dtype), piece.shape) for piece in pieces), format="pt"
            )
        )
        for piece in pieces:
            file.write(as_bytes(their_tensor(source, piece, dtype)).numpy().data)
    return sum(_size(piece, dtype) for piece in pieces)


def their_tensor(source: TensorSource, piece: Counterpart, dtype: torch.dtype) -> Tensor:
    values = piece.to_theirs(source.read(piece.ours, piece.box))
    return _cast(values, _dtype_of(piece, dtype), piece.theirs).contiguous()


def _cast(values: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    if (cast := values.to(dtype)) is values:
        return cast
    # The extremes come first, since finding them takes no memory.
    if not all(extreme.isfinite() for extreme in cast.aminmax()) and (cast.isinf() & values.isfinite()).any():
        raise UserError(f"{name} has values that are too large for {dtype}. Choose a wider --dtype.")
    return cast


def _size(piece: Counterpart, dtype: torch.dtype) -> int:
    return math.prod(piece.shape) * _dtype_of(piece, dtype).itemsize


def _dtype_of(piece: Counterpart, dtype: torch.dtype) -> torch.dtype:
    """A router's bias decides between close scores, so it keeps fp32, as in the published files."""
    return piece.own_dtype or (wide(dtype) if piece.is_buffer else dtype)
