"""The corpora that the jobs of an array write, and whether they add up to the whole."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from megaloom.core.errors import UserError
from megaloom.core.files import reading, replace_durably, writing
from megaloom.core.paths import is_there, place_of
from megaloom.data.corpus.reader import Corpus

_PART = re.compile(r"(.*)\.part(\d{5,})of(\d{5,})(\.bin|\.idx)?")
_NOTE = ".share"


class Share(NamedTuple):
    """Which files a job read."""

    listing: str
    """A fingerprint of all files' names. Not of their sizes, so that a file may be mended for one job."""
    start: int
    stop: int


def note_share(part: str, share: Share) -> None:
    # With the corpus's own fingerprint, since a kill may leave an earlier job's note beside a new pair.
    note = {"corpus": Corpus(part).fingerprint, "share": share._asdict()}
    with writing(path := place_of(part + _NOTE)):
        replace_durably(path, json.dumps(note).encode())


def part_prefix(prefix: str, number: int, jobs: int) -> str:
    if os.path.basename(prefix) in ("", ".", ".."):
        return prefix  # It is refused as a folder.
    return f"{re.sub(r'[.](bin|idx)$', '', prefix)}.part{number:05}of{jobs:05}"


def check_parts(names: Iterable[str]) -> None:
    """A glob over an array's outputs silently lacks the jobs that failed, and may have each of the others twice."""
    found = defaultdict(list)
    for match in filter(None, map(_PART.fullmatch, names)):
        found[match[1], int(match[3])].append(int(match[2]))
    for (prefix, jobs), numbers in found.items():
        if missing := sorted({*range(jobs)} - {*numbers}):
            raise UserError(
                f"{len(missing)} of the {jobs} parts of {prefix} are not given, the first of them "
                f"{part_prefix(prefix, missing[0], jobs)}. Run `megaloom data preprocess --part {missing[0]}/{jobs}` "
                "again, or rename the parts to merge only some."
            )
        if len(numbers) > jobs:
            raise UserError(f"A part of {prefix} is given twice. Name each once, as with {prefix}.part*.idx.")
        parts = [part_prefix(prefix, number, jobs) for number in range(jobs)]
        for (one, first), (other, second) in pairwise(zip(parts, map(_share_of, parts), strict=True)):
            if first.listing != second.listing or first.stop != second.start:
                raise UserError(
                    f"The jobs that wrote {one} and {other} found different files, so text would be lost or "
                    "repeated. Run all jobs again with the same inputs, while no file is being added or changed."
                )


def _share_of(part: str) -> Share:
    fingerprint = Corpus(part).fingerprint
    with reading(path := place_of(part + _NOTE)), suppress(ValueError, KeyError, TypeError):
        if is_there(path) and (note := json.loads(path.read_bytes()))["corpus"] == fingerprint:
            return Share(**note["share"])
    raise UserError(
        f"{path} is missing or another job's, so nothing says which files that part has. Put it beside the part, "
        "run that job again, or rename the parts to merge them unchecked."
    )
