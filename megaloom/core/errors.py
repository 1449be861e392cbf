"""Errors that a user can mend, and help with wording them."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Bad input. The message names the setting, the value, the rule and a way out.

    The command line prints it once, with no traceback.
    """


class FailedRead(UserError):
    """The file system failed, and may not the next time. The file may well be sound."""


class RankFailed(Exception):
    """A rank that megaloom started has failed. The message holds its traceback."""


def either(choices: Iterable[object]) -> str:
    """Word a list as "1, 2 or 4"."""
    *others, last = (str(choice) for choice in choices)
    return f"{', '.join(others)} or {last}" if others else last


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or lists them all."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Use {either(names)}."
