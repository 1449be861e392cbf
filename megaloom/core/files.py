"""Writes that survive a crash, and reads that stay inside a checkpoint."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megaloom.core.errors import FailedRead, UserError
from megaloom.core.stores.path import Place, StorePath

# Any other error, such as a missing permission or a stale mount, says nothing about the checkpoint.
_SIGNS_OF_DAMAGE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.EBADMSG)
# NFS gives these for a mere timeout, or after its server has restarted.
_MAY_PASS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT)


class DamagedCheckpoint(UserError):
    """A file of a checkpoint is missing, or is not what was written."""


def write_durably(path: Place, *chunks: bytes | memoryview) -> None:
    if isinstance(path, StorePath):
        return path.upload(*chunks)
    with path.open("wb") as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def atomically(path: Path, durable: bool = True) -> Iterator[Path]:
    """Gives a name at which to make a file or a folder, which takes `path`'s place if the block ends well.

    Whoever reads `path` finds the old content or all of the new, and if it is `durable`, after a crash too.
    """
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        yield draft
        for each in (*draft.rglob("*"), draft) if durable else ():
            sync(each)
        (rename_durably if durable else os.replace)(draft, path)
    finally:
        with suppress(OSError):
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


def replace_durably(path: Place, content: bytes) -> None:
    if isinstance(path, StorePath):
        return path.write_bytes(content)
    with atomically(path) as draft:
        draft.write_bytes(content)


def rename_durably(source: Path, target: Path) -> None:
    os.replace(source, target)
    sync(target.parent)


def sync(path: Path) -> None:
    """Make a file durable, or the names in a folder, which syncing the files does not."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems have no such call.
            raise
    finally:
        os.close(descriptor)


def inside(folder: Place, name: str) -> Place:
    """The file that a checkpoint calls `name`. Neither the name nor a link may lead out of `folder`."""
    path = folder / name
    if "\0" in name or not _stays_in(folder, name):
        raise DamagedCheckpoint(f"{name!r} leads out of {folder}. A checkpoint must hold its own files.")
    if isinstance(path, Path) and path.exists() and not path.is_file():
        raise DamagedCheckpoint(f"{path} is not a regular file.")
    return path


def _stays_in(folder: Place, name: str) -> bool:
    if isinstance(folder, StorePath):  # To fsspec, :: chains another URL on.
        return "::" not in name and not {"", ".."}.intersection(name.split("/"))
    return Path(os.path.realpath(folder / name)).is_relative_to(os.path.realpath(folder))


@contextmanager
def reading(path: Place) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        other = FailedRead if error.errno in _MAY_PASS else UserError
        kind = DamagedCheckpoint if error.errno in _SIGNS_OF_DAMAGE else other
        raise kind(f"Can't read {path}: {error.strerror}.") from None


@contextmanager
def writing(path: Place) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Can't write to {path}: {error.strerror or error}.") from None
