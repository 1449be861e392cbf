"""Writes a checkpoint with no model and no ranks, and with one piece of a tensor in memory at a time."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megaloom.core.checkpoint import boxes
from megaloom.core.checkpoint.boxes import Box
from megaloom.core.checkpoint.contents import Contents, Entry, File, Piece, checksum
from megaloom.core.checkpoint.extras import pack
from megaloom.core.checkpoint.header import DTYPE_NAMES, piece_key, safetensors_header
from megaloom.core.checkpoint.index import BLOCK_BYTES, Index, block_checksums, write_index
from megaloom.core.checkpoint.reader import as_bytes
from megaloom.core.checkpoint.source import TensorSource
from megaloom.core.files import inside

_ELEMENTS_IN_A_PIECE = 2**22
_FILE_BYTES = 2**32  # An object store limits the parts of one upload.


class _Part(NamedTuple):
    section: str
    name: str
    box: Box
    dtype: torch.dtype


def write_checkpoint(
    folder: Path,
    sections: Mapping[str, TensorSource],
    *,
    step: int,
    config: dict[str, Any],
    extras: Mapping[str, Any],
    attachments: Mapping[str, bytes],
) -> int:
    """Fill an empty folder, the index last, and return the files' size. The caller syncs and commits it."""
    contents = Contents()
    for number, parts in enumerate(_by_file(sections)):
        _write_file(folder / f"rank_{number:05d}.safetensors", parts, sections, contents)
    packed, extras_files = pack(extras)
    for name, content in {**attachments, **extras_files}.items():
        path = inside(folder, name)
        assert isinstance(path, Path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        contents.files[name] = File(size=len(content), head=len(content), crc32=checksum(content))
    notes = {"step": step, "config": config, "extras": packed, "layout": {}, "optimizer": None}
    write_index(folder, Index.model_validate(dict(contents) | notes | {"block_bytes": BLOCK_BYTES}))
    return sum(file.size for file in contents.files.values())


def _by_file(sections: Mapping[str, TensorSource]) -> Iterator[list[_Part]]:
    parts: list[_Part] = []
    size = 0
    for section, source in sections.items():
        for name, shape in source.shapes.items():
            dtype = source.read(name, boxes.whole([min(side, 1) for side in shape])).dtype
            whole = boxes.whole(shape)
            # A tensor without elements still needs its entry.
            for box in list(boxes.cut_to_size(whole, _ELEMENTS_IN_A_PIECE)) or [whole]:
                if size >= _FILE_BYTES:
                    yield parts
                    parts, size = [], 0
                parts.append(_Part(section, name, box, dtype))
                size += boxes.volume(box) * dtype.itemsize
    yield parts


def _write_file(
    path: Path, parts: list[_Part], sections: Mapping[str, TensorSource], contents: Contents
) -> None:
    parts = sorted(parts, key=lambda part: -part.dtype.itemsize)  # Then every tensor is aligned.
    header = safetensors_header(
        (piece_key(section, name, box), dtype, boxes.shape_of(box)) for section, name, box, dtype in parts
    )
    with path.open("wb") as file:
        file.write(header)
        for section, name, box, dtype in parts:
            values = sections[section].read(name, box)
            assert (values.shape, values.dtype) == (boxes.shape_of(box), dtype)
            memory = as_bytes(values.contiguous()).numpy().data
            crc32 = block_checksums(memory)
            corner, shape = boxes.corner_of(box), boxes.shape_of(box)
            piece = Piece(corner=corner, shape=shape, file=path.name, offset=file.tell(), crc32=crc32)
            entry = Entry(shape=sections[section].shapes[name], dtype=DTYPE_NAMES[dtype], pieces=[piece])
            contents.add(section, name, entry)
            file.write(memory)
        contents.files[path.name] = File(size=file.tell(), head=len(header), crc32=checksum(header))
