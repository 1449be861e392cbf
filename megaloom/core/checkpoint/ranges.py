"""Ranges of files in an object store, where a request costs as much time as a megabyte does."""

import functools

from megaloom.core.stores.path import StorePath

_BLOCK_BYTES = 2**16
_BLOCKS_KEPT = 128


class Ranges:
    """Small reads come from cached blocks, since pages, gains and step counts lie side by side."""

    def __init__(self) -> None:
        self._block = functools.lru_cache(_BLOCKS_KEPT)(_read_block)

    def __reduce__(self) -> tuple[type["Ranges"], tuple[()]]:
        return Ranges, ()

    def read_into(self, path: StorePath, size: int, offset: int, memory: memoryview) -> None:
        """`size` is the file's."""
        if len(memory) > _BLOCK_BYTES:
            return path.read_into(offset, memory)
        first, skipped = divmod(offset, _BLOCK_BYTES)
        numbers = range(first, -(-(offset + len(memory)) // _BLOCK_BYTES))
        memory[:] = b"".join(self._block(path, size, n) for n in numbers)[skipped : skipped + len(memory)]


def _read_block(path: StorePath, size: int, number: int) -> bytearray:
    block = bytearray(min(_BLOCK_BYTES, size - number * _BLOCK_BYTES))
    path.read_into(number * _BLOCK_BYTES, memoryview(block))
    return block
