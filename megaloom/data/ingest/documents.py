"""The documents in a user's input files, with an account of what was left out."""

import hashlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from megaloom.core.errors import UserError
from megaloom.core.urls import is_url
from megaloom.data.corpus.parts import Share
from megaloom.data.ingest.files import BadInput
from megaloom.data.ingest.formats import ReadOptions, parse
from megaloom.data.ingest.stored import InputFile, find_stored
from megaloom.data.text_encoding import reading_input

_PROBLEMS_KEPT = 10


class Part(NamedTuple):
    """One job's share of the files."""

    number: int
    jobs: int


class _Account(NamedTuple):
    """As of the start of a file."""

    file: int
    texts: int
    empty: int
    bad: int
    problems: list[str]


class Documents:
    """Iterating it once gives every text that is not empty, in the order of the inputs."""

    def __init__(self, inputs: Iterable[str | Path], options: ReadOptions, part: Part | None = None) -> None:
        self.files, self.passed_over = find_stored(inputs)
        own = slice(0, len(self.files)) if part is None else _share_of(self.files, part)
        listing = hashlib.sha256(repr([file.name for file in self.files]).encode()).hexdigest()
        self.share = Share(listing, own.start, own.stop)
        self.files = self.files[own]
        self.options = options
        self.total_bytes = sum(file.size for file in self.files)
        """The size of the files as stored, which is 0 for a pipe."""
        self.bytes_read = 0
        self.count = 0
        self.empty = 0
        self.bad = 0
        self.problems: list[str] = []
        """The first few of the bad records that were skipped."""
        self._accounts: list[_Account] = []
        self._first_file = self._done = 0

    def __iter__(self) -> Iterator[str]:
        for number, stored in enumerate(self.files[self._first_file :], self._first_file):
            self._accounts.append(_Account(number, self.count, self.empty, self.bad, [*self.problems]))
            bytes_before = self.bytes_read
            try:
                yield from (text for text in self._read(stored, bytes_before) if self.count > self._done)
            except BadInput as problem:
                what = "the rest of this file" if problem.place else "this file"
                self._skip_or_refuse(stored.name, problem, what)
            self.bytes_read = bytes_before + stored.size
        if not self.count:
            cause = f" The first bad record: {self.problems[0]}" if self.problems else ""
            raise UserError(f"The input holds no text ({self.empty:,} empty, {self.bad:,} bad).{cause}")

    @property
    def can_be_read_again(self) -> bool:
        return all(is_url(file.name) or Path(file.name).is_file() for file in self.files)

    def mark(self, texts: int) -> dict[str, Any]:
        """What it takes to go on after this many of the texts that it has given. It fits JSON."""
        texts += self._done
        account = next(account for account in reversed(self._accounts) if account.texts <= texts)
        return {"texts": texts, "account": account, "files": self.name_of(account.file + 1)}

    def go_on_from(self, mark: dict[str, Any]) -> bool:
        """False if the files up to the mark are no longer the same. Later ones may have been mended."""
        account = _Account(*mark["account"])
        if mark["files"] != self.name_of(account.file + 1):
            return False
        self._first_file, self.count, self.empty, self.bad, self.problems = account
        self._done, self.bytes_read = mark["texts"], sum(file.size for file in self.files[: account.file])
        return True

    def name_of(self, files: int) -> str:
        """Of the first files' names, sizes and versions. Not of inodes, which differ between hosts' mounts."""
        known = [(name, size, version[-1:]) for name, size, version in self.files[:files]]
        return hashlib.sha256(repr(known).encode()).hexdigest()

    def _read(self, stored: InputFile, bytes_before: int) -> Iterator[str]:
        with reading_input(stored.name), stored.open() as file:
            seekable = file.seekable()
            for record in parse(stored.name, file, self.options):
                if seekable:
                    self.bytes_read = bytes_before + file.tell()
                if isinstance(record, BadInput):
                    self._skip_or_refuse(stored.name, record, "this record")
                elif record:
                    self.count += 1
                    yield record
                else:
                    self.empty += 1

    def _skip_or_refuse(self, path: str, problem: BadInput, what: str) -> None:
        message = problem.in_file(path)
        if not self.options.skip_bad:
            raise UserError(f"{message} (--skip-bad would leave out {what}.)")
        self.bad += 1
        if len(self.problems) < _PROBLEMS_KEPT:
            self.problems.append(f"{message} (Left out {what}.)")


def _share_of(files: list[InputFile], part: Part) -> slice:
    """Neighbouring files, at least one, and about as many bytes as the other parts have."""
    if len(files) < part.jobs:
        raise UserError(
            f"--part shares out whole files, and there are only {len(files)} for {part.jobs} jobs. Use fewer jobs."
        )
    starts = [*accumulate((file.size for file in files), initial=0)]
    borders = [0]
    for job in range(1, part.jobs):
        even = bisect_left(starts, starts[-1] * job // part.jobs)
        borders.append(min(max(even, borders[-1] + 1), len(files) - (part.jobs - job)))
    return slice(*[*borders, len(files)][part.number : part.number + 2])
