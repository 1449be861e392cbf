"""Writes docs/config.md from the config's own fields."""

import json
import typing
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from megaloom import Config, ModelProvider
from megaloom.models.families.registry import BUILT_IN, NAMED

PAGE = Path(__file__).parents[1] / "docs/config.md"


def page() -> str:
    fields = Config.model_fields
    sections = {name: field.annotation for name, field in fields.items() if section_in(field)}
    parts = ["# Config\n", "Every key can also be a flag, such as `--train.steps 100`.\n"]
    parts.append(table({name: field for name, field in fields.items() if name not in sections}))
    for name, section in sections.items():
        parts.append(f"## {name}\n")
        if section is ModelProvider:
            parts.append(presets())
        parts.append(table(section.model_fields))
        if section is ModelProvider:
            for kinds, own in own_fields().items():
                parts += [f"### Only for {', '.join(f'`{kind}`' for kind in kinds)}\n", table(own)]
    return "\n".join(parts)


def own_fields() -> dict[tuple[str, ...], dict[str, FieldInfo]]:
    """The fields that families add, by the families that have them alike."""
    owners: dict[str, list[str]] = {}
    fields: dict[str, dict[str, FieldInfo]] = {}
    for kind, provider in NAMED.items():
        for key, field in provider.model_fields.items():
            if key not in ModelProvider.model_fields:
                row = table({key: field})
                owners.setdefault(row, []).append(kind)
                fields[row] = {key: field}
    groups: dict[tuple[str, ...], dict[str, FieldInfo]] = {}
    for row, kinds in owners.items():
        groups.setdefault(tuple(kinds), {}).update(fields[row])
    return groups


def has_plain_default(field: FieldInfo) -> bool:
    return not (field.default_factory or field.is_required() or isinstance(field.default, BaseModel))


def section_in(field: FieldInfo) -> type[BaseModel] | None:
    kinds = (field.annotation, *typing.get_args(field.annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def flattened(fields: dict[str, FieldInfo]) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in fields.items():
        yield name, field
        if (inner := section_in(field)) is not None:
            yield from ((f"{name}.{key}", child) for key, child in flattened(inner.model_fields))


def table(fields: dict[str, FieldInfo]) -> str:
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in flattened(fields):
        is_choice = typing.get_origin(field.annotation) is typing.Literal
        choices = (
            f"One of {', '.join(f'`{x}`' for x in typing.get_args(field.annotation))}." if is_choice else ""
        )
        meaning = " ".join(f"{choices} {field.description or ''}".split())
        rows.append(f"| `{name}` | {shown(field.default) if has_plain_default(field) else ''} | {meaning} |")
    return "\n".join(rows) + "\n"


def presets() -> str:
    rows = [
        "`provider` is [your own class](providers.md), [`transformers`](transformers.md), or a preset "
        "(default: `gpt`), which changes these defaults:\n"
    ]
    for name, provider in BUILT_IN.items():
        defaults = {key: provider.model_fields[key].default for key in ModelProvider.model_fields}
        changed = {
            key: value for key, value in defaults.items() if value != ModelProvider.model_fields[key].default
        }
        rows.append(f"- `{name}`: {', '.join(f'`{key}` {shown(value)}' for key, value in changed.items())}")
    return "\n".join(rows) + "\n"


def shown(value: object) -> str:
    if value is PydanticUndefined:
        return "derived"
    if isinstance(value, BaseModel):
        return value.model_dump_json(exclude_defaults=True)
    return str(value) if isinstance(value, (str, Path)) else json.dumps(value)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
