"""How much communication hides behind computation, on two CPU ranks joined by a slow link. Run nothing else meanwhile.

Each rank has a network namespace of its own, so it needs root and iproute2.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch

from benchmarks.contender import Contender
from benchmarks.train_speed import Case, write_config
from benchmarks.workload import WORKLOADS
from megaloom.core.device.hardware import has_bf16

# The workload, the layout, and the switch that is measured.
CASES = {
    "tp2": ("reference", {"tp": 2, "sequence_parallel": True}, "overlap_tp"),
    "ep2": ("sparse-accumulated", {"ep": 2}, "overlap_ep"),
}
HOSTS = [f"megaloom-{os.getpid()}-{rank}" for rank in range(2)]
ADDRESSES, DEVICE = ["192.0.2.1", "192.0.2.2"], "link0"
UNSHAPED = 10**10  # Bytes a second.


def run(command: str) -> str:
    return subprocess.run(command.split(), check=True, text=True, stdout=subprocess.PIPE).stdout


@contextmanager
def two_hosts() -> Iterator[None]:
    with ExitStack() as stack:
        for host in HOSTS:
            run(f"ip netns add {host}")
            stack.callback(run, f"ip netns delete {host}")
        run(f"ip link add {DEVICE} netns {HOSTS[0]} type veth peer name {DEVICE} netns {HOSTS[1]}")
        for host, address in zip(HOSTS, ADDRESSES, strict=True):
            run(f"ip -n {host} address add {address}/24 dev {DEVICE}")
            run(f"ip -n {host} link set {DEVICE} mtu 9000 up")
            run(f"ip -n {host} link set lo up")
        yield


def shape(rate: float) -> None:
    """The burst is a millisecond's worth, so that an idle link saves up next to nothing."""
    for host in HOSTS:
        limits = f"rate {8 * rate:.0f}bit burst {max(rate / 1000, 10_000):.0f} limit 64mb"
        run(f"tc -n {host} qdisc replace dev {DEVICE} root tbf {limits}")


def bytes_sent() -> int:
    counter = f"/sys/class/net/{DEVICE}/statistics/tx_bytes"
    return max(int(run(f"ip netns exec {host} cat {counter}")) for host in HOSTS)


def on_both_hosts(config: Path, port: int) -> list[list[str]]:
    launcher = f"-m torch.distributed.run --nnodes=2 --master-addr={ADDRESSES[0]} --master-port={port}"
    job = ["-m", "megaloom", "train", str(config)]
    return [
        [
            *f"ip netns exec {host} env GLOO_SOCKET_IFNAME={DEVICE}".split(),
            sys.executable,
            *f"{launcher} --node-rank={rank} --local-addr={ADDRESSES[rank]}".split(),
            *job,
        ]
        for rank, host in enumerate(HOSTS)
    ]


def run_case(name: str, rounds: int, steps: int) -> None:
    workload_name, layout, switch = CASES[name]
    workload, precision = WORKLOADS[workload_name], "bf16" if has_bf16(torch.device("cpu")) else "fp32"
    with ExitStack() as stack:
        stack.enter_context(two_hosts())
        jobs = []
        for is_on in (False, True):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            config = write_config(folder, workload, Case((), precision, {**layout, switch: is_on}))
            commands, label = on_both_hosts(config, 29500 + is_on), f"`{switch}: {str(is_on).lower()}`"
            jobs.append(stack.enter_context(closing(Contender(label, commands, workload.tokens_per_step))))

        def seconds(job: Contender, rate: float) -> float:
            shape(rate)
            return workload.tokens_per_step / job.turn(steps)

        before = bytes_sent()
        on_wire = statistics.median(seconds(jobs[0], UNSHAPED) for _ in range(3)) / 2
        rate = (bytes_sent() - before) / (3 * steps) / on_wire
        # With nothing hidden, the link then takes a third of the step.
        times = [[seconds(jobs[0], UNSHAPED), *(seconds(job, rate) for job in jobs)] for _ in range(rounds)]

    print(f"\n{name} in {precision}: {on_wire:.2f} s a step on a link of {rate / 1e6:.0f} MB/s")
    print("| | seconds a step | hidden: median (range) |\n|---|---|---|")
    print(f"| unshaped link | {statistics.median(row[0] for row in times):.2f} | |")
    for column, job in enumerate(jobs, 1):
        hidden = [1 - (row[column] - row[0]) / on_wire for row in times]
        share = f"{statistics.median(hidden):.0%} ({min(hidden):.0%} to {max(hidden):.0%})"
        print(f"| {job.name} | {statistics.median(row[column] for row in times):.2f} | {share} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="default: all")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=1, help="steps in a turn")
    args = parser.parse_args()
    if os.geteuid() != 0:
        print("The slow link is left out, since network namespaces need root.")
        return
    for case in args.cases:
        run_case(case, args.rounds, args.steps)


if __name__ == "__main__":
    main()
