"""`data.texts` over 1,000 files: the first batch, memory, one worker's rate, and how exact an epoch is.

    python -m benchmarks.raw_text [--sizes-mb 100 1000] [--kinds jsonl parquet]

Each row is a fresh process that acts as one of 16 data-parallel ranks, with a global batch of 256 samples of 2,048
tokens and one worker. The time to the first batch has listing and probing the files, loading the tokenizer and
starting the worker, but not importing torch. Memory is the larger of the rank's and the worker's peak.

Rates are tokens a second of CPU time, so that other work on the machine matters little. Ours counts the worker
and the rank. The baseline is `encode_batch_fast` alone on one thread, with the texts already in memory and its
results thrown away, timed in the same process right after. By step 1,000,000 these files have been read
many times over, which is the slow case: each piece is then tokenised whole.

The last two columns tokenise 100 pieces whole. They give the share of the text that the first round through the
source leaves for the next, and the share of its tokens that fill up pieces which were short.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil

from benchmarks.data_preprocess import sample_texts

FILES, BATCH, RANKS, LENGTH = 1000, 256, 16, 2048


def write_files(folder: Path, kind: str, texts: list[str], megabytes: float) -> None:
    import pyarrow.parquet

    folder.mkdir()
    lines = [json.dumps({"text": text}) + "\n" for text in texts]
    each = round(megabytes * 1e6 / FILES / (sum(map(len, texts)) / len(texts)))
    for number in range(FILES):
        chosen, path = random.Random(number).sample(range(len(texts)), each), folder / f"{number:04}.{kind}"
        if kind == "parquet":
            pyarrow.parquet.write_table(pyarrow.table({"text": [texts[i] for i in chosen]}), path)
        else:
            path.write_text("".join(lines[i] for i in chosen))


def bare_rate(tokenizer: Path, texts: list[str]) -> float:
    import tokenizers

    backend = tokenizers.Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
    tokens = sum(
        map(len, backend.encode_batch_fast(texts, add_special_tokens=False))
    )  # Also warms its cache.
    start = time.process_time()
    for first in range(0, len(texts), 256):
        backend.encode_batch_fast(texts[first : first + 256], add_special_tokens=False)
    return tokens / (time.process_time() - start)


def peak_memory(pid: int) -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def measure(folder: Path, tokenizer: Path, step: int, steps: int, texts: list[str]) -> str:
    from megaloom.data import DataConfig, DataRequest
    from megaloom.data.loader import TrainLoader

    def cpu_seconds() -> float:
        return time.process_time() + sum(psutil.Process(worker.pid).cpu_times()[:2])

    began = time.perf_counter()
    config = DataConfig(texts=[str(folder)], tokenizer=str(tokenizer), seq_length=LENGTH)
    train = DataRequest(config, 1234, 2**18, 0, 0, 0, batch_size=BATCH).build().train
    state = {"order": "stream", "samples": (step - 1) * BATCH} | train.state_after((step - 1) * BATCH)
    sizes = {"micro_batch_size": BATCH // RANKS, "global_batch_size": BATCH}
    with closing(TrainLoader(train, dp_rank=0, dp_size=RANKS, state=state, workers=1, **sizes)) as loader:
        next(loader)
        first_batch, [worker] = time.perf_counter() - began, multiprocessing.active_children()
        time.sleep(2)  # What is read ahead is equally much at both ends of the timing.
        start = cpu_seconds()
        tokens = sum(next(loader)["tokens"].numel() for _ in range(steps))
        time.sleep(2)
        rate, peak = tokens / (cpu_seconds() - start), max(map(peak_memory, (os.getpid(), worker.pid)))
    share = rate / bare_rate(tokenizer, texts)
    row = f"{step:,} | {first_batch:.1f} | {peak / 1e6:.0f} | {rate / 1e3:.0f} | {share:.0%}"
    return f"{row} | {first_round(train) if step == 1 else ' | '}"


def first_round(train) -> str:
    [stream] = train._streams
    part, quota, cursor = stream._part, stream._quota, stream._part.cursor()
    pieces = (part.piece(cursor, i * stream._pieces // 100, stream._pieces) for i in range(100))
    counts = [sum(map(len, part.text.encoder.encode(piece))) for piece in pieces]
    left, filled = (sum(max(sign * (count - quota), 0) for count in counts) for sign in (1, -1))
    return f"{left / sum(counts):.1%} | {filled / (quota * len(counts)):.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sizes-mb", type=float, nargs="+", default=[100, 1000])
    parser.add_argument("--kinds", nargs="+", choices=["jsonl", "parquet"], default=["jsonl", "parquet"])
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    args = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    from megaloom.data import load_tokenizer

    with tempfile.TemporaryDirectory() as scratch:
        tokenizer, texts = Path(scratch, "tokenizer"), sample_texts(Path(scratch))
        load_tokenizer(args.tokenizer).save(tokenizer)
        baseline = random.Random(0).sample(texts, min(len(texts), 1000))
        columns = (
            "files | MB | step | first batch s | memory MB | 1,000 tokens/s | of the baseline | left | filled"
        )
        print(f"| {columns} |\n{'|---' * 9}|")
        for kind in args.kinds:
            for megabytes in args.sizes_mb:
                with tempfile.TemporaryDirectory(dir=scratch) as own:
                    write_files(folder := Path(own, "texts"), kind, texts, megabytes)
                    for step in (1, 1_000_000):
                        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                            row = fresh.submit(
                                measure, folder, tokenizer, step, args.steps, baseline
                            ).result()
                        print(f"| {kind} | {megabytes:g} | {row} |", flush=True)


if __name__ == "__main__":
    main()
