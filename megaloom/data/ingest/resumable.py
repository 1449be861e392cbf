"""Preprocessing that goes on after a kill.

The hidden folder .PREFIX.partial holds the tokens and the index's entries so far, and a note of how much of each is
whole. The note is replaced last, so whatever follows those lengths is cut off at a restart.
"""

import fcntl
import hashlib
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from megaloom.core.errors import UserError
from megaloom.core.files import rename_durably, replace_durably, sync
from megaloom.data.corpus.writer import CorpusWriter, writing_pair
from megaloom.data.ingest.documents import Documents

_VERSION = 1
_SECONDS_BETWEEN_NOTES = 5.0
_TOKENS, _ENTRIES, _NOTE = "tokens", "entries", "note.json"


class Resumable:
    def __init__(self, documents: Documents, settings: object) -> None:
        """`settings` has a repr of all else that decides the tokens."""
        self._documents, self._calls_noted, self._due = documents, 0, 0.0
        self._settings = hashlib.sha256(repr((_VERSION, documents.options, settings)).encode()).hexdigest()

    @contextmanager
    def writing(self, prefix: str | Path, dtype: np.dtype) -> Iterator[CorpusWriter]:
        """As `write_corpus`. Entering it moves the documents to where an earlier command stopped."""
        with writing_pair(prefix) as (bin_path, idx_path):
            folder = self._folder = bin_path.with_name(f".{bin_path.stem}.partial")
            folder.mkdir(exist_ok=True)
            with (folder / _ENTRIES).open("a+b") as entries:
                _lock(entries, bin_path)
                try:
                    with (folder / _TOKENS).open("ab") as tokens:
                        self._files, self._writer = (tokens, entries), CorpusWriter(tokens, dtype)
                        self._go_on()
                        yield self._writer
                        with (folder / "index").open("wb") as index:
                            self._writer.write_index(index)
                    sync(folder / _TOKENS)
                    sync(folder / "index")
                    # The index goes first and comes last, so a crash cannot pair the old one with new tokens.
                    idx_path.unlink(missing_ok=True)
                    rename_durably(folder / _TOKENS, bin_path)
                    rename_durably(folder / "index", idx_path)
                    (folder / _NOTE).unlink(missing_ok=True)
                finally:
                    is_useless = not (folder / _NOTE).exists()
                    if is_useless:
                        shutil.rmtree(folder, ignore_errors=True)
            if is_useless:
                with suppress(OSError):  # NFS keeps a folder for as long as a file in it is open.
                    folder.rmdir()

    def note(self, texts: int) -> None:
        """Call it between documents, with how many texts this command has written."""
        if time.monotonic() < self._due:
            return
        tokens, entries = self._files
        for pair in (added := self._writer.entries_from(self._calls_noted)):
            for array in pair:
                np.save(entries, array)
        for file in self._files:
            file.flush()
            os.fsync(file.fileno())
        note = {"settings": self._settings, "sizes": [tokens.tell(), entries.tell()]}
        replace_durably(
            self._folder / _NOTE, json.dumps(note | {"mark": self._documents.mark(texts)}).encode()
        )
        self._calls_noted += len(added)
        self._due = time.monotonic() + _SECONDS_BETWEEN_NOTES

    def _go_on(self) -> None:
        self._due, sizes = time.monotonic() + _SECONDS_BETWEEN_NOTES, [0, 0]
        if (path := self._folder / _NOTE).exists():
            if note := self._usable(path):
                sizes = note["sizes"]
                print(f"Going on after {note['mark']['texts']:,} documents.", file=sys.stderr)
            else:
                path.unlink()
                print(
                    "Starting over: the inputs or options are not the unfinished command's.", file=sys.stderr
                )
        for file, size in zip(self._files, sizes, strict=True):
            file.truncate(size)
            file.seek(size)
        (entries := self._files[1]).seek(0)
        while entries.tell() < sizes[1]:
            self._writer.add_entries(np.load(entries), np.load(entries))
            self._calls_noted += 1

    def _usable(self, path: Path) -> dict[str, Any] | None:
        with suppress(ValueError, KeyError, TypeError):
            note = json.loads(path.read_bytes())
            sizes = zip(self._files, note["sizes"], strict=True)
            is_whole = all(os.fstat(file.fileno()).st_size >= size for file, size in sizes)
            if is_whole and note["settings"] == self._settings and self._documents.go_on_from(note["mark"]):
                return note
        return None


def _lock(file: BinaryIO, output: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(
            f"Another command is writing {output}. Wait for it, or give each job its own --part or --output."
        ) from None
    except OSError:  # Some network file systems have no locks.
        pass
