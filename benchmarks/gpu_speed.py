"""Times a Llama or a Mixtral on one GPU, under megaloom or compiled transformers, and prints Markdown.

With no GPU it trains a tiny model on the CPU, which shows only that the script works.
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd import DeviceType

from benchmarks.train_speed import their_config
from benchmarks.workload import WORKLOADS, Workload, model_section
from megaloom import Callback, Config, Run, pretrain
from megaloom.core.device.hardware import peak_flops, peak_memory
from megaloom.data.corpus.writer import token_dtype, write_corpus

LARGE = Workload(
    layers=24,
    hidden=2048,
    heads=16,
    kv_heads=16,
    ffn=5376,
    vocab=131072,
    length=4096,
    micro_batch=2,
    global_batch=16,
    tied=False,
)
# 2B parameters, of which a token meets 0.4B.
LARGE_SPARSE = replace(LARGE, layers=8, kv_heads=4, ffn=2048, vocab=65536, experts=16)
STEPS_IN_A_TURN, TURNS = 3, 3  # After one more turn, which compiles and warms up.
TOP_KERNELS = 20


class Speed(NamedTuple):
    tokens_per_s: float
    memory_gib: float


class Measure(Callback):
    """Keeps the rows, and profiles the step that follows the timed ones."""

    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []
        self.profile = torch.profiler.profile()

    def before_step(self, run: Run) -> None:
        if run.step == run.config.train.steps:
            self.profile.start()

    def on_log(self, run: Run, row: dict[str, float]) -> None:
        self.rows.append(row)
        if run.step == run.config.train.steps:
            self.profile.stop()


def make_config(folder: Path, workload: Workload, train: dict[str, Any]) -> Config:
    with write_corpus(folder / "corpus", token_dtype(workload.vocab)) as writer:
        for document in np.random.default_rng(0).integers(workload.vocab, size=(1000, workload.length)):
            writer.add_document(document)
    sizes = {"global_batch_size": workload.global_batch, "micro_batch_size": workload.micro_batch}
    steps = {
        "steps": (TURNS + 1) * STEPS_IN_A_TURN + 1,
        "log_interval": STEPS_IN_A_TURN,
        "eval_interval": None,
    }
    sections = {
        "model": model_section(workload),
        "data": {"paths": [str(folder / "corpus")], "seq_length": workload.length},
        "train": sizes | steps | train,
        "checkpoint": {"save": False},
    }
    return Config.from_dict(sections | {"run_dir": str(folder / "run")})


def time_ours(config: Config) -> tuple[Speed, torch.profiler.profile]:
    pretrain(config, callbacks=[measure := Measure()], loggers=[])
    rows = measure.rows[1 : TURNS + 1]
    if any(row.get("skipped_steps") for row in rows):
        raise RuntimeError("Steps were skipped, since their gradient was not finite.")
    rate = statistics.median(row["tokens_per_s"] for row in rows)
    return Speed(rate, rows[-1]["memory_gib"]), measure.profile


def time_transformers(workload: Workload, device: torch.device, in_fp8: bool) -> Speed:
    from benchmarks import peers  # It needs transformers, which a cluster may lack.

    on_gpu = device.type == "cuda"
    with device:
        model = peers.build_model(their_config(workload), on_gpu, "grouped_mm" if workload.experts else None)
    if in_fp8:
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model.model.layers)
    optimizer, rates = peers.adamw(model), []
    for _ in range(TURNS + 1):
        start = time.perf_counter()
        for _ in range(STEPS_IN_A_TURN):
            tokens = torch.randint(workload.vocab, (workload.global_batch, workload.length), device=device)
            for part in (batches := tokens.split(workload.micro_batch)):
                with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
                    loss = model(part, labels=part).loss
                (loss / len(batches)).backward()
            peers.update(model, optimizer)
        next(model.parameters())[0, 0].item()  # Waits for the last update.
        rates.append(STEPS_IN_A_TURN * workload.tokens_per_step / (time.perf_counter() - start))
    return Speed(statistics.median(rates[1:]), peak_memory(device) / 2**30)


def top_kernels(profile: torch.profiler.profile, on_gpu: bool) -> list[str]:
    """On a CPU, operators take their place."""
    kind = DeviceType.CUDA if on_gpu else DeviceType.CPU
    events = [
        each for each in profile.key_averages() if each.device_type == kind and not each.is_user_annotation
    ]
    costs = [
        (each.self_device_time_total if on_gpu else each.self_cpu_time_total, each.count, each.key)
        for each in events
    ]
    total = sum(microseconds for microseconds, _, _ in costs)
    return [
        f"\nOne step's kernels: {total / 1e3:,.0f} ms in {sum(calls for _, calls, _ in costs):,} calls.\n",
        "| share | calls | kernel |\n|---|---|---|",
        *(
            f"| {microseconds / max(total, 1):.1%} | {calls} | `{name[:100]}` |"
            for microseconds, calls, name in sorted(costs, reverse=True)[:TOP_KERNELS]
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=["megaloom", "transformers"])
    parser.add_argument("--precision", help="transformers takes only fp8, through torchao")
    parser.add_argument("--sparse", action="store_true")
    parser.add_argument("--kernels", default="torch", help="megaloom's")
    parser.add_argument("--micro-batch", type=int)
    args = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    device, dtype = (
        (torch.device("cuda", 0), torch.bfloat16) if on_gpu else (torch.device("cpu"), torch.float32)
    )
    tiny = replace(WORKLOADS["smoke"], experts=4 * args.sparse)
    workload = (LARGE_SPARSE if args.sparse else LARGE) if on_gpu else tiny
    workload = replace(workload, micro_batch=args.micro_batch or workload.micro_batch)
    usual = "bf16" if on_gpu else "fp32"
    with tempfile.TemporaryDirectory() as folder:
        train = {"device": device.type, "precision": args.precision or usual, "kernels": args.kernels}
        config = make_config(Path(folder), workload, train)
        if args.contender == "megaloom":
            name, (speed, profile) = f"megaloom, {train['precision']}, {args.kernels}", time_ours(config)
            kernels = top_kernels(profile, on_gpu)
        else:
            in_fp8, kernels = args.precision == "fp8", []
            name = "transformers, fp8, torchao" if in_fp8 else f"transformers, {usual}"
            speed = time_transformers(workload, device, in_fp8)

    mfu = speed.tokens_per_s * config.model.flops_per_token(workload.length) / peak_flops(device, dtype)
    print(f"\nOn {torch.cuda.get_device_name(device) if on_gpu else 'the CPU, and no GPU'}: {workload}\n")
    print("| | tokens/s | MFU | peak GiB |\n|---|---|---|---|")
    print(f"| {name} | {speed.tokens_per_s:,.0f} | {mfu:.1%} | {speed.memory_gib:.1f} |", *kernels, sep="\n")


if __name__ == "__main__":
    main()
