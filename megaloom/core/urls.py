"""Files in object stores, through fsspec. A failure is tried again, and never passes for absence."""

import io
import re
from fnmatch import fnmatchcase
from typing import Any

from megaloom.core.errors import UserError
from megaloom.core.stores.failures import SECRET, cause_of
from megaloom.core.stores.patience import Unreachable as Unreachable
from megaloom.core.stores.patience import concurrently, patiently

Details = dict[str, Any]

_URL = re.compile(r"[A-Za-z][\w+.-]+://")
_GLOB = re.compile(r"[*?\[]")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


def is_url(text: object) -> bool:
    return isinstance(text, str) and _URL.match(text) is not None


def is_s3(url: str) -> bool:
    return url.startswith(("s3://", "s3a://"))


def refuse_secrets(url: str, setting: str) -> str:
    """A config is stored, logged and reported, so it may hold no credentials."""
    if "://" in url and SECRET.search(url):
        raise UserError(
            f"{setting} has credentials in its URL. Give them in the store's own variables or files instead."
        )
    return url


def open_store(url: str) -> tuple[Any, str]:
    """fsspec's file system, and the path within it."""
    import fsspec

    protocol = url.partition("://")[0]
    refuse_secrets(url, f"A file in {protocol}://")
    # Other hosts write there too, so a remembered listing would be wrong.
    options: dict[str, Any] = {"use_listings_cache": False}
    if is_s3(url):
        # botocore and s3fs each have retries, which multiply to minutes in which nothing could be said.
        own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = own | {"retries": {"total_max_attempts": 1}}
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        extra = _EXTRAS.get(protocol)
        way_out = f"Install megaloom with its extra [{extra}]." if extra else str(error)
        raise UserError(f"{url} needs a package that is not installed. {way_out}") from None
    except ValueError:
        raise UserError(f"{url} names no kind of store that fsspec knows. Check {protocol}://.") from None
    try:
        store, path = fsspec.core.url_to_fs(url, **options)
    except Exception as error:  # Some clients connect, or look for credentials, as they are made.
        raise UserError(f"{url} can't be opened ({cause_of(error)}). Check the store's settings.") from None
    if is_s3(url):
        if not path:
            raise UserError(f"{url} names no bucket, as if a variable was not set. Give one.")
        store.retries = 1
    return store, path


def details_of(url: str) -> Details | None:
    """fsspec's details of a file or a folder. None only if the store says that there is none."""
    store, path = open_store(url)
    try:
        return patiently(url, lambda: store.info(path))
    except FileNotFoundError:
        return None


def children_of(url: str) -> dict[str, Details]:
    """The details of what is directly in a folder, by name. A folder that isn't there is empty."""
    store, path = open_store(url)
    try:
        found = patiently(url, lambda: store.ls(path, detail=True))
    except FileNotFoundError:
        return {}
    # A file lists itself, and so does the empty object that some tools make for a folder.
    named = ((details["name"].rstrip("/"), details) for details in found)
    return {name.rpartition("/")[2]: details for name, details in named if name != path.rstrip("/")}


def size_of(url: str) -> int:
    store, path = open_store(url)
    return patiently(url, lambda: store.size(path))


def read_range(url: str, start: int, stop: int) -> bytes:
    store, path = open_store(url)

    def request() -> bytes:
        if len(content := store.cat_file(path, start=start, end=stop)) != stop - start:
            if (size := store.size(path)) < stop:
                raise UserError(f"{url} has {size:,} bytes, but had {stop:,} or more. Put the old file back.")
            raise OSError(f"it sent {len(content):,} of {stop - start:,} bytes")
        return content

    return patiently(url, request) if stop > start else b""


def matching(pattern: str) -> dict[str, Details]:
    """The URL and fsspec's details of each file that a name, a folder or a glob stands for, in order.

    Not by fsspec's `glob` or `find`, whose walk leaves out a folder that it fails to list.
    """
    refuse_secrets(pattern, "A pattern of files")
    has_query = pattern.startswith(("http://", "https://")) and "*" not in pattern
    if not has_query and (glob := _GLOB.search(pattern, pattern.index("://"))):
        cut = pattern.rindex("/", 0, glob.start())
        found = _walk(pattern[:cut], pattern[cut + 1 :].split("/"))
    elif (details := details_of(pattern)) is not None and details["type"] == "directory":
        found = files_below(pattern.rstrip("/"))
    else:
        found = {} if details is None else {pattern: details}
    return {url: with_size(url, details) for url, details in sorted(found.items())}


def with_size(url: str, listed: Details) -> Details:
    """A web server's listing has only names."""
    return listed if listed.get("size") is not None else details_of(url) or listed


def files_below(folder: str) -> dict[str, Details]:
    return _walk(folder, ["**"])


def _walk(folder: str, parts: list[str]) -> dict[str, Details]:
    """The files that match `parts`, a level of folders at a time."""
    found: dict[str, Details] = {}
    level = {folder: {0}}  # For each folder, the parts that its children may match.
    while level:
        listings, level = zip(level.items(), concurrently(children_of, level), strict=True), {}
        for (url, places), children in listings:
            for place in range(len(parts) - 1):
                if place in places and parts[place] == "**":
                    places.add(place + 1)
            for name, details in children.items():
                fits = {place for place in places if fnmatchcase(name, parts[place])}
                if details["type"] != "directory":
                    found |= {f"{url}/{name}": details} if len(parts) - 1 in fits else {}
                elif deeper := {place + (parts[place] != "**") for place in fits} - {len(parts)}:
                    level[f"{url}/{name}"] = deeper
    return found


class RangeReader(io.RawIOBase):
    """A stored file, of which each read is one request. Wrap it in `io.BufferedReader` for small reads."""

    def __init__(self, url: str, size: int | None = None) -> None:
        self.name, self.size, self._position = url, size_of(url) if size is None else size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readall(self) -> bytes:
        """In one request, where the base class would make one for every 8 KiB."""
        return self.read(max(self.size - self._position, 0)) or b""

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        content = read_range(self.name, self._position, min(self._position + len(view), self.size))
        view[: len(content)] = content
        self._position += len(content)
        return len(content)
