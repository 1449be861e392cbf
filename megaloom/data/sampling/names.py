"""What sources that are files, folders or globs are called in the metrics."""

import re
from collections.abc import Collection, Sequence

_ENDINGS = re.compile(r"(\.(jsonl?|ndjson|parquet|gz|gzip|zstd?|bz2|xz))+$", re.IGNORECASE)


def entry_names(entries: Sequence[str], taken: Collection[str] = ()) -> list[str]:
    """`web` for web.jsonl and web/*.parquet, with as many folders as it takes to tell entries apart."""
    paths = [
        [part for part in _ENDINGS.sub("", entry).split("/") if part.strip("*?.")] or [entry]
        for entry in entries
    ]
    for depth in range(1, max(map(len, paths), default=0) + 1):
        names = ["/".join(parts[-depth:]) for parts in paths]
        if len(set(names)) == len(set(entries)) and not set(names) & set(taken):
            return names
    return list(entries)
