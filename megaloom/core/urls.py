"""Files in object stores, through fsspec. A failure is tried again, and never passes for absence."""

import io
import os
import re
from fnmatch import fnmatchcase
from typing import Any

from megaloom.core.errors import UserError
from megaloom.core.stores.failures import SECRET, cause_of
from megaloom.core.stores.patience import concurrently, patiently

Details = dict[str, Any]

_URL = re.compile(r"[A-Za-z][\w+.-]+://")
_GLOB = re.compile(r"[*?\[]")
_ALIASES = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az"}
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


def canonical(name: str) -> str:
    """One spelling for the paths and URLs that name the same file."""
    protocol, _, path = name.partition("://")
    if not is_url(name) or protocol in ("file", "local"):
        return os.path.realpath(path if is_url(name) else name)
    return f"{_ALIASES.get(protocol, protocol)}://{path.replace('@main/', '/') if protocol == 'hf' else path}"


def matching(pattern: str) -> dict[str, Details]:
    """The URL and fsspec's details of each file and folder that `glob.glob` would find on a disk, in order.

    Not by fsspec's `glob` or `find`, whose walk leaves out a folder that it fails to list.
    """
    refuse_secrets(pattern, "A pattern of files")
    has_query = pattern.startswith(("http://", "https://")) and "*" not in pattern
    glob = None if has_query else _GLOB.search(pattern, pattern.index("://"))
    # A name such as "part[1].txt" is a file before it is a pattern.
    if (glob is None or "[" in pattern) and (details := details_of(pattern)) is not None:
        return {pattern: details}
    if glob is None:
        return {}
    cut = pattern.rindex("/", 0, glob.start())
    return dict(sorted(_walk(pattern[:cut], pattern[cut + 1 :].split("/"), with_hidden=False).items()))


def is_folder(details: Details) -> bool:
    return bool(details["type"] == "directory")


def with_size(url: str, listed: Details) -> Details:
    """A web server's listing has only names."""
    return listed if listed.get("size") is not None else details_of(url) or listed


def files_below(folder: str, *, with_hidden: bool = True) -> dict[str, Details]:
    found = _walk(folder, ["**"], with_hidden)
    return {url: details for url, details in found.items() if not is_folder(details)}


def _walk(folder: str, parts: list[str], with_hidden: bool) -> dict[str, Details]:
    """What matches `parts`, a level of folders at a time. A part that begins with a dot matches hidden names."""
    found: dict[str, Details] = {}
    level, last = {folder: {0}}, len(parts) - 1  # For each folder, the parts that its children may match.
    while level:
        listings, level = zip(level.items(), concurrently(children_of, level), strict=True), {}
        for (url, places), children in listings:
            for place in range(last):
                if place in places and parts[place] == "**":
                    places.add(place + 1)
            if children and last in places and parts[last] in ("", "**"):
                found[f"{url}/"] = {"type": "directory"}
            for name, details in children.items():
                is_seen = with_hidden or not name.startswith(".")
                fits = {i for i in places if fnmatchcase(name, parts[i]) and (is_seen or parts[i][:1] == ".")}
                if last in fits:
                    found[f"{url}/{name}"] = details
                if is_folder(details) and (deeper := {i + (parts[i] != "**") for i in fits} - {len(parts)}):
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
