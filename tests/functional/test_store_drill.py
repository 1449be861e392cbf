"""A run in SeaweedFS is killed in the middle of its uploads, again and again, through a proxy that fails at random."""

import os
import random
import shutil
import signal
import tempfile
import threading
from collections import Counter
from contextlib import suppress

import pytest

from megaloom import Config, pretrain
from megaloom.core.checkpoint import Checkpoint
from megaloom.core.checkpoint.store import saved_steps
from megaloom.core.errors import RankFailed
from megaloom.core.stores import s3 as parts
from megaloom.core.stores.path import StorePath
from tests.support import s3
from tests.support.commands import read_metrics, write_config
from tests.support.proxy import CUT_REQUEST, LOSE_ANSWER, PASSING_FAULTS, Proxy
from tests.support.ranks import on_ranks
from tests.support.seaweed import seaweed
from tests.unit.checkpoint.helpers import assert_identical
from tests.unit.stores.helpers import keys_in, on_disk, open_uploads, state_of, steps_in

KILLS, RANKS, FAULT_RATE = 50, 2, 0.05
UPLOADS_IN_A_SAVE = 11  # Four requests for each rank's file, and the three files of the index.


def train_on_a_host_of_its_own(config, hosts):
    (folder := hosts / str(os.getpid())).mkdir(parents=True)
    os.chdir(folder)
    tempfile.tempdir, parts.PART_BYTES = str(folder), 5 * 2**20  # The smallest part that S3 takes.
    pretrain(config.updated(run_dir="run"), loggers=[])


class Saboteur:
    def __init__(self, hosts):
        self.hosts, self.random, self.lock = hosts, random.Random(0), threading.Lock()
        self.uploads_left, self.faults, self.killed_in = None, Counter(), Counter()

    def __call__(self, request):
        with self.lock:
            if self.uploads_left and request.method in ("PUT", "POST") and "/step_" in request.path:
                self.uploads_left -= 1
                if not self.uploads_left:
                    return self.kill(request)
            if self.random.random() < FAULT_RATE:
                self.faults[fault := self.random.choice(PASSING_FAULTS)] += 1
                return fault

    def kill(self, request):
        """Half of the request's body has been read. Or all of it may yet arrive."""
        for folder in self.hosts.iterdir():
            with suppress(ProcessLookupError):
                os.kill(int(folder.name), signal.SIGKILL)
        self.killed_in["the index" if "/index." in request.path else "a rank's file"] += 1
        return self.random.choice([CUT_REQUEST, LOSE_ANSWER])


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_fifty_kills_in_mid_upload_lose_nothing(tmp_path, monkeypatch):
    (tmp_path / "store").mkdir()
    with seaweed(tmp_path / "store") as endpoint:
        s3.aim_at(endpoint, monkeypatch)
        bucket, hosts, proxy = s3.new_bucket(), tmp_path / "hosts", Proxy(endpoint)
        sections = {
            "model": {"num_layers": 4, "hidden_size": 128, "ffn_size": 512, "hidden_dropout": 0.1},
            "train": {"steps": KILLS + 2, "global_batch_size": 4, "log_interval": 1},
            "checkpoint": {"dir": (url := f"{bucket}/run"), "interval": 1, "keep": 1},
        }
        config = Config.load(write_config(tmp_path, **sections))
        unbroken = on_disk(config, tmp_path / "unbroken").updated(checkpoint={"interval": None})
        on_ranks(RANKS, pretrain, unbroken)

        saved_steps(StorePath(url))  # This process keeps the clients that it has made, past the proxy.
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        proxy.rule = saboteur = Saboteur(hosts)
        newest = abandoned = 0
        for _ in range(KILLS):
            saboteur.uploads_left = saboteur.random.randint(1, 2 * UPLOADS_IN_A_SAVE - 1)
            with pytest.raises(RankFailed, match="SIGKILL"):
                on_ranks(RANKS, train_on_a_host_of_its_own, config, hosts)
            shutil.rmtree(hosts)
            saved = saved_steps(StorePath(url))
            committed = [
                r.path for r, _ in proxy.sent if r.method == "PUT" and r.path.endswith("/index.json")
            ]
            assert max(saved, default=0) >= max(
                [newest, *(int(path.split("/")[-2][5:]) for path in committed)]
            )
            newest, abandoned = max(saved, default=0), abandoned + bool(open_uploads(bucket))
            for checkpoint in map(Checkpoint, saved.values()):
                checkpoint.check_files()
                for section in checkpoint.index.tensors:
                    checkpoint.check_tensors(section)

        on_ranks(RANKS, train_on_a_host_of_its_own, config.updated(checkpoint={"interval": None}), hosts)
        print(f"Killed in {dict(saboteur.killed_in)}, {abandoned} times with an open multipart upload.")
        print(
            f"{saboteur.faults.total()} faults, {len(proxy.sent)} answers. The last kill left step {newest}."
        )
        assert saboteur.killed_in.total() == KILLS and len(saboteur.killed_in) == 2
        assert newest and abandoned and len(saboteur.faults) == len(PASSING_FAULTS)
        assert_identical(state_of(url), state_of(unbroken.run_dir))
        (run,) = (path.parent for path in hosts.glob("*/run/metrics.jsonl"))
        ours, expected = (
            [(row["step"], row["loss"]) for row in read_metrics(r)] for r in (run, unbroken.run_dir)
        )
        assert ours == expected
        assert steps_in(url) == [f"step_{KILLS + 2:08d}"] and not open_uploads(bucket)
        assert not [key for key in keys_in(url) if key.startswith(".unfinished")]
