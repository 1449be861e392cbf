"""What a report reads from a run's folder. It imports no provider and loads no weights."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, FiniteFloat, ValidationError

from megaloom.core.errors import UserError
from megaloom.data.text_encoding import read_text
from megaloom.tools.report.metrics import Row, read_metrics
from megaloom.training.config.config_file import read_yaml
from megaloom.training.run.rollback_record import RollbackRecord, read_records

NOT_SET = "(not set)"


class Span(BaseModel):
    phase: str
    stage: int
    microbatch: int
    start: FiniteFloat
    end: FiniteFloat


class Timeline(BaseModel):
    """One step, in seconds."""

    step: int
    phases: dict[str, list[FiniteFloat]]
    """For each phase, each rank's time in it."""
    pipeline: list[list[Span]]
    """For each rank of the first pipeline, its passes."""


class SourceFigures(NamedTuple):
    """The last that were logged."""

    name: str
    tokens: float | None
    epochs: float | None
    valid_loss: float | None


@dataclass(frozen=True)
class ReportedRun:
    name: str
    rows: list[Row]
    config: dict[str, str]
    """By dotted key."""
    timeline: Timeline | None
    rollbacks: Sequence[RollbackRecord] = ()

    def series(self, key: str) -> tuple[list[float], list[float]]:
        """The steps at which a metric was logged, and its values."""
        rows = [row for row in self.rows if key in row]
        return [row["step"] for row in rows], [row[key] for row in rows]

    @cached_property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in row))

    @cached_property
    def sources(self) -> list[SourceFigures]:
        """Those that gave the most tokens come first."""
        last = {key: value for row in self.rows for key, value in row.items()}
        prefixes = ("tokens_from/", "epochs_of/", "valid_loss_on/")
        names = dict.fromkeys(key.partition("/")[2] for key in last if key.startswith(prefixes))
        # A lone source's loss is logged only as the run's.
        has_own_files = self.config.get("data.valid_paths", "[]") != "[]"
        if len(names) == 1 and "valid_loss" in last and not has_own_files:
            last[f"valid_loss_on/{next(iter(names))}"] = last["valid_loss"]
        found = (SourceFigures(name, *(last.get(prefix + name) for prefix in prefixes)) for name in names)
        return sorted(found, key=lambda source: -(source.tokens or 0))


def read_runs(folders: Sequence[Path]) -> list[ReportedRun]:
    paths = list(dict.fromkeys(Path(os.path.abspath(folder.expanduser())) for folder in folders))
    return [_read_run(path, name) for path, name in zip(paths, _short_names(paths), strict=True)]


def config_differences(runs: Sequence[ReportedRun]) -> dict[str, list[str]]:
    """Each run's value of the keys on which they differ. That their folders do is no news."""
    known = config_table([run for run in runs if run.config])
    differing = {key for key, values in known.items() if len(set(values)) > 1} - {"run_dir"}
    return {key: values for key, values in config_table(runs).items() if key in differing}


def config_table(runs: Sequence[ReportedRun]) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for run in runs for key in run.config)
    return {key: [run.config.get(key, NOT_SET) for run in runs] for key in keys}


def _read_run(folder: Path, name: str) -> ReportedRun:
    metrics, config, timeline = (folder / file for file in ("metrics.jsonl", "config.yaml", "timeline.json"))
    if not os.path.isdir(folder):
        raise UserError(f"{folder} is not a folder. Name a run's run_dir.")
    if not os.path.lexists(metrics):
        inside = sorted(path.parent for path in folder.glob("*/metrics.jsonl"))
        hint = f"Did you mean {inside[0]}?" if inside else "Name a run's run_dir."
        raise UserError(f"{folder} has no metrics.jsonl. {hint}")
    if not (rows := read_metrics(metrics)):
        raise UserError(f"{metrics} has no rows yet. Wait for the run's first logged step.")
    settings = dict(_flattened(read_yaml(config))) if config.exists() else {}
    record = folder / "rollbacks.jsonl"
    rollbacks = read_records(read_text(record).splitlines(), record) if record.exists() else []
    return ReportedRun(
        name, rows, settings, _read_timeline(timeline) if timeline.exists() else None, rollbacks
    )


def _read_timeline(path: Path) -> Timeline:
    try:
        return Timeline.model_validate_json(read_text(path))
    except ValidationError as error:
        raise UserError(f"{path} is damaged ({error.errors()[0]['msg']}). Remove it to go without.") from None


def _flattened(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _as_text(value)


def _as_text(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_text, value))}]"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _short_names(paths: Sequence[Path]) -> list[str]:
    """The ends of the paths, just long enough to tell them apart."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [str(Path(*path.parts[-depth:])) for path in paths]
