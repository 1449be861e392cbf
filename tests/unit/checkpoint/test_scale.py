"""What a rank reads, holds and is sent follows its own share, and not the size of the world."""

import json
import math
import pickle
import subprocess
import sys
from collections import Counter

import pytest
import torch

from megaloom.core import comm
from megaloom.core.checkpoint import Checkpoint, DamagedCheckpoint, open_checkpoint, receipts
from megaloom.core.checkpoint.contents import Contents, Entry, File, Piece, checksum
from megaloom.core.checkpoint.index import BLOCK_BYTES, Index, write_index
from megaloom.core.checkpoint.share import _own_regions
from megaloom.core.comm import objects
from megaloom.core.errors import UserError
from tests.support.ranks import on_ranks
from tests.unit.checkpoint import helpers
from tests.unit.checkpoint.helpers import flip_byte, load, rewrite_index, save, small_config, trainer_of

TP, ROWS = 8, 4096
SECTIONS = ("weights", "optimizer/exp_avg", "optimizer/exp_avg_sq")


def first_row(rank, holders):
    """As under tp and zero1, where neighbouring ranks hold distant rows."""
    dp, tp = divmod(rank % holders, TP)
    return tp * ROWS // TP + dp * ROWS // holders


def save_as_if(folder, stages, holders, matrices):
    """Every rank's part of a save, in turn. Gives the most nodes that any collector had to handle."""
    ranks, rows, most = stages * holders, ROWS // holders, 0
    for rank in range(ranks):
        row, file = first_row(rank, holders), f"rank_{rank:05d}.safetensors"
        values = torch.arange(row, row + rows, dtype=torch.float32).numpy().tobytes()
        (folder / file).write_bytes(values)
        piece = Piece(corner=(row, 0), shape=(rows, 1), file=file, offset=0, crc32=[checksum(values)])
        entry = Entry(shape=(ROWS, 1), dtype="F32", pieces=[piece])
        entries = {f"{rank // holders}.{matrix}": entry for matrix in range(matrices)}
        files = {file: File(size=len(values), head=0, crc32=checksum(b""))}
        receipts.leave(Contents(files=files, tensors=dict.fromkeys(SECTIONS, entries)), folder, rank, 0)
    for level in range(levels := receipts.levels_of(ranks)):
        for rank in (rank for rank in range(ranks) if receipts.is_collector(rank, level)):
            contents = receipts.collect(folder, rank, ranks, level, lambda: True)
            most = max(
                most, sum(len(e.pieces) for section in contents.tensors.values() for e in section.values())
            )
            if level < levels - 1:
                receipts.pass_on(contents, folder, rank, level, folder)
    notes = {
        "step": 0,
        "layout": {},
        "optimizer": None,
        "config": {},
        "extras": {},
        "block_bytes": BLOCK_BYTES,
    }
    write_index(folder, Index(**dict(contents), **notes))
    return most


def test_a_rank_reads_a_few_pages_and_no_collector_handles_all_pieces(tmp_path, monkeypatch):
    holders, pages, read_page = 2048, [], Checkpoint._read_page
    assert save_as_if(tmp_path, 1, holders, 1) <= receipts.FAN_IN * TP * len(SECTIONS)
    monkeypatch.setattr(Checkpoint, "_read_page", lambda *args: pages.append(args[1]) or read_page(*args))
    weights = Checkpoint(tmp_path).weights
    for row in (first_row(rank, holders) for rank in (0, 777, holders - 1)):
        pages.clear()
        assert weights.read("0.0", (slice(row, row + 2),)).view(-1).tolist() == [row, row + 1]
        assert len(pages) == 3
    assert torch.equal(weights.read("0.0").view(-1), torch.arange(ROWS, dtype=torch.float32))


READ_AS_ONE_RANK = f"""
import re, sys, time
from pathlib import Path
from megaloom.core.checkpoint import Checkpoint
def mebibytes(key):
    return int(re.search(key + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) / 1024
before, start = mebibytes("VmRSS"), time.perf_counter()
checkpoint = Checkpoint(Path(sys.argv[1]))
for section in map(checkpoint.section, {SECTIONS}):
    for matrix in range(32):
        assert section.read(f"9.{{matrix}}", (slice(2400, 2404),)).sum() == 9606
print(mebibytes("VmHWM") - before, time.perf_counter() - start)
"""


@pytest.mark.slow
def test_one_of_16384_ranks_loads_in_little_memory(tmp_path):
    save_as_if(tmp_path, 16, 1024, 32)
    output = subprocess.check_output([sys.executable, "-c", READ_AS_ONE_RANK, tmp_path], text=True)
    mebibytes, seconds = map(float, output.split())
    print(f"{mebibytes:.0f} MiB and {seconds:.2f} s")
    assert mebibytes < 256


def root_page(index):
    return index["tensors"]["weights"]["0.0"]["pieces"][0]


def rewrite_page(folder, change):
    def append(index):
        page, content = root_page(index), (folder / "index.pages").read_bytes()
        nodes = json.loads(content[page["offset"] :][: page["size"]])
        line = json.dumps(change(nodes, page)).encode()
        (folder / "index.pages").write_bytes(content + line)
        page.update(offset=len(content), size=len(line), crc32=checksum(line))
        index["files"]["index.pages"]["size"] += len(line)

    rewrite_index(folder, append)


DAMAGE = {
    "index.pages fails its checksum": lambda folder: flip_byte(folder / "index.pages", 30),
    "index.pages: No such file": lambda folder: (folder / "index.pages").unlink(),
    "leave a gap": lambda folder: rewrite_page(folder, lambda nodes, _: nodes[1:]),
    "does not fit": lambda folder: rewrite_page(folder, lambda nodes, _: [n | {"file": "x"} for n in nodes]),
    "must divide": lambda folder: rewrite_page(folder, lambda _, page: [page]),
    "is not valid": lambda folder: rewrite_page(folder, lambda *_: {"no": "list"}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_page_is_named(tmp_path, message):
    save_as_if(tmp_path, 1, 8, 1)
    DAMAGE[message](tmp_path)
    with pytest.raises(DamagedCheckpoint, match=message):
        Checkpoint(tmp_path).check_tensors("weights")


def test_ranks_that_share_a_check_read_each_piece_once(tmp_path, monkeypatch):
    save_as_if(tmp_path, 2, 8, 1)
    read = Counter()
    monkeypatch.setattr("megaloom.core.checkpoint.reader._ELEMENTS_IN_A_CHECK", 300)
    monkeypatch.setattr(Checkpoint, "read_bytes", lambda _, piece, *rest: read.update([piece.file]))
    for rank in range(3):
        Checkpoint(tmp_path).check_tensors("weights", slice(rank, None, 3))
    assert list(read.values()) == [1] * 16


def save_through_a_tree(folder):
    receipts.FAN_IN = 2
    with trainer_of(small_config(train={"global_batch_size": 20})) as trainer:
        helpers.fill_with_numbers(trainer)
        path = save(trainer, folder, 1)
        helpers.take_step(trainer, 2)
        load(trainer, path)
        helpers.assert_numbered(trainer)

        def fail(*_):
            raise OSError(28, "No space left on device")

        if trainer.state.host.rank == 2:
            receipts.write_pages = fail
        with pytest.raises(UserError, match=r"failed on rank 2: .*No space left"):
            save(trainer, folder, 2)


def test_receipts_climb_a_tree_and_a_collectors_failure_is_named(tmp_path):
    on_ranks(5, save_through_a_tree, tmp_path)
    assert helpers.names_in(tmp_path) == ["step_00000001"]
    path = open_checkpoint(tmp_path).path
    assert {"rank_00002.0.pages", "rank_00000.1.pages"} <= set(helpers.names_in(path))
    assert not list(path.glob("*.receipt")) and "weights/embedding.weight" in helpers.whole_tensors(path)


def choose_and_count_bytes():
    received, shift = [], objects._shift
    with trainer_of(small_config(train={"global_batch_size": 24})) as trainer:
        host = trainer.state.host
        objects._shift = lambda *args: received.append(shift(*args)) or received[-1]
        mine = dict.fromkeys(range(1000 * host.rank, 1000 * host.rank + 500), 1)
        of_pairs = dict.fromkeys(range(-100 * (host.rank // 2) - 100, -100 * (host.rank // 2)), 1)
        own = _own_regions(mine | of_pairs, host)
        received.clear()
        assert comm.merge_objects({"alike": bytes(10_000)}, host) == {"alike": bytes(10_000)}
        assert len(pickle.dumps(received)) < 11_000 * math.ceil(math.log2(host.size))
        return own, set(mine | of_pairs)


def test_each_region_gets_one_of_its_holders_and_they_get_equal_loads():
    results = on_ranks(6, choose_and_count_bytes)
    assert all(own <= held and len(own) == 550 for own, held in results)
    assert len(set().union(*(own for own, _ in results))) == 6 * 550
