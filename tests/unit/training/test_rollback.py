"""A run that rolls back ends with the bits of one that was told to pass over those steps."""

import json
import math
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megaloom import Callback, Config, UserError, pretrain
from megaloom.core.checkpoint import open_checkpoint, store
from megaloom.data import Datasets
from megaloom.models import LlamaProvider
from megaloom.tools.report.page import render
from megaloom.tools.report.runs import read_runs
from megaloom.training.run.checkpointing import Checkpointing
from megaloom.training.run.folder import RunFolder
from megaloom.training.run.rollback import Rollback
from tests.support.commands import read_metrics, write_config, write_corpus
from tests.support.ranks import on_ranks
from tests.unit.checkpoint.helpers import assert_identical, flip_byte
from tests.unit.data import raw_text
from tests.unit.stores.helpers import state_of

slow = pytest.mark.slow


@pytest.fixture
def config(tmp_path):
    train = {"steps": 24, "global_batch_size": 2, "micro_batch_size": 1, "rollback": {"skip_steps": 2}}
    sections = {"model": {"num_layers": 1, "dropout": 0.1}, "checkpoint": {"interval": 5}}
    return Config.load(write_config(tmp_path, train=train, optimizer={"lr": 0.01}, **sections))


class Poison(Callback):
    """The batches of `steps` wreck the weights, padding and all, so the step after each is the first bad one."""

    def __init__(self, *steps, factor=math.nan):
        self.steps, self.factor, self.trained, self.returns = steps, factor, [], []

    def after_step(self, run):
        self.trained.append(run.step)
        if run.step in self.steps:
            run._model.trainer.optimizer.await_parameters()
            run._model.trainer.optimizer.settle()
            for shard in run._model.trainer.optimizer.shards.values():
                shard.master.mul_(self.factor)
            run._model.trainer.optimizer.publish()

    def on_rollback(self, run):
        self.returns.append(run.step)

    def state_dict(self):
        return {"trained": self.trained}

    def load_state_dict(self, state):
        self.trained = state["trained"]


class Killed(Exception):
    pass


def job(config, *callbacks, **train):
    pretrain(config.updated(train=train), callbacks=callbacks, loggers=[])


def told(config, skip_data):
    changes = {"train": {"rollback": None, "skip_data": skip_data}, "checkpoint": {"dir": None}}
    return config.updated(run_dir=config.run_dir.with_name("told"), **changes)


def records(config):
    path = config.run_dir / "rollbacks.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def decisions(config):
    return [(each["skip_first"], each["skip_last"], each["attempt"]) for each in records(config)]


def saved_steps(config):
    return sorted(store.saved_steps(config.run_dir / "checkpoints"))


def curve(config):
    return [(row["step"], row["loss"], row["grad_norm"]) for row in read_metrics(config.run_dir)]


def assert_same_end(config, expected):
    assert_identical(state_of(config.run_dir), state_of(expected.run_dir))
    ours, theirs = open_checkpoint(config.run_dir), open_checkpoint(expected.run_dir)
    assert ours.step == config.train.steps and ours.extras["data"] == theirs.extras["data"]
    assert all(tensor.isfinite().all() for tensor in state_of(config.run_dir).values())


def assert_as_told(config, skip_data):
    job(expected := told(config, skip_data))
    assert_same_end(config, expected)
    assert curve(config) == curve(expected)


def test_a_divergence_is_undone_and_reported(config, capsys):
    pretrain(config, callbacks=[poison := Poison(9, factor=30)])
    assert "Rolled back to step 5, and steps 8-19 pass over their data" in capsys.readouterr().out
    assert_as_told(config, "8-19")
    kept = [*range(1, 8), *range(20, 25)]
    assert (poison.trained, poison.returns) == (kept, [5])
    assert sorted(store.saved_steps(config.run_dir / "checkpoints/rolled_back_1")) == [10, 15]
    assert len(read_metrics(config.run_dir / "checkpoints/rolled_back_1")) == 18
    assert not list(config.run_dir.glob("checkpoints/*/KEEP"))
    events = EventAccumulator(str(config.run_dir / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == kept
    page = render(read_runs([config.run_dir]))
    assert "<td>10-19</td><td>the loss rose from about" in page and "<td>5</td><td>8-19</td>" in page


@pytest.mark.parametrize(
    ("log_interval", "checkpoint"),
    [(100, {"interval": None}), pytest.param(7, {"interval": 1, "keep": 1}, marks=slow)],
)
def test_neither_rows_nor_saves_change_the_decision(config, log_interval, checkpoint):
    config = config.updated(train={"log_interval": log_interval}, checkpoint=checkpoint)
    job(config, Poison(9, factor=30))
    assert decisions(config) == [(8, 19, 1)]
    assert_as_told(config, "8-19")


def test_retention_keeps_a_recent_sound_checkpoint_and_a_spike_triggers_nothing(config):
    class Spike(Callback):
        def on_start(self, run):
            factor = lambda: 300 if run.step in (11, 12, 13, 24) else 1  # noqa: E731
            run.stages[0].final_norm.register_forward_hook(lambda *call: call[-1] * factor())

    config = config.updated(checkpoint={"interval": 2, "keep": 1})
    job(config, Spike())
    assert not records(config) and curve(config)[11][1] > 20
    sound, *later = saved_steps(config)
    assert 8 <= sound <= 24 - 1 - 3 * 2 and len(later) <= 2


class Lasting(Poison):
    """Once step 6 is trained, every step from 10 on wrecks the weights."""

    def after_step(self, run):
        self.steps = range(10, 99) if 6 in self.trained else ()
        super().after_step(run)


@slow
def test_each_attempt_reaches_further_back(config):
    config = config.updated(train={"steps": 17, "max_skipped_steps": 2, "rollback": {"skip_steps": 4}})
    job(config.updated(checkpoint={"interval": 1, "keep": 1}), Lasting())
    assert decisions(config) == [(7, 12, 1), (4, 15, 2)]
    assert_as_told(config, "4-15")


def test_it_gives_up_and_leaves_a_sound_checkpoint_as_the_newest(config):
    config = config.updated(train={"max_skipped_steps": 2, "rollback": {"limit": 1, "skip_steps": 4}})
    for _ in range(2):  # A requeued job has no fresh attempts.
        with pytest.raises(UserError, match=r"after train.rollback.limit=1 rollbacks.*from step 6\."):
            job(config.updated(checkpoint={"interval": 2, "keep": 20}), Lasting())
        assert decisions(config) == [(7, 12, 1)] and saved_steps(config)[-1] == 6


@slow
def test_each_place_has_its_own_attempts(config):
    config = config.updated(train={"steps": 34, "max_skipped_steps": 2, "rollback": {"limit": 1}})
    job(config, Poison(3, 32))
    assert decisions(config) == [(2, 5, 1), (31, 33, 1)]
    assert_as_told(config, "2-5,31-33")


KILLS = {
    "before the status": (Checkpointing, "_retreat_to"),
    "before checkpoints are set aside": (store, "set_aside"),
    "before the metrics": (RunFolder, "rewind_metrics"),
    "before the record": (Rollback, "write_records"),
    "after the record": (Poison, "on_rollback"),
}


def kill_in_the_rollback(config, owner, name, monkeypatch):
    def die(*_, **__):
        raise Killed

    class Arm(Callback):
        def before_step(self, run):
            patch.setattr(owner, name, die)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        job(config, Poison(9, factor=30), Arm())


@pytest.mark.parametrize(
    "where", [pytest.param(where, marks=[] if where == "after the record" else slow) for where in KILLS]
)
def test_a_kill_in_the_middle_changes_nothing(config, where, monkeypatch, capsys):
    kill_in_the_rollback(config, *KILLS[where], monkeypatch)
    job(config, poison := Poison(9, factor=30))
    assert bool(poison.returns) == (where != "after the record")
    assert decisions(config) == [(8, 19, 1)] and "warning" not in capsys.readouterr().err
    assert_as_told(config, "8-19")


@slow
def test_pauses_change_nothing(config):
    for stop in (3, 9, 10, 14, 18, 19, 21, None):
        job(config.updated(checkpoint={"interval": None, "keep": 1}), Poison(9, factor=30), stop_at_step=stop)
    assert decisions(config) == [(8, 19, 1)]
    assert_as_told(config, "8-19")


@slow
def test_going_back_by_hand_undoes_later_decisions_once(config, monkeypatch):
    config = config.updated(checkpoint={"keep": None})
    job(config, Poison(9))
    job(config, steps=25, skip_data="8-19")  # It is no contradiction to name what was passed over.
    config = config.updated(checkpoint={"resume_from": 5})
    job(config, stop_at_step=6)
    assert not records(config) and len(list(config.run_dir.glob("rollbacks.dropped.*"))) == 1
    kill_in_the_rollback(config, Poison, "on_rollback", monkeypatch)
    shutil.rmtree(config.run_dir / "checkpoints/step_00000006")
    job(config, poison := Poison(9))
    assert not poison.returns
    assert_as_told(config.updated(checkpoint={"resume_from": None}), "8-19")


@slow
def test_another_run_takes_the_decisions_of_its_checkpoint(config):
    job(config.updated(checkpoint={"keep": None}), Poison(9))
    source = {"resume_from": config.run_dir / "checkpoints/step_00000010"}
    job(other := config.updated(run_dir=config.run_dir.with_name("other"), checkpoint=source), Poison(9))
    assert records(other) == records(config)
    assert_same_end(other, config)


@slow
@pytest.mark.parametrize("change", [{"optimizer": {"lr": 0.02}}, {"checkpoint": {"load_optimizer": False}}])
def test_steps_from_before_a_change_of_config_are_not_trained_again(config, change):
    expected = told(config, None)
    for each in (config, expected):
        job(each, stop_at_step=8)
    job(config.updated(**change), Poison(9))
    assert decisions(config) == [(9, 19, 1)]
    job(expected.updated(**change), skip_data="9-19")
    assert_same_end(config, expected)


@slow
def test_another_blend_may_be_harder(config, tmp_path):
    class Harder(Callback):
        def on_start(self, run):
            run.stages[0].final_norm.register_forward_hook(lambda *call: call[-1] * 300)

    config = config.updated(train={"steps": 16}, optimizer={"lr": 1e-5})
    job(config, stop_at_step=5)
    job(config.updated(data={"paths": [str(write_corpus(tmp_path / "new", documents=99))]}), Harder())
    assert not records(config) and min(loss for _, loss, _ in curve(config)[5:]) > 20


@slow
def test_a_damaged_checkpoint_only_means_going_further_back(config):
    class Damage(Callback):
        def before_step(self, run):
            if run.step == 12:
                flip_byte(config.run_dir / "checkpoints/step_00000005/rank_00000.safetensors", -1)

    job(config, Poison(9), Damage())
    assert records(config)[0]["to_step"] == 0
    assert_as_told(config, "8-19")


def test_the_checkpoint_of_step_0_does_not_outlive_its_seed(config):
    class Crash(Callback):
        def before_step(self, run):
            raise Killed

    with pytest.raises(Killed):
        job(config, Crash())
    assert saved_steps(config) == [0]
    job(config := config.updated(seed=5, train={"steps": 2}))
    assert_as_told(config, None)


class Stream:
    """The batches of steps 6 to 17 are poisoned."""

    def __init__(self):
        self.number = 0

    def __iter__(self):
        while True:
            tokens = (torch.arange(17) + self.number) % 61
            mask = torch.full((16,), math.nan if 10 <= self.number < 34 else 1.0)
            self.number += 1
            yield {"tokens": tokens[:-1], "labels": tokens[1:], "loss_mask": mask}


class StreamWithState(Stream):
    def state_dict(self):
        return {"number": self.number}

    def load_state_dict(self, state):
        self.number = state["number"]


class Streaming(LlamaProvider):
    has_state: bool = False

    def build_datasets(self, request):
        return Datasets(train=StreamWithState() if self.has_state else Stream())


@slow
@pytest.mark.parametrize(("has_state", "workers"), [(False, 0), (True, 1)])
def test_poisoned_batches_of_an_iterable_are_passed_over(config, has_state, workers):
    config = config.updated(train={"max_skipped_steps": 4, "rollback": {"skip_steps": 0}})
    config = config.updated(data={"workers": workers}, checkpoint={"interval": 4})
    for each in (config, expected := told(config, "6-17")):
        pretrain(each, Streaming(has_state=has_state), loggers=[])
    assert decisions(config) == [(6, 9, 1), (6, 13, 2), (6, 17, 3)]
    assert_same_end(config, expected)


class Reusing(LlamaProvider):
    def build_datasets(self, request, stream=StreamWithState()):  # noqa: B008
        return Datasets(train=stream)


def test_what_cannot_roll_back_is_refused(config):
    with pytest.raises(UserError, match="the same StreamWithState each time"):
        pretrain(config, Reusing())
    with pytest.raises(UserError, match=r"train\.rollback needs checkpoints"):
        job(config.updated(checkpoint={"save": False, "interval": None}))


def drill(config):
    job(config, Poison(9))
    job(told(config, "8-19"))


SPARSE = {"provider": "mixtral", "num_experts": 4, "top_k": 2, "router_bias_rate": 0.01}
BF16 = {"precision": "bf16"}
STRATEGIES = {
    "zero3_muon": (2, {"parallel": {"data_parallel": "zero3"}, "optimizer": {"name": "muon"}, "train": BF16}),
    "tp_pp": (4, {"parallel": {"tp": 2, "pp": 2}, "model": {"num_layers": 2}}),
    "ep_biases": (2, {"parallel": {"ep": 2}, "model": SPARSE}),
    "cp_sgd": (
        2,
        {
            "parallel": {"cp": 2, "context_parallel": "all_to_all"},
            "optimizer": {"name": "sgd", "momentum": 0.9},
        },
    ),
    "offload": (2, {"optimizer": {"offload": True, "state_precision": "bf16"}, "train": BF16}),
    "fp16": (1, {"train": {"precision": "fp16", "initial_loss_scale": 2.0**20, "loss_scale_window": 3}}),
    "lora": (1, {"model": {"lora": {"rank": 4}}, "train": BF16}),
}


@slow
@pytest.mark.parametrize("interval", [5, None], ids=["to_5", "to_0"])
@pytest.mark.parametrize(("ranks", "sections"), STRATEGIES.values(), ids=STRATEGIES)
def test_under_each_strategy(config, ranks, sections, interval):
    config = config.updated(**sections).updated(checkpoint={"interval": interval})
    on_ranks(ranks, drill, config)
    assert decisions(config) == [(8, 19, 1)]
    assert_same_end(config, told(config, None))


@slow
def test_the_decision_outlasts_a_change_of_layout(config):
    config = config.updated(train={"precision": "fp64"}, model={"dropout": 0})
    on_ranks(2, job, config.updated(parallel={"tp": 2}, train={"stop_at_step": 14}), Poison(9, factor=30))
    job(config, Poison(9, factor=30))
    assert decisions(config) == [(8, 19, 1)]
    job(expected := told(config, "8-19"))
    torch.testing.assert_close(state_of(config.run_dir), state_of(expected.run_dir), rtol=1e-7, atol=1e-10)


@slow
@pytest.mark.parametrize("kind", ["texts", "conversations"])
def test_raw_texts_and_conversations_are_read_again_by_new_workers(config, kind, tmp_path):
    data = {"paths": [], "tokenizer": "bytes", "workers": 2, "split": "100", "seq_length": 48}
    texts, path = raw_text.documents(200), tmp_path / "data.jsonl"
    if kind == "texts":
        raw_text.write(path, texts)
    else:
        turns = ([{"role": "user", "content": t[:5]}, {"role": "assistant", "content": t[:9]}] for t in texts)
        raw_text.write(path, turns, key="messages")
        data["chat_template"] = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}|{% endfor %}"
        data["chat_template"] += "{% if add_generation_prompt %}a:{% endif %}"
    drill(config := config.updated(data=data | {kind: [str(path)]}, model={"vocab_size": 260}))
    assert decisions(config) == [(8, 19, 1)]
    assert_same_end(config, told(config, None))
