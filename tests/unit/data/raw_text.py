"""Raw text in which every word is unique, so that a test can tell what was read."""

import gzip
import json
import re
from contextlib import ExitStack, closing

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from megaloom.data import DataConfig, DataRequest
from megaloom.data.loader import TrainLoader
from megaloom.data.sampling import stream_order
from megaloom.data.texts import records, source, survey

KINDS = ("jsonl", "jsonl.gz", "jsonl.zst", "parquet")


@pytest.fixture
def as_large(monkeypatch):
    """Reads a few hundred kilobytes as terabytes are read."""
    monkeypatch.setattr(source, "_SMALL", 0)
    monkeypatch.setattr(stream_order, "quota_for", lambda stride: 1024)
    monkeypatch.setattr(survey, "_PROBES", 8)
    monkeypatch.setattr(survey, "_PROBE_CHARACTERS", 4000)
    monkeypatch.setattr(records, "_PACKED_STEP", 2048)
    monkeypatch.setattr(records, "_BATCH_BYTES", 4000)


def documents(count, letter="d", first=0):
    """Document 12 is "d12.0; d12.1; ...". A few are longer than a piece."""
    lengths = np.random.RandomState(first).lognormal(2, 0.8, count).astype(int) + 1
    lengths[7::100] = 300
    return [" ".join(f"{letter}{i}.{j};" for j in range(n)) for i, n in enumerate(lengths, first)]


def write(path, texts, key="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        table = pyarrow.table({"id": range(len(texts)), key: texts})
        pyarrow.parquet.write_table(table, path, row_group_size=60)
        return str(path)
    content = "".join(json.dumps({key: text}) + "\n" for text in texts).encode()
    path.write_bytes({".gz": gzip.compress, ".zst": zstandard.compress}.get(path.suffix, bytes)(content))
    return str(path)


def write_files(folder, kind="jsonl", files=6, each=150, letter="d"):
    """Returns the folder, and its documents in order."""
    texts = [documents(each, letter, number * each) for number in range(files)]
    for number, own in enumerate(texts):
        write(folder / f"{number:02}.{kind}", own)
    return str(folder), [text for own in texts for text in own]


def build(texts, *, batch=4, seed=1, seq_length=64, split="100", objective=None, special=(), **fields):
    fields = {"tokenizer": "bytes", **fields}
    config = DataConfig(texts=texts, seq_length=seq_length, split=split, **fields)
    options = {"objective": objective or {"name": "next_token"}, "special_tokens": special}
    return DataRequest(config, seed, 1000, 0, 0, 0, batch_size=batch, **options).build()


def run(make, steps, dp=1, micro=2, batch=4, **options):
    """All ranks' rows in global order, and their common state. Each rank has a data set of its own."""
    sizes = {"dp_size": dp, "micro_batch_size": micro, "global_batch_size": batch}
    with ExitStack() as stack:
        loaders = (TrainLoader(make(), dp_rank=rank, **sizes, **options) for rank in range(dp))
        ranks = [stack.enter_context(closing(loader)) for loader in loaders]
        batches = [next(rank) for _ in range(steps * batch // (dp * micro)) for rank in ranks]
        state, *others = (rank.state_dict() for rank in ranks)
    assert all(other == state for other in others)
    return [row for one in batches for row in one["tokens"].tolist()], json.loads(json.dumps(state))


def text_of(ids):
    return "".join(chr(token) if token < 256 else "|" for token in ids)


def words_in(text):
    return re.findall(r"[a-z]\d+\.\d+;", text)


def lanes_of(rows, lanes):
    """Each lane's samples join up to its text."""
    return [text_of(token for row in rows[lane::lanes] for token in row) for lane in range(lanes)]
