"""Writes the last section of docs/migrating.md from the table of Megatron's flags."""

import textwrap
from pathlib import Path

from megaloom.tools.megatron.flags import TABLE, WITHOUT_EFFECT
from megaloom.training.megatron.model_flags import Flag

PAGE = Path(__file__).parents[1] / "docs/migrating.md"
_HEADING = "\n## Flags\n"


def page() -> str:
    parts = [PAGE.read_text(encoding="utf-8").partition(_HEADING)[0] + _HEADING]
    parts.append("A value is copied to its key unless the last column says more. Defaults are in brackets.\n")
    for group, flags in TABLE.items():
        parts += [f"### {group}\n", "\n".join(["| Flag | Key | |", "|---|---|---|", *map(row, flags), ""])]
    parts += [
        "### Without effect\n",
        "These are accepted, and listed in one notice. `*` stands for any text.\n",
    ]
    for group, patterns in WITHOUT_EFFECT.items():
        names = ", ".join(f"`--{pattern}`" for pattern in patterns.split())
        parts.append(textwrap.fill(f"**{group}:** {names}", 120, break_on_hyphens=False) + "\n")
    return "\n".join(parts)


def row(flag: Flag) -> str:
    default = "" if flag.default is None or flag.default is False else f" [{flag.default}]"
    choices = f"takes {', '.join(f'`{name}`' for name in flag.kind)}" if isinstance(flag.kind, tuple) else ""
    key = f"`{flag.key}`" if flag.key else ""
    return f"| `--{flag.name}`{default} | {key} | {'; '.join(filter(None, [choices, flag.note]))} |"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
