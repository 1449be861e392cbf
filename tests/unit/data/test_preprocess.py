import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import tokenizers

from megaloom.cli import main
from megaloom.data.corpus.reader import Corpus
from megaloom.data.ingest import preprocess as preprocessing
from megaloom.data.ingest.text_cutting import split_keeping_tokens, split_sentences
from megaloom.data.tokenizers.load import load_tokenizer
from tests.unit.data.helpers import FIXTURES, contents, documents_in


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_jsonl(texts, name="in.jsonl"):
    with open(name, "w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)


def data(command):
    return main(["data", *command.split()])


def write_word_tokenizer(size, added=0):
    """The word w7 has id 7."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(size)}, "w1"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.add_tokens([tokenizers.AddedToken(f"w{i}", single_word=True) for i in range(size, size + added)])
    backend.save("words.json")


@pytest.mark.parametrize(("name", "vocab_size"), [("web", 65_499), ("code", 131_072)])
def test_the_same_tokens_give_megatrons_bytes(name, vocab_size):
    documents = documents_in(FIXTURES / name)
    write_word_tokenizer(vocab_size)
    write_jsonl(" ".join(f"w{token}" for token in document[:-1]) for document in documents)
    assert data("preprocess in.jsonl --tokenizer words.json --eod-token w0 --output out") == 0
    assert contents("out") == contents(FIXTURES / name)


def test_the_dtype_fits_added_tokens():
    write_word_tokenizer(65_000, added=1000)
    write_jsonl(["w65535 w65536"])
    assert data("preprocess in.jsonl --tokenizer words.json --no-eod --output out") == 0
    assert documents_in("out") == [[65_535, 65_536]]


def test_what_is_left_out_is_reported(capsys):
    write_word_tokenizer(9)
    write_jsonl(["w2 w3", "", None, "  ", 5, "w4"])
    assert data("preprocess in.jsonl --tokenizer words.json --eod-token 8 --skip-bad --output a/b.bin") == 0
    assert documents_in("a/b") == [[2, 3, 8], [4, 8]]
    wrote, empty, bad, cause = capsys.readouterr().out.splitlines()
    assert wrote == "Wrote a/b.bin and .idx: 2 documents, 5 tokens, uint16."
    assert (empty, bad) == ("Skipped 3 empty texts.", "Skipped 1 bad record:")
    assert "in.jsonl, line 5" in cause


def test_any_number_of_workers_gives_the_tokens_of_whole_documents(monkeypatch, bpe_folder, prose):
    monkeypatch.setattr(preprocessing, "_BATCH_CHARACTERS", 2000)  # Most documents then span batches.
    tokenizer = load_tokenizer(bpe_folder)
    for workers in (1, 3):
        preprocessing.preprocess(prose[:40], tokenizer, f"by{workers}", eod=0, workers=workers)
    assert contents("by1") == contents("by3")
    assert documents_in("by3") == [[*tokenizer.encode(text), 0] for text in prose[:40]]


@pytest.mark.parametrize("kind", ["bpe_folder", "sentencepiece_model"])
def test_a_long_text_is_cut_only_where_its_tokens_stay_the_same(request, prose, kind):
    tokenizer = load_tokenizer(request.getfixturevalue(kind))
    text = " ".join(prose[:5]) + "x" * 3000 + " 你好，世界。" * 300
    pieces = list(split_keeping_tokens(text, 600, tokenizer))
    assert len(pieces) > len(text) / 1200
    assert [token for piece in pieces for token in tokenizer.encode(piece)] == tokenizer.encode(text)


@pytest.mark.parametrize(
    "sentences",
    [
        ["It costs 3.50, e.g. here.", " Dr. J. Smith said “No!”", "  Why?", "\nÉlan… and so on. "],
        ["你好。", "「好吗？」", "好"],
        ["यह वाक्य है।", " هل هذا سؤال؟", " Да."],
        ["A heading", "\n\n1. An item.", "\n2. Another one\nthat wraps"],
    ],
)
def test_sentences(sentences):
    assert split_sentences("".join(sentences)) == sentences


def test_split_sentences_keeps_documents_together_through_a_merge(capsys):
    write_jsonl(["One. Two.", "Three."])
    assert data("preprocess in.jsonl --tokenizer bytes --split-sentences --output part") == 0
    assert data("merge part part.idx --output out") == 0
    index = Corpus("out").index()
    assert (index.lengths.tolist(), index.first_sequences.tolist()) == ([4, 6, 7] * 2, [0, 2, 3, 5, 6])
    assert documents_in("out") == [[*b"One. Two.", 256], [*b"Three.", 256]] * 2

    capsys.readouterr()
    assert data("inspect out") == 0
    facts = {line[:21].strip(): line[21:] for line in capsys.readouterr().out.splitlines()}
    assert [facts[name] for name in ("documents", "sequences", "tokens")] == ["4", "6", "34"]
    assert facts["end token (sampled)"] == "256"


def test_a_failure_leaves_the_older_output_and_nothing_else(capsys, monkeypatch):
    monkeypatch.setattr(
        "megaloom.data.ingest.resumable._SECONDS_BETWEEN_NOTES", 10**6
    )  # Or it keeps its work.
    write_jsonl(["old"])
    data("preprocess in.jsonl --tokenizer bytes --output out")
    write_jsonl(["new " * 50_000] * 5 + [5])
    assert data("preprocess in.jsonl --tokenizer bytes --output out") == 2
    assert capsys.readouterr().err.startswith("error: in.jsonl, line 6: ")
    assert documents_in("out") == [[*b"old", 256]]
    assert sorted(os.listdir()) == ["in.jsonl", "out.bin", "out.idx"]


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_publishes_nothing_and_leaves_no_worker(tmp_path_factory, monkeypatch, signal_number):
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("scratch")))
    arguments = ["data", "preprocess", "/dev/stdin", "--tokenizer=bytes", "--output=out", "--workers=1"]
    with subprocess.Popen([sys.executable, "-m", "megaloom", *arguments], stdin=subprocess.PIPE) as process:
        # Once a pipe has taken more than the batches in flight can hold, the worker is running.
        process.stdin.write((json.dumps({"text": "word " * 20_000}) + "\n").encode() * 40)
        process.stdin.flush()
        children = psutil.Process(process.pid).children()
        process.send_signal(signal_number)
        process.wait()
    assert children
    deadline = time.monotonic() + 30
    while any(map(is_running, children)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    left = os.listdir()
    assert all(name.endswith(".tmp") for name in left) if signal_number == signal.SIGKILL else not left


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tokenizer words.json --output out", "has no end-of-document token. Pass --eod-token or --no-eod"),
        ("--tokenizer bytes --eod-token 257 --output out", "--eod-token 257 is no token"),
        ("--tokenizer bytes --key text --key title --output out", "once for each key"),
        ("--tokenizer bytes --output folder/", "is a folder"),
        ("--tokenizer bytes --output in.jsonl/out", "cannot be written"),
        ("--tokenizer bytes --key title --skip-bad --output out", "holds no text (0 empty, 1 bad)"),
    ],
)
def test_a_command_that_cannot_work_says_why(capsys, flags, message):
    write_word_tokenizer(9)
    write_jsonl(["w2"])
    assert data(f"preprocess in.jsonl {flags}") == 2
    assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["in.jsonl", "words.json"]


def test_train_tokenizer(capsys, prose):
    write_jsonl([*prose[:5], 5])
    assert data("train-tokenizer in.jsonl --vocab-size 400 --output tok") == 2
    assert "in.jsonl, line 6" in capsys.readouterr().err
    assert data("train-tokenizer in.jsonl --vocab-size 400 --output tok --skip-bad") == 0
    assert data("train-tokenizer in.jsonl --vocab-size 300 --output tok --skip-bad") == 2
    assert load_tokenizer("tok").vocab_size == 400
