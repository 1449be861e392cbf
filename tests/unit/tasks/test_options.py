"""What needs no harness."""

from dataclasses import replace

import pytest

from megaloom import Config, UserError
from megaloom.data import load_tokenizer
from megaloom.tools.evaluate import for_tasks
from megaloom.training.config.train import TrainConfig
from megaloom.training.datasets import open_datasets
from megaloom.training.job_checks import check_job
from megaloom.training.tasks.encoding import Encoding
from megaloom.training.tasks.messages import Setup
from megaloom.training.tasks.process import HarnessProcess
from tests.support.commands import write_config
from tests.support.tiny import tiny_config
from tests.unit.huggingface.helpers import refusal

SETUP = Setup(TrainConfig(), load_tokenizer("bytes"), [], [256], 4, 1, False)
GREEDY = {"until": ["\n"], "max_gen_toks": 2, "do_sample": False}


def plain(window):
    return window.tokens.tolist(), window.ending


@pytest.mark.parametrize("words", [["a,b"], ["a", "b"], ["[a, b]"]])
def test_tasks_are_a_list_however_they_are_written(words):
    assert Config.load(None, ["--train.eval_tasks", *words]).train.eval_tasks == ["a", "b"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--shots 0", "--shots has no effect without --tasks"),
        ("--train.eval_shots 0", "train.eval_shots has no effect"),
        ("--tasks a --split test", "--split has no effect"),
        ("--tasks a --shots -1", "train.eval_shots=-1"),
    ],
)
def test_options_that_cannot_work_are_refused(tmp_path, capsys, flags, cause):
    assert cause in refusal(capsys, "eval", write_config(tmp_path), *flags.split())


def test_an_interval_needs_validation_data_or_tasks(tmp_path):
    config = Config.load(write_config(tmp_path, data={"split": "100,0,0"}, train={"eval_interval": 2}))
    with pytest.raises(UserError, match="no validation data"):
        open_datasets(config)
    assert not open_datasets(config.updated(train={"eval_tasks": ["a"]})).valid


def test_scoring_needs_neither_the_reference_nor_a_batch_that_fits():
    train = {"preference": {"reference": "./gone"}, "eval_tasks": ["a"]}
    config = tiny_config(data={"preferences": ["gone.jsonl"], "pack": False}, train=train)
    assert check_job(for_tasks(config, 5), 5) is None


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("megaloom.training.tasks.process.find_spec", lambda _: None)
    assert "megaloom[eval]" in HarnessProcess(SETUP, 1).listen(1).cause


def test_a_pair_is_split_before_its_spaces_and_cut_from_the_left():
    encoding = Encoding(SETUP)
    assert plain(encoding.pair("a ", "b")) == ([*b"a b"], 2)
    assert plain(encoding.pair("", "ab")) == ([256, *b"ab"], 2)
    assert plain(encoding.pair("abcdef", "gh")) == ([*b"defgh"], 2)
    assert plain(Encoding(replace(SETUP, begin_tokens=[256])).pair("a", "b")) == ([256, *b"ab"], 1)
    for continuation, cause in (("", "adds no token"), ("abcde", "the model takes 4")):
        with pytest.raises(UserError, match=cause):
            encoding.pair("a", continuation)


def test_a_long_text_has_each_token_scored_once():
    assert [*map(plain, Encoding(SETUP).windows("abcdef"))] == [([256, *b"abcd"], 4), ([*b"bcdef"], 2)]


def test_a_prompt_leaves_room_and_options_that_we_lack_are_refused():
    encoding = Encoding(SETUP)
    prompt = encoding.prompt("abc", GREEDY | {"num_beams": 1, "top_k": 5})
    assert prompt.tokens.tolist() == [*b"bc"] and prompt.is_cut
    assert encoding.answer([97, 256, 98, 10, 99], prompt.stops) == "ab"
    sampled = {"do_sample": True, "temperature": 1}
    for options in ({"num_beams": 4}, {"do_sample": True}, sampled | {"top_k": 5}, {"max_gen_toks": 4}):
        with pytest.raises(UserError, match=list(options)[-1]):
            encoding.prompt("a", GREEDY | options)
