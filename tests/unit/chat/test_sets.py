"""From files of conversations to packed samples."""

import gzip
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from megaloom.core.errors import UserError
from megaloom.data import DataConfig
from megaloom.data.chat import sets as chat_sets
from megaloom.data.chat.packing import pack
from tests.unit.chat.helpers import CHATML, build, numbered, talk, unpack, write
from tests.unit.data.helpers import train_on

GOOD = {"messages": talk("a", "b")}


def numbers_in(found):
    return sorted(int(re.search(r"Q(\d+)", text)[1]) for text, _ in found)


def test_files_are_read_however_they_were_saved(tmp_path, folder, texts):
    records = [*numbered(8), {"messages": talk("é\u2028漢", "🙂\r\n")}]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    (parts := tmp_path / "parts").mkdir()
    (parts / "a.jsonl").write_bytes("\r\n\r\n".join(lines[:3]).encode("utf-8-sig"))
    (parts / "b.JSON").write_text(json.dumps(records[3:6], indent=2))
    (parts / "c.jsonl.gz").write_bytes(gzip.compress("\r\n".join(lines[6:]).encode("utf-16")))
    (parts / "notes.txt").write_text("Not a conversation.")
    expected = texts(build(write(tmp_path / "plain.jsonl", records), folder).train)
    assert len(expected) == 9
    for inputs in (parts, [parts / "[ab].*", parts / "c*", parts / "a.jsonl"]):
        assert texts(build(inputs, folder).train) == expected


def test_the_forms_of_a_record_mean_the_same(read):
    system = {"role": "system", "content": "s"}
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    first, *others = read(
        {"messages": [system, *talk("ab", "c")], "id": 7, "prompt": "ab", "completion": None, "tools": "[]"},
        {"system": "s", "prompt": "ab", "completion": "c"},
        {"prompt": [system, {"role": " User", "content": parts, "tool_calls": None}], "completion": "c"},
    )
    assert others == [first, first] and first[1] == ["c<|im_end|>"]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"dialog": [], "id": 1}, 'no conversation (it has "dialog", "id")'),
        ({"prompt": "a"}, 'no conversation (it has "prompt")'),
        ("text", "must be a JSON object"),
        (GOOD | {"completion": "c"}, "both"),
        ({"messages": "a"}, '"messages" must be a list of messages'),
        ({"prompt": "a", "completion": 4}, '"completion" must be text or a list'),
        ({"messages": ["a"]}, 'message 1 of "messages" must be an object'),
        ({"messages": [{"from": "gpt", "text": "a"}]}, '(it has "from", "text")'),
        ({"messages": [*talk("a"), {"role": "Assistant\x1b", "content": "b"}]}, 'role "Assistant\\u001b"'),
        ({"messages": talk("a", None)}, 'message 2 of "messages" needs "role" and "content"'),
        ({"messages": talk([{"type": "audio"}], "b")}, "must be text"),
        ({"messages": [{"role": "assistant", "content": "b", "weight": 0.5}]}, '"weight"'),
        ({"messages": talk("a")}, "to train on"),
        ({"messages": talk("a", "\ud800")}, "lone surrogate"),
        (GOOD | {"tools": "{"}, '"tools" must be a list of objects'),
        (GOOD | {"tools": [{"name": "f"}]}, '"tools", which the chat template would leave out'),
        (
            {"messages": [{"role": "assistant", "content": "", "tool_calls": [{"name": "f"}]}]},
            '"tool_calls", which',
        ),
    ],
    ids=range(17),
)
def test_a_bad_record_is_named_by_file_line_and_cause(read, record, cause):
    with pytest.raises(UserError, match=r"talk\.jsonl, line 2: .*" + re.escape(cause)):
        read(GOOD, record)


def test_bad_files_are_refused(tmp_path, folder):
    line = json.dumps(GOOD).encode() + b"\n"
    contents = {
        "line 2: broken JSON": line + line[:20],
        "line 2: not valid UTF-8": line + line.replace(b'"b"', b'"\xe9"'),
        "cut off": gzip.compress(line * 9)[:-9],
        "holds no conversation": b"\n",
        "Parquet file is cut off": b"PAR1\x15",
    }
    for message, content in contents.items():
        (tmp_path / "a.jsonl").write_bytes(content)
        with pytest.raises(UserError, match=message):
            build(tmp_path / "a.jsonl", folder)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="a pipe won't do"):
        build(tmp_path / "pipe", folder)


def test_packing_wastes_little_and_overfills_nothing():
    lengths = np.random.RandomState(0).lognormal(5, 1, 5000).astype(int).clip(1, 1024)
    filled = np.bincount(pack(lengths, 1024), lengths)
    assert filled.min() > 0 and filled.max() == 1024 and filled.mean() > 0.99 * 1024


def test_one_token_too_many_leaves_a_conversation_out_and_is_reported(tmp_path, folder, capsys):
    path = write(tmp_path / "a.jsonl", [GOOD, {"messages": talk("a", "b" + " the" * 9)}, GOOD])
    short, _, long = sorted(len(ids) for ids, _ in unpack(build(path, folder).train))
    assert len(unpack(build(path, folder, seq_length=long).train)) == 3
    assert "warning" not in capsys.readouterr().err
    assert len(unpack(build(path, folder, seq_length=long - 1).train)) == 2
    assert re.search(
        rf"1 of 3 conversations .* has {long} tokens \(.*a.jsonl, line 2\)", capsys.readouterr().err
    )
    with pytest.raises(UserError, match=f"3 of 3 conversations for training .* data.seq_length={short - 1}"):
        build(path, folder, seq_length=short - 1)


def test_held_out_conversations_are_spread_out_and_stay_so_when_more_are_added(tmp_path, folder, texts):
    def split(count):
        sets = build(write(tmp_path / "a.jsonl", numbered(count)), folder, split="70,20,10")
        return [numbers_in(texts(part)) for part in (sets.train, sets.valid[""], sets.test[""])]

    parts = split(100)
    assert [*map(len, parts)] == [70, 20, 10] and sorted(np.concatenate(parts)) == list(range(100))
    assert max(np.diff(parts[2])) == 10
    assert split(40) == [[number for number in part if number < 40] for part in parts]


def test_held_out_files_are_conversations_too(tmp_path, folder, texts):
    train, valid = write(tmp_path / "a.jsonl", numbered(9)[:6]), write(tmp_path / "b.jsonl", numbered(9)[6:])
    sets = build(train, folder, valid_paths=valid)
    assert numbers_in(texts(sets.valid[""])) == [6, 7, 8] and not sets.test
    assert numbers_in(texts(sets.train)) == list(range(6))


def test_a_resume_knows_conversations_by_their_content(tmp_path, folder):
    def train(name, records, **fields):
        return build(write(tmp_path / name, records), folder, seq_length=64, **fields).train

    old, edited = numbered(20), [*numbered(19), {"messages": talk("Q19" + " and" * 5, "B19" + " or" * 4)}]
    unbroken, _ = train_on(train("a.jsonl", old), 7, 1)
    _, state = train_on(train("a.jsonl", old), 3, 1)
    moved, state = train_on(train("moved.jsonl", old, cache_dir=tmp_path / "cache"), 2, 1, state)
    changed, state = train_on(train("a.jsonl", edited), 4, 1, state)
    restored, state = train_on(train("a.jsonl", old), 2, 1, state)
    assert moved + restored == unbroken[3:]
    assert changed == train_on(train("a.jsonl", edited), 4, 1)[0]
    assert sorted(state["packings"].values()) == [4, 7]


def test_a_cache_is_filled_once_and_is_never_stale(tmp_path, folder, monkeypatch, capsys):
    calls, tokenise = [], chat_sets._tokenise
    monkeypatch.setattr(chat_sets, "_tokenise", lambda *arguments: calls.append(1) or tokenise(*arguments))
    path, cache = write(tmp_path / "a.jsonl", numbered(20)), tmp_path / "cache"
    with ThreadPoolExecutor(3) as ranks:
        list(ranks.map(lambda _: build(path, folder, cache_dir=cache), range(3)))
    assert len(calls) == 1
    [ids] = cache.glob("*/training_ids.npy")

    def outcome(tokenizer=folder, **fields):
        capsys.readouterr()
        sets = build(path, tokenizer, **fields)
        return [unpack(part) for part in (sets.train, *sets.valid.values())], capsys.readouterr().err

    changes = [{"seq_length": 28}, {"split": "1,1"}, {"valid_paths": path}, {"chat_template": "." + CHATML}]
    for fields in ({}, *changes, {"tokenizer": "bytes", "chat_template": "." + CHATML}):
        assert outcome(cache_dir=cache, **fields) == outcome(**fields)
    ids.write_bytes(ids.read_bytes()[:-2] + b"\7\7")
    with pytest.raises(UserError, match="is damaged"):
        outcome(cache_dir=cache)
    (tmp_path / "a.jsonl").write_text((tmp_path / "a.jsonl").read_text().replace("A1", "B1"))
    assert outcome(cache_dir=cache) == outcome()
    with pytest.raises(UserError, match=r"Can't write to data\.cache_dir"):
        outcome(cache_dir=path)


@pytest.mark.parametrize(
    "fields",
    [
        {"paths": ["corpus"]},
        {"texts": ["a.jsonl"]},
        {"order": "megatron"},
        {"reset_position_ids": False},
        {"reset_attention_mask": False},
        {"eod_mask_loss": True},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_keys_that_would_do_nothing_are_refused(fields):
    with pytest.raises(ValueError, match=f"data.{next(iter(fields))}=.* does not go with data.conversations"):
        DataConfig(conversations="a.jsonl", **fields)


def test_other_misfits_are_refused(folder):
    with pytest.raises(ValueError, match=r"only for data\.conversations"):
        DataConfig(chat_template=CHATML)
    with pytest.raises(UserError, match="predict the next token"):
        build("a.jsonl", folder, objective="masked_words")
    with pytest.raises(UserError, match=r"Set data\.tokenizer"):
        build("a.jsonl", None)
