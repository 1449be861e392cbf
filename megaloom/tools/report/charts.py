"""The charts of a report, as plotly figures."""

import html
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import plotly.graph_objects as go
from plotly.colors import qualitative

from megaloom.data.text_encoding import printable
from megaloom.tools.report.runs import ReportedRun, Timeline

_CURVES = {
    "loss": "Loss",
    "margin": "Reward margin of the chosen answers",
    "accuracy": "Share of pairs in which the chosen answer leads",
    "grad_norm": "Gradient norm, before clipping",
    "lr": "Learning rate",
    "tokens_per_s": "Throughput, tokens/s",
    "memory_gib": "Peak memory of the fullest rank, GiB",
    "mfu": "Model FLOPs utilisation",
    "expert_overload": "Load of the busiest expert, over an even share",
    "loss_scale": "Loss scale",
    "data_wait": "Wait for data, seconds a step",
}
_BY_SOURCE = {
    "tokens_from/": "Tokens from each source",
    "epochs_of/": "Epochs of each source",
    "valid_loss_on/": "Validation loss on each source",
}
_MAX_SOURCES = 20  # In a chart. The table has all.
_PHASE_COLOURS = {
    "data": "#9c755f",
    "forward": "#4c78a8",
    "backward": "#54a24b",
    "weight gradient": "#72b7b2",
    "overlapped": "#9d755d",
    "waiting": "#d5d9e0",
    "gradient sync": "#f58518",
    "optimizer": "#b279a2",
}
_EXPERT_LOAD = "expert_load/"
_MAX_POINTS = 4000
_MAX_COLUMNS = 400


@dataclass(frozen=True)
class Chart:
    title: str
    figure: go.Figure
    is_wide: bool = False


def colour_of(index: int) -> str:
    return qualitative.D3[index % len(qualitative.D3)]


def training_charts(runs: Sequence[ReportedRun]) -> Iterator[Chart]:
    """The charts that all runs share."""
    logged = list(dict.fromkeys(key for run in runs for key in run.metrics))
    named_losses = {key: f"Loss: {key.removeprefix('loss/')}" for key in logged if key.startswith("loss/")}
    tasks = {key: f"Benchmark: {key.removeprefix('task/')}" for key in logged if key.startswith("task/")}
    for key, title in (_CURVES | named_losses | tasks).items():
        if key in logged:
            held_out = f"valid_{key}" in logged
            yield Chart(title + ", with validation as dots" * held_out, _curves(runs, key))


def run_charts(run: ReportedRun) -> Iterator[Chart]:
    """The charts that can't be overlaid."""
    names = [source.name for source in run.sources[:_MAX_SOURCES]]
    for prefix, title in _BY_SOURCE.items():
        if len(shown := [name for name in names if prefix + name in run.metrics]) > 1:
            yield Chart(title, _by_source(run, prefix, shown, names))
    experts = [key for key in run.metrics if key.startswith(_EXPERT_LOAD)]
    if experts:
        yield Chart("Expert load, as a multiple of an even share", _expert_load(run, experts))
    if run.timeline is not None:
        yield Chart(f"Time by phase and rank, step {run.timeline.step:,}", _phases(run.timeline), not experts)
        yield Chart(f"Pipeline timeline, step {run.timeline.step:,}", _pipeline(run.timeline), is_wide=True)


def _curves(runs: Sequence[ReportedRun], key: str) -> go.Figure:
    figure = _figure("step", showlegend=False, hovermode="x unified")
    for index, run in enumerate(runs):
        name, colour = _plain(run.name), colour_of(index)
        for prefix, mode in (("", "lines"), ("valid_", "markers")):
            steps, values = _thinned(*run.series(prefix + key))
            if steps:
                figure.add_scatter(
                    x=steps,
                    y=values,
                    name=name + " (validation)" * bool(prefix),
                    meta=index,
                    mode=mode if len(steps) > 1 else "markers",
                    line={"color": colour, "width": 1.6},
                    marker={"color": colour, "size": 8, "line": {"color": "white", "width": 1}},
                )
        for rollback in run.rollbacks if key == "loss" else ():
            edges = rollback.skip_first - 0.5, rollback.skip_last + 0.5
            figure.add_vrect(*edges, fillcolor=colour, opacity=0.15, line_width=0, layer="below")
    starts_at_zero = not key.startswith("loss")
    figure.update_yaxes(exponentformat="e" if key == "lr" else "SI")
    figure.update_yaxes(rangemode="tozero" if starts_at_zero else "normal", tickformat=".1%" * (key == "mfu"))
    return figure


def _by_source(run: ReportedRun, prefix: str, shown: list[str], names: list[str]) -> go.Figure:
    figure = _figure("step", hovermode="x unified")
    for name in shown:
        steps, values = _thinned(*run.series(prefix + name))
        mode = "lines+markers" if prefix.startswith("valid") or len(steps) == 1 else "lines"
        line = {"color": colour_of(names.index(name)), "width": 1.6}
        figure.add_scatter(x=steps, y=values, name=_plain(name), mode=mode, line=line)
    return figure


def _thinned(steps: list[float], values: list[float]) -> tuple[list[float], list[float]]:
    """Few enough points for a browser. Each stretch keeps its extremes and a gap, so no spike is lost."""
    if len(steps) <= _MAX_POINTS:
        return steps, values
    array, kept = np.array(values, dtype=float), {0, len(steps) - 1}
    for stretch in np.array_split(np.arange(len(steps)), _MAX_POINTS // 2):
        is_finite = np.isfinite(array[stretch])
        kept.update(stretch[~is_finite][:1])
        if len(finite := stretch[is_finite]):
            kept.update(finite[[array[finite].argmin(), array[finite].argmax()]])
    return [steps[i] for i in sorted(kept)], [values[i] for i in sorted(kept)]


def _expert_load(run: ReportedRun, keys: list[str]) -> go.Figure:
    keys = sorted(keys, key=lambda key: (len(key), key))  # So that 10 comes after 9.
    rows = [row for row in run.rows if keys[0] in row]
    rows = rows[:: -math.ceil(len(rows) / _MAX_COLUMNS)][::-1]
    figure = _figure("step")
    figure.add_heatmap(
        x=[row["step"] for row in rows],
        y=[_plain(key.removeprefix(_EXPERT_LOAD)) for key in keys],
        z=[[round(row.get(key, math.nan) * len(keys), 3) for row in rows] for key in keys],
        colorscale="RdBu_r",
        zmin=0,
        zmax=2,
        colorbar={"thickness": 10, "outlinewidth": 0},
        hovertemplate="step %{x}, expert %{y}: %{z}×<extra></extra>",
    )
    return figure.update_yaxes(title="expert", type="category")


def _phases(timeline: Timeline) -> go.Figure:
    figure = _figure("rank", barmode="stack", hovermode="x unified")
    for phase, seconds in timeline.phases.items():
        ranks, times = list(range(len(seconds))), [1000 * value for value in seconds]
        figure.add_bar(x=ranks, y=times, name=_plain(phase), marker=_fill(phase, 0))
    figure.update_layout(legend={"orientation": "v", "yanchor": "top", "y": 1, "traceorder": "reversed"})
    return figure.update_xaxes(type="category").update_yaxes(title="ms", hoverformat=".1f")


def _pipeline(timeline: Timeline) -> go.Figure:
    height = max(170, 110 + 34 * len(timeline.pipeline))
    figure = _figure("ms since the step began", barmode="overlay", bargap=0.15, height=height)
    spans = [(rank, span) for rank, own in enumerate(timeline.pipeline) for span in own]
    for phase in dict.fromkeys(span.phase for _, span in spans):
        chosen = [(rank, span) for rank, span in spans if span.phase == phase]
        figure.add_bar(
            orientation="h",
            name=_plain(phase),
            marker=_fill(phase, 0.7),
            y=[rank for rank, _ in chosen],
            base=[1000 * span.start for _, span in chosen],
            x=[1000 * (span.end - span.start) for _, span in chosen],
            text=[str(span.microbatch) for _, span in chosen],
            textangle=0,
            textposition="inside",
            insidetextanchor="middle",
            textfont={"color": "white"},
            hoverinfo="text+name",
            hovertext=[
                f"stage {span.stage}, microbatch {span.microbatch}: {1000 * (span.end - span.start):.2f} ms"
                for _, span in chosen
            ],
        )
    figure.update_xaxes(rangemode="tozero")
    return figure.update_yaxes(title="pipeline rank", autorange="reversed", dtick=1, showgrid=False)


def _figure(x_title: str, **layout: object) -> go.Figure:
    axis = {"gridcolor": "#e8ebf0", "zeroline": False, "automargin": True}
    defaults = {
        "template": "none",
        "height": 260,
        "margin": {"l": 48, "r": 12, "t": 12, "b": 40},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#39414f"},
        "legend": {"orientation": "h", "yanchor": "bottom", "y": 1.02, "traceorder": "normal"},
        "hoverlabel": {"namelength": -1},
        "xaxis": axis | {"title": x_title, "exponentformat": "none", "separatethousands": True},
        "yaxis": axis,
    }
    return go.Figure(layout=defaults | layout)


def _fill(phase: str, outline: float) -> dict[str, object]:
    return {"color": _PHASE_COLOURS.get(phase), "line": {"color": "white", "width": outline}}


def _plain(text: str) -> str:
    """plotly reads tags, links among them, in any label."""
    return html.escape(printable(text), quote=False)
