"""Several nodes, Slurm and restarts, with this machine as every node."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path

import psutil
import pytest

from megaloom import Config, UserError, pretrain
from megaloom.cli.common import is_first_rank, starts_ranks
from megaloom.core import comm, settings, slurm
from megaloom.core.comm import group, rendezvous
from megaloom.core.comm.group import gpu_index
from megaloom.training import launch
from megaloom.training.run.stopping import Vote
from tests.functional.jobs import (
    FAULTY,
    agent,
    assert_same_run,
    final_tensors,
    free_port,
    own_caches,
    srun_variables,
    started,
)
from tests.support.commands import ROOT, read_metrics, write_config
from tests.support.ranks import on_ranks
from tests.support.runs import assert_same_tensors

MODEL = {"provider": FAULTY, "num_layers": 2, "dropout": 0.1}


def unbroken(path, ranks):
    config = Config.load(path).updated(run_dir=path.with_name("unbroken"))
    on_ranks(ranks, pretrain, config)
    return config.run_dir


@pytest.mark.slow
def test_two_agents_with_their_own_caches_give_the_bits_of_one(tmp_path):
    config, port = write_config(tmp_path, model=MODEL), free_port()
    with ExitStack() as stack:
        jobs = [
            stack.enter_context(
                started([*agent(2, 1, port), config], tmp_path / f"{node}.log", **own_caches(tmp_path / node))
            )
            for node in "ab"
        ]
        assert [job.finish() for job in jobs] == [0, 0], "\n".join(job.output for job in jobs)
    assert_same_run(tmp_path / "run", unbroken(config, 2))


def train_as_a_slurm_task(config, job_id):
    task = os.environ["RANK"]
    for name in [
        name for name in os.environ if name.endswith(("RANK", "WORLD_SIZE", "_ADDR", "_PORT", "_STORE"))
    ]:
        del os.environ[name]
    os.environ.update(srun_variables(task, 2, JOB_ID=job_id))
    pretrain(config)
    return is_first_rank(), launch.world_size()


def job_id_with_a_free_port():
    for job_id in range(os.getpid(), os.getpid() + 100):
        port = int(slurm.rank_variables(srun_variables(0, 2, JOB_ID=job_id))["MASTER_PORT"])
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return job_id


def test_srun_alone_is_a_launcher(tmp_path):
    path = write_config(tmp_path, model=MODEL)
    seen = on_ranks(2, train_as_a_slurm_task, Config.load(path), job_id_with_a_free_port())
    assert seen == [(True, 2), (False, 2)]
    assert_same_run(tmp_path / "run", unbroken(path, 2))


def test_slurms_variables_become_torchruns():
    task = srun_variables(
        17, 20, LOCALID=1, NODEID=2, STEP_TASKS_PER_NODE="8(x2),4", STEP_NODELIST="n[08-10]"
    )
    found = slurm.rank_variables(task)
    port = found.pop("MASTER_PORT")
    assert found == {
        "RANK": "17",
        "WORLD_SIZE": "20",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "4",
        "MASTER_ADDR": "n08",
    }
    for other in ({"SLURM_JOB_ID": "8"}, {"SLURM_STEP_ID": "1"}):
        assert slurm.rank_variables(task | other)["MASTER_PORT"] != port
    chosen = {"MASTER_ADDR": "localhost", "MASTER_PORT": "1234"}
    assert slurm.rank_variables(task | chosen).items() >= chosen.items()
    with pytest.raises(UserError, match="SLURM_PROCID='x'"):
        slurm.rank_variables(task | {"SLURM_PROCID": "x"})


def test_the_first_host_of_a_node_list():
    lists = {"a": "a", "a,b[1-2]": "a", "gpu[003,7-9],b": "gpu003", "r[2-3]-n[1,5].ib,x": "r2-n1.ib"}
    assert {nodes: slurm.first_host(nodes) for nodes in lists} == lists
    for nodes in ("", "gpu[1-"):
        with pytest.raises(UserError, match="Set MASTER_ADDR"):
            slurm.first_host(nodes)


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(slurm, "_is_ignored", False)
    monkeypatch.setattr(os, "environ", {})
    return os.environ


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_NODELIST": "localhost"},
        srun_variables(0, 8, STEP_ID=4294967290),
        srun_variables(0, 8, STEP_ID=-5),
        srun_variables(0, 8, STEP_NUM_TASKS=1),
    ],
    ids=["batch script", "salloc's shell", "a batch script since 26.05", "one task"],
)
def test_an_allocation_alone_starts_no_ranks(environment, variables):
    environment |= variables
    assert is_first_rank() and "WORLD_SIZE" not in environment


@pytest.mark.parametrize("has_terminal", [True, False])
def test_only_what_is_typed_into_a_tasks_terminal_is_a_lone_process(has_terminal):
    """A step that was started from `srun --pty` inherits SLURM_PTY_PORT."""
    ends = os.openpty() if has_terminal else os.pipe()[::-1]
    with subprocess.Popen(["sleep", "600"], stdin=ends[1]) as task:
        found = slurm.rank_variables(srun_variables(0, 8, PTY_PORT=1, TASK_PID=task.pid))
        task.kill()
    for end in ends:
        os.close(end)
    assert found.get("WORLD_SIZE") == (None if has_terminal else "8")


def sockets_of_a_host_group():
    group._LARGEST_MESH = 2
    device, process = group.join_world(timedelta(minutes=2)), psutil.Process()
    factory, before = group.GroupFactory(device, timedelta(minutes=2)), len(process.net_connections())
    host = factory.make("host", [range(launch.world_size())], "host")
    connected = len(process.net_connections())
    assert comm.all_gather_objects(host.rank, host) == list(range(host.size))
    assert Vote(("a", "b"), ["b"] * (host.rank == 5), host).result() == ["b"]
    assert comm.all_to_all_objects({(host.rank + 11) % 16: "hello"}, host) == {(host.rank - 11) % 16: "hello"}
    comm.barrier(host)
    assert len(process.net_connections()) == connected
    return connected - before


def test_a_large_host_group_connects_each_rank_to_a_few(monkeypatch):
    monkeypatch.setenv("MEGALOOM_CHECKED_COMM", "0")
    # A listener, and the ranks that are 1, 2, 4 or 8 away.
    assert max(on_ranks(16, sockets_of_a_host_group)) <= 1 + 7


def test_torchrun_and_nproc_win_over_srun(environment):
    environment |= srun_variables(1, 2) | {"RANK": "0", "WORLD_SIZE": "16"}
    assert is_first_rank() and environment["WORLD_SIZE"] == "16"
    del environment["RANK"], environment["WORLD_SIZE"]
    assert starts_ranks(4) and is_first_rank() and "WORLD_SIZE" not in environment


def test_a_task_that_sees_only_its_own_gpu_uses_it(environment):
    environment |= srun_variables(3, 8)
    slurm.adopt()
    assert gpu_index(8) == 3
    with pytest.raises(UserError, match="Local rank 3 has no GPU"):
        gpu_index(1)
    environment["SLURM_TRES_PER_TASK"] = "cpu=4,gres/gpu=1"
    assert (gpu_index(1), gpu_index(8)) == (0, 3)
    environment["LOCAL_RANK"] = "1"  # One of several that torchrun started in that task.
    with pytest.raises(UserError, match="Local rank 1 has no GPU"):
        gpu_index(1)
    with settings.override(share_gpus=True):
        assert (gpu_index(1), gpu_index(2)) == (0, 1)


def meet_again_and_again():
    for late in (0, 1, 0):
        time.sleep(0.2 * (os.environ["RANK"] == str(late)))
        store, rank, _ = rendezvous.meet(timedelta(minutes=2))
        assert store.add(f"used by {rank}", 1) == 1
        store.wait([f"used by {1 - rank}"])


def test_ranks_that_start_again_find_nothing_of_their_last_attempt():
    on_ranks(2, meet_again_and_again, timeout=60)


def meet_alone():
    os.environ["WORLD_SIZE"] = "4"
    rendezvous.meet(timedelta(seconds=0.5))


def test_ranks_that_never_come_are_named():
    with pytest.raises(UserError, match="No word from ranks 1-3 in"):
        on_ranks(1, meet_alone)


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_ranks_killed_at_random_moments_change_no_bit(tmp_path):
    """Three kills among two nodes. Rank 0, which holds the lock and commits the saves, is always one."""
    sections = {"train": {"steps": 150}, "checkpoint": {"interval": 2}, "parallel": {"tp": 2}}
    config, port, chance = write_config(tmp_path, model=MODEL, **sections), free_port(), random.Random()
    with ExitStack() as stack:
        command = [*agent(2, 2, port, "--max-restarts=9"), config]
        jobs = [
            stack.enter_context(started(command, tmp_path / f"{n}.log", FAULT="slow steps")) for n in "ab"
        ]

        def output():
            return "".join(job.output for job in jobs)

        for attempt, victim in enumerate(chance.sample([0, *chance.sample([1, 2, 3], 2)], 3), 1):
            jobs[0].until(lambda attempt=attempt: output().count("Writing to") == attempt)
            time.sleep(delay := chance.uniform(0, 3))
            print(f"Killing rank {victim} after {delay:.3f} s")
            (jobs[0].ranks() | jobs[1].ranks())[victim].kill()
        assert [job.finish() for job in jobs] == [0, 0], output()
        assert output().count("Writing to") == 4 and "Watching for" not in output()
    assert_same_run(tmp_path / "run", unbroken(config, 4))


@pytest.mark.slow
@pytest.mark.parametrize("has_notice", [False, True])
def test_a_job_that_loses_a_node_goes_on_with_the_same_global_batch(has_notice, tmp_path):
    sections = {"train": {"steps": 60, "precision": "fp64"}, "optimizer": {"eps": 1e-3}}
    config = write_config(tmp_path, model=MODEL | {"dropout": 0}, checkpoint={"interval": 2}, **sections)
    port, options = free_port(), "--rdzv-conf=keep_alive_interval=2,last_call_timeout=20,is_host="
    kept, lost = ([*agent("1:2", 1, port, "--max-restarts=3", options + host), config] for host in "10")
    with (
        started(kept, tmp_path / "kept.log", FAULT="slow steps") as job,
        started(lost, tmp_path / "lost.log", FAULT="slow steps") as other,
    ):
        job.until(lambda: any((tmp_path / "run").glob("checkpoints/step_*")))
        other.process.terminate() if has_notice else other.signal_all(signal.SIGKILL)
        assert job.finish() == 0 and "data-parallel size changed: 2 -> 1" in job.output, job.output
    expected = unbroken(config, 2)
    assert_same_tensors(final_tensors(tmp_path / "run"), final_tensors(expected), 1e-10)
    losses = [[row["loss"] for row in read_metrics(run)] for run in (tmp_path / "run", expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-10)


SRUN = 'while [[ $1 == -* ]]; do shift; done; exec "$@"'
SCONTROL = 'if [[ $1 == show ]]; then echo "$3"; else echo "$*" >> "$(dirname "$0")/asked"; fi'


@pytest.fixture
def sbatch(tmp_path):
    """Runs the example as Slurm would, with stand-ins for its commands."""

    def submit(*arguments, torchrun=f'exec {sys.executable} -m torch.distributed.run "$@"', **environment):
        for name, body in {"srun": SRUN, "scontrol": SCONTROL, "torchrun": torchrun}.items():
            (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
            (tmp_path / name).chmod(0o755)
        environment |= {"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "127.0.0.1", "SLURM_JOB_NUM_NODES": 1}
        environment |= {"RANKS_PER_NODE": 2, "MASTER_PORT": free_port(), "PET_LOCAL_ADDR": "127.0.0.1"}
        command = [
            "bash",
            ROOT / "scripts/train.sbatch",
            tmp_path / "config.yaml",
            tmp_path / "run",
            *arguments,
        ]
        return started(command, tmp_path / "log", PATH=f"{tmp_path}:{os.environ['PATH']}", **environment)

    return submit


@pytest.mark.parametrize(
    ("is_warned", "status", "code", "is_requeued"),
    [
        (True, {"state": "paused", "reason": "the stop file"}, 0, True),
        (False, {"state": "paused", "reason": "train.time_limit_minutes"}, 0, True),
        (False, {"state": "paused", "reason": "the stop file"}, 0, False),
        (True, {"state": "paused", "reason": "train.stop_at_step=3"}, 0, False),
        (True, {"state": "finished"}, 0, False),
        (True, {"state": "paused", "reason": "the stop file"}, 3, False),
    ],
)
def test_the_example_requeues_only_a_run_that_ran_out_of_time(
    sbatch, tmp_path, is_warned, status, code, is_requeued
):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/status.json").write_text(json.dumps(status))
    warn = f"kill -USR1 $PPID; until [[ -e {tmp_path}/run/STOP ]]; do sleep 0.01; done; " * is_warned
    with sbatch(torchrun=f"{warn}exit {code}") as job:
        assert job.finish() == code, job.output
    assert (tmp_path / "asked").exists() == is_requeued


@pytest.mark.slow
@pytest.mark.parametrize("warning", ["SIGUSR1", "SIGTERM"])
def test_the_example_sees_a_save_through_that_takes_longer_than_torchruns_30_seconds(
    sbatch, tmp_path, warning
):
    config = write_config(tmp_path, model=MODEL, train={"steps": 10**6}, parallel={"timeout_minutes": 0.4})
    with sbatch(FAULT="slow saves@1", SAVE_SECONDS=35) as job:
        job.until(lambda: "step 5/" in job.output)
        if warning == "SIGUSR1":
            job.process.send_signal(signal.SIGUSR1)
        else:
            os.killpg(job.process.pid, signal.SIGTERM)  # The shell and torchrun.
        assert (job.finish() == 0) == (warning == "SIGUSR1"), job.output
        assert not job.family()
    status = json.loads((tmp_path / "run/status.json").read_text())
    assert status["state"] == "paused"
    assert Path(tmp_path, f"run/checkpoints/step_{status['step']:08d}").exists()
    if warning == "SIGUSR1":
        with sbatch("--train.stop_at_step", status["step"] + 2) as job:
            assert job.finish() == 0, job.output
        assert (tmp_path / "asked").read_text() == "requeue 7\n"
        assert [row["step"] for row in read_metrics(config.with_name("run"))] == [
            *range(1, status["step"] + 3)
        ]
    else:
        assert not (tmp_path / "asked").exists()
