"""`data.texts` over 1,000 files: the first batch, memory, one worker's rate, and how exact an epoch is.

    python -m benchmarks.raw_text [--sizes-mb 100 1000] [--kinds jsonl parquet]

Each row is a fresh process that acts as one of 16 data-parallel ranks, with a global batch of 256 samples of 2,048
tokens and one worker. The time to the first batch has listing and probing the files, loading the tokenizer and
starting the worker, but not importing torch. Memory is the worker's peak, with what it shares with the rank.

Rates are tokens a second of CPU time, so that other work on the machine matters little. Ours counts the worker
and the rank. The baseline is `encode_batch_fast` alone on one thread, with the texts already in memory and its
results thrown away. It is timed between the steps, on the main thread and on a new one, whose fresh heap makes it
faster. By step 1,000,000 these files have been read many times over, which is the slow case: each
piece is then tokenised whole.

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
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import tokenizers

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


def bare(backend, texts: list[str]) -> np.ndarray:
    """Tokens, and seconds."""
    start = time.thread_time()
    tokens = sum(map(len, backend.encode_batch_fast(texts, add_special_tokens=False)))
    return np.array([tokens, time.thread_time() - start])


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
        backend = tokenizers.Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
        bare(backend, texts[:300])  # Fills its cache of words.
        main, other, tokens, own_thread = np.zeros(2), np.zeros(2), 0, ThreadPoolExecutor(1)
        time.sleep(1)  # Equally much is read ahead at both ends of the timing.
        start = cpu_seconds()
        for number in range(steps):
            tokens += next(loader)["tokens"].numel()
            main += bare(backend, random.Random(number).sample(texts, 16))
            other += own_thread.submit(bare, backend, random.Random(-number).sample(texts, 16)).result()
        time.sleep(1)
        rate, peak = tokens / (cpu_seconds() - start - main[1] - other[1]), peak_memory(worker.pid)
    shares = " | ".join(f"{rate * seconds / count:.0%}" for count, seconds in (main, other))
    row = f"{step:,} | {first_batch:.1f} | {peak / 1e6:.0f}"
    # Later rounds tokenise in bursts, so a few steps would not give their rate.
    return f"{row} | {rate / 1e3:.0f} | {shares} | {first_round(train)}" if step == 1 else row + " |" * 5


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
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    args = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    from megaloom.data import load_tokenizer

    with tempfile.TemporaryDirectory() as scratch:
        tokenizer, texts = Path(scratch, "tokenizer"), sample_texts(Path(scratch))
        load_tokenizer(args.tokenizer).save(tokenizer)
        columns = (
            "files | MB | step | first s | peak MB | k tokens/s | of bare | on a new thread | left | filled"
        )
        print(f"| {columns} |\n{'|---' * 10}|")
        for kind in args.kinds:
            for megabytes in args.sizes_mb:
                with tempfile.TemporaryDirectory(dir=scratch) as own:
                    write_files(folder := Path(own, "texts"), kind, texts, megabytes)
                    for step in (1, 1_000_000):
                        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                            row = fresh.submit(measure, folder, tokenizer, step, args.steps, texts).result()
                        print(f"| {kind} | {megabytes:g} | {row} |", flush=True)


if __name__ == "__main__":
    main()
