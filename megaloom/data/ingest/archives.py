"""Compressed input, a stream at a time.

The libraries' decoders judge each stream, but their file classes, also behind xopen and fsspec, silently drop data:
lzma's and bz2's end at padding or at a later stream that is damaged early on, and zstandard's at a cut.
gzip's is sound, but doesn't say where a stream ends, which --skip-bad must know.
"""

import bz2
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from megaloom.core.errors import UserError
from megaloom.data.text_encoding import printable

CHUNK = 2**16
_READ = 2048  # Small, since zlib and zstandard expand each read in one piece. Raw text's order rests on it.
_AGAIN = "Copy or download it again."
CUT_OFF = f"the archive is cut off here. {_AGAIN}"


class DamagedArchive(Exception):
    def __init__(self, cause: str, sound_bytes: int | None = None) -> None:
        super().__init__(cause)
        self.sound_bytes = sound_bytes
        """How much of the output is known to be right, if not all of it. A stream's checksum comes at its end."""


class _Codec(NamedTuple):
    decoder: Callable[[], Any]
    error: type[Exception]
    padding: int | None
    """Zero bytes may follow a stream in multiples of this."""


def decompressed(file: io.BufferedReader, *, check_first: bool = False) -> Iterator[bytes]:
    """A file's content. With `check_first`, nothing comes of a damaged stream, at the cost of reading twice."""
    if (codec := _codec_of(file)) is None:
        return iter(lambda: file.read1(CHUNK), b"")
    if not check_first:
        return _streams(file, codec)
    return _checked_streams(file, codec) if file.seekable() else _piped_streams(file, codec)


def is_packed(file: io.BufferedReader) -> bool:
    return _codec_of(file) is not None


def _codec_of(file: io.BufferedReader) -> _Codec | None:
    """It is told from the first bytes, as names often lie."""
    head = file.peek(10)
    if head.startswith(b"\x1f\x8b"):
        return _Codec(lambda: zlib.decompressobj(16 + zlib.MAX_WBITS), zlib.error, 1)
    if re.match(rb"BZh\d(1AY&SY|\x17rE8P\x90)", head):  # A block, or the end of an empty stream.
        return _Codec(bz2.BZ2Decompressor, OSError, 1)
    if head.startswith(b"\xfd7zXZ\0"):
        return _Codec(lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ), lzma.LZMAError, 4)
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):
        try:
            import zstandard
        except ImportError as error:
            raise UserError(f"{printable(file.name)} needs zstandard: pip install zstandard") from error
        decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)  # Admits `zstd --long`.
        return _Codec(decompressor.decompressobj, zstandard.ZstdError, None)
    return None


def _streams(file: io.BufferedReader, codec: _Codec) -> Iterator[bytes]:
    size, data = 0, file.read(_READ)
    while data:
        decoder, sound = codec.decoder(), size
        while not decoder.eof:
            if not (data := data or file.read(_READ)):
                raise DamagedArchive(CUT_OFF)
            try:
                for chunk in _expanded(decoder, data):
                    size += len(chunk)
                    yield chunk
            except codec.error as error:
                raise DamagedArchive(f"the archive is damaged ({error}). {_AGAIN}", sound) from None
            data = b""
        data, zeros = _after_zeros(decoder.unused_data, file)
        if zeros and (codec.padding is None or zeros % codec.padding):
            raise DamagedArchive(f"the archive is damaged ({zeros} zero bytes follow a stream). {_AGAIN}")


def _expanded(decoder: Any, data: bytes) -> Iterator[bytes]:
    if not hasattr(decoder, "needs_input"):
        yield decoder.decompress(data)
        return
    yield decoder.decompress(data, CHUNK)
    while not (decoder.eof or decoder.needs_input):
        yield decoder.decompress(b"", CHUNK)


def _after_zeros(data: bytes, file: io.BufferedReader) -> tuple[bytes, int]:
    zeros = 0
    while not (rest := data.lstrip(b"\0")) and (more := file.read(_READ)):
        zeros, data = zeros + len(data), more
    return rest, zeros + len(data) - len(rest)


def _checked_streams(file: io.BufferedReader, codec: _Codec) -> Iterator[bytes]:
    try:
        for _ in _streams(file, codec):
            pass
    except DamagedArchive as damage:
        if (left := damage.sound_bytes) is not None:
            file.seek(0)
            chunks = _streams(file, codec)
            while left > 0:  # No chunk spans two streams.
                yield (chunk := next(chunks))
                left -= len(chunk)
            raise
    file.seek(0)
    yield from _streams(file, codec)


def _piped_streams(file: io.BufferedReader, codec: _Codec) -> Iterator[bytes]:
    try:
        yield from _streams(file, codec)
    except DamagedArchive as damage:
        if damage.sound_bytes is None:
            raise
        raise UserError(
            f"{printable(file.name)}: {damage} What the pipe gave before may be wrong, so it can't be skipped."
        ) from None
