"""`data.preferences`: the forms of a pair, and the samples that pairs are packed into."""

import json
from itertools import chain

import pytest
import tokenizers
import torch

from megaloom.core.errors import UserError
from megaloom.data import DataConfig, DataRequest, load_tokenizer
from megaloom.data.chat import sets as chat_sets
from tests.unit.chat.helpers import CHATML, PROMPT, TURN, talk, write

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASKED = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
PLAIN = (ASKED, "Yes<|im_end|>\n", "No<|im_end|>\n")


def said(text, **more):
    return [{"role": "assistant", "content": text, **more}]


def pair(question="Hi", chosen="Yes", rejected="No"):
    return {"prompt": talk(question), "chosen": said(chosen), "rejected": said(rejected)}


def numbered(count):
    return [
        pair(f"Q{i}" + " and" * (i % 7), f"A{i}" + " or" * (i % 5), "B" + " not" * (i % 3))
        for i in range(count)
    ]


def build(preferences, tokenizer, **fields):
    config = DataConfig(
        preferences=preferences, tokenizer=tokenizer, **{"seq_length": 256, "split": "100", **fields}
    )
    return DataRequest(config, 1, 50_000, 0, 0, 0).build()


def pairs_in(sample):
    """The ids of each pair's prompt and of its two answers. It checks all that a loss relies on."""
    answer_ids, real = sample["answer_ids"], ~sample["padding_mask"]
    assert answer_ids.dtype == torch.int64
    assert torch.equal((answer_ids >= 0).float(), sample["loss_mask"]) and (answer_ids[~real] == -1).all()
    sides = []
    for number, document in enumerate(sample["document_ids"][real].unique_consecutive()):
        own = {name: values[sample["document_ids"] == document].tolist() for name, values in sample.items()}
        ids, start = own["tokens"], own["answer_ids"].index(number) + 1
        assert own["answer_ids"] == [-1] * (start - 1) + [number] * (len(ids) - start) + [-1]
        assert own["position_ids"] == [*range(len(ids))] and own["labels"][:-1] == ids[1:]
        sides.append((ids[:start], ids[start:]))
    assert [prompt for prompt, _ in sides[::2]] == [prompt for prompt, _ in sides[1::2]]
    return [(*chosen, rejected[1]) for chosen, rejected in zip(sides[::2], sides[1::2], strict=True)]


def unpack(dataset):
    return sorted(
        one for sample in chain(*getattr(dataset, "sources", [dataset])) for one in pairs_in(sample)
    )


@pytest.fixture
def read(tmp_path, folder):
    def read(*records, tokenizer=folder, **fields):
        found = unpack(build(write(tmp_path / "pairs.jsonl", records), tokenizer, **fields).train)
        return sorted(tuple(map(load_tokenizer(tokenizer).decode, one)) for one in found)

    return read


WHOLE = {"chosen": talk("Hi", "Yes"), "rejected": talk("Hi", "No")}
TEXTS = {"chosen": "Yes", "rejected": "No"}


@pytest.mark.parametrize(
    "record",
    [
        pair(),
        WHOLE,
        WHOLE | {"prompt": "Hi", "messages": WHOLE["chosen"], "score_chosen": 8.0},
        WHOLE | {"prompt": talk("Hi")},
        WHOLE | {"prompt": None},
        pair() | {"prompt": "Hi"},
        pair() | TEXTS,
        {key: json.dumps(value) for key, value in pair().items()},
        pair() | {key: json.dumps(said(text)[0]) for key, text in TEXTS.items()},
        TEXTS | {"system": "", "question": "Hi"},
        TEXTS | {"instruction": "Hi", "input": ""},
        {"conversations": [{"from": "human", "value": "Hi"}]}
        | {key: {"from": "gpt", "value": text} for key, text in TEXTS.items()},
    ],
)
def test_the_forms_of_a_pair_of_messages(read, capsys, record):
    assert read(record) == [PLAIN]
    assert "warning" not in capsys.readouterr().err


def test_earlier_answers_and_the_system_message_are_the_prompt(read):
    record = {"system": "Be", "chosen": talk("A", "B", "Hi", "Yes"), "rejected": talk("A", "B", "Hi", "No")}
    turns = zip(("system", "user", "assistant"), ("Be", "A", "B"), strict=True)
    before = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)
    assert read(record) == [(before + ASKED, *PLAIN[1:])]


def test_texts_need_no_template_and_end_once(read):
    explicit = {"prompt": "Sky:", "chosen": " blue", "rejected": " big"}
    implicit = {"chosen": "Sea: wet", "rejected": "Sea: dry"}
    end = load_tokenizer("bytes").decode([256])
    assert read(explicit, implicit, tokenizer="bytes") == [
        ("Sea:", f" wet{end}", f" dry{end}"),
        ("Sky:", f" blue{end}", f" big{end}"),
    ]
    assert read(explicit | {"chosen": " blue<|im_end|>"}) == [("Sky:", " blue<|im_end|>", " big<|im_end|>")]


@pytest.mark.parametrize(
    ("record", "warning"),
    [
        (TEXTS | {"prompt": "Hi:"}, "read without the chat template"),
        ({"prompt": "Hi:", "chosen": "Hi: yes", "rejected": "Hi: no"}, "repeat the prompt"),
        ({"Prompt": "Hi", "chosen": "It is so", "rejected": "It is not"}, 'not read: "Prompt"'),
        (WHOLE | {"prompt": "Another"}, 'not read: "prompt"'),
        (WHOLE | {"chosen": talk("Hi", "What?", "That", "Yes")}, 'count as its own: "user"'),
        (pair() | {"prompt": talk("Hi", "So")}, "ends with a message of the assistant"),
    ],
)
def test_a_doubtful_pair_is_read_with_a_warning(read, capsys, record, warning):
    assert len(read(record)) == 1
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (pair(chosen="Yes " * 70, rejected="No " * 70), "are longer than data.seq_length=256"),
        (pair(question=" "), "have an empty prompt"),
        (TEXTS, "have an empty prompt"),
        ({"prompt": None, "chosen": "It is so", "rejected": "It is not"}, "have an empty prompt"),
        (pair(rejected="\n"), "have an empty answer"),
        (pair() | {"chosen": None}, "have an empty answer"),
        (WHOLE | {"rejected": talk("Hi")}, "have an empty answer"),
        ({"chosen": "Bot: Yes", "rejected": "Bot: "}, "have an empty answer"),
        (pair(rejected="Yes"), "have two equal answers"),
        (pair() | {"rejected": said("Yes", id=2)}, "have two equal answers"),
        (WHOLE | {"rejected": talk("Ho", "No")}, "differ in more than the assistant's answer"),
        (WHOLE | {"rejected": talk("Hi", "No", "Why?")}, "differ in more than the assistant's answer"),
    ],
)
def test_a_useless_pair_is_counted_and_left_out(read, capsys, record, cause):
    assert read(pair(), record) == [PLAIN]
    [warning] = [line for line in capsys.readouterr().err.splitlines() if "left out" in line]
    assert f"1 of 2 pairs for training {cause}" in warning and "pairs.jsonl, line 2" in warning
    with pytest.raises(UserError, match=f"Most of the data .* 2 of 3 pairs for training {cause}.*line 2"):
        read(pair(), record, record)


@pytest.mark.parametrize(
    ("record", "error"),
    [
        ([], "a pair must be a JSON object"),
        ({"prompt": "Hi", "chosen": "Yes"}, 'no pair .it has "prompt", "chosen"'),
        (pair() | {"chosen": 4}, '"chosen" must be text or a list of messages'),
        (pair() | {"images": ["a.png"]}, "it has an image"),
        (pair(question=[{"type": "image", "path": "a.png"}]), "it has an image"),
        (pair() | {"chosen": said("Yes", weight=0)}, "a message of an answer is marked"),
        (pair() | {"tools": [{"name": "f"}]}, 'it has "tools", which the chat template would leave out'),
        (
            pair() | {"rejected": said("No", reasoning="Hm")},
            'the chat template leaves the reasoning .*"rejected"',
        ),
        (TEXTS | {"messages": talk("Hi", "Yes")}, "its prompt ends with one of its answers"),
        (TEXTS | {"prompt": "Hi", "system": "Be"}, 'it has "system", but a pair of plain texts'),
        (TEXTS | {"prompt": "\ud83d"}, "the text has a lone surrogate"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(read, record, error):
    with pytest.raises(UserError, match=f"pairs.jsonl, line 2: {error}"):
        read(pair(), record)


def test_both_answers_are_fitted_to_the_template_alike(read):
    template = CHATML.replace("{{ m.content }}", "{{ m.thinking }}{{ m.content }}").replace(
        "{{ m.role }}", "{{ m.role }}{{ '!' if enable_thinking and m.role == 'user' }}"
    )
    template = template.replace("m.thinking", "m.thinking if enable_thinking")
    [(prompt, chosen, rejected)] = read(
        pair() | {"chosen": said("Yes", reasoning="Hm. ")}, chat_template=template
    )
    assert (prompt, chosen, rejected) == (ASKED.replace("user", "user!"), f"Hm. {PLAIN[1]}", PLAIN[2])
    unfitted = read(
        pair() | {"chosen": said("Yes", reasoning="Hm. ")}, chat_template=template, fit_to_template=False
    )
    assert unfitted == [PLAIN]


def test_blocks_count_only_where_the_answer_does_not_continue_the_prompt(read):
    marked = "{% generation %}" + TURN + "{% endgeneration %}"
    turns = (
        "{% for m in messages %}{% if m.role == 'assistant' %}"
        + marked
        + "{% else %}"
        + TURN
        + "{% endif %}{% endfor %}"
    )
    assert read(pair(), chat_template=turns + PROMPT) == [PLAIN]
    other_prompt = PROMPT.replace("assistant\n", "assistant\nHm")
    [(_, chosen, _)] = read(pair(), chat_template=turns + other_prompt)
    assert chosen == f"<|im_start|>assistant\n{PLAIN[1]}"
    with pytest.raises(UserError, match="as a continuation of its prompt"):
        read(pair(), chat_template=CHATML.replace(PROMPT, other_prompt))


def test_an_answer_that_the_template_rewrites_is_refused(read):
    template = CHATML.replace(
        "{{ m.content }}", "{{ '*' if loop.last and m.role == 'assistant' }}{{ m.content }}"
    )
    with pytest.raises(UserError, match="rewrites an answer's earlier messages"):
        read(WHOLE | {"chosen": talk("Hi", "What?", "That", "Yes")}, chat_template=template)


@pytest.mark.parametrize("pack", [True, False])
def test_each_pair_is_read_once_an_epoch_and_in_an_evaluation(tmp_path, folder, pack):
    path = write(tmp_path / "pairs.jsonl", numbered(40))
    sets, decode = build(path, folder, split="3,1", pack=pack), load_tokenizer(folder).decode
    count = len(sets.train.sources[0])
    assert count == 30 if not pack else count < 15
    for epoch in range(2):
        trained = [one for i in range(count) for one in pairs_in(sets.train[epoch * count + i])]
        found = [tuple(map(decode, one)) for one in trained + unpack(sets.valid[""])]
        assert sorted(found) == sorted(
            (
                ASKED.replace("Hi", one["prompt"][0]["content"]),
                *(f"{one[side][0]['content']}<|im_end|>\n" for side in ("chosen", "rejected")),
            )
            for one in numbered(40)
        )


def test_a_pair_that_just_fits_is_kept(tmp_path, folder):
    path = write(tmp_path / "pairs.jsonl", [pair()])
    [(prompt, chosen, rejected)] = whole = unpack(build(path, folder).train)
    length = 2 * len(prompt) + len(chosen) + len(rejected)
    assert unpack(build(path, folder, seq_length=length).train) == whole
    with pytest.raises(UserError, match=f"The longest has {length} tokens"):
        build(path, folder, seq_length=length - 1)


def test_parquet_blends_and_held_out_files(tmp_path, folder):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.Table.from_pylist(numbered(9)), tmp_path / "table.parquet")
    entries = [write(tmp_path / "lines.jsonl", numbered(9)), tmp_path / "table.parquet"]
    sets = build(entries, folder, weights=[3, 1], valid_paths=write(tmp_path / "valid.jsonl", [pair()]))
    assert unpack(sets.train.sources[0]) == unpack(sets.train.sources[1])
    assert [sets.train.source_of(i) for i in range(8)].count("table") == 2
    assert len(unpack(sets.valid[""])) == 1


def test_the_cache_keeps_pairs_and_what_was_left_out(tmp_path, folder, monkeypatch, capsys):
    path = write(tmp_path / "pairs.jsonl", [*numbered(5), TEXTS | {"prompt": "Hi:"}, pair(rejected="Yes")])
    first, told = unpack(build(path, folder, cache_dir=tmp_path / "cache").train), capsys.readouterr().err
    assert unpack(build(path, folder, cache_dir=tmp_path / "cache", eod_token=7).train) != first
    capsys.readouterr()
    monkeypatch.setattr(chat_sets, "_tokenise", None)
    assert unpack(build(path, folder, cache_dir=tmp_path / "cache").train) == first
    assert capsys.readouterr().err == told and "two equal answers" in told


@pytest.mark.parametrize("length", [4, 37])
def test_made_up_pairs_need_no_tokenizer(length):
    sets = build("<mock>", None, seq_length=length, split="9,1")
    assert len(unpack(sets.train)) == len(unpack(sets.valid[""])) == 128 and not sets.test


@pytest.mark.parametrize(
    "fields",
    [{"conversations": "a"}, {"paths": "a"}, {"texts": "a"}, {"order": "megatron"}, {"weights": [1, 2]}],
)
def test_keys_that_do_not_go_with_pairs(fields):
    with pytest.raises((UserError, ValueError), match=r"data\.preferences"):
        DataConfig(preferences="pairs.jsonl", **fields)


def _records_for_trl():
    texts = ["Blue.", " It is\n\nblue ", "\nÜber 你好 🙂", "Blue. Mostly.", "ing", "<|im_end|> 12345"]
    both = [(one, other) for one in texts for other in texts if one != other]
    earlier = [{"role": "system", "content": "Be brief."}, *talk("Hi", "Hello.", "The sky?")]
    whole = [{"chosen": earlier + said(one), "rejected": earlier + said(other)} for one, other in both]
    prompts = ("The sky is", "The sky is ", "Go", "<|im_start|>user\nSky?\n")
    human = "\n\nHuman: The sky?\n\nAssistant: "
    tools = json.dumps([{"type": "function", "function": {"name": "look", "parameters": {}}}])
    call = said(
        "", tool_calls=[{"type": "function", "function": {"name": "look", "arguments": {"at": "sky"}}}]
    )
    steps = [*call, {"role": "tool", "content": "blue"}, *said("Blue.")]
    return {
        "messages": [pair("The sky?", *answers) for answers in both],
        "whole": whole,
        "beside": [one | {"prompt": "The sky?"} for one in whole],
        "texts": [{"prompt": one, "chosen": a, "rejected": b} for one in prompts for a, b in both],
        "whole texts": [{"chosen": human + one, "rejected": human + other} for one, other in both],
        "tools": [
            pair() | {"chosen": steps, "tools": tools, "chat_template_kwargs": {"enable_thinking": False}}
        ],
        "reasoning": [pair(chosen="<think>\nHm.\n</think>\n\nYes"), pair()],
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "template"),
    [
        *((form, None) for form in ("messages", "whole", "beside", "texts", "whole texts")),
        *(("whole", name) for name in ("llama3", "gemma", "phi3", "qwen2_5", "qwen3", "qwen3_training")),
        ("tools", "qwen2_5"),
        ("reasoning", "qwen3"),
    ],
)
@pytest.mark.parametrize("adds_begin", [False, True])
def test_ids_and_answers_equal_those_of_trl(tmp_path, form, template, adds_begin):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from importlib.resources import files
    from types import SimpleNamespace

    from transformers import AutoTokenizer

    theirs, records = AutoTokenizer.from_pretrained(SMOLLM2), _records_for_trl()[form]
    if adds_begin:
        theirs.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="<|im_start|> $A", special_tokens=[("<|im_start|>", theirs.bos_token_id)]
        )
    if template:
        theirs.chat_template = (files("trl") / "chat_templates" / f"{template}.jinja").read_text()
    theirs.save_pretrained(tmp_path / "tokenizer")
    if template == "gemma":  # It has no system role.
        records = [{key: messages[1:] for key, messages in record.items()} for record in records]

    given = [*map(trl.maybe_extract_prompt, records)] if form == "beside" else records
    options = SimpleNamespace(dataset_num_proc=None, max_length=None)
    table = datasets.Dataset.from_list(given, on_mixed_types="use_json")
    rows = trl.DPOTrainer._prepare_dataset(
        SimpleNamespace(_tokenizer=theirs), table, theirs, options, "train"
    )
    expected = [(row["prompt_ids"], row["chosen_ids"], row["rejected_ids"]) for row in rows]
    ours = build(write(tmp_path / "pairs.jsonl", records), tmp_path / "tokenizer", seq_length=1024)
    # Where a lone token is all of the prompt and joins the answer, nothing predicts it.
    assert unpack(ours.train) == sorted(one for one in expected if one[0])
