"""A command's output folder, which appears whole or not at all, and never in the place of other files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megaloom.core.errors import UserError
from megaloom.core.files import atomically, writing
from megaloom.core.stores.path import Place, StorePath
from megaloom.core.stores.staging import uploaded


@contextmanager
def new_folder(folder: Place, last: tuple[str, ...]) -> Iterator[Path]:
    """A draft that becomes `folder` once it is whole. Renaming replaces no folder but an empty one.

    An object store can't rename, so there the files in `last`, by which readers know the folder, arrive last.
    """
    if isinstance(folder, StorePath):
        with uploaded(folder, last) as draft:
            yield draft
        return
    with writing(folder):
        target = Path(os.path.realpath(folder))
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{folder} exists and is not an empty folder. Choose another name, or remove it.")
        if target == Path.cwd():
            raise UserError(
                f"{folder} is the working directory, which can't be replaced. Name a folder in it."
            )
        with atomically(target) as draft:
            draft.mkdir(parents=True)
            yield draft
