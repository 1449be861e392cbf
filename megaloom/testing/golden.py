"""Trains a config, and compares its curves with stored ones."""

import json
import math
import os
import platform
import re
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from megaloom.core.device.hardware import default_device, gpu_name
from megaloom.core.errors import RankFailed, UserError, suggest
from megaloom.core.files import replace_durably, writing
from megaloom.testing.ranks import ConfigOrPath, as_config, on_ranks
from megaloom.tools.report.metrics import read_metrics
from megaloom.training.callbacks import Row
from megaloom.training.config.config_file import write_yaml
from megaloom.training.config.schema import Config
from megaloom.training.loop import pretrain
from megaloom.training.run.mirror import METRICS

_DEFAULT_TOLERANCES = {"loss": 1e-5, "valid_loss": 1e-5, "grad_norm": 1e-4, "lr": 1e-12}
# These belong to a machine and vary from step to step, so one figure stands for a run, and less is no failure.
_COSTS: dict[str, Callable[[list[float]], float]] = {"step_time": statistics.median, "memory_gib": max}


def check_golden(
    config: ConfigOrPath,
    path: str | os.PathLike[str],
    *,
    nproc: int = 1,
    launcher: Sequence[str | os.PathLike[str]] | None = None,
    tolerances: Mapping[str, float | None] | None = None,
    per_platform: bool = False,
    update: bool | None = None,
    timeout: float | None = 600,
) -> list[Row]:
    """Train in a temporary folder, and raise AssertionError where the metrics leave the curve at `path`.

    `launcher` is a command to train with, which is given a config file; by default `nproc` ranks start here.
    `tolerances` are relative, by metric or glob, and None leaves a metric out. `update`, or UPDATE_GOLDEN=1
    in the environment, stores the curve instead. Returns the run's rows.
    """
    __tracebackhide__ = True
    given = dict(tolerances or {})
    for key, limit in given.items():
        if limit is not None and not 0 <= limit < math.inf:
            raise UserError(f"The tolerance {limit} for {key} must be 0 or more, or None to leave it out.")
    if launcher is not None and nproc != 1:
        raise UserError(f"nproc={nproc} starts ranks, and so does the launcher. Give one of them.")
    if update is None:
        update = os.environ.get("UPDATE_GOLDEN", "0") not in ("", "0")
    config = as_config(config)
    has_costs = any(_tolerance(key, given) is not None for key in _COSTS)
    shared = Path(path)
    own = shared.with_name(f"{shared.stem}.{_platform(config)}{shared.suffix}")
    file = own if per_platform or has_costs or own.exists() else shared
    if not update and not file.exists():
        raise AssertionError(f"There is no curve at {file}. Run once with UPDATE_GOLDEN=1 to store one.")
    stored = [] if update else read_metrics(file)

    rows = _train(config, nproc, launcher, timeout)
    logged = {key for row in rows for key in row}
    for pattern in given:
        if not any(_covers(pattern, key) for key in logged):
            raise UserError(f"The run logs no {pattern}, which has a tolerance. {suggest(pattern, logged)}")
    keys = logged.union(*stored)
    limits = {key: limit for key in keys if (limit := _tolerance(key, given)) is not None}
    if update:
        _store(file, rows, limits)
    elif problems := list(_differences(rows, stored, limits)):
        lines = [f"The run left the curve in {file}:", *(f"  {problem}" for problem in problems)]
        raise AssertionError("\n".join([*lines, "If that is meant, run again with UPDATE_GOLDEN=1."]))
    return rows


def _platform(config: Config) -> str:
    on_gpu = config.train.device != "cpu" and default_device().type == "cuda"
    name = gpu_name() if on_gpu else f"cpu {platform.machine()}"
    return re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-")


def _tolerance(key: str, given: Mapping[str, float | None]) -> float | None:
    """A metric's own entry, or else the last that covers it."""
    if key in given:
        return given[key]
    entries = [*_DEFAULT_TOLERANCES.items(), *given.items()]
    covering = [limit for pattern, limit in entries if _covers(pattern, key)]
    return covering[-1] if covering and key != "step" else None


def _covers(pattern: str, key: str) -> bool:
    """`loss` also stands for each named loss, such as `loss/span`."""
    return fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}/*")


def _train(
    config: Config, nproc: int, launcher: Sequence[str | os.PathLike[str]] | None, timeout: float | None
) -> list[Row]:
    with tempfile.TemporaryDirectory(prefix="megaloom-golden-") as name:
        run_dir, file = Path(name, "run"), Path(name, "config.yaml")
        own = config.updated(run_dir=run_dir, checkpoint={"dir": None})
        values = own.model_dump(mode="json", exclude_unset=True)
        file.write_text(write_yaml(values), encoding="utf-8")
        if launcher is None:
            on_ranks(nproc, _train_rank, file, timeout=timeout)
        else:
            _launch([*(os.fspath(word) for word in launcher), str(file)], timeout)
        return read_metrics(run_dir / METRICS)


def _train_rank(file: Path) -> None:
    pretrain(Config.load(file))


def _launch(command: list[str], timeout: float | None) -> None:
    try:
        job = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace")
    except OSError as error:
        raise UserError(f"The launcher {command[0]} can't be started: {error.strerror}.") from None
    with job:
        try:
            _, errors = job.communicate(timeout=timeout)
        finally:
            job.terminate()  # Killed outright, a launcher would leave its ranks behind.
    if job.returncode:
        raise RankFailed(f"The launcher exited with status {job.returncode}:\n{errors}")


def _store(file: Path, rows: Sequence[Row], limits: Mapping[str, float]) -> None:
    kept = [{key: value for key, value in row.items() if key == "step" or key in limits} for row in rows]
    # JSON has no NaN. A skipped fp16 step has one for its norm.
    finite = [{key: value if math.isfinite(value) else None for key, value in row.items()} for row in kept]
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        replace_durably(file, "".join(json.dumps(row) + "\n" for row in finite).encode())


def _differences(rows: Sequence[Row], stored: Sequence[Row], limits: Mapping[str, float]) -> Iterator[str]:
    """One line for each metric that fails."""
    if (steps := [row["step"] for row in rows]) != (stored_steps := [row["step"] for row in stored]):
        yield f"it logged {_span(steps)}, but the curve has {_span(stored_steps)}"
        return
    for key, limit in sorted(limits.items()):
        found, expected = ({row["step"]: row[key] for row in side if key in row} for side in (rows, stored))
        if found.keys() != expected.keys():
            yield f"{key} was logged at {_span(list(found))}, but is stored at {_span(list(expected))}"
        elif key in _COSTS:
            # The first step pays for warming up.
            now, then = (_COSTS[key](list(side.values())[len(side) > 1 :]) for side in (found, expected))
            if now > then * (1 + limit):
                yield f"{key} is {now:.4g}, more than {limit:.0%} above the stored {then:.4g}"
        elif off := [step for step in found if not _is_close(found[step], expected[step], limit)]:
            yield (
                f"{key} is {found[off[0]]:.9g} at step {off[0]}, not {expected[off[0]]:.9g} (tolerance {limit:g}); "
                f"{len(off)} of {len(found)} steps differ"
            )


def _is_close(found: float, expected: float, limit: float) -> bool:
    return abs(found - expected) <= limit * abs(expected) or (math.isnan(found) and math.isnan(expected))


def _span(steps: Sequence[float]) -> str:
    return f"{len(steps)} steps ({steps[0]} to {steps[-1]})" if steps else "no step"
