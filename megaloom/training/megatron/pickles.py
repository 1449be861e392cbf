"""Reads pickles and `torch.save` archives as plain data. Nothing that they name is imported or called."""

import functools
import io
import pickle
import struct
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from megaloom.core.checkpoint import boxes
from megaloom.core.checkpoint.boxes import Box
from megaloom.core.errors import UserError
from megaloom.core.files import DamagedCheckpoint, reading
from megaloom.data.text_encoding import printable

_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
# A zip entry's, which ends with the lengths of two fields that follow it.
_LOCAL_HEADER = struct.Struct("<26xHH")
_BLOCK_BYTES = 2**22


@contextmanager
def understanding(path: Path) -> Iterator[None]:
    """For code that takes a file's contents to be as Megatron writes them."""
    try:
        with reading(path):
            yield
    except UserError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        cause = printable(f"{type(error).__name__}: {error}"[:200])
        raise DamagedCheckpoint(f"{path} is damaged, or is not as Megatron writes it ({cause}).") from None


class Inert:
    """Stands for an object of any class, and for the result of any call."""

    state: Any = None

    def __init__(self, *arguments: object, **options: object) -> None: ...

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None: ...

    def extend(self, items: object) -> None: ...


def load_pickle(file: IO[bytes], archive: "Archive | None" = None) -> Any:
    return _Unpickler(file, archive).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], archive: "Archive | None") -> None:
        super().__init__(file)
        self._archive = archive

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it gets, so nothing here outlives the file.
        if module == "torch" and isinstance(dtype := _STORAGES.get(name, vars(torch).get(name)), torch.dtype):
            return dtype
        return {
            "collections.OrderedDict": OrderedDict,
            "torch.Size": tuple,
            "torch._utils._rebuild_tensor_v2": lambda storage, *view: ArchivedTensor(*storage, *view[:3]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._tensor._rebuild_from_type_v2": lambda build, _, arguments, __: build(*arguments),
        }.get(f"{module}.{name}") or type("Inert", (Inert,), {})

    def persistent_load(self, pid: Any) -> Any:
        return self._archive, pid[2], pid[1]


class _Entry(NamedTuple):
    header: int
    size: int
    crc32: int


@dataclass(frozen=True)
class Archive:
    """What `torch.save` wrote: a file, or a run of its bytes."""

    path: Path
    start: int = 0
    length: int | None = None

    def load(self) -> Any:
        """Tensors come as `ArchivedTensor`s."""
        with understanding(self.path):
            return load_pickle(io.BytesIO(b"".join(self._blocks("data.pkl"))), self)

    def verify(self) -> None:
        with understanding(self.path):
            for name in self._entries:
                for _ in self._blocks(name):
                    pass

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Bytes of an entry."""
        with understanding(self.path), self._at(name, start) as file:
            if not 0 <= start <= stop <= self._entries[name].size:
                raise DamagedCheckpoint(f"{self.path} has a tensor that reaches beyond its data.")
            out = torch.empty(stop - start, dtype=torch.uint8, device="cpu")
            if file.readinto(out.numpy().data) < len(out):
                raise DamagedCheckpoint(f"{self.path} ends too early.")
            return out

    @functools.cached_property
    def _entries(self) -> dict[str, _Entry]:
        with _Window(self) as window, zipfile.ZipFile(window) as archive:
            listed = archive.infolist()
        if any(each.compress_type != zipfile.ZIP_STORED for each in listed):
            raise DamagedCheckpoint(f"{self.path} is compressed, which torch.save never does.")
        return {e.filename.partition("/")[2]: _Entry(e.header_offset, e.file_size, e.CRC) for e in listed}

    @contextmanager
    def _at(self, name: str, offset: int) -> Iterator[io.BufferedReader]:
        with self.path.open("rb") as file:
            file.seek(self.start + self._entries[name].header)
            file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))) + offset, io.SEEK_CUR)
            yield file

    def _blocks(self, name: str) -> Iterator[bytes]:
        entry, crc32 = self._entries[name], 0
        with self._at(name, 0) as file:
            for done in range(0, entry.size, _BLOCK_BYTES):
                crc32 = zlib.crc32(block := file.read(min(_BLOCK_BYTES, entry.size - done)), crc32)
                yield block
        if entry.crc32 not in (crc32, 0):  # torch can be told to write none.
            raise DamagedCheckpoint(
                f"{self.path} fails its checksum after byte {self.start + entry.header:,}."
            )


class _Window(io.FileIO):
    """A file that begins and ends with an archive, since zipfile finds its way from the end."""

    def __init__(self, archive: Archive) -> None:
        super().__init__(archive.path)
        self._start = archive.start
        self._stop = archive.path.stat().st_size if archive.length is None else archive.start + archive.length

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: self._start, io.SEEK_CUR: super().tell(), io.SEEK_END: self._stop}[whence]
        return super().seek(max(origin + offset, self._start)) - self._start

    def tell(self) -> int:
        return super().tell() - self._start

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._stop - super().tell(), 0)
        return super().read(left if size is None or size < 0 else min(size, left))


class ArchivedTensor(NamedTuple):
    archive: Archive
    storage: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read(self, box: Box) -> Tensor:
        first = self.offset + boxes.position(boxes.corner_of(box), self.strides)
        end = self.offset + boxes.position([side.stop - 1 for side in box], self.strides) + 1
        size = self.dtype.itemsize
        flat = self.archive.read(f"data/{self.storage}", first * size, end * size).view(self.dtype)
        return flat.as_strided(boxes.shape_of(box), self.strides)
