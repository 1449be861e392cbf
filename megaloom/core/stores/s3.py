"""What fsspec has no call for on S3: a retry of one part, a read of one version, and abandoned uploads."""

import bisect
import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from megaloom.core.errors import UserError
from megaloom.core.stores.patience import Patience, concurrently, patiently
from megaloom.core.urls import open_store

PART_BYTES = 2**24
_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 4
# The client's own timeout starts only once a request is sent, so a server that stops reading would hold it for good.
_LEAST_SECONDS, _LEAST_BYTES_A_SECOND = 60, 2**17

Guard = Callable[[], None]


def upload_in_parts(url: str, chunks: Sequence[bytes | memoryview], guard: Guard) -> bool:
    """Make an object, unless there is one. s3fs would start all over when a part fails, and sends one at a time."""
    views = [memoryview(chunk).cast("B") for chunk in chunks]
    starts = [0, *itertools.accumulate(map(len, views))]

    def send(span: range, **part: Any) -> str:
        within = range(bisect.bisect_right(starts, span.start) - 1, bisect.bisect_left(starts, span.stop))
        body = b"".join(views[n][max(span.start - starts[n], 0) : span.stop - starts[n]] for n in within)
        return _call(url, "upload_part", timeout=seconds_for(len(body)), Body=body, **part)["ETag"]

    return _in_parts(url, starts[-1], send, guard)


def copy_in_parts(source: str, url: str, size: int, guard: Guard) -> bool:
    """The bytes stay in the store."""

    def send(span: range, **part: Any) -> str:
        part |= {"CopySource": _address(source), "CopySourceRange": f"bytes={span.start}-{span.stop - 1}"}
        return _call(url, "upload_part_copy", **part)["CopyPartResult"]["ETag"]

    return _in_parts(url, size, send, guard)


def read_version(url: str, start: int, stop: int, etag: str) -> bytes:
    """Raises FileExistsError if the object is another by now."""
    from fsspec.asyn import sync

    store = open_store(url)[0]

    async def read(body: Any) -> bytes:
        async with body:
            return await body.read()

    def request() -> bytes:
        answer = store.call_s3("get_object", **_address(url), Range=f"bytes={start}-{stop - 1}", IfMatch=etag)
        return sync(store.loop, read, answer["Body"])

    return patiently(url, request)


def open_uploads(folder: str) -> Iterator[tuple[str, str]]:
    """The name within `folder` and the id of each unfinished upload. No listing shows them, but they are billed."""
    store, address = open_store(folder)[0], _address(folder)
    prefix = f"{address['Key']}/".lstrip("/")
    query = {"Bucket": address["Bucket"], "Prefix": prefix}
    while True:
        page = patiently(folder, partial(store.call_s3, "list_multipart_uploads", **query))
        for upload in page.get("Uploads", ()):
            if upload["Key"].startswith(prefix):
                yield upload["Key"].removeprefix(prefix), upload["UploadId"]
        if not page.get("IsTruncated"):
            return
        query |= {
            name: page[f"Next{name}"] for name in ("KeyMarker", "UploadIdMarker") if f"Next{name}" in page
        }


def abort_upload(url: str, upload: str, guard: Guard = lambda: None) -> None:
    with suppress(FileNotFoundError):
        _call(url, "abort_multipart_upload", guard, UploadId=upload)


def seconds_for(size: int) -> float:
    return _LEAST_SECONDS + size / _LEAST_BYTES_A_SECOND


def _in_parts(url: str, size: int, send: Callable[..., str], guard: Guard) -> bool:
    step, mark = max(PART_BYTES, -(-size // _MOST_PARTS)), {"writer": secrets.token_hex(8)}
    upload = _call(url, "create_multipart_upload", guard, Metadata=mark)["UploadId"]

    def part(number: int) -> dict[str, Any]:
        span = range((number - 1) * step, min(number * step, size))
        return {"PartNumber": number, "ETag": send(span, UploadId=upload, PartNumber=number)}

    try:
        parts = {"Parts": concurrently(part, range(1, -(-size // step) + 1), _PARTS_AT_ONCE)}
        _call(
            url, "complete_multipart_upload", guard, UploadId=upload, MultipartUpload=parts, IfNoneMatch="*"
        )
        return True
    except BaseException as error:
        with suppress(UserError):  # Retention will come to it.
            Patience(0).run(abort_upload, url, upload)
        if not isinstance(error, FileExistsError | FileNotFoundError):
            raise
    with suppress(FileNotFoundError):  # An earlier try may have worked, and only its answer been lost.
        metadata = _call(url, "head_object").get("Metadata", {})
        return mark["writer"] in metadata.values()
    return False


def _call(url: str, method: str, guard: Guard = lambda: None, **arguments: Any) -> dict[str, Any]:
    store = open_store(url)[0]

    def request() -> dict[str, Any]:
        guard()
        return store.call_s3(method, **_address(url), **arguments)

    return patiently(url, request)


def _address(url: str) -> dict[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return {"Bucket": bucket, "Key": key}
