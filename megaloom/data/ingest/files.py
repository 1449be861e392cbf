"""Finding raw input files, and reading one as text however it is compressed and encoded."""

import codecs
import glob
import io
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from megaloom.core.errors import UserError, either
from megaloom.data.ingest.archives import CHUNK, CUT_OFF, DamagedArchive, decompressed
from megaloom.data.text_encoding import detect_encoding, printable, reading_input

FORMAT_BY_SUFFIX = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".txt": "text",
    ".parquet": "parquet",
}
_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
# Containers that are not read, by their first bytes. Some would pass for text.
_FOREIGN = {
    "a tar archive": rb"(?s).{257}ustar(\0| {2}\0)",
    "a zip archive": rb"PK\x03\x04",
    "a 7z archive": rb"7z\xbc\xaf",
    "compressed with lz4, lzip, lzma or compress": rb"\x04\x22\x4d\x18|LZIP\x01|\x5d\0\0.{2}\xff{8}|\x1f\x9d",
    "compressed twice": rb"\x1f\x8b|BZh\d1AY&SY|\xfd7zXZ\0|\x28\xb5\x2f\xfd",
    "a packed Parquet file": rb"PAR1[\x15\x19]",
}

# Bytes that cannot be decoded become a lone surrogate, which no valid text has. Reading then goes on, and
# whoever meets the mark knows on which line it is.
_MARK_UNDECODABLE = "megaloom.mark"
codecs.register_error(_MARK_UNDECODABLE, lambda error: ("\udcff", error.end))


class BadInput(Exception):
    """A record, or the rest of a file, that cannot be used."""

    def __init__(self, cause: str, place: str | None = None) -> None:
        super().__init__(cause)
        self.cause, self.place = cause, place

    def in_file(self, path: str | Path) -> str:
        return f"{printable(path)}{f', {self.place}' if self.place else ''}: {self.cause}"


def format_suffix(name: str | Path) -> str:
    """The suffix that tells the format: .jsonl for a.JSONL.gz."""
    path = Path(name)
    return Path(path.stem if path.suffix.lower() in _COMPRESSED_SUFFIXES else path.name).suffix.lower()


def find_inputs(
    names: Iterable[str | Path],
    suffixes: Collection[str] = tuple(FORMAT_BY_SUFFIX),
    or_else: Collection[str] = (),
) -> tuple[list[Path], list[Path]]:
    """The files that files, folders and globs stand for, each once, and those passed over in folders.

    A folder supplies its files with `suffixes`. A name that gives none so supplies those with `or_else`.
    """
    found: dict[str, Path] = {}
    passed_over: list[Path] = []
    for name in map(os.path.expanduser, names):
        # A name such as "part[1].txt" is a file before it is a pattern.
        matches = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
        if not matches:
            raise UserError(f"No file or folder matches {printable(name)}.")
        files: list[Path] = []
        others: list[Path] = []
        for match in map(Path, matches):
            if not match.is_dir():
                files.append(match)
                continue
            for path in _walk(match, set()):
                (files if format_suffix(path) in suffixes else others).append(path)
        files = files or [path for path in others if format_suffix(path) in or_else]
        passed_over += others
        if not files:
            raise UserError(
                f"{printable(name)} holds no {either([*suffixes, *or_else])} file. "
                f"Name other files with a quoted glob, such as '{Path(printable(name), '**', '*.md')}'."
            )
        for path in files:
            found.setdefault(os.path.realpath(path), path)
    return list(found.values()), sorted({p for p in passed_over if os.path.realpath(p) not in found})


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Every file below a folder that is not hidden, in order of name."""
    if folder.resolve() in visited:  # Links can form a loop.
        return
    visited.add(folder.resolve())
    with reading_input(folder):
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    for path in paths:
        yield from _walk(path, visited) if path.is_dir() else [path]


class TextFile:
    """A file's text, with \\n for every kind of line end. A cut-off archive raises BadInput at the cut."""

    def __init__(self, file: io.BufferedReader, *, check_first: bool = False) -> None:
        is_packed, start = Path(str(file.name)).suffix.lower() in _COMPRESSED_SUFFIXES, file.peek(1)
        if is_packed and not start:
            raise BadInput(CUT_OFF, "line 1")  # Even an archive of nothing has a header.
        if re.match(rb"version https://git-lfs\S+\r?\noid ", start):
            raise BadInput("this is a pointer of Git LFS, not the file itself. Run `git lfs pull`.")
        if is_packed and re.match(rb"(?i)\s*<(!doctype|html|\?xml)", start):
            raise BadInput("this is a web page, not an archive. Download it again.")
        self._bytes = _Decompressed(decompressed(file, check_first=check_first))
        buffered = io.BufferedReader(self._bytes, CHUNK)
        head = buffered.peek(CHUNK)
        for kind, start in _FOREIGN.items():
            if re.match(start, head):
                raise BadInput(f"this is {kind}, which is not read. Unpack it first.")
        self.encoding = detect_encoding(head)
        self.head = head[:4096].decode(self.encoding, "replace").lstrip()
        self.line = 1
        """The line that the next character is on."""
        self._text = io.TextIOWrapper(buffered, self.encoding, _MARK_UNDECODABLE)

    def read(self, count: int = CHUNK) -> str:
        text = self._text.read(count)
        if not text:
            self._require_proper_end()
        self.line += text.count("\n")
        return text

    def lines(self, limit: int) -> Iterator[tuple[int, str]]:
        """Numbered lines without their ends. Of one over `limit`, only enough is kept to show that it is."""
        while line := self._text.readline(limit + 2):
            if not line.endswith("\n") and len(line) < limit + 2:
                self._require_proper_end()
            # Files joined with cat keep their byte order marks.
            yield self.line, line.removesuffix("\n").removeprefix("\ufeff")
            while line and not line.endswith("\n"):
                line = self._text.readline(CHUNK)
            self.line += 1
        self._require_proper_end()

    def _require_proper_end(self) -> None:
        if self._bytes.damage:
            raise BadInput(self._bytes.damage, f"line {self.line}")


class _Decompressed(io.RawIOBase):
    """Damage reads as the end of the file and is noted, so that buffers keep what came before it."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._pending = memoryview(b"")
        self.damage: str | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # The buffer is filled whole, so that the format is told from the same bytes however they arrive.
        filled = 0
        try:
            while filled < len(buffer):
                self._pending = self._pending or memoryview(next(self._chunks, b""))
                if not (count := min(len(buffer) - filled, len(self._pending))):
                    break
                buffer[filled : filled + count], self._pending = self._pending[:count], self._pending[count:]
                filled += count
        except DamagedArchive as damage:
            self.damage = str(damage)
        return filled
