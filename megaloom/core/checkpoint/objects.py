"""Checkpoints in an object store, which can't rename. There, a checkpoint is whole or absent by its index.

So the index is the last file to be written or copied, and the first to be removed.
"""

import functools
import re
import sys
from collections.abc import Callable

from megaloom.core.checkpoint.index import INDEX
from megaloom.core.checkpoint.names import KEEP, OWN_FILE, STEP, UNFINISHED
from megaloom.core.stores.failures import Refused
from megaloom.core.stores.path import StorePath
from megaloom.core.stores.patience import concurrently

# Only ours, since another run may lie below this one.
_ASIDE = re.compile(r"(rolled_back|damaged|replaced)_\d+")
_UPLOAD = re.compile(rf"(?:{_ASIDE.pattern}/)?step_(?P<step>\d+)/(?P<name>[^/]+).*|{re.escape(UNFINISHED)}.*")


def is_committed(path: StorePath) -> bool:
    return (path / INDEX).is_file()


def move(path: StorePath, target: StorePath) -> None:
    sizes = path.sizes()
    for names in (sizes.keys() - {INDEX}, sizes.keys() & {INDEX}):
        concurrently(lambda name: (path / name).copy_to(target / name, sizes[name]), names)
    _remove(path, set(sizes))


def remove(path: StorePath) -> None:
    _remove(path, set(path.sizes()))


def remove_abandoned(folder: StorePath, is_over: Callable[[int], bool]) -> None:
    """What killed jobs have left of the steps that `is_over`, and of which no upload can be under way."""
    children = folder.iterdir()
    asides = [path for aside in children if _ASIDE.fullmatch(aside.name) for path in aside.iterdir()]
    steps = [
        path for path in children + asides if (name := STEP.fullmatch(path.name)) and is_over(int(name[1]))
    ]
    concurrently(remove_if_abandoned, steps)
    for path in children:
        if path.name.startswith(UNFINISHED):
            remove(path)

    def is_abandoned(name: str) -> bool:
        match = _UPLOAD.fullmatch(name)
        return bool(
            match and (not match["step"] or (is_over(int(match["step"])) and _is_ours(match["name"])))
        )

    try:
        folder.abort_uploads(is_abandoned)
    except Refused as refusal:  # That takes permissions of its own, and a run can do without.
        _warn_once(f"Unfinished multipart uploads are left in place, and may be billed: {refusal}")


def remove_if_abandoned(path: StorePath) -> None:
    """A file of the user's keeps it, as it would keep a checkpoint."""
    if not is_committed(path) and INDEX not in (names := set(path.sizes())) and all(map(_is_ours, names)):
        _remove(path, names)


def _is_ours(name: str) -> bool:
    return name == KEEP or OWN_FILE.fullmatch(name.partition("/")[0]) is not None


def _remove(path: StorePath, names: set[str]) -> None:
    for some in (names & {INDEX}, names - {INDEX}):
        concurrently(lambda name: (path / name).unlink(missing_ok=True), some)


@functools.cache
def _warn_once(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr, flush=True)
