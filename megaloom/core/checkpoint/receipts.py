"""Passes word of what each rank has written up a tree to the first, through files in the draft's mailbox.

A collector files the pieces that it hears of in pages, and passes on only those. So no rank handles all pieces.
"""

import time
from collections.abc import Callable

from megaloom.core.checkpoint.contents import Contents
from megaloom.core.checkpoint.pages import write_pages
from megaloom.core.errors import UserError
from megaloom.core.files import atomically
from megaloom.core.stores.path import Place, StorePath

FAN_IN = 32
_LEAST_STORE_PAUSE = 0.05


def levels_of(ranks: int) -> int:
    levels = 1
    while FAN_IN**levels < ranks:
        levels += 1
    return levels


def is_collector(rank: int, level: int) -> bool:
    return rank % FAN_IN ** (level + 1) == 0


def leave(contents: Contents, mailbox: Place, rank: int, level: int) -> None:
    path, text = _path_of(mailbox, rank, level), contents.model_dump_json().encode()
    if isinstance(path, StorePath):
        return path.write_bytes(text)
    # A receipt need not outlast a crash, but it must appear whole.
    with atomically(path, durable=False) as receipt:
        receipt.write_bytes(text)


def collect(mailbox: Place, rank: int, ranks: int, level: int, is_late: Callable[[], bool]) -> Contents:
    """Wait for the receipts that `rank` collects at this level, and remove them."""
    start, parts = time.monotonic(), []
    least = _LEAST_STORE_PAUSE if isinstance(mailbox, StorePath) else 0.001
    for sender in range(rank, ranks, FAN_IN**level)[:FAN_IN]:
        while not (path := _path_of(mailbox, sender, level)).exists():
            if is_late():
                raise UserError(f"The files of rank {sender} did not appear in {mailbox}.")
            time.sleep(min(least + (time.monotonic() - start) / 50, 1))
        parts.append(Contents.model_validate_json(path.read_bytes()))
        path.unlink(missing_ok=True)
    return Contents.merged(parts)


def pass_on(contents: Contents, draft: Place, rank: int, level: int, mailbox: Place) -> None:
    leave(write_pages(contents, draft / f"rank_{rank:05d}.{level}.pages"), mailbox, rank, level + 1)


def _path_of(mailbox: Place, rank: int, level: int) -> Place:
    return mailbox / f"rank_{rank:05d}.{level}.receipt"
