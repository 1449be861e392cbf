"""The index of a checkpoint: which tensors it holds, where their pieces lie, and their checksums.

Every later release must read what this writes. docs/checkpoints.md is the specification.
"""

import json
import math
from typing import Any, Self

import torch
from pydantic import NonNegativeInt, PositiveInt, ValidationError, model_validator

from megaloom.core.checkpoint.boxes import Box, intersect, whole
from megaloom.core.checkpoint.contents import Contents, Node, Page, checksum
from megaloom.core.checkpoint.pages import write_pages
from megaloom.core.errors import UserError
from megaloom.core.files import DamagedCheckpoint, inside, reading, write_durably
from megaloom.core.stores.path import Place

FORMAT, VERSION = "megaloom-checkpoint", 2
INDEX, INDEX_CHECKSUM, _PAGES = "index.json", "index.crc32", "index.pages"
BLOCK_BYTES = 2**20

WEIGHTS, BUFFERS, LOSS_SCALE = "weights", "buffers", "loss_scale"
# Each key of the optimizer's state has a section, such as `optimizer/exp_avg`. Its prefix tells its kind.
PER_ELEMENT, SCALARS, NUMBERS = "optimizer", "optimizer_scalars", "optimizer_numbers"

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
"""By safetensors' names for them."""


class Index(Contents):
    step: NonNegativeInt
    layout: dict[str, int]
    optimizer: str | None
    """The name of its class, for comparison only."""
    config: dict[str, Any]
    extras: dict[str, Any]
    block_bytes: PositiveInt

    @model_validator(mode="after")
    def _check_entries(self) -> Self:
        for section, entries in self.tensors.items():
            for name, entry in entries.items():
                self.check(entry.pieces, whole(entry.shape), math.prod(entry.shape), section, name)
        return self

    def check(self, nodes: list[Node], box: Box, elements: int, section: str, name: str) -> None:
        """Raise a ValueError unless `nodes` make up so many elements within `box`."""
        dtype = DTYPES.get(self.tensors[section][name].dtype)
        if dtype is None or not all(self._fits(node, box, dtype) for node in nodes):
            raise ValueError(f"a piece of {section}/{name} does not fit its tensor or its file")
        if sum(node.elements for node in nodes) != elements:
            raise ValueError(f"the pieces of {section}/{name} leave a gap or overlap")

    def _fits(self, node: Node, box: Box, dtype: torch.dtype) -> bool:
        size = node.size if isinstance(node, Page) else node.elements * dtype.itemsize
        return (
            len(node.corner) == len(node.shape) == len(box)
            and intersect(node.box, box) == node.box
            and node.file in self.files
            and node.offset + size <= self.files[node.file].size
            and (isinstance(node, Page) or len(node.crc32) == -(-size // self.block_bytes))
        )


def block_checksums(memory: memoryview) -> list[str]:
    return [checksum(memory[start : start + BLOCK_BYTES]) for start in range(0, len(memory), BLOCK_BYTES)]


def write_index(folder: Place, index: Index) -> None:
    index = index.model_copy(update=dict(write_pages(index, folder / _PAGES)))
    header = {"format": FORMAT, "version": VERSION, "step": index.step}
    text = json.dumps(header | index.model_dump()).encode()
    write_durably(folder / INDEX_CHECKSUM, f"{checksum(text)}\n".encode())
    write_durably(folder / INDEX, text)  # Last, since in an object store this is the commit.


def read_index(folder: Place) -> Index:
    path = folder / INDEX
    with reading(path):
        text = inside(folder, INDEX).read_bytes()
    with reading(folder / INDEX_CHECKSUM):
        if inside(folder, INDEX_CHECKSUM).read_bytes().strip() != checksum(text).encode():
            raise DamagedCheckpoint(f"{path} does not match the checksum in {INDEX_CHECKSUM}.")
    try:
        fields = json.loads(text)
    except ValueError:
        raise DamagedCheckpoint(f"{path} is not JSON.") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise DamagedCheckpoint(f"{path} is not the index of a megaloom checkpoint.")
    if fields.get("version") not in range(1, VERSION + 1):
        # This is no damage, so it must not send a run back to an older checkpoint.
        raise UserError(
            f"{folder} has format version {fields.get('version')}, and this megaloom reads up to "
            f"{VERSION}. Upgrade megaloom."
        )
    try:
        return Index.model_validate(fields)
    except ValidationError as invalid:
        raise DamagedCheckpoint(f"{path} is not valid: {first_problem(invalid)}.") from None


def first_problem(invalid: ValidationError) -> str:
    error = invalid.errors()[0]
    return " ".join([*map(str, error["loc"]), error["msg"].removeprefix("Value error, ")])
