"""Where rows of metrics go: a file, TensorBoard, and the console. No failure of theirs ends a run."""

import json
import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from megaloom.core.device.stand_in import DEVICE_NAME
from megaloom.data.text_encoding import printable
from megaloom.training.callbacks import Callback, Row, Run
from megaloom.training.console import warn
from megaloom.training.monitor.profiling import Profiler
from megaloom.training.monitor.wandb_logger import WeightsAndBiases
from megaloom.training.run.folder import METRICS

_NOTABLE_WAIT, _NOTABLE_SHARE = 0.02, 0.05  # Seconds, and of a step's time.


def open_loggers(run: Run, chosen: Sequence[Callback] | None) -> list[Callback]:
    """This rank's loggers. `chosen` ones take the place of the console's and TensorBoard's."""
    if chosen is None and run.rank == 0:
        chosen = [TensorBoard(), ProgressBar() if sys.stdout.isatty() else PlainLines()]
    train = run.config.train
    always: list[Callback] = [MetricsFile()] if run.rank == 0 else []
    if train.wandb is not None and run.rank == 0:
        always.append(WeightsAndBiases(train.wandb))
    if train.profile is not None and run.rank in train.profile.ranks:
        always.append(Profiler(train.profile))
    return [Guarded(logger) for logger in (*always, *(chosen or ()))]


class Guarded(Callback):
    """Keeps a logger's failures from ending the run. It is tried again at each row, if it ever started."""

    def __init__(self, logger: Callback) -> None:
        self._logger, self._has_started, self._has_warned = logger, True, False

    def on_start(self, run: Run) -> None:
        self._has_started = self._try("on_start", run)

    def before_step(self, run: Run) -> None:
        self._try("before_step", run)

    def after_step(self, run: Run) -> None:
        self._try("after_step", run)

    def on_log(self, run: Run, row: Row) -> None:
        self._try("on_log", run, dict(row))

    def on_evaluation(self, run: Run, split: str, metrics: Row) -> None:
        self._try("on_evaluation", run, split, dict(metrics))

    def on_rollback(self, run: Run) -> None:
        self._try("on_rollback", run)

    def on_end(self, run: Run) -> None:
        self._try("on_end", run)

    def close(self) -> None:
        self._try("close")

    def _try(self, method: str, *arguments: Any) -> bool:
        try:
            if self._has_started:
                getattr(self._logger, method)(*arguments)
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                failure = f"{type(self._logger).__name__}.{method} failed ({type(error).__name__}: {error})"
                with suppress(OSError):
                    warn(printable(f"{failure}. The run goes on, but this log may lack rows."))
            return False
        return True


class MetricsFile(Callback):
    """One JSON object a line."""

    def on_log(self, run: Run, row: Row) -> None:
        # Opened for each row, so that it recovers from a full disk or a stale handle.
        with (run.config.run_dir / METRICS).open("ab", buffering=0) as file:
            line, end = (json.dumps(finite_or_null(row)) + "\n").encode(), file.tell()
            if file.write(line) < len(line):
                file.truncate(end)  # Half a row would spoil the next one too.
                raise OSError("the disk took only part of a row")


class TensorBoard(Callback):
    def on_start(self, run: Run) -> None:
        from torch.utils.tensorboard import SummaryWriter  # Slow to import, and only one rank needs it.

        # Hides what an earlier job logged for the steps that will be trained again.
        folder = run.config.run_dir / "tensorboard"
        self._writer = SummaryWriter(str(folder), purge_step=run.step + 1, flush_secs=10)

    def on_log(self, run: Run, row: Row) -> None:
        for key, value in row.items():
            if key != "step":
                self._writer.add_scalar(key, value, run.step)

    def on_rollback(self, run: Run) -> None:
        self.close()
        self.on_start(run)

    def close(self) -> None:
        self._writer.close()


class PlainLines(Callback):
    def on_log(self, run: Run, row: Row) -> None:
        train = run.config.train
        samples_left = train.batches.samples_after(train.steps) - train.batches.samples_after(run.step)
        seconds_left = samples_left / row["batch_size"] * row["step_time"]
        details = f"grad norm {row['grad_norm']:.3f} | lr {row['lr']:.2e}"
        left = "" if "stand_in" in row else f" | {timedelta(seconds=round(seconds_left))} left"
        print(f"step {run.step}/{train.steps} | {_headline(row)} | {details}{left}", flush=True)
        for line in _notices(row):
            print(line, flush=True)


class ProgressBar(Callback):
    def on_start(self, run: Run) -> None:
        self._progress = Progress(
            MofNCompleteColumn(),
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(markup=False, highlight=False),
            refresh_per_second=2,
            speed_estimate_period=600,
            expand=True,
        )
        self._task = self._progress.add_task("starting", total=run.config.train.steps, completed=run.step)
        self._progress.start()

    def on_log(self, run: Run, row: Row) -> None:
        self._progress.update(self._task, completed=run.step, description=_headline(row))
        for line in _notices(row):
            self._progress.console.print(line)

    def close(self) -> None:
        self._progress.stop()


def finite_or_null(row: Row) -> dict[str, float | None]:
    """JSON has no NaN."""
    numbers = {key: value if isinstance(value, int) else float(value) for key, value in row.items()}
    return {key: value if math.isfinite(value) else None for key, value in numbers.items()}


def _headline(row: Row) -> str:
    if "stand_in" in row:
        return f"loss {row['loss']:.4f} | {DEVICE_NAME}"
    mfu = "" if math.isnan(row["mfu"]) else f" | MFU {row['mfu']:.0%}"
    line = f"loss {row['loss']:.4f} | {row['tokens_per_s']:,.0f} tokens/s{mfu} | {row['memory_gib']:.1f} GiB"
    if "margin" in row and "accuracy" in row:
        line += f" | margin {row['margin']:.3f} | accuracy {row['accuracy']:.0%}"
    if (wait := row.get("data_wait", 0)) > max(_NOTABLE_WAIT, _NOTABLE_SHARE * row["step_time"]):
        line += f" | waited {wait:.2f} s a step for data (see data.workers)"
    return line


def _notices(row: Row) -> list[str]:
    lines = []
    if "skipped_steps" in row:
        lines.append(f"skipped {row['skipped_steps']} with a gradient that was not finite")
    for split, title in (("valid", "validation"), ("test", "test")):
        if f"{split}_loss" in row:
            lines.append(f"{title} loss {row[f'{split}_loss']:.4f}")
            if f"{split}_perplexity" in row:
                lines[-1] += f", perplexity {row[f'{split}_perplexity']:.2f}"
    lines += [f"{key.removeprefix('task/')} {row[key]:.4f}" for key in row if key.startswith("task/")]
    return [f"step {row['step']}: {line}" for line in lines]
