"""A safetensors file in an object store, of which a rank fetches only its ranges. The library reads only disks."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from megaloom.core import urls
from megaloom.core.checkpoint import boxes
from megaloom.core.checkpoint.boxes import Box
from megaloom.core.checkpoint.index import DTYPES
from megaloom.core.errors import UserError
from megaloom.core.files import reading
from megaloom.core.stores.path import StorePath

_LONGEST_HEADER = 10**8  # The library's limit.


@dataclass(frozen=True)
class TensorInStore:
    path: StorePath
    offset: int
    shape: tuple[int, ...]
    code: str

    def read(self, box: Box) -> Tensor:
        if (dtype := DTYPES.get(self.code)) is None:
            raise UserError(
                f"{self.path} has a tensor of the dtype {self.code}, which megaloom does not read."
            )
        box = boxes.completed(box, self.shape)
        if not boxes.volume(box):
            return torch.empty(boxes.shape_of(box), dtype=dtype, device="cpu")
        strides = boxes.strides_of(self.shape)
        first = boxes.position(boxes.corner_of(box), strides)
        count = boxes.position([side.stop - 1 for side in box], strides) + 1 - first
        staged = torch.empty(count * dtype.itemsize, dtype=torch.uint8, device="cpu")
        with reading(self.path):
            self.path.read_into(self.offset + first * dtype.itemsize, staged.numpy().data)
        return staged.view(dtype).as_strided(boxes.shape_of(box), strides).contiguous()


def tensors_in_store(path: StorePath) -> Iterator[tuple[str, TensorInStore]]:
    try:
        with reading(path):
            size = urls.size_of(path.url)
            start = 8 + int.from_bytes(urls.read_range(path.url, 0, min(8, size)), "little")
            if start > min(size, _LONGEST_HEADER):
                raise ValueError("it has no header")
            header = json.loads(urls.read_range(path.url, 8, start))
        entries = {key: entry for key, entry in header.items() if key != "__metadata__"}
        for key, entry in sorted(entries.items()):
            (begin, end), shape, code = entry["data_offsets"], tuple(entry["shape"]), entry["dtype"]
            is_sized = code not in DTYPES or end - begin == math.prod(shape) * DTYPES[code].itemsize
            if not (0 <= begin <= end <= size - start and is_sized):
                raise ValueError(f"{key!r} does not fit it")
            yield key, TensorInStore(path, start + begin, shape, code)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a whole safetensors file ({error}). Upload it again.") from None
