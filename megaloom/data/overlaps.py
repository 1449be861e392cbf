"""Files that two entries of the `data` section share, through which held-out text would be trained on."""

from collections.abc import Iterable
from pathlib import Path

from megaloom.core.errors import UserError
from megaloom.core.urls import canonical
from megaloom.data.config import split_shares
from megaloom.data.text_encoding import printable


class TrainedFiles:
    def __init__(self, key: str, split: str) -> None:
        self._key, self._split = key, split
        self._owners: dict[str, tuple[str, tuple[str, ...]]] = {}

    def add(self, entry: str, files: Iterable[str | Path]) -> None:
        """A source that is split by itself. Only one with the very same files holds out the same documents."""
        places = tuple(canonical(str(file)) for file in files)
        if places and self._owners.get(places[0], ("", ()))[1] == places:
            return
        for place in places:
            other, theirs = self._owners.setdefault(place, (entry, places))
            if theirs is not places and any(split_shares(self._split)[1:]):
                raise UserError(
                    f"{printable(place)} is in both {printable(other)} and {printable(entry)} of data.{self._key}, so "
                    f"one would train on what the other holds out under data.split={self._split}. Narrow one of "
                    "them, or hold out files of their own in data.valid_paths."
                )

    def first_of(self, files: Iterable[str | Path]) -> str | None:
        """Says which of these held-out files is also trained on, if any."""
        for file in files:
            if owner := self._owners.get(canonical(str(file))):
                return f"{printable(file)} is held out, but data.{self._key}={printable(owner[0])} has it too"
        return None
