"""Adds to the record of what programs may rely on. A test fails if a recorded line is no longer true."""

import argparse
import importlib
import inspect
import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from megaloom import Config, ModelProvider
from megaloom.cli import build_parser
from megaloom.core.settings import Settings
from megaloom.models.families.registry import NAMED
from megaloom.tools.megatron.flags import TABLE
from scripts.config_reference import flattened, has_plain_default, shown

ROOT = Path(__file__).parents[1]
RECORD = ROOT / "tests/fixtures/public_surface.txt"


def public_modules() -> list[str]:
    return re.findall(
        r"^\| `(megaloom[\w.]*)` \|", (ROOT / "docs/compatibility.md").read_text(), re.MULTILINE
    )


def surface() -> set[str]:
    megatron = {f"pretrain_*.py --{flag.name}" for flags in TABLE.values() for flag in flags}
    return {*python_names(), *config_keys(), *flags_of(build_parser()), *megatron}


def recorded() -> set[str]:
    return set(RECORD.read_text(encoding="utf-8").splitlines())


def python_names() -> Iterator[str]:
    pages = [*(ROOT / "docs").glob("*.md"), *(ROOT / "examples").glob("*.py")]
    manual = "".join(page.read_text(encoding="utf-8") for page in pages)
    named = set(re.findall(r"(?=(?:[.`]|def )(\w+))", manual))
    for module in map(importlib.import_module, public_modules()):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                yield from call_of(path, value)
                continue
            yield path
            if re.search(rf"\b{name}\(", manual) and not issubclass(value, (BaseModel, Exception)):
                yield from call_of(path, value)
            for member in members_of(value) & named:
                yield from call_of(f"{path}.{member}", getattr(value, member, None))


def members_of(kind: type) -> set[str]:
    """Those of our own classes, without config keys, and without what a provider has from its base."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("megaloom.")]
    if issubclass(kind, ModelProvider) and kind is not ModelProvider:
        return set()
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return {name for name in names - set(getattr(kind, "model_fields", ())) if not name.startswith("_")}


def call_of(path: str, value: Any) -> Iterator[str]:
    """One line for what a call needs, and one for each option, so that a new option changes no line."""
    if not callable(value):
        yield path
        return
    parameters = [p for p in inspect.signature(value).parameters.values() if p.name != "self"]
    yield f"{path}({', '.join(p.name for p in parameters if p.default is p.empty)})"
    for position, option in enumerate(parameters):
        if option.default is not option.empty:
            place = "" if option.kind is option.KEYWORD_ONLY else f" at {position}"
            default = re.sub(r" at 0x\w+", "", repr(option.default))
            yield f"{path}: {option.name}={default}{place}"


def config_keys() -> Iterator[str]:
    yield from keys_of("config ", Config.model_fields)
    yield from keys_of("setting ", Settings.model_fields)
    shared = set(keys_of("", ModelProvider.model_fields))
    for name, provider in NAMED.items():
        yield f"provider {name}"
        yield from (f"provider {name}: {key}" for key in set(keys_of("", provider.model_fields)) - shared)


def keys_of(prefix: str, fields: dict[str, FieldInfo]) -> Iterator[str]:
    for name, field in flattened(fields):
        yield f"{prefix}{name}={shown(field.default)}" if has_plain_default(field) else prefix + name
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if typing.get_origin(kind) is typing.Literal:
                yield from (f"{prefix}{name} takes {choice}" for choice in typing.get_args(kind))


def flags_of(parser: argparse.ArgumentParser) -> Iterator[str]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags_of(command)
        elif not isinstance(action, argparse._HelpAction):
            yield from (f"{parser.prog} {name}" for name in action.option_strings or [action.dest.upper()])


if __name__ == "__main__":
    RECORD.write_text("\n".join(sorted(recorded() | surface())) + "\n", encoding="utf-8")
