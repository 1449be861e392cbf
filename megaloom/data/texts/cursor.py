"""The documents between two places in a source's files."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megaloom.data.ingest.formats import ReadOptions
from megaloom.data.ingest.stored import InputFile
from megaloom.data.texts.encoder import Fragment
from megaloom.data.texts.records import Record, Records, open_records

_WHOLE_SHARE = 1 / 8  # A document up to this share of a piece is never cut.
_NEAR = 2**17  # Bytes that are sooner read over than sought past.
_WORD = re.compile(r"\S{0,64}(?=\s)")


class Place(NamedTuple):
    file: int
    offset: int


class Cursor:
    """What it gives depends only on what is asked. It keeps its file open, for the sake of reading forward."""

    def __init__(self, files: Sequence[InputFile], options: ReadOptions) -> None:
        self._files, self._options = files, options
        self._records: Records | None = None
        self._upcoming: Iterator[Record] = iter(())
        self._record: Record | None = None  # The first that ends after `_place`.
        self._place = Place(-1, 0)

    def fragments(
        self, start: Place, stop: Place, part: tuple[Place, Place], longest: float
    ) -> list[Fragment]:
        """Of the documents that begin within `part`, what lies from `start` to `stop`.

        A document is where its first byte is. One of more than `longest` bytes is cut where a range ends instead.
        """
        found = []
        for file in range(start.file, min(stop.file + 1, len(self._files))):
            size = self._files[file].size
            lower = start.offset if file == start.file else 0
            upper = stop.offset if file == stop.file else size
            for records, record in self._between(file, lower, upper) if lower < upper else ():
                is_long = record.stop - record.start > longest * _WHOLE_SHARE
                if (file, record.start) < (part[0] if is_long else start):
                    continue
                text = records.text_of(record)
                first = _cut(text, record, lower)
                # What reaches out of the part is nobody else's.
                last = _cut(text, record, upper) if is_long and (file, upper) < part[1] else len(text)
                if first < last:
                    found.append(Fragment(text[first:last], first == 0))
        return found

    def _between(self, file: int, lower: int, upper: int) -> Iterator[tuple[Records, Record]]:
        before, self._place = self._place, Place(-1, 0)  # After an error, it is nowhere.
        if self._records is None or before.file != file:
            self._records = open_records(self._files[file], self._options)
        records = self._records
        is_near = before.file == file and records.block_at(lower)[0] - _NEAR <= before.offset <= lower
        if not is_near:
            self._upcoming = records.after(lower)
            self._record = next(self._upcoming, None)
        while (record := self._record) is not None and record.start < upper:
            if record.stop > lower:
                yield records, record
            if record.stop > upper:
                break
            self._record = next(self._upcoming, None)
        self._place = Place(file, upper)


def _cut(text: str, record: Record, offset: int) -> int:
    """The place in a record's text for a place in its file: after a word, if one ends soon."""
    if offset <= record.start or offset >= record.stop:
        return 0 if offset <= record.start else len(text)
    position = int(len(text) * (offset - record.start) / (record.stop - record.start))
    return word.end() if (word := _WORD.match(text, position)) else position
