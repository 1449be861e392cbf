"""Reads boxes of a checkpoint's tensors, and checks every byte that it reads."""

import errno
import functools
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from megaloom.core.checkpoint import boxes
from megaloom.core.checkpoint.boxes import Box
from megaloom.core.checkpoint.contents import Node, Page, Piece, checksum
from megaloom.core.checkpoint.extras import TENSORS_FILE, unpack
from megaloom.core.checkpoint.index import DTYPES, WEIGHTS, first_problem, read_index
from megaloom.core.checkpoint.pages import NODES
from megaloom.core.checkpoint.ranges import Ranges
from megaloom.core.files import DamagedCheckpoint, inside, reading
from megaloom.core.stores.path import Place, StorePath

TOKENIZER = "tokenizer"
_ELEMENTS_IN_A_CHECK = 2**24


class Checkpoint:
    """One checkpoint's folder. It holds only data: nothing in it is unpickled or imported."""

    def __init__(self, path: Place) -> None:
        self.path, self.index = path, read_index(path)
        self.step: int = self.index.step
        self.config: dict[str, Any] = self.index.config
        self.weights = StoredTensors(self, WEIGHTS)
        """In the precision of the masters."""
        self._paths: dict[str, Place] = {}
        self._checked: set[str] = set()
        self._ranges = Ranges()

    @functools.cached_property
    def extras(self) -> dict[str, Any]:
        if TENSORS_FILE not in self.index.files:
            return self.index.extras
        with reading(path := self._file(TENSORS_FILE)):
            return unpack(self.index.extras, path.read_bytes())

    @property
    def tokenizer_folder(self) -> Place | None:
        folder = self.path / TOKENIZER
        if not any(name.startswith(f"{TOKENIZER}/") for name in self.index.files):
            return None
        with reading(folder):
            for path in folder.iterdir():  # A tokenizer's loader also looks at files that the index omits.
                inside(self.path, f"{TOKENIZER}/{path.name}")
        return folder

    def section(self, name: str) -> "StoredTensors":
        return StoredTensors(self, name)

    def check_files(self, share: slice = slice(None)) -> None:
        """Check the files' sizes, and all their bytes but those of tensors. Ranks can each take a `share`."""
        for name in list(self.index.files)[share]:
            if isinstance(self.path, StorePath) and self.index.files[name].head < self.index.files[name].size:
                self._sized(name)  # A header costs a request, so it waits until its file is read.
            else:
                self._file(name)

    def check_tensors(self, section: str, share: slice = slice(None)) -> None:
        entries = self.index.tensors.get(section, {})
        slabs = [
            (name, slab)
            for name, entry in entries.items()
            for slab in boxes.cut_to_size(boxes.whole(entry.shape), _ELEMENTS_IN_A_CHECK)
        ]
        for name, slab in slabs[share]:
            for piece in self.pieces_in(section, name, slab):
                if piece.corner[:1] >= boxes.corner_of(slab)[:1]:  # Or it began in an earlier slab.
                    size = piece.elements * DTYPES[entries[name].dtype].itemsize
                    self.read_bytes(piece, 0, torch.empty(size, dtype=torch.uint8, device="cpu"))

    def pieces_in(self, section: str, name: str, box: Box) -> Iterator[Piece]:
        """Those of a tensor that overlap `box`."""
        nodes = self.index.tensors[section][name].pieces[::-1]
        while nodes:
            if boxes.volume(boxes.intersect(box, (node := nodes.pop()).box)):
                if isinstance(node, Page):
                    nodes += reversed(self._read_page(node, section, name))
                else:
                    yield node

    def read_bytes(self, piece: Piece, start: int, out: Tensor) -> None:
        """Fill `out` with whole blocks of a piece, from its byte `start` on."""
        path, size, place = self._file(piece.file), self.index.block_bytes, piece.offset + start
        for number, block in enumerate(self._fill(piece.file, place, out.numpy().data)):
            if checksum(block) != piece.crc32[start // size + number]:
                at = place + number * size
                raise DamagedCheckpoint(f"{path} fails its checksum in the block at byte {at:,}.")

    def _fill(self, name: str, offset: int, memory: memoryview) -> Iterator[memoryview]:
        """Gives each block of `memory` once it has been read."""
        path, size = self._sized(name), self.index.block_bytes
        blocks = (memory[done : done + size] for done in range(0, len(memory), size))
        with reading(path):
            if isinstance(path, StorePath):
                self._ranges.read_into(path, self.index.files[name].size, offset, memory)
                yield from blocks
                return
            with path.open("rb") as file:
                file.seek(offset)
                # A block at a time, so that it is still in the processor's cache for its checksum.
                yield from (block[: file.readinto(block)] for block in blocks)

    def _read(self, name: str, offset: int, size: int) -> bytes:
        return b"".join(self._fill(name, offset, memoryview(bytearray(size))))

    def _read_page(self, page: Page, section: str, name: str) -> list[Node]:
        path, line = self._file(page.file), self._read(page.file, page.offset, page.size)
        if checksum(line) != page.crc32:
            raise DamagedCheckpoint(f"{path} fails its checksum in the page at byte {page.offset:,}.")
        try:
            nodes = NODES.validate_json(line)
            self.index.check(nodes, page.box, page.elements, section, name)
            if any(node.elements == page.elements for node in nodes):
                raise ValueError("a page must divide its elements")  # Or it could list itself.
        except ValueError as invalid:
            problem = first_problem(invalid) if isinstance(invalid, ValidationError) else invalid
            raise DamagedCheckpoint(f"{path} is not valid: {problem}.") from None
        return nodes

    def _file(self, name: str) -> Place:
        path, expected = self._sized(name), self.index.files[name]
        if name not in self._checked:
            if checksum(self._read(name, 0, min(expected.head, expected.size))) != expected.crc32:
                raise DamagedCheckpoint(f"{path} fails its checksum.")
            self._checked.add(name)
        return path

    def _sized(self, name: str) -> Place:
        """The path of a file that has the size which was written."""
        if name not in self._paths:
            with reading(self.path / name):
                path = inside(self.path, name)
                size = self._listing.get(name) if isinstance(path, StorePath) else path.stat().st_size
                if size is None:
                    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
            if size != (expected := self.index.files[name].size):
                raise DamagedCheckpoint(f"{path} has {size:,} bytes, but {expected:,} were written.")
            self._paths[name] = path
        return self._paths[name]

    @functools.cached_property
    def _listing(self) -> dict[str, int]:
        assert isinstance(self.path, StorePath)
        return self.path.sizes()


class StoredTensors:
    """One section of a checkpoint, as a `TensorSource`."""

    def __init__(self, checkpoint: Checkpoint, section: str) -> None:
        self._checkpoint, self._section = checkpoint, section
        self._entries = checkpoint.index.tensors.get(section, {})
        self.shapes: Mapping[str, tuple[int, ...]] = {name: e.shape for name, e in self._entries.items()}

    def dtype(self, name: str) -> torch.dtype:
        return DTYPES[self._entries[name].dtype]

    def read(self, name: str, box: Box = ()) -> Tensor:
        """Dimensions that `box` leaves out or leaves open are read whole."""
        box = boxes.completed(box, self.shapes[name])
        out = torch.empty(boxes.shape_of(box), dtype=self.dtype(name), device="cpu")
        self.read_into(name, box, out)
        return out

    def read_into(self, name: str, box: Box, out: Tensor) -> None:
        """`out` has the shape of `box`, and any dtype, strides and device."""
        found = 0
        for piece in self._checkpoint.pieces_in(self._section, name, box):
            common = boxes.intersect(box, piece.box)
            wanted = boxes.relative(common, piece.box)
            self._read_part(piece, self.dtype(name), wanted, out[boxes.relative(common, box)])
            found += boxes.volume(common)
        if found != out.numel():
            raise DamagedCheckpoint(
                f"The pieces of {name} in {self._checkpoint.path} leave a gap or overlap."
            )

    def _read_part(self, piece: Piece, dtype: torch.dtype, wanted: Box, out: Tensor) -> None:
        if out.shape == piece.shape and out.dtype == dtype and out.is_cpu and out.is_contiguous():
            self._checkpoint.read_bytes(piece, 0, as_bytes(out))
            return
        strides, block = boxes.strides_of(piece.shape), self._checkpoint.index.block_bytes
        first = boxes.position(boxes.corner_of(wanted), strides) * dtype.itemsize
        end = (boxes.position([side.stop - 1 for side in wanted], strides) + 1) * dtype.itemsize
        start = first // block * block
        stop = min(-(-end // block) * block, math.prod(piece.shape) * dtype.itemsize)
        staged = torch.empty(stop - start, dtype=torch.uint8, device="cpu")
        self._checkpoint.read_bytes(piece, start, staged)
        out.copy_(staged[first - start : end - start].view(dtype).as_strided(out.shape, strides))


def as_bytes(contiguous: Tensor) -> Tensor:
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)
