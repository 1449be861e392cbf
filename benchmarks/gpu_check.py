"""The first thing to run on a GPU: the CUDA tests, and a timed run beside compiled transformers.

It needs no install and no network. Each part is a process with a time limit, so a failure costs only that part.
"""

import argparse
import importlib.util
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
SECONDS, SECONDS_TO_REPORT = 440, 20
"""A part's limit, and what it then has to say how far it got. Together they are under 8 minutes."""
KEPT_LINES, KEPT_COLUMNS = 45, 240

# Test files, and how many of their tests may run at once. Ranks that share a GPU take turns on it.
TESTS = {
    "kernels": (["test_kernels.py", "test_backends.py", "test_training.py"], 8),
    "family-kernels": (["test_family_kernels.py"], 8),
    "compiled": (["test_compiled.py", "test_transformers.py"], 8),
    "steady-step": (["test_steady_step.py"], 4),
    "layouts": (["test_layouts.py", "test_live_weights.py", "test_two_models.py"], 2),
    "job": (["test_main_job.py", "test_verify.py"], 2),
}
# The arguments of `gpu_speed`, and the modules that they need.
BENCHMARKS = {
    "benchmark": ("megaloom", ""),
    "transformers": ("transformers", "transformers"),
    "sparse": ("megaloom --sparse", ""),
    "sparse-transformers": ("transformers --sparse", "transformers"),
    "fp8": ("megaloom --precision=fp8", ""),
    "fp8-transformers": ("transformers --precision=fp8", "transformers torchao"),
}
PARTS = (*TESTS, *BENCHMARKS)


def command_for(part: str, args: argparse.Namespace) -> list[str]:
    if part in TESTS:
        files, at_once = TESTS[part]
        workers = min(at_once, len(os.sched_getaffinity(0)))
        options = f"-m cuda -q -rfE --tb=line --show-capture=no --timeout=400 -n {workers} --dist=worksteal"
        options += " --disable-warnings"
        return ["pytest", *(f"tests/cuda/{file}" for file in files), *options.split()]
    flags = {"micro-batch": args.micro_batch}
    if part == "benchmark":
        flags |= {"precision": args.precision, "kernels": args.kernels}
    given = [f"--{key}={value}" for key, value in flags.items() if value]
    return ["benchmarks.gpu_speed", *BENCHMARKS[part][0].split(), *given]


def run_part(command: list[str]) -> tuple[str, str]:
    """How `python -m command` ended, and the end of what it printed."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", *command],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": path},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            outcome = "FAILED" if process.wait(SECONDS) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "FAILED: out of time"
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_TO_REPORT)
        finally:
            with suppress(ProcessLookupError):  # Ranks that hang would keep the GPU from the next part.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return outcome, "\n".join(line[:KEPT_COLUMNS] for line in log.read().splitlines()[-KEPT_LINES:])


def heading() -> str:
    count = torch.cuda.device_count()
    hardware = (
        f"{count} × {torch.cuda.get_device_name(0)}" if count else "NO GPU: a rehearsal on the stand-in"
    )
    software = f"Python {platform.python_version()}, torch {torch.__version__}"
    return f"# {hardware}\n\n{datetime.now():%Y-%m-%d %H:%M}, {software}"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    add(
        "--output",
        type=Path,
        default=Path("gpu-check.md"),
        help="added to after each part (default: %(default)s)",
    )
    add("--precision", choices=["bf16", "fp16", "fp8", "fp32"], help="of megaloom's benchmark")
    add("--kernels", choices=["torch", "transformer_engine", "apex"], help="of megaloom's benchmark")
    add("--micro-batch", type=int, choices=[1, 2, 4, 8], help="sequences in a forward pass of each benchmark")
    args = parser.parse_args(arguments)
    if (args.precision or args.kernels) and "benchmark" not in args.only:
        parser.error("--precision and --kernels are for the part `benchmark`")
    if args.micro_batch and not BENCHMARKS.keys() & args.only:
        parser.error(f"--micro-batch is for the parts {', '.join(BENCHMARKS)}")

    def write(text: str) -> None:
        print(text, end="\n\n", flush=True)
        with args.output.open("a", encoding="utf-8") as file:
            print(text, end="\n\n", file=file)

    try:
        write(heading())
    except OSError as error:
        parser.error(f"can't write {args.output}: {error.strerror}")
    failed = []
    for part in args.only:
        needed = BENCHMARKS[part][1].split() if part in BENCHMARKS else []
        if missing := [module for module in needed if importlib.util.find_spec(module) is None]:
            write(f"## {part}: left out, since this Python lacks {' and '.join(missing)}")
            continue
        start = time.monotonic()
        outcome, output = run_part(command_for(part, args))
        write(f"## {part}: {outcome}, in {time.monotonic() - start:.0f} s\n\n```\n{output.strip()}\n```")
        failed += [part] * (outcome != "passed")
    print(f"Failed: {', '.join(failed)}." if failed else "No part failed.", f"See {args.output}.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
