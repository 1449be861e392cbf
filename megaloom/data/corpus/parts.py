"""The names of the corpora that the jobs of an array write."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable

from megaloom.core.errors import UserError

_PART = re.compile(r"(.*)\.part(\d{5,})of(\d{5,})(\.bin|\.idx)?")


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
