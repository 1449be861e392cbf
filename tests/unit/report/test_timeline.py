import json
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from megaloom.cli import main
from megaloom.training.monitor.timeline import Stopwatch
from tests.support.commands import read_metrics, write_config
from tests.unit.report.test_report import report


def test_a_real_run_fills_every_chart(tmp_path):
    model = {"provider": "mixtral", "num_experts": 4, "num_layers": 2}
    config = write_config(
        tmp_path, model=model, parallel={"pp": 2, "schedule": "zero_bubble"}, train={"steps": 3}
    )
    assert main(["train", str(config), "--nproc", "4"]) == 0

    timeline = json.loads((tmp_path / "run" / "timeline.json").read_text())
    assert timeline["step"] == 3
    assert [len(seconds) for seconds in timeline["phases"].values()] == [4] * 7
    phases = [("forward", "backward"), ("forward", "backward", "weight gradient")]
    for stage, spans in enumerate(timeline["pipeline"]):
        passes = {(phase, number) for phase in phases[stage] for number in (0, 1)}
        assert {span["stage"] for span in spans} == {stage}
        assert sorted((span["phase"], span["microbatch"]) for span in spans) == sorted(passes)
        edges = [edge for span in spans for edge in (span["start"], span["end"])]
        assert edges == sorted(edges) and edges[0] >= 0
    assert len(timeline["pipeline"]) == 2

    figures = report(tmp_path / "run").figures
    assert figures["Loss"][0]["y"] == [row["loss"] for row in read_metrics(tmp_path / "run")]
    for words in ("Gradient norm", "Learning", "Throughput", "Peak memory", "Expert", "Time by", "Pipeline"):
        assert any(title.startswith(words) and traces for title, traces in figures.items()), words


def test_only_a_few_logged_steps_are_timed():
    stopwatch = Stopwatch(SimpleNamespace(device=torch.device("cpu")))
    timed = [n for n in range(1, 2001) if stopwatch.for_step(n % 10 == 0, n == 2000) is not nullcontext]
    assert timed == [10, 20, 40, 80, 160, 320, 640, 1280, 1920, 2000]
