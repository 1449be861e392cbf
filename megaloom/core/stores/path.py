"""A path in an object store, with as much of pathlib's interface as checkpoints and models need.

Not universal_pathlib, whose `exists` and `is_dir` are fsspec's, and so take any failure for absence.
"""

import io
import posixpath
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NamedTuple

from megaloom.core import urls
from megaloom.core.errors import UserError
from megaloom.core.stores import s3
from megaloom.core.stores.patience import concurrently, patiently

_UPLOAD_TRIES = 4
_RANGE_BYTES = 2**24


class Fence(NamedTuple):
    """A job's right to write, which ends once the folder `claims` has a later name than its own."""

    claims: str
    own: str

    def check(self) -> None:
        if max(urls.children_of(self.claims), default="") > self.own:
            raise UserError(
                f"Another job has taken over {posixpath.dirname(self.claims)}, so this one stops."
            )


@dataclass(frozen=True, order=True)
class StorePath:
    url: str
    fence: Fence | None = field(default=None, compare=False, repr=False)
    """Checked before each try of each change, since a try may come long after the one before."""

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "StorePath":
        return replace(self, url=f"{self.url}/{name}")

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(filter(None, self.url.split("/")))

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    @property
    def parent(self) -> "StorePath":
        return replace(self, url=posixpath.dirname(self.url)) if len(self.parts) > 2 else self

    def with_name(self, name: str) -> "StorePath":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "StorePath":
        return replace(self, url=self.url.removesuffix(self.suffix) + suffix)

    def resolve(self) -> "StorePath":
        return self

    def exists(self) -> bool:
        return urls.details_of(self.url) is not None

    def is_file(self) -> bool:
        return (details := urls.details_of(self.url)) is not None and details["type"] == "file"

    def is_dir(self) -> bool:
        return bool(urls.children_of(self.url))

    def iterdir(self) -> list["StorePath"]:
        return [self / name for name in sorted(urls.children_of(self.url))]

    def glob(self, pattern: str) -> list["StorePath"]:
        """Among its own children."""
        return [path for path in self.iterdir() if fnmatchcase(path.name, pattern)]

    def sizes(self) -> dict[str, int]:
        """Of all files below it, by relative path."""
        found = urls.files_below(self.url)
        return {url.removeprefix(f"{self.url}/"): details["size"] for url, details in found.items()}

    def open(self, mode: Literal["rb"]) -> io.BufferedReader:
        return io.BufferedReader(urls.RangeReader(self.url))

    def read_bytes(self) -> bytes:
        store, path = urls.open_store(self.url)
        # Or s3fs would first ask for the size, and could then mix the ranges of two versions.
        options = {"max_concurrency": 1} if urls.is_s3(self.url) else {}
        return patiently(self.url, lambda: store.cat_file(path, **options))

    def read_into(self, offset: int, memory: memoryview) -> None:
        def fill(start: int) -> None:
            stop = min(start + _RANGE_BYTES, len(memory))
            memory[start:stop] = urls.read_range(self.url, offset + start, offset + stop)

        concurrently(fill, range(0, len(memory), _RANGE_BYTES), 4)

    def write_bytes(self, content: bytes) -> None:
        """In the place of whatever is there."""
        self._change(lambda store, path: store.pipe_file(path, content, **self._limits(len(content))))

    def touch(self) -> None:
        self.write_bytes(b"")

    def create(self, *chunks: bytes | memoryview) -> bool:
        """Make it with a conditional write. False if there already is such a file with other content."""
        size = sum(memoryview(chunk).nbytes for chunk in chunks)
        if size > s3.PART_BYTES and urls.is_s3(self.url):
            return s3.upload_in_parts(self.url, chunks, self._check_fence)
        content = b"".join(chunks) if size <= s3.PART_BYTES else None

        def write(store: Any, path: str) -> None:
            if content is not None:
                return store.pipe_file(path, content, mode="create", **self._limits(size))
            with store.open(path, "xb") as file:
                for view in (memoryview(chunk).cast("B") for chunk in chunks):
                    for start in range(0, len(view), s3.PART_BYTES):
                        file.write(view[start : start + s3.PART_BYTES])

        try:
            self._change(write)
            return True
        except FileExistsError:
            # An earlier try may have worked, and only its answer been lost.
            with suppress(FileNotFoundError):
                return content is not None and self.read_bytes() == content
            return False

    def upload(self, *chunks: bytes | memoryview) -> None:
        """Write it so that an upload which is still on its way when its job loses the fence can replace nothing."""
        self._insist(lambda: self.create(*chunks))

    def copy_to(self, target: "StorePath", size: int) -> None:
        """Within one store."""
        if size > s3.PART_BYTES and urls.is_s3(self.url):
            target._insist(lambda: s3.copy_in_parts(self.url, target.url, size, target._check_fence))
        else:
            target._change(lambda store, path: store.cp_file(urls.open_store(self.url)[1], path))

    def unlink(self, missing_ok: Literal[True]) -> None:
        with suppress(FileNotFoundError):
            self._change(lambda store, path: store.rm_file(path))

    def abort_uploads(self, is_abandoned: Callable[[str], object]) -> None:
        """Of those below it that were never finished, by relative path. Other stores than S3 expire them."""
        if urls.is_s3(self.url):
            uploads = [
                (self / name, upload) for name, upload in s3.open_uploads(self.url) if is_abandoned(name)
            ]
            concurrently(lambda each: s3.abort_upload(each[0].url, each[1], self._check_fence), uploads)

    def _insist(self, create: Callable[[], bool]) -> None:
        for _ in range(_UPLOAD_TRIES):
            if create():
                return
            self.unlink(missing_ok=True)
        raise UserError(
            f"Something else keeps writing or removing {self}. Stop that, or choose another place."
        )

    def _change(self, change: Callable[[Any, str], object]) -> None:
        store, path = urls.open_store(self.url)

        def request() -> None:
            self._check_fence()
            change(store, path)

        patiently(self.url, request)

    def _check_fence(self) -> None:
        if self.fence is not None:
            self.fence.check()

    def _limits(self, size: int) -> dict[str, Any]:
        return {"timeout": s3.seconds_for(size)} if urls.is_s3(self.url) else {}


Place = Path | StorePath
