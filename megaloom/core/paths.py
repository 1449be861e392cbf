"""Paths that can't mean what the user meant, and files that may only seem to be absent."""

import os
import re
from pathlib import Path

from megaloom.core.errors import UserError
from megaloom.core.stores.path import Place, StorePath
from megaloom.core.urls import is_url, refuse_secrets

# Path() leaves one slash of a URL's two. scp's host:/folder and fsspec's cache::s3:// have the same form.
_REMOTE = re.compile(r"[\w.@:+-]{2,}:")
_VARIABLE = re.compile(r"\$[{(]?[A-Za-z_]\w*[})]?")
# Only these have objects that appear whole, outlast the job, and can be made on condition that they are new.
_WRITABLE = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss")


def place_of(given: str | os.PathLike[str] | StorePath) -> Place:
    """What a path or a URL names, with ~ expanded unless a folder has that very name."""
    if isinstance(given, StorePath):
        return given
    if isinstance(given, str) and is_url(given := given.removeprefix("file://")):
        return StorePath(refuse_secrets(given, "The name of a folder or a file").rstrip("/"))
    return Path(given if os.path.isdir(given) else os.path.expanduser(given))


def checked_place(given: str | os.PathLike[str] | StorePath, setting: str, writes: bool = True) -> Place:
    """Like `local_path`, but it may be in an object store."""
    if isinstance(given, StorePath):
        return given
    if not (isinstance(given, str) and is_url(given := given.removeprefix("file://"))):
        return local_path(given, setting)
    protocol, _, rest = refuse_secrets(given, setting).partition("://")
    if variable := _VARIABLE.search(rest):
        problem = f"holds {variable[0]}, and variables are not expanded. Spell it out, or let a shell do so"
    elif {"", ".", ".."}.intersection(rest.removesuffix("/").split("/")):
        problem = "has an empty or dotted part, as if a variable was not set. Give BUCKET/FOLDER"
    elif writes and protocol not in _WRITABLE:
        problem = "names a store that megaloom does not write to. Give a folder, or s3://, gs:// or az://"
    else:
        return place_of(given)
    raise UserError(f"{setting}={given} {problem}.")


def local_path(given: str | os.PathLike[str], setting: str) -> Path:
    """A place to write to, with ~ expanded. An odd name passes if a folder already has it."""
    text = refuse_secrets(os.path.expanduser(given), setting)
    if not text:
        raise UserError(f"{setting} is empty, as if a variable was not set. Give a path.")
    path = Path(text)
    for number, part in enumerate(path.parts):
        has_scheme = number == 0 and text.startswith(f"{part}//") and part.endswith(":")
        if number == 0 and _REMOTE.fullmatch(part):
            problem = "names a remote store, and only files are written. Give a folder where it is mounted"
            if setting == "run_dir":
                problem += ", or a local one with the store's URL in checkpoint.dir"
        elif number == 0 and part.startswith("~"):
            problem = f"names the home of {part[1:]}, who is no user here. Spell the folder out"
        elif variable := _VARIABLE.search(part):
            name = variable[0]
            problem = f"holds {name}, and variables are not expanded. Spell it out, or let a shell do so"
        else:
            continue
        if not os.path.isdir(Path(*path.parts[: number + 1])):
            raise UserError(f"{setting}={given} {problem}.")
        if has_scheme:
            raise UserError(f"{setting}={given} {problem}. For the local folder of that name, give {path}.")
    return path


def is_there(path: Place) -> bool:
    """Unlike `exists`, it takes neither a failure to look nor a broken link for absence."""
    if isinstance(path, StorePath):
        return path.exists()
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        if os.path.islink(path):
            raise UserError(
                f"{path} is a link to {os.readlink(path)}, which is not there. Restore that, or remove the link."
            ) from None
        return False
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    return True
