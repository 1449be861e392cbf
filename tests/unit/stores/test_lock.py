"""One job at a time writes a run in an object store."""

import json
import subprocess
import sys
import threading

import pytest

from megaloom import Callback, UserError
from megaloom.core.stores.path import StorePath
from megaloom.training.run import store_lock
from megaloom.training.run.store_lock import StoreLock
from tests.support import proxy as faults
from tests.support.s3 import client
from tests.unit.checkpoint.helpers import assert_identical
from tests.unit.stores.helpers import job, keys_in, state_of


@pytest.fixture
def folder(proxy, monkeypatch):
    monkeypatch.setattr(store_lock, "_BEAT_SECONDS", 0.1)
    return StorePath(f"{proxy.bucket}/run")


def go_silent(monkeypatch):
    monkeypatch.setattr(store_lock, "_SILENCE_SECONDS", 0.05)
    monkeypatch.setattr(StoreLock, "_beat", lambda self: None)


def test_a_beating_job_keeps_its_lock_and_a_released_one_is_free_at_once(folder, monkeypatch):
    first = StoreLock(folder)
    with pytest.raises(UserError, match=r"Process \d+ on .* is writing to checkpoint\.dir="):
        StoreLock(folder)
    first.check()
    first.release()
    monkeypatch.setattr(StoreLock, "_await_end", None)
    StoreLock(folder).release()
    assert keys_in(folder.url) == [".claims/000000000002"]


def test_of_jobs_that_claim_at_once_one_wins(folder, proxy, monkeypatch):
    go_silent(monkeypatch)
    rivals = []

    def overtake(request):
        if request.method == "PUT":
            proxy.reset()
            rivals.append(StoreLock(folder))

    proxy.rule = overtake
    with pytest.raises(UserError, match="is writing to"):
        StoreLock(folder)
    rivals[0].check()


def test_a_claim_whose_answer_is_lost_is_still_ours_and_a_careless_store_is_named(folder, proxy, capsys):
    kinds = iter([faults.LOSE_ANSWER])
    proxy.rule = lambda request: next(kinds, None) if request.method == "PUT" else None
    StoreLock(folder).release()
    assert "conditional" not in capsys.readouterr().err
    if "seaweed" not in client().call_s3("list_buckets")["ResponseMetadata"]["HTTPHeaders"]["server"].lower():
        proxy.rule = lambda request: faults.IGNORE_CONDITION  # SeaweedFS would see that the signature is off.
        StoreLock(folder).release()
        assert "ignores conditional writes" in capsys.readouterr().err


def test_on_its_own_host_a_job_is_known_to_live_or_to_have_died(folder, monkeypatch, capsys):
    go_silent(monkeypatch)
    StoreLock(folder)
    claim = folder / ".claims/000000000001"
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        its = {"pid": process.pid, "born": store_lock._birth(process.pid)}
        claim.write_bytes(json.dumps(json.loads(claim.read_bytes()) | its).encode())
        with pytest.raises(UserError, match=f"Process {process.pid} on"):
            StoreLock(folder)
        process.kill()
    StoreLock(folder)
    assert "Watching" not in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("stalled", ["step_00000002/rank_00000.safetensors", "step_00000002/index.json"])
def test_an_upload_that_arrives_after_a_take_over_replaces_nothing(
    config, proxy, monkeypatch, tmp_path, stalled
):
    go_silent(monkeypatch)
    url, held, released = config.checkpoint.dir, threading.Event(), threading.Event()
    successor = config.updated(run_dir=tmp_path / "other", optimizer={"lr": 0.1}, train={"stop_at_step": 2})
    (tmp_path / "other.yaml").write_text(successor.to_yaml())
    program = "from megaloom.training.run import store_lock as s; s._SILENCE_SECONDS = 0.1; "
    program += "s._process_table = lambda: 'elsewhere'; from megaloom.cli import main; exit(main())"
    expected = {}

    def stall(request):
        if request.method == "PUT" and request.path.endswith(stalled) and not held.is_set():
            held.set()
            released.wait()

    class TakeOver(Callback):
        def before_step(self, run):
            if run.step == 3:
                assert held.wait(60)
                try:
                    subprocess.run(
                        [sys.executable, "-c", program, "train", tmp_path / "other.yaml"], check=True
                    )
                    expected.update(state_of(url))
                finally:
                    released.set()

    proxy.rule = stall
    with pytest.raises(UserError, match="has taken over"):
        job(config, None, TakeOver(), checkpoint={"interval": 1, "keep": 1})
    assert_identical(state_of(url), expected)
    assert json.loads(client().cat(f"{url}/status.json"))["state"] == "paused"
