"""`megaloom train` beside its peers on two CPU ranks, in alternating turns. Run nothing else meanwhile."""

import argparse
import json
import statistics
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from benchmarks.contender import Contender, on_two_ranks
from benchmarks.workload import WORKLOADS, Workload, model_section
from megaloom.core.device.hardware import has_bf16
from megaloom.data.corpus.writer import token_dtype, write_corpus
from megaloom.training.config.model import read_model_section


@dataclass(frozen=True)
class Case:
    peers: tuple[str, ...] = ("ddp", "fsdp2", "deepspeed")
    precision: str = "auto"
    parallel: dict[str, object] = field(default_factory=dict)
    workload: str = "reference"
    variants: tuple[str, ...] = ("", "--compile")
    """Flags to try for each peer. The fastest variant takes part."""


_WITH_EXPERTS = ("--experts=eager", "--experts=grouped_mm", "--experts=eager --compile")
# transformers' loop over the experts is already the slower with 64 of them.
_GROUPED = ("--experts=grouped_mm",)
_ANY_MODEL = "provider=transformers"  # megaloom again, on transformers' modules
CASES = {
    "dp2-bf16": Case(precision="bf16"),
    "dp2-fp32": Case(precision="fp32"),
    "tp2": Case(("dtensor",), parallel={"tp": 2}),
    "pp2": Case(("pipelining",), parallel={"pp": 2, "schedule": "zero_bubble"}, workload="untied"),
    "zero3": Case(("fsdp2", "deepspeed"), parallel={"data_parallel": "zero3"}),
    "long": Case(workload="long"),
    "mixtral": Case(("ddp",), workload="sparse", variants=_WITH_EXPERTS),
    "transformers": Case((_ANY_MODEL,)),
    "deepseek": Case(("ddp",), parallel={"ep": 2}, workload="deepseek", variants=_GROUPED),
    "qwen3.5": Case(("ddp",), workload="qwen3.5"),
    "qwen3.5-sparse": Case(("ddp",), parallel={"ep": 2}, workload="qwen3.5-sparse", variants=_GROUPED),
}


def their_config(workload: Workload) -> dict[str, Any]:
    ours = read_model_section(model_section(workload) | {"max_positions": workload.length})
    assert ours.huggingface is not None
    keys = ours.huggingface.write_config(ours) | {"use_cache": False, "pad_token_id": None}
    # That turns on their loss for balance, which DeepSeek's class lacks.
    return keys | {"output_router_logits": "router_aux_loss_coef" in keys}


def write_config(folder: Path, workload: Workload, case: Case, model: dict[str, Any] | None = None) -> Path:
    folder.mkdir(exist_ok=True)
    with write_corpus(folder / "corpus", token_dtype(workload.vocab)) as writer:
        for document in np.random.default_rng(0).integers(workload.vocab, size=(1000, 1000)):
            writer.add_document(document)
    config = {
        "run_dir": str(folder / "run"),
        "model": model or model_section(workload),
        "data": {"paths": [str(folder / "corpus")], "seq_length": workload.length},
        "parallel": {"timeout_minutes": 120, **case.parallel},
        "train": {
            "steps": 10**6,
            "global_batch_size": workload.global_batch,
            "micro_batch_size": workload.micro_batch,
            "precision": case.precision,
            "compile": True,
        },
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"


def run_case(name: str, args: argparse.Namespace) -> None:
    case, is_native = CASES[name], has_bf16(torch.device("cpu"))
    if case.precision == "auto":
        case = replace(case, precision="bf16" if is_native else "fp32")
    if case.precision == "bf16" and not is_native:
        print(f"\n{name}: left out, since this processor has no bf16 instructions.")
        return
    workload_name = args.workload or case.workload
    workload = WORKLOADS[workload_name]
    with ExitStack() as stack:

        def start(name: str, *arguments: str) -> Contender:
            print(f"starting {name}", flush=True)
            contender = Contender(name, on_two_ranks("-m", *arguments), workload.tokens_per_step)
            stack.callback(contender.close)
            return contender

        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        contenders = [start("megaloom", "megaloom", "train", str(write_config(folder, workload, case)))]
        for peer in args.peers or case.peers:
            if peer == _ANY_MODEL:
                model = {"provider": "transformers", "config": their_config(workload)}
                del model["config"]["output_router_logits"]
                contenders.append(
                    start(peer, "megaloom", "train", str(write_config(folder / "any", workload, case, model)))
                )
                continue
            command = [
                "benchmarks.peers",
                peer,
                json.dumps(their_config(workload)),
                f"--workload={workload_name}",
                f"--precision={case.precision}",
            ]
            command += ["--sharded"] if case.parallel.get("data_parallel") == "zero3" else []
            variants = [start(f"{peer} {flags}".strip(), *command, *flags.split()) for flags in case.variants]
            *slower, fastest = sorted(variants, key=lambda variant: variant.turn(args.steps))
            for variant in slower:
                variant.close()
            contenders.append(fastest)

        rounds = [[contender.turn(args.steps) for contender in contenders] for _ in range(args.rounds)]
        print(
            f"\n| {name}, in {case.precision} | tokens/s | megaloom's ratio: median (range) | peak MiB a rank |",
            "|---|---|---|---|",
            sep="\n",
        )
        for index, contender in enumerate(contenders):
            rate = statistics.median(rates[index] for rates in rounds)
            ratios = [rates[0] / rates[index] for rates in rounds]
            ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})" if index else ""
            print(f"| {contender.name} | {rate:,.0f} | {ratio} | {contender.peak_mib():,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="default: all")
    parser.add_argument("--peers", nargs="+", help="default: all of the case")
    parser.add_argument("--workload", choices=WORKLOADS, help="default: the case's")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=2, help="steps in a turn")
    args = parser.parse_args()

    processor = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line)
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "deepspeed"))
    print(f"{processor.split(': ')[1]}; {versions}")
    for case in args.cases:
        run_case(case, args)


if __name__ == "__main__":
    main()
