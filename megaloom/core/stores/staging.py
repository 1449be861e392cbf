"""Makes a folder on a local disk, and then uploads it."""

import mmap
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megaloom.core.errors import UserError
from megaloom.core.files import writing
from megaloom.core.stores.path import StorePath
from megaloom.core.stores.patience import Patience

_TIDYING_SECONDS = 10


@contextmanager
def uploaded(folder: StorePath, last: tuple[str, ...]) -> Iterator[Path]:
    """Gives a local folder whose files become `folder` if the block ends well.

    Readers must know the folder by the files in `last`, since those arrive once all others have.
    """
    if folder.is_file() or folder.sizes():
        raise UserError(f"{folder} exists and is not an empty folder. Choose another name, or remove it.")
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory(prefix="megaloom-") as draft:
        yield Path(draft)
        names = [str(path.relative_to(draft)) for path in Path(draft).rglob("*") if path.is_file()]
        sent: list[StorePath] = []
        try:
            for name in sorted(names, key=lambda name: (name in last, name)):
                if not (folder / name).create(_mapped(Path(draft, name))):
                    raise UserError(f"Something else is writing to {folder}. Choose another name.")
                sent.append(folder / name)
        except BaseException:
            with suppress(UserError):
                for path in reversed(sent):
                    Patience(_TIDYING_SECONDS).run(path.unlink, True)
            raise


def _mapped(path: Path) -> bytes | memoryview:
    with path.open("rb") as file:
        return (
            memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)) if path.stat().st_size else b""
        )
