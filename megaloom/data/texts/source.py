"""One entry of `data.texts`: its files, as one line on which positions are estimated tokens."""

import glob
import os
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megaloom.core.errors import UserError
from megaloom.core.urls import is_url
from megaloom.data.config import DataConfig
from megaloom.data.corpus.memory import MemoryCorpus
from megaloom.data.corpus.reader import pair_paths
from megaloom.data.ingest import formats
from megaloom.data.ingest.files import FORMAT_BY_SUFFIX, BadInput, format_suffix
from megaloom.data.ingest.formats import ReadOptions
from megaloom.data.ingest.stored import InputFile, find_stored
from megaloom.data.notices import say
from megaloom.data.text_encoding import printable, reading_input
from megaloom.data.texts.cursor import Cursor, Place
from megaloom.data.texts.encoder import Encoder, Fragment
from megaloom.data.texts.records import is_table, report
from megaloom.data.texts.survey import survey

_SUFFIXES = [suffix for suffix, kind in FORMAT_BY_SUFFIX.items() if kind != "text"]
# Stored bytes, and characters. Up to this, reading a source costs little more than probing it.
_SMALL = 2 * 10**6
_OPTIONS = ReadOptions(size_advice="Split it into several records.", key_option="data.text_key")
_WIDE_SPREAD = 2
_LARGE_BLOCK = 2**28


class LargeText:
    def __init__(self, name: str, files: Sequence[InputFile], options: ReadOptions, encoder: Encoder) -> None:
        self.name, self.files, self.options, self.encoder = name, files, options, encoder
        self.survey = survey(files, options, encoder)
        self.fingerprint, self.path = self.survey.fingerprint, Path(name)
        sizes = np.array([file.size for file in files])
        self._bounds = np.concatenate([[0], np.cumsum(sizes * self.survey.densities)])
        self.tokens = float(self._bounds[-1])
        self.bytes_per_token = int(sizes.sum()) / (self.tokens or 1)

    def place_of(self, position: float) -> Place:
        if position >= self.tokens:
            return Place(len(self.files), 0)
        if position <= 0:
            return Place(0, 0)
        file = int(self._bounds.searchsorted(position, side="right")) - 1
        offset = int((position - self._bounds[file]) / self.survey.densities[file])
        return Place(file, min(offset, self.files[file].size))

    def cautions(self) -> Iterator[str]:
        name, found = printable(self.name), self.survey
        if found.spread > _WIDE_SPREAD:
            yield (
                f"Parts of {name} have {found.spread:.1f} times as many tokens a byte as others, and are read "
                "that much more slowly. Give each language or kind of file an entry of its own in data.texts."
            )
        if found.block_bytes > _LARGE_BLOCK:
            yield (
                f"{name} has archives or row groups of {found.block_bytes / 1e6:,.0f} MB, which can only be read "
                "from their start, so the first batch is slow. Write smaller ones, or plain JSON lines."
            )


class TextPart(NamedTuple):
    """The part of a large source that belongs to one split: the documents that begin in it."""

    text: LargeText
    lower: float = 0.0
    upper: float = 1.0

    @property
    def tokens(self) -> int:
        """An estimate."""
        return int((self.upper - self.lower) * self.text.tokens)

    def cursor(self) -> Cursor:
        return Cursor(self.text.files, self.text.options)

    def piece(self, cursor: Cursor, number: int, count: int) -> list[Fragment]:
        """One of `count` equal pieces, which together have all of its text once."""
        start, stop, *part = (self._place_of(edge, count) for edge in (number, number + 1, 0, count))
        return cursor.fragments(
            start, stop, (part[0], part[1]), self.tokens / count * self.text.bytes_per_token
        )

    def _place_of(self, edge: int, count: int) -> Place:
        share = self.upper if edge == count else self.lower + (self.upper - self.lower) * edge / count
        # Shares that add up to 1 may round to a little less.
        return self.text.place_of(self.text.tokens * (1 if share > 1 - 1e-14 else share))


def text_files(entry: str, *, warns: bool = False) -> list[InputFile]:
    files, passed_over = find_stored([entry], _SUFFIXES)
    if passed_over and warns:
        say(
            f"warning: {printable(entry)} passes over {len(passed_over):,} of its files, such as "
            f"{printable(passed_over[0])}. A folder supplies its JSON and Parquet. Tokenise plain text with "
            "`megaloom data preprocess`, or name the files with a glob."
        )
    for file in files:
        if not is_url(file.name) and not os.path.isfile(file.name):
            raise UserError(f"{printable(file.name)}: raw text is read out of order, so a pipe won't do.")
        if (suffix := format_suffix(file.name)) in (".txt", ".csv", ".tsv", ".arrow", ".bin", ".idx"):
            way_out = "Name it in data.paths" if suffix in (".bin", ".idx") else "Convert it"
            raise UserError(
                f"{printable(file.name)}: raw text must be JSON lines or Parquet. {way_out}, or tokenise plain "
                "text with `megaloom data preprocess`."
            )
    return files


def open_text(
    entry: str, files: list[InputFile], config: DataConfig, encoder: Encoder
) -> MemoryCorpus | LargeText:
    """A small source is tokenised whole, and is then a corpus like any other."""
    options = replace(_OPTIONS, key=config.text_key or "text", skip_bad=bool(config.skip_bad))
    source: MemoryCorpus | LargeText
    if (texts := _all_if_small(files, options)) is None:
        source = LargeText(entry, files, options, encoder)
        is_empty = source.tokens < 2
    else:
        tokens, bounds = array("I"), [0]
        for ids in filter(None, encoder.encode([Fragment(text) for text in texts])):
            tokens.fromlist(ids)
            bounds.append(len(tokens))
        source, is_empty = MemoryCorpus(Path(entry), np.array(tokens, np.int32), np.array(bounds)), not tokens
    if is_empty:
        raise UserError(
            f"{printable(entry)} holds no text under {options.key!r}. Check it, and data.text_key."
        )
    return source


def is_text(entry: str) -> bool:
    """Whether an entry of `valid_paths` or `test_paths` is raw text, and no corpus."""
    if not is_url(entry) and os.path.exists(pair_paths(entry)[1]):
        return False
    is_folder = entry.endswith("/") or os.path.isdir(os.path.expanduser(entry))
    return is_folder or glob.has_magic(entry) or format_suffix(entry) in _SUFFIXES


def _all_if_small(files: Sequence[InputFile], options: ReadOptions) -> list[str] | None:
    if sum(file.size for file in files) > _SMALL:
        return None
    texts, size = [], 0
    for stored in files:
        try:
            with reading_input(stored.name), stored.open() as file:
                as_kind = replace(options, format="parquet" if is_table(stored, file) else "json")
                for record in formats.parse(stored.name, file, as_kind):
                    if isinstance(record, BadInput):
                        report(record, stored.name, options)
                    elif record:
                        texts.append(record)
                        if (size := size + len(record)) > _SMALL:
                            return None
        except BadInput as problem:
            raise UserError(problem.in_file(stored.name)) from None
    return texts
