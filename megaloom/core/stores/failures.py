"""What a store's error means, and how to word it with no credential in it."""

import errno
import os
import re
from collections.abc import Iterator

from megaloom.core.errors import UserError

# Azure's container@account and the hub's name@revision are no secrets, and nor is host:port/a@b.
SECRET = re.compile(
    r"(?<=://)(?:[^/\s:@]*:(?!\d+/)[^\s@]*@)|(?:(?<=http://)|(?<=https://))[^/\s@]+@"
    r"|[?&][\w-]*(?:token|sig|signature|key|keyid|credential|secret|password)=[^\s\"']*",
    re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile(r"SECRET|TOKEN|PASSWORD|_KEY")
_NO_CREDENTIALS = ("NoCredentialsError", "PartialCredentialsError", "DefaultCredentialsError")
_MISUSE = ("ParamValidationError", "ProfileNotFound", "ConfigParseError", "NotImplementedError")
# S3 gives these the status 400, though the network is at fault.
_PASSING_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch")
_PASSING_STATUSES = (408, 409, 425, 429, 499)


class Refused(UserError):
    """The store has understood a request, and won't do it."""


def answer_in(error: Exception, url: str) -> Exception | None:
    """What to raise if the store has given its answer. None for a failure that may pass."""
    chain = list(_causes(error))
    kinds = {type(each).__name__ for each in chain}
    modules = {type(each).__module__ for each in chain}
    status, code = next(filter(any, map(_response_to, chain)), (0, ""))
    if isinstance(error, UserError | IsADirectoryError | TypeError):
        return error
    # A broken answer, to which the client itself gives a status of 400.
    if "aiohttp.http_exceptions" in modules:
        return None
    if kinds.intersection(_NO_CREDENTIALS):
        return Refused(
            f"{url} needs credentials, and none were found. Give them in the store's own variables or files, "
            "such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    if code == "NoSuchBucket":
        return Refused(f"The bucket of {url} does not exist. Check its name and the endpoint, or create it.")
    if (status >= 500 and status != 501) or status in _PASSING_STATUSES or code in _PASSING_CODES:
        return None
    if status == 412 or isinstance(error, FileExistsError):
        return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), url)
    if status in (401, 403) or isinstance(error, PermissionError):
        return Refused(f"{url} refuses access ({cause_of(error)}). Check the credentials.")
    if status == 404 or isinstance(error, FileNotFoundError):
        # fsspec's HTTP client calls a file missing whatever kept it from looking.
        is_cut_off = not status and any(
            isinstance(each, OSError) and not isinstance(each, FileNotFoundError) for each in chain
        )
        is_cut_off |= not status and any(module.startswith("aiohttp") for module in modules)
        return None if is_cut_off else FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    if status >= 300 or kinds.intersection(_MISUSE):
        return Refused(
            f"{url} refuses the request ({cause_of(error)}). Check the URL and the store's settings."
        )
    return None


def cause_of(error: BaseException) -> str:
    while isinstance(error, FileNotFoundError) and error.__cause__ is not None:
        error = error.__cause__
    text = SECRET.sub("", re.sub(r"^\[Errno \d+\] ", "", str(error).strip().partition("\n")[0]))
    for name, value in os.environ.items():  # A server may quote what it was sent.
        if len(value) >= 8 and _SECRET_VARIABLE.search(name):
            text = text.replace(value, f"${name}")
    return "".join(filter(str.isprintable, text)).rstrip(".") or type(error).__name__


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _response_to(error: BaseException) -> tuple[int, str]:
    """The HTTP status and S3's code, wherever the client keeps them. 0 if no answer came."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return status, response.get("Error", {}).get("Code", "")
    places = ((error, "status"), (error, "code"), (response, "status_code"))
    numbers = (getattr(holder, name, None) for holder, name in places)
    return next((n for n in numbers if isinstance(n, int) and 300 <= n < 600), 0), ""
