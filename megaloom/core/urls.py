"""Files in object stores, through fsspec. A failure is tried again, and never passes for absence."""

import io
import random
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from megaloom.core import settings
from megaloom.core.errors import UserError
from megaloom.core.files import FailedRead

T = TypeVar("T")

_URL = re.compile(r"[A-Za-z][\w+.-]+://")
_SECRET = re.compile(
    r"^(\w+://)[^/]*:[^/]*@|[?&][\w-]*(token|sig|signature|key|credential)=.*", re.IGNORECASE
)
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_LONGEST_PAUSE = 10.0


class Unreachable(FailedRead):
    """The store kept failing. That says nothing about what it holds."""


def is_url(text: object) -> bool:
    return isinstance(text, str) and _URL.match(text) is not None


def refuse_secrets(url: str, setting: str) -> str:
    """A config is stored, logged and reported, so it may hold no credentials."""
    if is_url(url) and _SECRET.search(url):
        raise UserError(
            f"{setting} has credentials in its URL. Give them in the store's own variables or files instead."
        )
    return url


def open_store(url: str) -> tuple[Any, str]:
    """fsspec's file system, and the path within it."""
    import fsspec

    protocol = url.partition("://")[0]
    try:
        # Other hosts write there too, so a remembered listing would be wrong.
        return fsspec.core.url_to_fs(url, use_listings_cache=False)
    except ImportError as error:
        extra = _EXTRAS.get(protocol)
        way_out = f"Install megaloom with its extra [{extra}]." if extra else str(error)
        raise UserError(f"{url} needs a package that is not installed. {way_out}") from None
    except ValueError:
        raise UserError(f"{url} names no kind of store that fsspec knows. Check {protocol}://.") from None


def patiently(url: str, request: Callable[[], T]) -> T:
    """Repeat a request through throttling, timeouts and server errors. The store's clear answers pass."""
    deadline, pause = time.monotonic() + settings.current().store_retry_seconds, 0.1
    while True:
        try:
            return request()
        except (FileNotFoundError, FileExistsError, IsADirectoryError, UserError):
            raise
        except PermissionError as error:
            raise UserError(f"{url} refuses access ({_cause(error)}). Check the credentials.") from None
        except Exception as error:  # Each store's client has errors of its own.
            if time.monotonic() + pause > deadline:
                raise Unreachable(f"{url} can't be reached ({_cause(error)}). Try again later.") from None
        time.sleep(pause * _jitter.uniform(0.5, 1))
        pause = min(2 * pause, _LONGEST_PAUSE)


def size_of(url: str) -> int:
    store, path = open_store(url)
    return patiently(url, lambda: store.size(path))


def read_range(url: str, start: int, stop: int) -> bytes:
    store, path = open_store(url)

    def request() -> bytes:
        if len(content := store.cat_file(path, start=start, end=stop)) != stop - start:
            raise OSError(f"it sent {len(content):,} of {stop - start:,} bytes")
        return content

    return patiently(url, request) if stop > start else b""


def matching(pattern: str) -> dict[str, dict[str, Any]]:
    """The URL and fsspec's details of each file that a name, a folder or a glob stands for, in order."""
    store, path = open_store(pattern)
    listing = store.glob if re.search(r"[*?\[]", path) else store.find
    found = patiently(pattern, lambda: listing(path, detail=True))
    return {
        store.unstrip_protocol(name): found[name] for name in sorted(found) if found[name]["type"] == "file"
    }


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

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        content = read_range(self.name, self._position, min(self._position + len(view), self.size))
        view[: len(content)] = content
        self._position += len(content)
        return len(content)


_jitter = random.Random()  # Of its own, since the global generator belongs to the main thread.


def _cause(error: BaseException) -> str:
    return _SECRET.sub("", str(error).strip().partition("\n")[0]).rstrip(".") or type(error).__name__
