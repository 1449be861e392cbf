"""Reads a command line against the table, and refuses all that we lack in one message."""

import difflib
import math
from argparse import Namespace
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from megaloom.core.errors import UserError, either
from megaloom.data.text_encoding import printable
from megaloom.tools.megatron.flags import FLAGS, REQUIRED, WITHOUT_EFFECT
from megaloom.training.megatron.model_flags import Flag

_PATTERNS = [pattern for patterns in WITHOUT_EFFECT.values() for pattern in patterns.split()]
_NUMBERS = {int: "a whole number", float: "a number"}


class CommandLine(NamedTuple):
    args: Namespace
    """Every flag of the table, under Megatron's name for its value, with Megatron's default."""
    without_effect: list[str]
    overrides: list[str]
    """Our own `--section.key VALUE` flags."""


def parse(words: Sequence[str]) -> CommandLine:
    """The last of a repeated flag wins."""
    values = {name: flag.default for name, flag in FLAGS.items()}
    without_effect: list[str] = []
    overrides: list[str] = []
    problems: list[str] = []
    for spelling, given in _grouped(words).items():
        name = spelling.replace("_", "-")
        if "." in name or name == "run-dir":
            overrides += [f"--{spelling}", *given]
        elif name in FLAGS:
            try:
                values[name] = _read(FLAGS[name], given)
            except ValueError as error:
                values[name] = None
                problems.append(f"{' '.join([f'--{name}', *given])}: {error}.")
        elif name == "dry-run":
            problems.append("--dry-run needs a CONFIG. --print-config turns the other flags into one.")
        elif any(fnmatchcase(name, pattern) for pattern in _PATTERNS):
            without_effect.append(f"--{spelling}")
        else:
            nearest = difflib.get_close_matches(name, [*FLAGS, *_PATTERNS], n=1, cutoff=0.9)
            hint = f" Did you mean --{nearest[0]}?" if nearest else ""
            problems.append(f"--{spelling}: megaloom lacks it, and it may change what a run computes.{hint}")
    problems += [f"--{name} is missing." for name, value in values.items() if value is REQUIRED]
    if problems:
        lines = ["Remove or change these flags. docs/migrating.md lists those that we take.", *problems]
        raise UserError("\n  ".join(map(printable, lines)))
    args = Namespace(**{name.replace("-", "_"): value for name, value in values.items()})
    return CommandLine(args, without_effect, overrides)


def _grouped(words: Sequence[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for word in words:
        if word.startswith("--"):
            name, *values = word[2:].split("=", 1)
            groups.pop(name, None)  # So that the order is that of the last mention.
            groups[name] = values
        elif groups:
            groups[next(reversed(groups))].append(word)
        else:
            raise UserError(
                f"{printable(word)} is not a flag. Give a CONFIG or Megatron's flags, not both: --print-config "
                "turns the flags into a CONFIG."
            )
    return groups


def _read(flag: Flag, words: list[str]) -> Any:
    if flag.kind is bool:
        if words:
            raise ValueError("it takes no value")
        return True
    if not words:
        raise ValueError("it needs a value")
    if flag.kind is list:
        return words
    if len(words) > 1:
        raise ValueError("it takes one value")
    if isinstance(flag.kind, tuple):
        if words[0] not in flag.kind:
            raise ValueError(f"megaloom has only {either(flag.kind)}")
        return words[0]
    if flag.kind is str:
        return words[0]
    try:
        number = flag.kind(words[0])
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"it takes {_NUMBERS[flag.kind]}, 0 or more")
    return number
