"""Local copies of stored files, for code that maps a file or hands its name to a library."""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from megaloom.core import urls
from megaloom.core.errors import UserError
from megaloom.core.files import atomically, writing
from megaloom.core.paths import place_of
from megaloom.core.stores.path import Place, StorePath

_BYTES_AT_ONCE = 2**26
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "created", "Last-Modified")
_TOKENIZER_FILES = (
    "tokenizer*.json",
    "*vocab*.json",
    "*vocab*.txt",
    "*merges*.txt",
    "*.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "config.json",
)
_TEMPLATES = "additional_chat_templates"


def version_of(details: urls.Details) -> str:
    """Changes whenever the file's content does."""
    mark = str(next((details[key] for key in _VERSION_KEYS if details.get(key)), "")).strip('"')
    return f"{details['size']} {mark}"


def local_copy(folder: StorePath, files: Mapping[str, urls.Details]) -> Path:
    """A local folder of that name with these files, by relative path. A host fetches each version once."""
    versions = sorted((name, version_of(details)) for name, details in files.items())
    home = _cache() / hashlib.sha256(repr((folder.url, versions)).encode()).hexdigest()[:32]
    copy = home / folder.name
    with writing(home):
        copy.mkdir(parents=True, exist_ok=True)
        with (home / ".lock").open("a") as lock:
            with suppress(OSError):  # Without locks, ranks only repeat each other's work.
                fcntl.flock(lock, fcntl.LOCK_EX)
            for name, details in files.items():
                if not (copy / name).exists():
                    _download(folder / name, details, copy / name)
    return copy


def files_like(folder: StorePath, patterns: Iterable[str]) -> dict[str, urls.Details]:
    return {
        name: urls.with_size(f"{folder}/{name}", details)
        for name, details in urls.children_of(folder.url).items()
        if details["type"] == "file" and any(fnmatchcase(name, pattern) for pattern in patterns)
    }


def local_tokenizer(spec: str | Place) -> str:
    """For the URL of a tokenizer's folder or file, the path of a copy. Anything else stays as it is."""
    if not isinstance(spec, StorePath) and not urls.is_url(spec):
        return os.fspath(spec)
    if isinstance(place := place_of(spec), Path):
        return str(place)
    folder, name = (place.parent, place.name) if place.is_file() else (place, "")
    if not (files := files_like(folder, (*_TOKENIZER_FILES, name))):
        raise UserError(f"There is no tokenizer at {spec}. Name its folder or its file.")
    files |= {
        f"{_TEMPLATES}/{file}": each for file, each in files_like(folder / _TEMPLATES, ["*.jinja"]).items()
    }
    return str(local_copy(folder, files) / name)


def _download(source: StorePath, details: urls.Details, target: Path) -> None:
    size = details["size"]
    target.parent.mkdir(exist_ok=True)
    with atomically(target) as draft, draft.open("wb") as file:
        for start in range(0, size, _BYTES_AT_ONCE):
            source.read_into(start, memory := memoryview(bytearray(min(_BYTES_AT_ONCE, size - start))))
            file.write(memory)
        if (now := urls.details_of(source.url)) is None or version_of(now) != version_of(details):
            raise UserError(f"{source} changed while it was being read. Start again.")


def _cache() -> Path:
    folder = Path(tempfile.gettempdir(), f"megaloom-stores-{os.getuid()}")
    with writing(folder):
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise UserError(f"{folder} belongs to another user. Set TMPDIR to a folder of your own.")
    return folder
