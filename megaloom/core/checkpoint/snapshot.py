"""A copy of one rank's share in host memory, and the safetensors file that it becomes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megaloom.core.checkpoint.background import in_background
from megaloom.core.checkpoint.boxes import Box, corner_of, whole
from megaloom.core.checkpoint.contents import Contents, Entry, File, Piece, checksum
from megaloom.core.checkpoint.header import DTYPE_NAMES, piece_key, safetensors_header
from megaloom.core.checkpoint.index import block_checksums
from megaloom.core.checkpoint.reader import as_bytes
from megaloom.core.device.streams import StreamMarker
from megaloom.core.files import write_durably
from megaloom.core.stores.path import Place


class Item(NamedTuple):
    """A box of a logical tensor, to be saved by this rank."""

    section: str
    name: str
    logical_shape: tuple[int, ...]
    box: Box
    values: Tensor

    @classmethod
    def of_whole(cls, section: str, name: str, tensor: Tensor) -> "Item":
        return cls(section, name, tuple(tensor.shape), whole(tensor.shape), tensor.detach())

    @property
    def key(self) -> str:
        return piece_key(self.section, self.name, self.box)


class Snapshot:
    """Keeps its memory from one save to the next, since mapping and pinning cost more than the copy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._items: list[Item] = []

    def take(self, items: Sequence[Item]) -> None:
        """On CUDA the copies only join the stream, ahead of the next update, and the host goes on."""
        spare = {(item.key, item.values.shape, item.values.dtype): item.values for item in self._items}
        self._items = []
        for item in items:
            values = item.values
            copy = spare.pop((item.key, values.shape, values.dtype), None)
            if copy is None:
                copy = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=values.is_cuda)
            self._items.append(item._replace(values=copy.copy_(values, non_blocking=True)))
        self._copied = StreamMarker(self._device)
        self._copied.record()

    def write(self, path: Place) -> Contents:
        self._copied.wait()
        # With the widest dtypes first, every tensor is aligned.
        items = sorted(self._items, key=lambda item: -item.values.itemsize)
        header = safetensors_header((item.key, item.values.dtype, item.values.shape) for item in items)
        data = [as_bytes(item.values).numpy().data for item in items]
        # The library's writer would copy the tensors once more. Checksums are ready before the disk is.
        checksums = in_background(lambda: [block_checksums(memory) for memory in data])
        write_durably(path, header, *data)

        contents, offset = Contents(), len(header)
        for item, crc32 in zip(items, checksums.result(), strict=True):
            shape, dtype = tuple(item.values.shape), DTYPE_NAMES[item.values.dtype]
            piece = Piece(corner=corner_of(item.box), shape=shape, file=path.name, offset=offset, crc32=crc32)
            entry = Entry(shape=item.logical_shape, dtype=dtype, pieces=[piece])
            contents.add(item.section, item.name, entry)
            offset += item.values.nbytes
        contents.files[path.name] = File(size=offset, head=len(header), crc32=checksum(header))
        return contents
