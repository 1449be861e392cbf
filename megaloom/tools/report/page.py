"""Fills the page's template. Jinja escapes whatever came from a run."""

import json
import math
import statistics
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from plotly.offline import get_plotlyjs

from megaloom.core.errors import UserError
from megaloom.core.files import replace_durably
from megaloom.data.text_encoding import printable
from megaloom.tools.report.charts import Chart, colour_of, run_charts, training_charts
from megaloom.tools.report.runs import ReportedRun, config_differences, config_table, read_runs

_SUMMARY: dict[str, tuple[str, Callable[[list[float]], float], str]] = {
    "Rows from the stand-in for CUDA, and no GPU": ("stand_in", sum, "{:,.0f}"),
    "Last step": ("step", max, "{:,.0f}"),
    "Last loss": ("loss", lambda values: values[-1], "{:.4f}"),
    "Last validation loss": ("valid_loss", lambda values: values[-1], "{:.4f}"),
    "Median tokens/s": ("tokens_per_s", statistics.median, "{:,.0f}"),
    "Median MFU": ("mfu", statistics.median, "{:.1%}"),
    "Peak memory": ("memory_gib", max, "{:.2f} GiB"),
    "Skipped steps": ("skipped_steps", sum, "{:,.0f}"),
    "Loss spikes": ("loss_spikes", sum, "{:,.0f}"),
}


def write_report(run_dirs: Sequence[Path], output: Path) -> None:
    if output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The report is a web page, so {output} must end in .html.")
    page = render(read_runs(run_dirs))
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        replace_durably(output, page.encode())
    except OSError as error:
        raise UserError(f"Can't write {output}: {error.strerror}. Name another file with --output.") from None


def render(runs: Sequence[ReportedRun]) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"text": printable, "colour": colour_of, "figure": _figure_data, "number": _number}
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        runs=runs,
        summary=_summary(runs),
        differences=config_differences(runs),
        config=config_table(runs),
        shared=list(training_charts(runs)),
        own=[list(run_charts(run)) for run in runs],
        plotly=get_plotlyjs(),
    )


def _summary(runs: Sequence[ReportedRun]) -> dict[str, list[str]]:
    """For each heading, each run's figure. A heading that no run has is left out."""
    table = {}
    for heading, (key, reduce, form) in _SUMMARY.items():
        series = [run.series(key)[1] for run in runs]
        figures = [reduce(values) if values else None for values in series]
        if any(series):
            table[heading] = [
                "" if figure is None else form.format(figure) if math.isfinite(figure) else "not finite"
                for figure in figures
            ]
    return table


def _number(value: float | None, decimals: int) -> str:
    return "" if value is None else f"{value:,.{decimals}f}" if math.isfinite(value) else "not finite"


def _figure_data(chart: Chart) -> object:
    return json.loads(chart.figure.to_json())
