"""`data.texts`: raw documents, tokenised while training."""

import gzip
import hashlib
import json
import os
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import HfFileSystem

from megaloom.cli import main
from megaloom.core.errors import UserError
from megaloom.data import DataConfig
from megaloom.data.ingest import stored
from megaloom.data.sampling.blend import Blend, LanedBlend
from megaloom.data.texts.encoder import Encoder
from megaloom.data.texts.source import TextPart, open_text, text_files
from megaloom.data.texts.stream import shuffled
from tests.support import mock_hub, s3
from tests.support.s3 import bucket  # noqa: F401
from tests.unit.data.helpers import documents_in, numbered, save
from tests.unit.data.raw_text import (
    KINDS,
    as_large,  # noqa: F401
    build,
    documents,
    lanes_of,
    run,
    text_of,
    words_in,
    write,
    write_files,
)

pytestmark = pytest.mark.usefixtures("as_large")


def opened(entry):
    config = DataConfig(texts=entry, tokenizer="bytes")
    return open_text(entry, text_files(entry), config, Encoder(config))


def rows_of(dataset, numbers):
    return [dataset[number]["tokens"].tolist() for number in numbers]


def whole_documents(entry, shares=(0.0, 0.55, 0.8, 1.0), count=23):
    """Put together from the pieces of each part."""
    text, found = opened(entry), []
    for part in (TextPart(text, *shares[i : i + 2]) for i in range(len(shares) - 1)):
        cursor = part.cursor()
        pieces = [part.piece(cursor, number, count) for number in range(count)]
        assert [part.piece(cursor, number, count) for number in (9, 2, 3, 20)] == [
            pieces[i] for i in (9, 2, 3, 20)
        ]
        assert next(fragment for piece in pieces for fragment in piece).is_start
        for fragment in (fragment for piece in pieces for fragment in piece):
            found.append(fragment.text if fragment.is_start else found.pop() + fragment.text)
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_the_pieces_of_the_splits_hold_every_document_once(tmp_path, kind):
    folder, texts = write_files(tmp_path, kind, files=3)
    assert whole_documents(folder) == texts


def test_files_are_read_however_they_were_saved(tmp_path):
    texts = [*documents(299), "é\u2028漢\r\n🙂"]
    lines = [json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in texts]
    (tmp_path / "a.jsonl").write_bytes("\r\n\r\n".join(lines[:100]).encode("utf-8-sig"))
    (tmp_path / "b.jsonl").touch()
    joined = gzip.compress("\n".join(lines[100:150]).encode()) + gzip.compress(b'\n{"text": null}\n  \n')
    (tmp_path / "c.json.gz").write_bytes(
        joined + gzip.compress("\n".join(lines[150:200]).encode("utf-8-sig"))
    )
    write(tmp_path / "d.parquet", [None, *texts[200:], ""])
    assert whole_documents(str(tmp_path)) == texts


@pytest.mark.parametrize("kind", ["jsonl", pytest.param("parquet", marks=pytest.mark.slow)])
def test_an_epoch_has_nearly_each_word_once_and_what_it_leaves_comes_later(tmp_path, kind):
    folder, texts = write_files(tmp_path, kind)
    train, words = build(folder).train, set(words_in(" ".join(texts)))
    epoch = sum(len(text) + 1 for text in texts) // 64
    rows = rows_of(train, range(3 * epoch))
    early = Counter(words_in("|".join(lanes_of(rows[: epoch * 3 // 4], 4))))
    assert early.total() - len(early) < 0.04 * len(early)
    assert len(set(words_in("|".join(lanes_of(rows[:epoch], 4))))) > 0.88 * len(words)
    # A visit may end inside a word, which the next one finishes.
    assert len(words - set(words_in("|".join(lanes_of(rows, 4))))) < 0.001 * len(words)
    assert rows[:40] != rows_of(build(folder, seed=2).train, range(40))


def test_a_batch_comes_from_many_files_and_no_two_documents_touch(tmp_path):
    folder, _ = write_files(tmp_path, files=12, each=100)
    rows = rows_of(build(folder, batch=16).train, range(16 * 40))
    assert len({int(words_in(text_of(row))[0][1:].split(".")[0]) // 100 for row in rows[:16]}) >= 7
    for stretch in "|".join(lanes_of(rows, 16)).split("|"):
        assert len({word.split(".")[0] for word in words_in(stretch)}) <= 1


def test_held_out_documents_are_never_trained_on(tmp_path):
    folder, texts = write_files(tmp_path, "jsonl.gz")
    sets = build(folder, split="80,10,10")

    def numbers(rows):
        return {int(word[1:].split(".")[0]) for row in rows for word in words_in(text_of(row))}

    [valid], [test] = sets.valid.values(), sets.test.values()
    held_out = [rows_of(part, range(len(part))) for part in (valid, test)]
    trained, validated, tested = map(numbers, (rows_of(sets.train, range(4000)), *held_out))
    assert max(trained) < min(validated) and max(validated) < min(tested)
    assert len(trained) > 0.75 * len(texts) and min(len(validated), len(tested)) > 0.04 * len(texts)
    [same] = build(folder, split="80,10,10", seed=5, batch=8).valid.values()
    assert rows_of(same, [30, 3]) == [held_out[0][30], held_out[0][3]]
    with pytest.raises(UserError, match=r"05\.jsonl\.gz is held out, but data\.texts=.* has it too"):
        build(folder, valid_paths=f"{folder}/05.jsonl.gz")


@pytest.fixture
def blend(tmp_path):
    """A corpus and two texts, under weights that change."""
    texts = [write_files(tmp_path / kind, kind, 3, letter=kind[0])[0] for kind in ("jsonl", "parquet")]
    corpus = save(tmp_path / "corpus", numbered([70] * 10, 300))
    phases = [{"until_step": 3, "weights": [0, 1, 0]}, {"until_step": 11, "weights": [1, 2, 3]}]
    return lambda **fields: build(texts, **{"paths": [corpus], "batch": 12, "phases": phases, **fields}).train


def test_the_samples_depend_on_neither_the_layout_nor_the_workers_nor_a_resume(blend):
    expected = run(blend, 30, batch=12)
    first, state = run(blend, 3, dp=3, micro=2, batch=12, workers=2)
    second, state = run(blend, 5, dp=2, micro=6, batch=12, workers=2, state=state)
    # Another batch size keeps the run's lanes.
    phases = [{"until_step": 33, "weights": [1, 2, 3]}]
    third, state = run(lambda: blend(batch=4, phases=phases), 66, state=state)
    assert (first + second + third, state) == expected


def test_each_source_goes_on_where_it_was_under_other_weights_and_lengths(blend):
    def lanes(rows):
        kept = [
            [row for row in rows[lane::12] if max(row) <= 256 and "j" in text_of(row)] for lane in range(12)
        ]
        return [text_of(token for row in own for token in row) for own in kept]

    first, state = run(blend, 7, batch=12)
    second, state = run(lambda: blend(phases=[], weights=[1, 5, 0], seq_length=48), 20, batch=12, state=state)
    alone, _ = run(lambda: blend(phases=[], weights=[0, 1, 0]), 30, batch=12)
    assert all(whole.startswith(own) for own, whole in zip(lanes(first + second), lanes(alone), strict=True))
    assert sum(state["tokens"].values()) == 12 * (7 * 64 + 20 * 48)


@pytest.mark.parametrize("lanes", [1, 7, pytest.param(5000, marks=pytest.mark.slow)])
def test_a_laned_blend_counts_what_it_draws(lanes):
    blend, overall, by_lane = LanedBlend([5, 1, 0.01], lanes), np.zeros(3, int), np.zeros((3, lanes), int)
    for position in range(max(3 * lanes, 4200)):
        if position % 997 == 0:
            assert (blend.taken_before(position) == overall).all()
            assert all(
                (blend.taken_by_lane(position, source) == by_lane[source]).all() for source in range(3)
            )
        source, lane, *counts = blend[position]
        assert (lane, *counts) == (position % lanes, overall[source], by_lane[source, lane])
        overall[source] += 1
        by_lane[source, lane] += 1
    assert overall / overall.sum() == pytest.approx(np.array([5, 1, 0.01]) / 6.01, abs=0.002)


@pytest.mark.parametrize(
    ("weights", "lanes"),
    [([1, 1, 0.01], 64), ([0.9999, 0.0001], 1024), ([1] * 30, 8), ([0.7**i for i in range(25)], 256)],
)
def test_each_source_has_its_share_after_any_step_and_in_every_lane(weights, lanes):
    blend = LanedBlend(weights, lanes)
    for step in (*range(1, 100), 5000, 10**6 + 1):
        due = blend.weights * step * lanes
        allowed = 1 if len(weights) <= 3 else 2 + 2 * np.sqrt(np.minimum(due, lanes))
        assert (np.abs(blend.taken_before(step * lanes) - due) <= allowed).all(), step
    for source, weight in enumerate(blend.weights):
        assert np.abs(blend.taken_by_lane(12345 * lanes, source) - 12345 * weight).max() < 3


def test_one_lane_is_the_plain_blend():
    laned, plain = LanedBlend([5, 1, 2], 1), Blend([5, 1, 2])
    assert all(laned[position][::2] == plain[position] for position in range(100))


def test_a_light_source_is_read_from_the_start_and_in_other_text_by_each_lane(tmp_path):
    folders = [write_files(tmp_path / letter, letter=letter)[0] for letter in "ab"]
    train = build(folders, weights=[0.99, 0.01], batch=64).train
    light = [number for number in range(64 * 50) if train.source_of(number) == folders[1]]
    words = words_in("|".join(map(text_of, rows_of(train, light))))
    assert len(light) == 32 and len(set(words)) == len(words) > 100


def test_entries_that_share_a_file_may_hold_nothing_out(tmp_path):
    folder, _ = write_files(tmp_path, files=2)
    with pytest.raises(UserError, match=r"01\.jsonl is in both .* of data\.texts"):
        build([folder, f"{folder}/01.jsonl"], split="90,10")
    build([folder, f"{folder}/01.jsonl"])
    build([folder, f"{folder}/*.jsonl"], split="90,10")  # The same files are split alike.


def test_a_file_is_known_under_any_name_of_its_store(tmp_path, bucket):  # noqa: F811
    s3.client().put(path := write(tmp_path / "a.jsonl", documents(200)), url := f"{bucket}/a.jsonl")
    for trained, held_out in ((url, url.replace("s3:", "s3a:")), (path, f"file://{path}")):
        with pytest.raises(UserError, match="is held out, but"):
            build(trained, valid_paths=held_out)


def test_files_that_a_folder_passes_over_are_named(tmp_path, capsys):
    folder, _ = write_files(tmp_path, files=1)
    (tmp_path / "book.txt").write_text("Text.")
    build(folder)
    assert re.search(r"passes over 1 of its files, such as .*book\.txt", capsys.readouterr().err)


def test_a_glob_matches_the_same_files_in_a_store_as_on_a_disk(tmp_path, bucket):  # noqa: F811
    names = "a.jsonl .old.jsonl n.md p[1].jsonl 2024/x.jsonl 2024/r.md 2024/.c/y.jsonl 2024/d/z.jsonl 2024-b/x.jsonl"
    for name in names.split():
        write(tmp_path / "g" / name, ["a"])
    s3.client().pipe({f"{bucket}/g/{name}": b"1" for name in names.split()})
    for pattern in ("", "*", "20*", "*/", "**", "*/**", "**/*.jsonl", ".*", "*/.c", "**/d", "p[1].jsonl"):
        found = []
        for root in (f"{tmp_path}/g/", f"{bucket}/g/"):
            files, others = stored.find_stored([root + pattern])
            found.append([name.removeprefix(root) for name in (*(file.name for file in files), "", *others)])
        assert found[0] == found[1], pattern


@pytest.mark.parametrize("count", [1, 2, 5, 64, 1000])
def test_the_shuffle_without_a_table_is_one(count):
    order = [shuffled(index, count, "key") for index in range(count)]
    assert sorted(order) == list(range(count)) and (count < 64 or order != sorted(order))


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_rank_tokenises_its_own_share_and_a_late_start_replays_nothing(tmp_path, monkeypatch, kind):
    folder, _ = write_files(tmp_path, kind, files=16, each=300)
    costs, encode, read = Counter(), Encoder.encode, stored._LocalRanges.readinto

    def encoding(self, fragments):
        costs["characters"] += sum(len(fragment.text) for fragment in fragments)
        return encode(self, fragments)

    def reading(self, buffer):
        costs[self.name] += 1
        return read(self, buffer)

    def cost_of(numbers):
        train = build(folder, batch=16).train
        with monkeypatch.context() as patch:
            patch.setattr(Encoder, "encode", encoding)
            patch.setattr(stored._LocalRanges, "readinto", reading)
            costs.clear()
            rows_of(train, numbers)
        return costs.pop("characters"), len(costs)

    characters, files = cost_of(step * 16 + 5 for step in range(48))
    assert characters < 2 * 48 * 64 and files <= 6
    assert cost_of([16 * 10**6 + 5])[0] < 3000


def test_the_order_is_a_stored_format(tmp_path):
    found = run(lambda: build(write_files(tmp_path)[0]).train, 60)
    assert hashlib.sha256(json.dumps(found).encode()).hexdigest()[:16] == "4991283ed35c4f95"


def test_a_small_source_is_the_corpus_that_preprocess_makes(tmp_path, monkeypatch, bpe_folder, prose):
    monkeypatch.setattr("megaloom.data.texts.source._SMALL", 10**6)
    (path := tmp_path / "a.json").write_text(json.dumps([{"body": text} for text in prose[:5]]), "utf-16")
    main(f"data preprocess {path} --key body --tokenizer {bpe_folder} --output {tmp_path}/c".split())
    config = DataConfig(texts=path, tokenizer=bpe_folder, text_key="body")
    corpus = open_text(str(path), text_files(str(path)), config, Encoder(config))
    assert [corpus.document(i).tolist() for i in range(5)] == documents_in(tmp_path / "c")


def test_an_encoders_objective_reads_raw_text(tmp_path):
    objective = {"name": "masked_words", "sentence_order": True}
    train = build(write_files(tmp_path)[0], objective=objective, special=["[CLS]", "[SEP]", "[MASK]"]).train
    for sample in map(train.__getitem__, range(20)):
        assert len({word.split(".")[0] for word in words_in(text_of(sample["labels"].tolist()))}) <= 1
        assert sample["loss_mask"].any()


@pytest.mark.parametrize(
    ("kind", "bad", "message"),
    [
        ("jsonl", b'{"text": "a', "line 431: broken JSON"),
        (
            "jsonl",
            b'{"content": "a"}',
            'line 431: no "text" key (it has "content"). Set data.text_key=content.',
        ),
        ("jsonl.gz", b'{"text": 4}', 'line 431: "text" holds a number'),
        ("jsonl.gz", b'{"text": "\xe9"}', "line 431: not valid UTF-8"),
        ("parquet", b"\xe9", "row 431: the text is not valid UTF-8"),
    ],
)
def test_a_bad_record_is_named_by_file_and_row_or_skipped(tmp_path, capsys, kind, bad, message):
    texts, path = documents(500), tmp_path / f"a.{kind}"
    if kind == "parquet":
        write(path, [*map(str.encode, texts[:430]), bad, *map(str.encode, texts[430:])])
    else:
        lines = [json.dumps({"text": text}).encode() for text in texts]
        content = b"\n".join([*lines[:430], bad, *lines[430:]])
        path.write_bytes(gzip.compress(content) if kind.endswith("gz") else content)
    with pytest.raises(UserError, match="^" + re.escape(f"{path}, {message}")):
        rows_of(build(path).train, range(1500))
    rows_of(build(path, skip_bad=True).train, range(1500))
    assert f"warning: {path}, " in capsys.readouterr().err


def test_files_that_cannot_be_read_at_an_offset_are_refused_with_a_way_out(tmp_path):
    records = [{"text": text} for text in documents(200)]
    lines = "\n".join(map(json.dumps, records))
    contents = {
        "one record on each line.*megaloom data preprocess": json.dumps(records).encode(),
        r"one record on each line, and \\n": lines.replace("\n", "\r").encode(),
        "in UTF-16": lines.encode("utf-16"),
        r"line \d+: the archive is cut off": gzip.compress(lines.encode())[:-40],
        "Parquet file is cut off": b"PAR1\x15",
        "holds no text": b"\n",
    }
    for message, content in contents.items():
        (tmp_path / "a.jsonl").write_bytes(content)
        with pytest.raises(UserError, match=message):
            rows_of(build(tmp_path / "a.jsonl").train, range(1000))
    with pytest.raises(
        UserError, match=r'a\.parquet: no "text" column \(it has "id", "code"\). Set data.text_key'
    ):
        build(write(tmp_path / "a.parquet", ["x"], "code"))
    with pytest.raises(UserError, match=r"Set data\.tokenizer"):
        build(tmp_path / "a.parquet", tokenizer=None)


def test_a_file_may_be_touched_but_not_replaced_during_a_job(tmp_path):
    path = write(tmp_path / "a.jsonl", documents(500))
    train = build(path).train
    os.utime(path, (1, 1))
    train[0]
    (tmp_path / "new").write_bytes(Path(path).read_bytes().replace(b"d", b"e"))
    os.replace(tmp_path / "new", path)
    with pytest.raises(UserError, match="was rewritten"):
        train[1]


def test_a_source_of_very_different_texts_is_warned_of(tmp_path, capsys):
    write(tmp_path / "a.jsonl", documents(300))
    (tmp_path / "b.jsonl").write_text((json.dumps({"text": "short", "notes": "n" * 90}) + "\n") * 400)
    build(tmp_path)
    assert "an entry of its own in data.texts" in capsys.readouterr().err


def test_a_copy_in_an_object_store_gives_the_same_samples(tmp_path, bucket):  # noqa: F811
    for kind in ("jsonl", "parquet"):
        write_files(tmp_path / "web", kind, files=2)
    (tmp_path / "web" / "README.md").write_text("Not data.")
    s3.client().put(str(tmp_path / "web"), f"{bucket}/web", recursive=True)
    expected = run(lambda: build(tmp_path / "web").train, 3)
    assert run(lambda: build(f"{bucket}/web").train, 3, workers=1) == expected

    train = build(f"{bucket}/web/00.js*").train
    s3.client().pipe(f"{bucket}/web/00.jsonl", (tmp_path / "web/00.jsonl").read_bytes().replace(b"d", b"e"))
    with pytest.raises(UserError, match=r"00\.jsonl was rewritten"):
        train[0]
    with pytest.raises(UserError, match="No file or folder matches"):
        build(f"{bucket}/gone/*.parquet")


class RangedHub(mock_hub.MockHub):
    def answer(self, path):
        return super().answer(f"{path}/revision/main" if path.endswith(mock_hub.NAME) else path)


@pytest.mark.slow
def test_a_copy_on_the_hub_gives_the_same_samples(tmp_path, monkeypatch):
    def get_range(handler):
        status, headers, body = handler.server.answer(handler.path)
        if found := re.fullmatch(r"bytes=(\d+)-(\d+)", handler.headers.get("Range", "")):
            status, body = 206, body[int(found[1]) : int(found[2]) + 1]
        handler.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(body)

    monkeypatch.setattr(mock_hub._Handler, "do_GET", get_range)
    folder, _ = write_files(tmp_path / "web", "parquet", files=2)
    with RangedHub() as hub:
        mock_hub.use_hub(hub.url, tmp_path / "cache", monkeypatch)
        HfFileSystem.clear_instance_cache()
        assert HfFileSystem().endpoint == hub.url
        hub.push(Path(folder))
        expected = run(lambda: build(folder).train, 3)
        for entry, workers in ((f"hf://{mock_hub.NAME}", 0), (f"hf://{mock_hub.NAME}@main/*.parquet", 1)):
            assert run(lambda entry=entry: build(entry).train, 3, workers=workers) == expected
        hub.shutdown()
    HfFileSystem.clear_instance_cache()
