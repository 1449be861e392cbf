"""`data preprocess` from URLs, over an array of jobs, and after a kill."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest

from megaloom.cli import main
from megaloom.data.ingest import preprocess, resumable
from tests.support import s3
from tests.support.s3 import bucket  # noqa: F401
from tests.unit.data.helpers import contents
from tests.unit.data.raw_text import KINDS, documents, write

WHOLE = "--tokenizer bytes --skip-bad --workers 1 --output"


def data(command):
    return main(["data", *command.split()])


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for number, kind in enumerate(KINDS):
        bad = [] if kind == "parquet" else [5]
        write(Path(f"in/{number}.{kind}"), ["", *bad, *documents(20 * (number + 1), first=100 * number)])
    assert data(f"preprocess in {WHOLE} whole") == 0
    return capsys.readouterr().out


@pytest.mark.slow
def test_urls_are_read_like_files(bucket):  # noqa: F811
    s3.client().put("in", f"{bucket}/in", recursive=True)
    assert data(f"preprocess in/0.jsonl {bucket}/in/1.jsonl.gz {bucket}/in/[23].* {WHOLE} out") == 0
    assert contents("out") == contents("whole")


@pytest.mark.parametrize("jobs", [2, 4])
def test_the_parts_of_an_array_merge_into_the_whole(capsys, jobs):
    for job in range(jobs):
        assert data(f"preprocess in --part {job}/{jobs} {WHOLE} out") == 0
    parts = sorted(map(str, Path().glob("out.part*.idx")))
    assert data(f"merge {' '.join(parts)} --output out") == 0
    assert contents("out") == contents("whole")
    assert data(f"merge {' '.join(parts[1:])} --output out") == 2
    assert f"--part 0/{jobs}" in capsys.readouterr().err
    assert data(f"preprocess in --part 0/5 {WHOLE} out") == 2


@pytest.mark.parametrize(
    ("name", "count", "is_sound"), [("00.jsonl", 1, False), ("0.jsonl", 2000, False), ("0.jsonl", 21, True)]
)
def test_parts_merge_only_if_their_jobs_shared_out_the_files_alike(capsys, name, count, is_sound):
    assert data(f"preprocess in --part 1/2 {WHOLE} out") == 0
    write(Path("in", name), documents(count))
    assert data(f"preprocess in --part 0/2 {WHOLE} out") == 0
    merge = "merge out.part00000of00002 out.part00001of00002.idx --output out"
    assert data(merge) == (0 if is_sound else 2)
    assert ("found different files" in capsys.readouterr().err) != is_sound
    os.replace("out.part00001of00002.share", "out.part00000of00002.share")
    assert data(merge) == 2 and "missing or another job's" in capsys.readouterr().err


@pytest.fixture
def stop_after(monkeypatch):
    """Runs the command up to a batch, and gives the characters that it tokenised."""
    monkeypatch.setattr(resumable, "_SECONDS_BETWEEN_NOTES", 0)
    monkeypatch.setattr(preprocess, "_BATCH_CHARACTERS", 1000)

    def run(batches, flags=""):
        sizes = []

        def encode(pending, encoder, workers):
            for batch in pending:
                if len(sizes) == batches:
                    raise KeyboardInterrupt
                sizes.append(sum(map(len, batch.texts)))
                yield encoder(batch)

        monkeypatch.setattr(preprocess, "_encode_in_order", encode)
        data(f"preprocess in {flags} {WHOLE} out")
        return sum(sizes)

    return run


def test_it_goes_on_where_it_stopped(stop_after, capsys, inputs):
    total, done = stop_after(None), 0
    for _ in range(4):
        done += stop_after(5)
        for name in ("tokens", "entries"):  # What a kill leaves after the last note.
            with open(f".out.partial/{name}", "ab") as file:
                file.write(b"torn")
    capsys.readouterr()
    assert done + stop_after(None) < 1.3 * total
    assert contents("out") == contents("whole") and not os.path.exists(".out.partial")
    assert capsys.readouterr().out == inputs.replace("whole", "out")


@pytest.mark.parametrize("change", ["an option", "a file"])
def test_it_starts_over_after_a_change(stop_after, capsys, change):
    stop_after(9, "--no-eod" * (change == "an option"))
    if change == "a file":
        os.utime("in/0.jsonl", (1, 1))
    stop_after(None)
    assert "Starting over" in capsys.readouterr().err and contents("out") == contents("whole")


def test_two_commands_cannot_write_one_output(stop_after, capsys):
    stop_after(9)
    with open(".out.partial/entries") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        stop_after(None)
    assert "Another command is writing" in capsys.readouterr().err and os.path.exists(
        ".out.partial/note.json"
    )


@pytest.mark.slow
def test_it_goes_on_after_real_kills():
    write(Path("in/4.jsonl"), documents(30_000))
    data(f"preprocess in {WHOLE} whole")
    program = """if __name__ == "__main__":
    import os, sys
    from megaloom.cli import main
    from megaloom.data.ingest import resumable
    resumable._SECONDS_BETWEEN_NOTES, write, notes = 0, resumable.replace_durably, []
    resumable.replace_durably = lambda *note: os.kill(os.getpid(), 9) if len(notes) == 4 else notes.append(write(*note))
    main(sys.argv[1:])"""
    command = [sys.executable, "-c", program, "data", *f"preprocess in {WHOLE} out".split()]
    statuses = []
    while 0 not in statuses and len(statuses) < 10:
        statuses.append(subprocess.run(command).returncode)
    assert statuses[:2] == [-9, -9] and contents("out") == contents("whole")
