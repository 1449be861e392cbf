"""The start of a safetensors file. The library's writer wants all tensors at once, and copies them."""

import json
import math
from collections.abc import Iterable, Sequence

import torch

from megaloom.core.checkpoint.boxes import Box, corner_of
from megaloom.core.checkpoint.index import DTYPES
from megaloom.core.errors import UserError

DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def piece_key(section: str, name: str, box: Box) -> str:
    """What a piece of a checkpoint is called in its file."""
    return f"{section}/{name}@{','.join(map(str, corner_of(box)))}"


def safetensors_header(tensors: Iterable[tuple[str, torch.dtype, Sequence[int]]], **metadata: str) -> bytes:
    """For tensors with these names, dtypes and shapes, whose bytes follow in that order."""
    entries: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, dtype, shape in tensors:
        if dtype not in DTYPE_NAMES:
            raise UserError(f"{name} can't be saved: a checkpoint holds no {dtype}.")
        offsets = [end, end := end + math.prod(shape) * dtype.itemsize]
        entries[name] = {"dtype": DTYPE_NAMES[dtype], "shape": list(shape), "data_offsets": offsets}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # Aligns the tensors.
    return len(text).to_bytes(8, "little") + text
