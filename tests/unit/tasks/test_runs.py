"""`train.eval_tasks`, and what can go wrong with it."""

import json
import os
import random
import signal

import numpy as np
import pytest
import torch
import yaml

from megaloom import Callback, Config, pretrain
from megaloom.training.tasks.process import HarnessProcess
from tests.support.commands import read_metrics, write_config
from tests.support.ranks import on_ranks
from tests.unit.huggingface.helpers import megaloom, refusal
from tests.unit.report.test_report import report
from tests.unit.tasks import helpers
from tests.unit.tasks.helpers import needs_harness

pytestmark = [pytest.mark.slow, needs_harness]


def config_with(folder, tasks, train=None, **sections):
    folder.mkdir(exist_ok=True)
    model = {"num_layers": 2, "vocab_size": 257, "max_positions": 128, "hidden_dropout": 0.1}
    data = {"tokenizer": "bytes", "split": "100,0,0"}
    train = {"eval_tasks": [str(each) for each in tasks]} | (train or {})
    return write_config(folder, model=model, data=data, train=train, **sections)


class Witness(Callback):
    def on_start(self, run):
        self.seen = []

    def on_log(self, run, row):
        self.seen.append(
            (row["loss"], row["grad_norm"], random.random(), np.random.rand(), torch.rand(()).item())
        )

    def on_end(self, run):
        self.seen.append([each.tolist() for stage in run.stages.values() for each in stage.parameters()])


def witnessed(*paths):
    seen = []
    for path in paths:
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        pretrain(Config.load(path), callbacks=[witness := Witness()])
        seen.append(witness.seen)
    return seen


def scores_in(row):
    return {key: value for key, value in row.items() if "task/" in key}


def test_a_run_logs_its_scores_and_trains_to_the_same_bits(tmp_path, capsys):
    tasks = tmp_path / "tasks"
    helpers.write_choices(tasks)
    helpers.write_pairs(
        tasks, [("a", "b"), ("cd", "e"), ("f", "gh"), ("i", "j")], hook="moody", num_fewshot=1
    )
    helpers.write_prompts(
        tasks, ["a", "bc", "def"], until=["\n"], max_gen_toks=6, do_sample=True, temperature=1
    )
    group = {"group": "all", "task": ["choices"], "aggregate_metric_list": [{"metric": "acc"}]}
    (tasks / "all.yaml").write_text(yaml.safe_dump(group))
    layout = {"parallel": {"pp": 2}}
    scored = config_with(tmp_path / "scored", [tasks], {"steps": 5, "eval_interval": 2}, **layout)
    plain = config_with(tmp_path / "plain", [], {"steps": 5}, **layout)
    for with_tasks, without in on_ranks(4, witnessed, scored, plain):
        assert with_tasks == without

    rows = read_metrics(run := tmp_path / "scored" / "run")
    assert [row["step"] for row in rows if scores_in(row)] == [2, 4, 5]
    assert {"task/all/acc", "subtask/choices/acc_norm", "task/prompts/size"} <= rows[1].keys()
    assert rows[1]["task/pairs/chance"] == rows[4]["task/pairs/chance"]
    assert rows[1]["task/pairs/size"] != rows[4]["task/pairs/size"]
    [curve] = report(run).figures["Benchmark: all/acc"]
    assert curve["x"] == [2, 4, 5]

    # The checkpoint alone, on one rank, with the corpus gone.
    drawn = helpers.take_answers(tasks)
    for path in (tmp_path / "scored").glob("corpus*"):
        path.unlink()
    flags = ["--json", "--train.precision", "fp32", "--train.device", "cpu"]
    found = json.loads(megaloom(capsys, "eval", "--weights", run, "--tasks", tasks, *flags))["tasks"]
    for key, value in scores_in(rows[4]).items():
        _, task, metric = key.split("/")
        assert found[task][metric] == pytest.approx(value, rel=1e-5)
    assert helpers.take_answers(tasks) == drawn


class Orders(Callback):
    """Has the task run a line of Python at some steps."""

    def __init__(self, folder, lines):
        self.folder, self.lines = folder, lines

    def before_step(self, run):
        if run.rank == 0 and run.step in self.lines:
            (self.folder / "order").write_text(self.lines[run.step].format(rank=os.getpid()))


def with_orders(path, folder, lines):
    return pretrain(Config.load(path), callbacks=[Orders(folder, lines)])


def test_a_run_outlives_a_harness_that_is_slow_fails_or_dies_and_still_stops_when_told(tmp_path):
    task = helpers.write_pairs(tmp_path / "tasks", [("a", "b")], hook="moody")
    train, parallel = {"steps": 9, "eval_interval": 1}, {"timeout_minutes": 0.1}
    config = config_with(tmp_path, [task], train, parallel=parallel)
    stop = f"os.kill({{rank}}, {int(signal.SIGTERM)}); time.sleep(1000)"
    lines = {1: "time.sleep(10)", 2: "1 / 0", 3: "os._exit(3)", 5: stop}
    on_ranks(2, with_orders, config, task.parent, lines)
    rows = read_metrics(tmp_path / "run")
    assert [row["step"] for row in rows if scores_in(row)] == [1, 4]
    assert [int(path.name[5:]) for path in (tmp_path / "run" / "checkpoints").glob("step_*")] == [6]


def test_a_harness_that_hangs_is_given_up_and_the_last_step_is_saved(tmp_path, capsys, monkeypatch):
    task = helpers.write_pairs(tmp_path / "tasks", [("a", "b")], hook="moody")
    (task.parent / "order").write_text("time.sleep(1000)")

    class Impatient(Callback):
        def on_start(self, run):
            monkeypatch.setattr(HarnessProcess, "_why_silent", lambda self, _: why_silent(self, 1e9))

    why_silent = HarnessProcess._why_silent
    assert not scores_in(pretrain(Config.load(config_with(tmp_path, [task])), callbacks=[Impatient()]))
    [line] = [line for line in capsys.readouterr().err.splitlines() if "eval_tasks" in line]
    assert "Step 4 gets no scores" in line and "has been silent" in line
    assert list((tmp_path / "run" / "checkpoints").glob("step_*4"))


def test_missing_data_ends_the_job_before_its_first_step(tmp_path, capsys):
    task = helpers.write_choices(tmp_path / "tasks")
    task.with_suffix(".jsonl").unlink()
    line = refusal(capsys, "train", config_with(tmp_path, [task]), "--nproc", 2)
    assert "the task choices or its data can't be loaded" in line and "choices.jsonl" in line
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_a_request_that_comes_last_is_refused_before_the_first_step(tmp_path, capsys):
    tasks = [
        helpers.write_choices(tmp_path / "tasks"),
        helpers.write_prompts(tmp_path / "tasks", ["a"], until=[]),
    ]
    assert "The task prompts, document 0" in refusal(capsys, "train", config_with(tmp_path, tasks))


def test_a_config_is_scored_without_its_teacher_or_its_batch_size(tmp_path, capsys):
    task = helpers.write_choices(tmp_path / "tasks", num_fewshot=0, unsafe_code=True)
    pretrain(Config.load(config_with(tmp_path, [])))
    train = {"distill": {"teacher": str(tmp_path / "gone")}, "global_batch_size": 7, "eval_limit": 3}
    config = config_with(tmp_path, [task], train)
    lines = megaloom(capsys, "eval", config, "--tasks", "--unsafe-code", "--shots", 1).splitlines()
    assert lines[0].endswith("on up to 3 documents a task:")
    assert lines[2].split()[:4] == ["choices", "0", "3", "acc"]
