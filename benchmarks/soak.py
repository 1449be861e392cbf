"""Trains a tiny model for long on two ranks, with evaluation and saves, and checks that nothing creeps up.

    python -m benchmarks.soak [--steps 10000]

It compares the last quarter of the run with the second, since the first holds the warm-up. Step time means
something only on idle cores. It reads /proc, so it needs Linux.
"""

import argparse
import gc
import os
import statistics
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np

from megaloom import Callback, Config, Run, pretrain
from megaloom.data.corpus.writer import write_corpus
from megaloom.training.launch import run_ranks
from megaloom.training.monitor.loggers import TensorBoard

RANKS, VOCAB, ROWS = 2, 64, 200
# By how much each may grow: a share of it, and an amount.
ALLOWED = {
    "resident MiB": (0, 4),
    "Python objects": (0, 500),
    "open files": (0, 1),
    "threads": (0, 1),
    "step ms": (0.15, 0),
}


class Gauges(Callback):
    def __init__(self) -> None:
        self.readings: dict[str, list[float]] = {name: [] for name in ALLOWED}

    def on_log(self, run: Run, row: dict[str, float]) -> None:
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        self.readings["resident MiB"].append(pages * os.sysconf("SC_PAGE_SIZE") / 2**20)
        self.readings["Python objects"].append(len(gc.get_objects()))
        self.readings["open files"].append(len(os.listdir("/proc/self/fd")))
        self.readings["threads"].append(threading.active_count())
        self.readings["step ms"].append(1000 * row["step_time"])


def soak_config(folder: Path, steps: int) -> Config:
    random = np.random.RandomState(0)
    with write_corpus(folder / "corpus", np.dtype(np.uint16)) as writer:
        for _ in range(2000):
            writer.add_document((random.randint(VOCAB) + np.arange(random.randint(5, 60))) % VOCAB)
    interval = max(steps // ROWS, 1)
    return Config.from_dict(
        {
            "run_dir": folder / "run",
            "model": {
                "provider": "llama",
                "num_layers": 1,
                "hidden_size": 16,
                "num_heads": 2,
                "vocab_size": VOCAB,
            },
            "data": {"paths": [folder / "corpus"], "seq_length": 8, "split": "90,5,5"},
            "train": {
                "steps": steps,
                "global_batch_size": RANKS,
                "precision": "fp32",
                "device": "cpu",
                "log_interval": interval,
                "gc_interval": interval,
                "eval_interval": 4 * interval,
                "eval_batches": 2,
                "checksum_interval": 4 * interval,
            },
            "checkpoint": {"interval": 5 * interval, "keep": 2},
        }
    )


def soak_rank(config: Config) -> dict[str, list[float]]:
    gauges = Gauges()
    pretrain(config, callbacks=[gauges], loggers=[TensorBoard()] if os.environ["RANK"] == "0" else [])
    return gauges.readings


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=10_000)
    steps = parser.parse_args().steps
    if steps < 4:
        parser.error("--steps must be at least 4")
    with tempfile.TemporaryDirectory() as folder:
        by_rank = run_ranks(RANKS, soak_rank, soak_config(Path(folder), steps))

    print(f"{'median of':<24}{'2nd quarter':>12}{'4th quarter':>12}")
    is_flat = True
    for rank, readings in enumerate(by_rank):
        for name, values in readings.items():
            quarter, (share, amount) = len(values) // 4, ALLOWED[name]
            early = statistics.median(values[quarter : 2 * quarter])
            late = statistics.median(values[-quarter:])
            has_grown = late > early * (1 + share) + amount
            is_flat &= not has_grown
            print(f"{f'rank {rank}, {name}':<24}{early:>12,.1f}{late:>12,.1f}{'  grew' * has_grown}")
    print(f"{steps:,} steps: {'flat' if is_flat else 'NOT flat'}")
    return 0 if is_flat else 1


if __name__ == "__main__":
    sys.exit(main())
