"""Conversations under weights and phases, and in the shapes that public sets have."""

import re

import pyarrow
import pyarrow.parquet
import pytest

from megaloom import UserError
from megaloom.data import DataConfig, load_tokenizer
from megaloom.training.run.inputs import check_held_out_conversations
from tests.unit.chat.helpers import build, talk, unpack, write
from tests.unit.data.helpers import train_on


@pytest.fixture
def files(tmp_path):
    def records(letter, count):
        return [{"messages": talk(f"{letter}{i}!", "Yes" + " and" * 8)} for i in range(count)]

    return [write(tmp_path / "few.jsonl", records("F", 5)), write(tmp_path / "many.jsonl", records("M", 40))]


@pytest.fixture
def questions(folder):
    decode = load_tokenizer(folder).decode
    return lambda rows: [found for row in rows for found in re.findall(r"([FM]\d+)!", decode(row))]


def test_each_source_has_its_share_its_own_epochs_and_its_own_held_out_set(files, folder, questions):
    sets = build(files, folder, weights=[3, 1], seq_length=40, split="80,20")
    seen = questions(train_on(sets.train, 4, 8)[0])
    few, many = ([one for one in seen if one[0] == letter] for letter in "FM")
    assert (len(few), len(many), len(set(many))) == (24, 8, 8)
    assert all(sorted(few[start : start + 4]) == ["F0", "F1", "F2", "F3"] for start in range(0, 24, 4))
    assert {name: len(unpack(held_out)) for name, held_out in sets.valid.items()} == {"few": 1, "many": 8}
    progress = sets.train.progress_after(32)
    assert {name: tokens / epoch for name, tokens, epoch in progress} == pytest.approx(
        {"few": 6, "many": 0.25}, rel=0.01
    )


def test_sources_go_on_where_they_were_through_phases_and_new_weights(files, folder, questions):
    def train(**fields):
        return build(files, folder, seq_length=40, **fields).train

    planned = {"phases": [{"until_step": 6, "weights": [0, 1]}], "weights": [1, 1]}
    unbroken, _ = train_on(train(**planned), 20, 1)
    assert [one[0] for one in questions(unbroken[:6])] == ["M"] * 6
    first, state = train_on(train(**planned), 9, 1)
    assert first + train_on(train(**planned), 11, 1, state)[0] == unbroken
    rest, _ = train_on(train(weights=[0, 1]), 40, 1, state)
    many = [one for one in questions(first + rest) if one[0] == "M"]
    assert sorted(many[:40]) == sorted(f"M{i}" for i in range(40))


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}]},
        {"instruction": "a", "input": "b", "output": "c"},
    ],
    ids=["ShareGPT", "Alpaca"],
)
def test_a_folder_of_parquet_in_a_public_shape(tmp_path, folder, texts, read, row):
    (tmp_path / "set" / "data").mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "set/data/train-0.parquet")
    assert texts(build(tmp_path / "set", folder).train) == read({"messages": talk("a\n\nb", "c")})


def test_training_on_a_held_out_file_is_warned_of_and_changes_no_sample(files, folder, capsys):
    plain = build(files, folder, seq_length=40, split="100").train
    assert "is held out" not in capsys.readouterr().err
    leaky = build(files, folder, seq_length=40, split="100", valid_paths=files[0]).train
    assert re.search(r"few\.jsonl is held out, but .* the run trains on it", capsys.readouterr().err)
    assert train_on(leaky, 4, 2) == train_on(plain, 4, 2)


def test_weighted_entries_that_share_a_file_may_hold_nothing_out(files, folder, tmp_path):
    entries = [tmp_path / "*.jsonl", files[1]]
    with pytest.raises(UserError, match=r"many\.jsonl is in both"):
        build(entries, folder, weights=[1, 1], split="80,20")
    build(entries, folder, weights=[1, 1], split="100")
    build(entries, folder, split="80,20")


@pytest.mark.parametrize(
    ("before", "now", "warns"),
    [
        ({}, {"weights": [1, 2]}, True),
        ({"phases": [{"weights": [1, 2]}]}, {}, True),
        ({}, {"conversations": ["b", "a"]}, True),
        ({}, {"weights": [1, 2], "split": "100"}, False),
        ({"weights": [1, 1]}, {"weights": [1, 2], "conversations": ["b", "a"]}, False),
        ({}, {"conversations": ["moved/a", "b", "c"]}, False),
    ],
)
def test_a_resume_that_holds_out_other_conversations_says_so(before, now, warns, capsys):
    old, new = (DataConfig(**{"conversations": ["a", "b"], **fields}) for fields in (before, now))
    check_held_out_conversations(old.model_dump(mode="json"), new)
    assert ("holds out other conversations" in capsys.readouterr().err) == warns
