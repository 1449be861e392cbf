"""Input files, whether they lie on a disk or in an object store."""

import io
import os
from collections.abc import Collection, Iterable
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from megaloom.core import urls
from megaloom.core.errors import UserError, either
from megaloom.data.ingest.files import FORMAT_BY_SUFFIX, find_inputs, format_suffix
from megaloom.data.text_encoding import printable, reading_input

_VERSION_KEYS = ("ETag", "etag", "blob_id")  # As S3, Google's and Azure's stores, and Hugging Face call it.
_REQUEST_BYTES = 2**22


class InputFile(NamedTuple):
    name: str
    size: int
    """0 for a pipe."""
    version: tuple[Any, ...]
    """What the store says of its content. On a disk, the inode and the time of the last change."""

    def open(self) -> io.BufferedReader:
        """For reading it once, from its start."""
        return self.open_ranges(_REQUEST_BYTES) if urls.is_url(self.name) else Path(self.name).open("rb")

    def open_ranges(self, buffer_size: int) -> io.BufferedReader:
        """It holds no descriptor, so any number may be open, and it refuses a file that has been replaced."""
        if not urls.is_url(self.name):
            return io.BufferedReader(_LocalRanges(self), buffer_size)
        store, path = urls.open_store(self.name)
        try:
            now = _stored(self.name, urls.patiently(self.name, lambda: store.info(path)))
        except FileNotFoundError:
            raise self.changed() from None
        if now.size != self.size or (now.version and self.version and now.version != self.version):
            raise self.changed()
        return io.BufferedReader(urls.RangeReader(self.name, self.size), buffer_size)

    def changed(self) -> UserError:
        return UserError(
            f"{printable(self.name)} was rewritten or removed while it was being read. Put the old file back, or "
            "start again to read what is there now."
        )


class _LocalRanges(urls.RangeReader):
    def __init__(self, file: InputFile) -> None:
        super().__init__(file.name, file.size)
        self._file = file

    def readinto(self, buffer: Any) -> int:
        with reading_input(self.name), open(self.name, "rb", buffering=0) as file:
            now = _local(self.name, os.fstat(file.fileno()))
            # People touch files to keep them from a purge, and some mounts renumber their inodes.
            is_new = all(new != old for new, old in zip(now.version, self._file.version, strict=True))
            if is_new or now.size != self.size:
                raise self._file.changed()
            file.seek(self.tell())
            count = file.readinto(buffer)
        self.seek(count, io.SEEK_CUR)
        return count


def find_stored(
    names: Iterable[str | Path], suffixes: Collection[str] = tuple(FORMAT_BY_SUFFIX)
) -> tuple[list[InputFile], list[str]]:
    """As `find_inputs`, and for URLs too."""
    found: dict[str, InputFile] = {}
    passed_over: list[str] = []
    for are_urls, group in groupby(names, urls.is_url):
        if are_urls:
            for url in group:
                files, others = _find_at_url(urls.refuse_secrets(str(url), "An input"), suffixes)
                for file in files:
                    found.setdefault(urls.canonical(file.name), file)
                passed_over += others
            continue
        paths, other_paths = find_inputs(group, suffixes)
        passed_over += map(str, other_paths)
        for path in paths:
            with reading_input(path):
                found.setdefault(os.path.realpath(path), _local(str(path), path.stat()))
    return list(found.values()), [
        name for name in dict.fromkeys(passed_over) if urls.canonical(name) not in found
    ]


def _find_at_url(url: str, suffixes: Collection[str]) -> tuple[list[InputFile], list[str]]:
    """In the order of a disk, so that a copy is the same source."""
    try:
        matches = urls.matching(url)
    except FileNotFoundError:
        matches = {}
    if not matches:
        raise UserError(f"No file or folder matches {printable(url)}.")
    folders = {name.rstrip("/") for name, details in matches.items() if urls.is_folder(details)}
    # A folder's files have come with those of the folder above it.
    tops = [name for name in folders if name.rpartition("/")[0] not in folders or "/." in name]
    below = dict(
        zip(tops, urls.concurrently(partial(urls.files_below, with_hidden=False), tops), strict=True)
    )
    kept: dict[str, urls.Details] = {}
    others: set[str] = set()
    for match, details in matches.items():
        if not urls.is_folder(details):
            kept[match] = details
            continue
        files = below.pop(match.rstrip("/"), {})
        for name in sorted(files, key=_parts):
            if format_suffix(name) in suffixes:
                kept[name] = files[name]
            else:
                others.add(name)
    if not kept:
        raise UserError(f"{printable(url)} holds no {either(suffixes)} file. Name other files with a glob.")
    found = [_stored(name, urls.with_size(name, details)) for name, details in kept.items()]
    return found, sorted(others, key=_parts)


def _parts(url: str) -> list[str]:
    return url.split("/")


def _local(name: str, status: os.stat_result) -> InputFile:
    return InputFile(name, status.st_size, (status.st_ino, status.st_mtime_ns))


def _stored(url: str, details: dict[str, Any]) -> InputFile:
    if details.get("size") is None:
        raise UserError(f"The server does not say how large {printable(url)} is. Download it first.")
    return InputFile(url, details["size"], tuple(details[key] for key in _VERSION_KEYS if details.get(key)))
