"""Runs whose checkpoints are in an object store, or in another folder than their own."""

import itertools
import json
import os
import shutil
import threading

import pytest

from megaloom import Callback, UserError, pretrain
from megaloom.cli import main
from megaloom.core import settings
from megaloom.core.checkpoint import open_checkpoint
from megaloom.core.stores import patience
from megaloom.core.stores.patience import Unreachable
from megaloom.tools.show_data import step_samples
from megaloom.training.run.checkpointing import _SAVE_DUE, Checkpointing
from megaloom.training.run.lock import RunLock
from tests.support import proxy as faults
from tests.support.commands import read_metrics
from tests.support.ranks import on_ranks
from tests.support.s3 import client
from tests.unit.checkpoint import helpers
from tests.unit.checkpoint.helpers import assert_identical
from tests.unit.checkpoint.test_changes import word_tokenizer
from tests.unit.data.raw_text import documents, write
from tests.unit.stores.helpers import each_fails_once, job, keys_in, on_disk, open_uploads, state_of, steps_in


def losses(config):
    return [(row["step"], row["loss"]) for row in read_metrics(config.run_dir)]


def test_with_every_local_folder_gone_the_same_command_resumes(config, tmp_path, capsys):
    url, words = config.checkpoint.dir, " ".join(f"w{number}" for number in range(60))
    config = config.updated(data={"tokenizer": word_tokenizer(tmp_path / "words", words)})
    job(unbroken := on_disk(config, tmp_path / "unbroken"))
    job(config, 3)
    samples = list(step_samples(config, 2))
    shutil.rmtree(config.run_dir)
    shutil.rmtree(tmp_path / "words")
    assert list(step_samples(config, 2)) == samples
    job(config)
    assert losses(config) == losses(unbroken) and len(losses(config)) == 6
    assert (config.run_dir / "tokenizer/tokenizer.json").exists()
    assert not (config.run_dir / "checkpoints").exists() and not list(config.run_dir.glob("*.given*"))
    assert_identical(state_of(config.run_dir), state_of(unbroken.run_dir))

    client().get(f"{url}/", str(copy := tmp_path / "copy"), recursive=True)
    last = "step_00000006"
    assert_identical(
        helpers.whole_tensors(copy / last), helpers.whole_tensors(unbroken.run_dir / "checkpoints" / last)
    )
    assert (copy / "metrics.jsonl").read_text() == (config.run_dir / "metrics.jsonl").read_text()
    assert json.loads((copy / "status.json").read_text()) == {"state": "finished", "step": 6}
    written = [path.read_bytes() for path in (*copy.rglob("*"), *config.run_dir.rglob("*")) if path.is_file()]
    assert not any(b"dummy-" in text for text in (*written, "".join(capsys.readouterr()).encode()))


def test_the_index_goes_last_and_retention_leaves_only_what_is_whole_or_the_users(config, proxy):
    url, name = config.checkpoint.dir, proxy.bucket.removeprefix("s3://")
    left = ["step_00000009/rank_00003.safetensors", ".unfinished_0a/rank_00000.0.receipt"]
    client().pipe({f"{url}/{key}": b"1" for key in (*left, "step_00000008/notes.txt")})
    for key in ("run/step_00000001/rank_00001.safetensors", "run/mine.bin", "run/inner_1/step_1/index.json"):
        client().call_s3("create_multipart_upload", Bucket=name, Key=key)
    job(config, 2, checkpoint={"interval": 1, "keep": 1})
    assert steps_in(url) == ["step_00000002", "step_00000008"] and not set(left) & set(keys_in(url))
    assert open_uploads(proxy.bucket) == ["run/inner_1/step_1/index.json", "run/mine.bin"]

    changes = [
        (r.method, r.path.partition("/run/")[2]) for r, _ in proxy.sent if r.method in ("PUT", "DELETE")
    ]
    commit = changes.index(("PUT", "step_00000002/index.json"))
    assert not [path for _, path in changes[commit + 1 :] if path.startswith("step_00000002")]
    removals = [path for _, path in changes[commit:] if path.startswith("step_00000001")]
    assert removals[0] == "step_00000001/index.json" and len(removals) > 1


def test_an_outage_at_the_start_is_no_new_run(config, proxy, impatient):
    proxy.rule = lambda request: faults.THROTTLE
    with pytest.raises(Unreachable, match="can't be reached"):
        job(config)
    assert not config.run_dir.exists()


def test_an_outage_delays_saves_and_says_so_while_training_goes_on(
    config, proxy, impatient, capsys, monkeypatch
):
    warned, warn = threading.Event(), patience.Patience.warn
    monkeypatch.setattr(patience.Patience, "warn", lambda self, text: warn(self, text) or warned.set())

    class Outage(Callback):
        def on_start(self, run):
            proxy.rule = lambda request: faults.THROTTLE

        def after_step(self, run):
            if run.step == 1:
                every_step.clear()
            if run.step == 2:
                assert warned.wait(60)
                every_step.append(True)
            if run.step == 6:
                proxy.reset()

    every_step, motions = [True], Checkpointing._my_motions
    monkeypatch.setattr(
        Checkpointing, "_my_motions", lambda self: motions(self) | {_SAVE_DUE for _ in every_step}
    )
    job(config, None, Outage())
    out, err = capsys.readouterr()
    assert "Saving step 1 is delayed" in err and "answers again, and step 1 is saved" in out
    assert steps_in(config.checkpoint.dir) == ["step_00000001", "step_00000006"]


@pytest.mark.slow
def test_a_folder_serves_as_a_url_does_and_takes_over_a_runs_own_checkpoints(tmp_path, config):
    config = on_disk(config, config.run_dir)
    job(unbroken := on_disk(config, tmp_path / "unbroken"), 3)
    job(config, 1)
    moved = config.updated(checkpoint={"dir": tmp_path / "shared"})
    with pytest.raises(UserError, match=r"saved step 1, but .*shared holds no checkpoint"):
        job(moved, 2)
    moved = moved.updated(checkpoint={"resume_from": config.run_dir})

    class Rival(Callback):
        def on_start(self, run):
            with pytest.raises(UserError, match=r"is writing to checkpoint\.dir="):
                RunLock(tmp_path / "shared", "checkpoint.dir")

    job(moved, 2, Rival())
    assert open_checkpoint(config.run_dir).step == 2
    shutil.rmtree(config.run_dir)
    job(moved, 3)
    assert losses(moved) == losses(unbroken)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.yaml").write_text("mine")
    for folder, problem in [
        (config.run_dir, "is also the run_dir"),
        (unbroken.run_dir, "is the folder of a run"),
        (tmp_path / "shared/step_00000003", "is one checkpoint"),
        (unbroken.run_dir / "checkpoints", "belongs to the run in"),
        (tmp_path / "mine", "no run wrote"),
    ]:
        with pytest.raises(UserError, match=problem):
            job(config, checkpoint={"dir": folder})


@pytest.mark.slow
def test_every_request_may_fail_once(config, proxy, tmp_path):
    job(unbroken := on_disk(config, tmp_path / "unbroken"))
    proxy.rule = each_fails_once()
    job(config, 3, checkpoint={"interval": 2, "keep": 1})
    shutil.rmtree(config.run_dir)
    job(config, checkpoint={"keep": 1})
    proxy.reset()
    assert_identical(state_of(config.checkpoint.dir), state_of(unbroken.run_dir))
    assert steps_in(config.checkpoint.dir) == ["step_00000006"] and losses(config) == losses(unbroken)


@pytest.mark.slow
def test_a_store_that_is_lost_at_any_change_of_a_save_keeps_a_whole_checkpoint(proxy):
    outcomes = set()
    with helpers.trainer_of(helpers.small_config()) as trainer:
        helpers.fill_with_numbers(trainer)
        for failing in itertools.count():
            url, changes = f"{proxy.bucket}/{failing}", itertools.count()
            helpers.save(trainer, url, 1)
            proxy.rule = lambda r, c=changes, f=failing: (
                faults.DENY if r.method in ("PUT", "DELETE") and next(c) >= f else None
            )
            (saver := helpers.saver_of(trainer, url, keep=1)).save(2)
            try:
                saver.wait()
                break
            except UserError as error:
                assert "Saving step 2 failed" in str(error)
            proxy.reset()
            outcomes.add(helpers.load(trainer, url).step)
            helpers.assert_numbered(trainer)
        assert outcomes == {1, 2} and steps_in(url) == ["step_00000002"]
        proxy.reset()
        helpers.save(trainer, url, 2)
        assert steps_in(url) == ["replaced_1/step_00000002", "step_00000002"]


@pytest.mark.slow
def test_an_outage_that_does_not_end_ends_the_run(config, proxy, impatient):
    job(config, 1)
    proxy.rule = lambda request: faults.THROTTLE if "step_00000002/rank" in request.path else None
    with settings.override(slow_work_minutes=0.01), pytest.raises(UserError, match="Saving step 2 failed"):
        job(config, 2)
    assert open_checkpoint(config.checkpoint.dir).step == 1


@pytest.mark.slow
def test_damage_and_rollbacks_set_checkpoints_aside(config, capsys):
    url = config.checkpoint.dir
    config = config.updated(checkpoint={"interval": 1, "keep": None})
    job(config, 3)
    third, rows = state_of(url), losses(config)
    content = bytearray(client().cat(file := f"{url}/step_00000003/rank_00000.safetensors"))
    content[-1] ^= 1
    client().pipe(file, bytes(content))
    job(config, 3)
    assert "step_00000003 is damaged" in capsys.readouterr().err
    shutil.rmtree(config.run_dir)
    for stop in (2, 2):  # The second is the requeued job.
        job(config, stop, checkpoint={"resume_from": 1})
    asides = ["damaged_1/step_00000003", "rolled_back_1/step_00000002", "rolled_back_1/step_00000003"]
    assert steps_in(url) == [*asides, "step_00000001", "step_00000002"] and losses(config) == rows[:2]
    shutil.rmtree(config.run_dir)
    job(config, 3, checkpoint={"resume_from": 3})
    assert_identical(state_of(url), third)
    assert losses(config) == rows

    client().rm([f"{url}/{key}" for key in keys_in(url) if "step_" in key])
    shutil.rmtree(config.run_dir)
    with pytest.raises(UserError, match=r"saved step 3, but .* holds no checkpoint"):
        job(config)


@pytest.mark.slow
def test_a_stale_local_folder_gives_way_and_the_other_records_come_back(config, tmp_path, proxy):
    url, other = config.checkpoint.dir, config.updated(run_dir=tmp_path / "other")
    job(config, 2)
    (config.run_dir / "wandb_id").write_text("abc")
    (config.run_dir / "notes.txt").write_text("private")
    pretrain(config.updated(train={"stop_at_step": 3}))
    job(other, 5, checkpoint={"resume_from": 2}, optimizer={"lr": 0.1})
    assert (other.run_dir / "wandb_id").read_text() == "abc" and "notes.txt" not in keys_in(url)
    assert os.listdir(other.run_dir / "tensorboard") == os.listdir(config.run_dir / "tensorboard")
    client().pipe(f"{url}/STOP", b"")
    job(config, train={"steps": 20})
    assert losses(config)[:5] == losses(other) and len(losses(config)) == 6 and "STOP" not in keys_in(url)
    assert main(["report", url, "-o", str(tmp_path / "report.html")]) == 0
    assert "dummy-" not in (tmp_path / "report.html").read_text()


def test_a_run_dir_stays_with_its_checkpoints_unless_the_run_is_moved(config, tmp_path):
    bare = config.updated(checkpoint={"dir": None})
    first, second = tmp_path / "first", tmp_path / "second"
    job(bare, 1)
    job(bare, 3, checkpoint={"dir": first, "resume_from": config.run_dir})
    faster = {"train": {"global_batch_size": 2 * config.train.global_batch_size}}
    assert list(step_samples(bare.updated(**faster), 5)) == list(
        step_samples(bare.updated(checkpoint={"dir": first}, **faster), 5)
    )
    for wanted in (None, 1, config.run_dir):
        with pytest.raises(UserError, match=f"keeps its checkpoints in {first}"):
            job(bare, checkpoint={"resume_from": wanted})
    with pytest.raises(UserError, match=f"records of the run in {first}"):
        job(bare, checkpoint={"dir": second, "resume": False})
    assert not second.exists()
    job(bare, 4, checkpoint={"dir": second, "resume_from": first})
    job(bare, 5, checkpoint={"resume_from": second})
    assert [step for step, _ in losses(bare)] == [1, 2, 3, 4, 5]
    with pytest.raises(UserError, match=r"records of the run in .*checkpoints"):
        job(bare, checkpoint={"dir": first})


def test_an_earlier_step_is_shown_after_its_texts_have_moved(config, tmp_path, proxy):
    path, url = write(tmp_path / "a.jsonl", documents(50)), f"{proxy.bucket}/a.jsonl"
    config = config.updated(
        checkpoint={"dir": None}, data={"paths": [], "texts": [path], "tokenizer": "bytes"}
    )
    job(config := config.updated(model={"vocab_size": 257}), 1)
    expected = [sample["tokens"] for sample in step_samples(config, 1)]
    client().put(path, url)
    os.remove(path)
    assert [sample["tokens"] for sample in step_samples(config.updated(data={"texts": [url]}), 1)] == expected


def train_in_a_folder_of_its_own(config, home):
    (folder := home / os.environ["RANK"]).mkdir(parents=True)
    os.chdir(folder)
    os.environ["TMPDIR"] = str(folder)
    pretrain(config.updated(run_dir="run"), loggers=[])


@pytest.mark.slow
def test_ranks_share_no_disk_and_fetch_only_their_ranges(config, proxy, tmp_path):
    model = {"hidden_size": 256, "num_layers": 2}
    config = config.updated(model=model, train={"global_batch_size": 4, "precision": "fp64"})
    job(unbroken := on_disk(config, tmp_path / "unbroken"))
    first = config.updated(train={"stop_at_step": 3}, parallel={"tp": 2})
    on_ranks(2, train_in_a_folder_of_its_own, first, tmp_path / "first")
    size = client().du(f"{config.checkpoint.dir}/step_00000003")
    proxy.reset()
    on_ranks(2, train_in_a_folder_of_its_own, config.updated(parallel={"pp": 2}), tmp_path / "second")
    assert size * 0.9 < sum(sent for request, sent in proxy.sent if "3/rank_" in request.path) < size * 1.3
    ours, expected = state_of(config.checkpoint.dir), state_of(unbroken.run_dir)
    assert max((ours[key] - expected[key]).abs().max() for key in expected) < 1e-10
    assert [row["step"] for row in read_metrics(tmp_path / "second/0/run")] == [1, 2, 3, 4, 5, 6]
