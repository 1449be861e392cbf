"""A file's records, from any byte on.

Each record has a span of its file's stored bytes, so that a range of bytes stands for the same documents whoever
reads it. A plain line's span is where it lies. Packed records are spread evenly over the bytes that hold them.
The spans decide the samples, so changing them breaks the resume of existing runs.
"""

import io
import json
import math
import sys
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from megaloom.core.errors import UserError
from megaloom.data.ingest import archives, formats, parquet
from megaloom.data.ingest.files import FORMAT_BY_SUFFIX, BadInput, format_suffix
from megaloom.data.ingest.formats import ReadOptions
from megaloom.data.ingest.stored import InputFile

_BUFFER = 2**17
_PACKED_STEP = 2**15  # Stored bytes of an archive, over which its lines are spread.
_BATCH_BYTES = 2**22  # Of a row group's text, decoded at a time.
_LENGTH_BYTES = 4  # What Parquet stores before each text.
_WAY_OUT = "Save it as JSON lines in UTF-8 or as Parquet, or tokenise it with `megaloom data preprocess`."


class Record(NamedTuple):
    start: float
    stop: float
    content: Any
    """Not yet decoded, since most records that are passed over need never be."""
    number: int | None
    """Of its line or row, if that is known."""


class Records(ABC):
    def __init__(self, stored: InputFile, file: io.BufferedReader, options: ReadOptions) -> None:
        self.stored, self._file, self._options = stored, file, options

    @abstractmethod
    def block_at(self, offset: float) -> tuple[float, float]:
        """The bytes around `offset` that can only be read from their start."""

    @abstractmethod
    def _read_from(self, offset: float) -> Iterator[Record]:
        """It may begin earlier."""

    @abstractmethod
    def _decode(self, record: Record) -> str | BadInput: ...

    @abstractmethod
    def _place(self, record: Record) -> str: ...

    def after(self, offset: float) -> Iterator[Record]:
        """Those that end after `offset`, in order."""
        try:
            yield from (record for record in self._read_from(offset) if record.stop > offset)
        except BadInput as problem:
            raise UserError(problem.in_file(self.stored.name)) from None

    def text_of(self, record: Record) -> str:
        if isinstance(text := self._decode(record), BadInput):
            report(BadInput(text.cause, self._place(record)), self.stored.name, self._options)
            return ""
        return text


def report(problem: BadInput, name: str, options: ReadOptions) -> None:
    """For a bad record."""
    if not options.skip_bad:
        raise UserError(f"{problem.in_file(name)} (data.skip_bad=true would leave out this record.)")
    print(f"warning: {problem.in_file(name)} (Left out this record.)", file=sys.stderr, flush=True)


def is_table(stored: InputFile, file: io.BufferedReader) -> bool:
    """By its name too, so that a damaged one is not taken for JSON."""
    return parquet.is_parquet(file) or FORMAT_BY_SUFFIX.get(format_suffix(stored.name)) == "parquet"


def open_records(stored: InputFile, options: ReadOptions) -> Records:
    file = stored.open_ranges(_BUFFER)
    try:
        if is_table(stored, file):
            return _Rows(stored, file, options)
        is_packed = archives.is_packed(file)
        text = formats.open_text(file, ReadOptions())
        if text.encoding != "utf-8-sig":
            raise BadInput(
                f"a large source can't be read at an offset in {text.encoding.upper()}. {_WAY_OUT}"
            )
        if formats.spans_lines(text) or "}\r{" in text.head:
            raise BadInput(f"a large source needs one record on each line, and \\n after it. {_WAY_OUT}")
        return (_PackedLines if is_packed else _Lines)(stored, file, options)
    except BadInput as problem:
        raise UserError(problem.in_file(stored.name)) from None


class _Lines(Records):
    def block_at(self, offset: float) -> tuple[float, float]:
        return offset, offset

    def _read_from(self, offset: float) -> Iterator[Record]:
        start = self._file.seek(self._line_start(int(offset)))
        for line in self._file:
            yield Record(start, start + len(line), line, None)
            start += len(line)

    def _line_start(self, offset: int) -> int:
        size = _BUFFER // 8
        while offset > 0:
            start = self._file.seek(max(offset - size, 0))
            if (end := self._file.read(offset - start).rfind(b"\n")) >= 0:
                return start + end + 1
            offset, size = start, 2 * size
        return 0

    def _decode(self, record: Record) -> str | BadInput:
        try:
            if not (line := record.content.decode().removeprefix("\ufeff")) or line.isspace():
                return ""
            return formats.text_of(json.loads(line), "", self._options)
        except UnicodeDecodeError:
            return BadInput("not valid UTF-8. Save the file as UTF-8.")
        except (ValueError, RecursionError) as error:
            return formats.broken_json(error, 0)

    def _place(self, record: Record) -> str:
        if record.number is not None:
            return f"line {record.number}"
        if self._options.skip_bad:  # Counting lines reads all before it, which is too slow to do often.
            return f"the line at byte {record.start}"
        file, line, left = self.stored.open_ranges(2**22), 1, int(record.start)
        while chunk := file.read(min(left, 2**22)):
            line, left = line + chunk.count(b"\n"), left - len(chunk)
        return f"line {line}"


class _PackedLines(_Lines):
    def block_at(self, offset: float) -> tuple[float, float]:
        return 0, self.stored.size

    def _read_from(self, offset: float) -> Iterator[Record]:
        begun: list[bytes] = []  # The line that the last step ended in.
        start, number = 0.0, 1
        try:
            for first, last, content in self._steps():
                done, scale = 0, (last - first) / len(content)
                if last <= offset and (done := content.rfind(b"\n") + 1):
                    begun, start, number = [], first + done * scale, number + content.count(b"\n")
                while end := content.find(b"\n", done) + 1:
                    stop = first + end * scale
                    yield Record(start, stop, b"".join([*begun, content[done:end]]), number)
                    begun, start, number, done = [], stop, number + 1, end
                begun.append(content[done:])
        except archives.DamagedArchive as damage:
            raise BadInput(str(damage), f"line {number}") from None
        if any(begun):
            yield Record(start, self.stored.size, b"".join(begun), number)

    def _steps(self) -> Iterator[tuple[int, int, bytes]]:
        """Ranges of stored bytes, each with all that the decoder gave for it."""
        first = last = self._file.seek(0)
        chunks: list[bytes] = []
        for chunk in filter(None, archives.decompressed(self._file)):
            if (now := self._file.tell()) > last >= first + _PACKED_STEP:
                yield first, last, b"".join(chunks)
                first, chunks = last, []
            chunks.append(chunk)
            last = now
        if chunks:
            yield first, last, b"".join(chunks)


class _Rows(Records):
    def __init__(self, stored: InputFile, file: io.BufferedReader, options: ReadOptions) -> None:
        super().__init__(stored, file, options)
        self._table = parquet.open_table(file)
        with parquet.naming_damage(lambda: 0):
            self._columns = formats.text_column(self._table.schema_arrow, options)
            metadata = self._table.metadata
            column = next(
                i for i in range(metadata.num_columns) if metadata.schema.column(i).path == options.key
            )
            groups = [*map(metadata.row_group, range(metadata.num_row_groups))]
        self._sizes = [max(group.column(column).total_uncompressed_size, 1) for group in groups]
        self._first_rows = [*accumulate((group.num_rows for group in groups), initial=0)]
        total = sum(self._sizes) or 1
        self._bounds = [size * stored.size / total for size in accumulate(self._sizes, initial=0)]

    def block_at(self, offset: float) -> tuple[float, float]:
        group = bisect_right(self._bounds, offset)
        return self._bounds[group - 1], self._bounds[min(group, len(self._sizes))]

    def _read_from(self, offset: float) -> Iterator[Record]:
        for group in range(bisect_right(self._bounds, offset) - 1, len(self._sizes)):
            yield from self._read_group(group, offset)

    def _read_group(self, group: int, offset: float) -> Iterator[Record]:
        (first, after), (start, end) = self._first_rows[group : group + 2], self._bounds[group : group + 2]
        row, seen, size = first, 0, self._sizes[group]
        batch_size = max(math.ceil((after - first) / math.ceil(size / _BATCH_BYTES)), 1)
        with parquet.naming_damage(lambda: row):
            for batch in self._table.iter_batches(batch_size, [group], self._columns, use_threads=False):
                cells = batch.column(0).cast("large_binary")
                ends = np.frombuffer(cells.buffers()[1], np.int64, len(cells) + 1, 8 * cells.offset)
                ends = ends - ends[0] + _LENGTH_BYTES * np.arange(len(ends))
                seen, row = seen + int(ends[-1]), row + len(cells)
                # The footer says how much follows, unless a dictionary has made the column much smaller.
                by_rows = seen / (row - first) * (after - row)
                rest = size - seen if 0 < by_rows < 4 * (size - seen) else by_rows
                bounds = (start + (end - start) * ends / (ends[-1] + rest)).tolist()
                bounds[-1] = bounds[-1] if rest else end  # Or rounding could reach into the next group.
                for i in range(max(bisect_right(bounds, offset) - 1, 0), len(cells)):
                    yield Record(bounds[i], bounds[i + 1], cells[i], row - len(cells) + i + 1)
                start = bounds[-1]
            parquet.require_rows(row - first, after - first)

    def _decode(self, record: Record) -> str | BadInput:
        return formats.decoded_cell(record.content.as_py() or b"", "", self._options)

    def _place(self, record: Record) -> str:
        return f"row {record.number}"
