"""Reads config from YAML and from flags, and words what is wrong with it."""

import re
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from megaloom.core.errors import UserError, suggest

Model = TypeVar("Model", bound=BaseModel)

_INVISIBLE = {"\t": "Indent with spaces, not tabs.", "\xa0": "Replace its no-break spaces with plain ones."}


class _Loader(yaml.SafeLoader):
    """Leaves every scalar but null as text, for the field's type to read.

    YAML's own guesses turn `1e-4` into text, `010` into 8 and a folder called `2026-01-01` into a date.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, the parser recognises UTF-16 and byte-order marks.
        values = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise UserError(f"Can't read the config {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = f", line {mark.line + 1}" if mark else ""
        hints = [hint for character, hint in _INVISIBLE.items() if mark and character in (mark.buffer or "")]
        raise UserError(" ".join([f"{path}{line}: {error.problem}.", *hints])) from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not text in UTF-8 or UTF-16. Save it as UTF-8.") from None
    if values is None:
        raise UserError(f"The config {path} is empty.")
    if not isinstance(values, dict):
        raise UserError(
            f"{path} must hold sections such as model: and train:, not a {type(values).__name__}."
        )
    # A section whose keys are all commented out reads as null.
    return {key: value for key, value in values.items() if value is not None}


def write_yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def parse_flags(flags: Sequence[str]) -> dict[str, Any]:
    """`--a.b 1`, `--a.b=1`, `--a.b x y` for a list, or `--a.b` alone for true. The last of two wins."""
    groups: list[list[str]] = []
    for word in flags:
        if word.startswith("--"):
            groups.append(word[2:].split("=", 1))
        elif groups:
            groups[-1].append(word)
        else:
            raise UserError(f"Expected a flag such as --train.steps 100, not {word!r}.")

    values: dict[str, Any] = {}
    for key, *words in groups:
        parsed = [_parse_value(key, word) for word in words]
        value: Any = parsed if len(parsed) > 1 else parsed[0] if parsed else "true"
        for name in reversed(key.replace("-", "_").split(".")):
            value = {name: value}
        values = merge(values, value)
    return values


def merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_sections = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both_sections else value
    return merged


def validate(model: type[Model], values: dict[str, Any], section: str | None = None) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as invalid:
        errors = [error for error in invalid.errors() if error["type"] != "default_factory_not_called"]
    # A misspelt key is often the cause of the other errors.
    error = next((error for error in errors if error["type"] == "extra_forbidden"), errors[0])
    if error["type"] == "value_error":
        raise UserError(str(error["ctx"]["error"]))

    # A union's location ends with the member that failed, which is no key.
    keys = _known_keys(model)
    names = [str(name) for name in error["loc"] if not isinstance(name, int)]
    prefix = f"{section}." if section else ""
    if error["type"] == "extra_forbidden":
        key = ".".join(names)
        typed = (known for known in keys if ".taken_over." not in known)  # That is a record of ours.
        same_name = [known for known in typed if known.rpartition(".")[2] == names[-1]][:1]
        siblings = [known for known in keys if known.rpartition(".")[0] == key.rpartition(".")[0]]
        hint = suggest(prefix + key, [prefix + known for known in same_name or siblings])
        raise UserError(f"{prefix}{key} is not a config key. {hint}")
    while len(names) > 1 and ".".join(names) not in keys:
        names.pop()
    key = prefix + ".".join(names)
    if error["type"] == "missing":
        raise UserError(f"{key} is missing, and has no default.")
    if error["type"] in ("model_type", "model_attributes_type"):
        raise UserError(f"{key} is a section of keys, so it can't be {error['input']}.")
    reason = re.sub(r"^Input should", "it should", error["msg"]).split(", unable")[0]
    raise UserError(f"{key}={error['input']}: {reason}.")


def _parse_value(key: str, word: str) -> Any:
    if word != "null" and not re.match(r"\[|\{(?![{%#])", word):  # Those begin Jinja text.
        return word
    try:
        return yaml.load(word, _Loader)
    except yaml.YAMLError:
        raise UserError(f"--{key} {word} starts like a list or a mapping, but is not valid YAML.") from None


def _known_keys(model: type[BaseModel]) -> list[str]:
    keys = []
    for name, field in model.model_fields.items():
        keys.append(name)
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                keys += [f"{name}.{key}" for key in _known_keys(kind)]
    return keys
