"""What the loop does around the steps, seen through `pretrain` and its callbacks."""

import gc
import json
import math
import os
import re
import time
from contextlib import redirect_stdout
from io import StringIO
from types import SimpleNamespace

import pytest
import torch

from megaloom import Callback, Config, UserError, pretrain
from megaloom.core import comm, settings
from megaloom.core.data_parallel.sharded_bucket import stored_part
from megaloom.core.sharding import spec_of
from megaloom.training import launch
from megaloom.training.monitor import slow_ranks
from tests.support.commands import ROOT, read_metrics, write_config
from tests.support.ranks import on_ranks

RAMP = [{"batch_size": 4, "until_samples": 10}]


@pytest.fixture
def config(tmp_path):
    sections = {"train": {"steps": 6, "precision": "fp64"}, "optimizer": {"lr": 0.01, "eps": 1e-3}}
    return Config.load(write_config(tmp_path, model={"num_layers": 2}, **sections))


def train(config, *callbacks, **keys):
    """Returns what was printed."""
    with redirect_stdout(StringIO()) as output:
        pretrain(config.updated(train=keys), callbacks=callbacks, loggers=[])
    return output.getvalue()


def column(config, key):
    return [row.get(key) for row in read_metrics(config.run_dir)]


def saved_steps(config):
    return [int(path.name[5:]) for path in sorted(config.run_dir.glob("checkpoints/step_*"))]


class Diary(Callback):
    def __init__(self):
        self.entries = []

    def on_start(self, run):
        self.entries.append(f"start {run.step}")

    def after_step(self, run):
        self.entries.append(f"step {run.step}")
        run.logs_step |= run.step == 1

    def on_log(self, run, row):
        self.entries.append(f"log {row['step']}")
        row["mine"] = 7

    def on_evaluation(self, run, split, metrics):
        self.entries.append(f"{split} {run.step}")
        assert metrics[f"{split}_loss"] > 0

    def on_end(self, run):
        self.entries.append(f"end {saved_steps(run.config)}")

    def close(self):
        self.entries.append("close")


def test_callbacks_follow_a_run_and_its_resume(config):
    diary = Diary()
    for stop in (3, None):
        train(config, diary, steps=4, log_interval=10, eval_interval=2, eval_batches=1, stop_at_step=stop)
    assert ", ".join(diary.entries) == (
        "start 0, step 1, log 1, step 2, log 2, valid 2, step 3, end [3], close, "
        "start 3, step 4, log 4, valid 4, test 4, end [3, 4], close"
    )
    assert column(config, "mine") == [7] * 3
    assert not (config.run_dir / "tensorboard").exists()


class Meddler(Callback):
    def before_step(self, run):
        assert {name for name in dir(run) if not name.startswith("_")} == set(
            re.findall(r"`(\w+)[`(]", " ".join(line.split("|")[1] for line in self.table))
        )
        for name in ("config", "rank", "world_size", "stages", "step"):
            with pytest.raises(AttributeError):
                setattr(run, name, 0)
        run.logs_step = False


def test_a_callback_sees_what_the_manual_lists_and_cannot_upset_the_loop(config):
    meddler, page = Meddler(), (ROOT / "docs/callbacks.md").read_text()
    tables = page.split("| On `run` |")[1:]
    meddler.table = [line for table in tables for line in table.split("\n\n")[0].splitlines()[2:]]
    with pytest.raises(UserError, match="Step 2 needs its row"):
        train(config, meddler, log_interval=2)


def test_a_pause_without_a_checkpoint_does_not_promise_a_resume(config):
    printed = train(config.updated(checkpoint={"save": False}), stop_at_step=1)
    assert "Nothing was saved" in printed and not saved_steps(config)


def test_the_manuals_callback_runs(config):
    names = {"__name__": "manual"}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/callbacks.md").read_text(), re.DOTALL)[1], names)
    assert "step 1: best so far" in train(
        config, names["BestLoss"](), steps=1, eval_interval=1, eval_batches=1
    )
    assert column(config, "tokens") == [8 * 16]


class Broken(Callback):
    def __init__(self):
        self.rows = []

    def on_log(self, run, row):
        self.rows.append(row.pop("step"))
        raise OSError("no route")


def test_a_failing_logger_is_warned_of_once_but_a_failing_callback_ends_the_run(config, capsys):
    logger = Broken()
    assert pretrain(config.updated(train={"steps": 3}), loggers=[logger])["step"] == 3
    assert logger.rows == [1, 2, 3]
    assert capsys.readouterr().err.count("Broken.on_log failed (OSError: no route)") == 1
    with pytest.raises(OSError, match="no route"):
        train(config, Broken())


def test_a_logger_that_cannot_start_is_left_out(config, capsys):
    config.run_dir.mkdir()
    (config.run_dir / "tensorboard").write_text("in the way")
    assert pretrain(config.updated(train={"steps": 1}))["step"] == 1
    printed = capsys.readouterr()
    assert "TensorBoard.on_start failed" in printed.err and "step 1/1" in printed.out


def test_a_ramp_and_skipped_data_are_the_same_after_a_resume_on_other_ranks(config, tmp_path):
    keys = {"samples": 52, "batch_ramp": RAMP, "skip_data": "5"}
    config = config.updated(train=keys, optimizer={"warmup_samples": 12})
    train(config)
    assert column(config, "step") == [1, 2, 3, 4, 6, 7, 8]
    assert column(config, "samples") == [4, 8, 12, 20, 36, 44, 52]
    assert column(config, "batch_size") == [4, 4, 4, 8, 8, 8, 8]

    moved = config.updated(run_dir=tmp_path / "moved")
    train(moved, stop_at_step=2)
    on_ranks(4, train, moved.updated(parallel={"tp": 2}, train={"stop_at_step": 5}))
    train(moved)
    for key in ("step", "samples", "lr", "loss", "mean_loss", "grad_norm"):
        assert column(moved, key) == pytest.approx(column(config, key), rel=1e-9), key


def test_skipped_steps_leave_the_others_their_samples(config, tmp_path):
    config = config.updated(optimizer={"lr": 0})  # So a loss tells which samples were read.
    train(config)
    skipping = config.updated(run_dir=tmp_path / "skipping")
    train(skipping, stop_at_step=2)
    with pytest.raises(UserError, match="has trained on step 2"):
        train(skipping, skip_data="2-4")
    with pytest.raises(UserError, match="last step"):
        train(skipping, skip_data="3-6")
    train(skipping, skip_data="3-4", log_interval=2)
    losses = column(config, "loss")
    assert column(skipping, "loss") == [*losses[:2], losses[5]]
    assert column(skipping, "mean_loss")[-1] == pytest.approx(sum(losses[4:]) / 2, rel=1e-12)


def test_a_schedule_in_samples_refuses_a_batch_size_that_denies_the_past(config):
    config = config.updated(train={"samples": 48})
    train(config, stop_at_step=2)
    with pytest.raises(UserError, match="has read 16 samples in 2 steps"):
        train(config, global_batch_size=16)
    train(config, global_batch_size=16, batch_ramp=[{"batch_size": 8, "until_steps": 2}])
    assert column(config, "samples") == [8, 16, 32, 48]


class Poison(Callback):
    """Multiplies one rank's first block by NaN in some steps."""

    def __init__(self, steps, rank=0):
        self.steps, self.rank, self.unchanged = steps, rank, []

    def on_start(self, run):
        if run.rank == self.rank:
            block = next(iter(run.stages[0].layers.values()))
            block.register_forward_hook(lambda *call: call[-1] * math.nan if run.step in self.steps else None)

    def weights(self, run):
        return torch.cat([p.detach().flatten() for stage in run.stages.values() for p in stage.parameters()])

    def before_step(self, run):
        self.before = self.weights(run)

    def after_step(self, run):
        if self.weights(run).equal(self.before):
            self.unchanged.append(run.step)


def steps_without_update(config, poison):
    train(config, poison, steps=4, log_interval=4)
    return poison.unchanged


def test_one_ranks_nan_skips_the_step_on_all(config):
    config = config.updated(parallel={"pp": 2})
    assert on_ranks(4, steps_without_update, config, Poison([2, 3], rank=1)) == [[2, 3]] * 4
    (row,) = read_metrics(config.run_dir)
    assert (row["skipped_steps"], row["nonfinite_losses"]) == (2, 2) and row["mean_loss"] > 0


def test_a_run_that_only_skips_stops_across_a_resume_and_keeps_its_sound_checkpoints(config):
    config = config.updated(train={"steps": 20, "max_skipped_steps": 6, "log_interval": 10})
    config = config.updated(checkpoint={"interval": 1, "keep": 4})
    assert "step 5: not saved" in train(config, Poison(range(4, 21)), stop_at_step=7)
    with pytest.raises(UserError, match="not finite in the 6 steps up to step 9"):
        train(config, Poison(range(4, 21)))
    assert saved_steps(config) == [2, 3, 4, 7]


class Shock(Callback):
    def on_start(self, run):
        self.norm = next(p for p in run.stages[0].parameters() if spec_of(p).name == "final_norm.weight")

    def before_step(self, run):
        self.norm.detach().mul_(32 if run.step == 23 else 1)

    def after_step(self, run):
        self.norm.detach().div_(32 if run.step == 23 else 1)


def test_a_spike_between_rows_is_flagged_just_after_a_resume(config):
    config = config.updated(train={"steps": 25, "log_interval": 5, "global_batch_size": 2})
    assert "loss spike" not in train(config, stop_at_step=21)
    assert "step 23: loss spike to" in train(config, Shock())
    assert column(config, "loss_spikes") == [None] * 4 + [1]


class FlipBit(Callback):
    def __init__(self, rank, name):
        self.rank, self.name = rank, name

    def on_log(self, run, row):
        if (run.step, run.rank) == (1, self.rank):
            found = (p for stage in run.stages.values() for p in stage.parameters())
            stored_part(next(p for p in found if spec_of(p).name == self.name))[1].view(torch.int64)[0] ^= 1


def drift_error(config, fault):
    launch._QUIET_SECONDS = 0  # No launcher will end these ranks.
    with pytest.raises(UserError) as error:
        train(config, fault, steps=2, checksum_interval=1)
    return str(error.value)


@pytest.mark.parametrize(
    ("ranks", "parallel", "rank", "name", "camps"),
    [
        (4, {"tp": 2, "data_parallel": "ddp"}, 3, "final_norm.weight", "rank 3 against ranks 0, 1, 2"),
        (2, {"pp": 2}, 1, "embedding.weight", "rank 0 against rank 1"),
        (4, {"data_parallel": "zero3", "shard_size": 2}, 2, "embedding.weight", "rank 0 against rank 2"),
    ],
)
def test_one_bit_of_drift_is_named_and_not_saved(config, ranks, parallel, rank, name, camps):
    # With no update, rounding can't wash the bit out.
    config = config.updated(parallel=parallel, model={"tie_embeddings": True}, optimizer={"lr": 0})
    for error in on_ranks(ranks, drift_error, config, FlipBit(rank, name)):
        assert f"After step 2, copies of {name} have drifted apart: {camps}. Look" in error
    assert not saved_steps(config)


def test_experts_and_shared_heads_are_not_taken_for_drift(config):
    model = {"provider": "mixtral", "num_experts": 4, "num_kv_heads": 1}
    keys = {"steps": 2, "checksum_interval": 1, "precision": "bf16"}
    on_ranks(4, train, config.updated(model=model, parallel={"tp": 2, "ep": 2}, train=keys))
    assert saved_steps(config) == [2]


class Dawdle(Callback):
    def on_start(self, run):
        def sleep(*_):
            time.sleep(0.4 * (run.rank == 1 and run.logs_step))

        next(iter(run.stages[0].layers.values())).register_forward_pre_hook(sleep)


def train_unchecked(*arguments):
    slow_ranks._STEPS_APART = 2
    with settings.override(checked_comm=False):
        return train(*arguments)


def test_a_wait_is_marked_once_however_it_is_wrapped(monkeypatch):
    events = []
    monkeypatch.setattr(comm.Work, "on_wait", lambda: events.append("mark"))
    inner = comm.Work([SimpleNamespace(wait=lambda: events.append("wait"))])
    comm.Work([inner, comm.Work()], lambda: events.append("own work")).wait()
    assert events == ["mark", "wait", "mark", "own work"]


def test_the_slow_rank_is_named_and_not_the_one_that_waits_for_it(config):
    keys = {"steps": 6, "log_interval": 2, "global_batch_size": 2}
    printed, _ = on_ranks(2, train_unchecked, config.updated(parallel={"tp": 2}, train=keys), Dawdle())
    assert "step 6: rank 1 on" in printed and "is slow" in printed
    assert column(config, "slow_rank") == [None, None, 1]


class NoteCollections(Callback):
    def on_start(self, run):
        self.steps = set()
        gc.callbacks.append(lambda *_: self.steps.add(run.step))

    def close(self):
        gc.callbacks.pop()


def test_garbage_is_collected_only_at_its_steps(config):
    gc.unfreeze()  # The plan command, if a test has run it in this process, leaves objects frozen.
    train(config, notes := NoteCollections(), gc_interval=3)
    assert notes.steps == {1, 3, 6}
    assert gc.isenabled() and not gc.get_freeze_count()


def test_chosen_steps_and_ranks_leave_a_trace_with_named_phases(config):
    with pytest.raises(UserError, match="last rank is 0"):
        train(config, profile={"steps": "2", "ranks": [1]})
    keys = {"profile": {"steps": "2-3,5-6", "ranks": [1]}, "stop_at_step": 5, "global_batch_size": 4}
    on_ranks(2, train, config.updated(parallel={"pp": 2}, train=keys))
    first, cut_short = sorted((config.run_dir / "profile").iterdir())
    assert (first.name, cut_short.name) == ("steps_2-3_rank_1.json", "steps_5-5_rank_1.json")
    events = json.loads(first.read_text())["traceEvents"]
    names = {event["name"] for event in events if event.get("cat") == "user_annotation"}
    passes = {f"{way} (stage 1, microbatch {number})" for way in ("forward", "backward") for number in (0, 1)}
    assert names >= {"step 2", "step 3", "data", "gradient sync", "optimizer", *passes}
    assert not names & {"step 1", "step 4"}


def log_two_jobs_offline(config, home):
    switches = (
        "X_DISABLE_STATS",
        "X_DISABLE_META",
        "X_DISABLE_MACHINE_INFO",
        "X_DISABLE_VIEWER",
        "DISABLE_GIT",
    )
    os.environ |= {f"WANDB_{name}": "true" for name in switches} | {"WANDB_ERROR_REPORTING": "false"}
    os.environ |= {f"WANDB_{name}_DIR": str(home) for name in ("CONFIG", "DATA", "CACHE")}
    os.environ["WANDB_MODE"] = "offline"
    import wandb

    for stop in (2, None):
        train(config, steps=3, stop_at_step=stop, wandb={"project": "tests", "mode": "offline"})
    wandb.teardown()


@pytest.mark.slow
def test_a_resume_logs_to_the_same_wandb_run(config, tmp_path):
    on_ranks(1, log_two_jobs_offline, config, tmp_path / "home")
    files = sorted(config.run_dir.glob("wandb/offline-run-*/*.wandb"))
    assert [path.name for path in files] == [f"run-{(config.run_dir / 'wandb_id').read_text()}.wandb"] * 2
    logged = [[repr(loss).encode() in path.read_bytes() for loss in column(config, "loss")] for path in files]
    assert logged == [[True, True, False], [False, False, True]]
