"""What a record says is what is trained, whoever wrote the record and the template."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from megaloom import Config, pretrain
from megaloom.core.errors import UserError
from megaloom.data.chat.order import ShuffledConversations
from megaloom.tools.show_data import show_step
from megaloom.training.config.checks import with_model_sizes
from megaloom.training.footprint import batches
from tests.support.commands import read_metrics
from tests.unit.chat.helpers import CHATML, build, talk, write
from tests.unit.chat.test_runs import write_config
from tests.unit.chat.test_templates import END, MARKS_END

SYSTEM = {"role": "system", "content": "Be brief."}
ARGUMENTS = {"city": 'Å "x"', "n": 2}
AS_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "sky", "parameters": SCHEMA}}


def writing(body, template=CHATML):
    return template.replace("{{ m.content }}", body)


def calling(call="{{ c.function.name }}({{ c.function.arguments | tojson }})", calls="m.tool_calls"):
    body = "{{ m.content }}{% for c in " + calls + " %}" + call + "{% endfor %}"
    return "{{ tools | tojson if tools }}" + writing(body)


def call(arguments=ARGUMENTS, name="sky"):
    return {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}


def asking(*calls, **fields):
    return [*talk("Weather?"), {"role": "assistant", "tool_calls": list(calls), **fields}]


def turns(*pairs):
    return [{"from": speaker, "value": text} for speaker, text in pairs]


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": turns(("system", "Be brief."), ("human", "a\n\nb"), ("gpt", "c"))},
        {"system_prompt": "Be brief.", "conversation": talk("a\n\nb", "c"), "system": float("nan")},
        {"messages": json.dumps([SYSTEM, *talk("a\n\nb", "c")])},
        {"system": "Be brief.", "instruction": "a", "input": "b", "output": "c"},
        {"system": "Be brief.", "instruction": "a\n\nb", "context": "", "response": "c"},
        {"messages": [SYSTEM, *talk("a\n\nb"), {"role": "assistant", "content": None, "refusal": "c"}]},
        {"messages": [*map(json.dumps, [SYSTEM, *talk("a\n\nb", "c")])]},
        {"system": "Be brief.", "input": "a\n\nb", "output": "c"},
    ],
    ids=range(8),
)
def test_the_public_forms_of_a_record_mean_the_same(read, record):
    assert read(record) == read({"messages": [SYSTEM, *talk("a\n\nb", "c")]})


def test_the_forms_of_a_tool_call_mean_the_same(read):
    result, last = {"role": "tool", "content": '{"sky": "wet"}'}, talk("", "Rain.")[1]
    function = {"name": "sky", "arguments": AS_JSON}
    use = {"type": "tool_use", "id": "c1", "name": "sky", "input": ARGUMENTS}
    used = {"type": "tool_result", "tool_use_id": "c1", "content": result["content"]}
    shared = turns(
        ("human", "Weather?"),
        ("function_call", json.dumps({"name": "sky", "arguments": ARGUMENTS})),
        ("observation", result["content"]),
        ("gpt", "Rain."),
    )
    first, *others = read(
        {"tools": [TOOL], "messages": [*asking(call()), result, last]},
        {"tools": [TOOL], "messages": [*asking(call(AS_JSON)), result | {"content": {"sky": "wet"}}, last]},
        {
            "tools": [TOOL],
            "messages": [*asking(call(json.dumps(AS_JSON))), result, last | {"tool_calls": []}],
        },
        {"tools": [TOOL], "messages": [*asking({"name": "sky", "args": ARGUMENTS}), result, last]},
        {
            "functions": [TOOL["function"]],
            "messages": [*asking(content="", function_call=function), result, last],
        },
        {"tools": json.dumps([TOOL]), "conversations": shared},
        {
            "tools": [{"name": "sky", "input_schema": SCHEMA}],
            "messages": talk("Weather?", [use], [used], "Rain."),
        },
        chat_template=calling(),
        seq_length=512,
    )
    assert first[1] == [f"sky({AS_JSON}){END}", f"Rain.{END}"] and others == [first] * 6


@pytest.mark.parametrize("arguments", [ARGUMENTS, AS_JSON], ids=["object", "text"])
@pytest.mark.parametrize(
    "template",
    [
        calling(),
        calling("{{ c.function.name + '(' + c.function.arguments }})"),
        calling("{{ c.function.name }}({{ c.function.arguments }})"),
        calling("{{ c.name }}({{ c.arguments | tojson }})"),
        calling().replace("{{ m.content }}", "{{ '' + m.content }}"),
        calling(calls="(m.tool_calls if m.content is none else [])").replace(
            "m.content }}", "m.content or '' }}"
        ),
    ],
    ids=["tojson", "joined", "printed", "flat", "needs content", "needs a null"],
)
def test_arguments_come_out_as_json_whatever_the_template_wants(read, template, arguments):
    [(_, answers)] = read({"messages": asking(call(arguments))}, chat_template=template)
    assert answers == [f"sky({AS_JSON}){END}"]


def test_a_tables_padding_is_not_trained_but_a_null_that_is_meant_is(tmp_path, folder, read, texts, capsys):
    other = {
        "type": "function",
        "function": {"name": "sea", "parameters": {"properties": {"depth": {"type": "number"}}}},
    }
    records = [
        {"tools": [TOOL], "messages": asking(call({"city": "Å"}))},
        {"tools": [other], "messages": asking(call({"depth": 3}, "sea"))},
    ]
    table, fields = pyarrow.Table.from_pylist(records), {"chat_template": calling(), "seq_length": 512}
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    expected = read(*records, **fields)
    assert read(*table.to_pylist(), **fields) == expected
    assert texts(build(tmp_path / "a.parquet", folder, **fields).train) == expected
    assert "in 2 of the conversations for training, nulls" in capsys.readouterr().err
    for meant in (asking(call({"city": None}), refusal=None), asking(call('{"city": null}'))):
        assert read({"messages": meant}, **fields)[0][1] == ['sky({"city": null})' + END]


@pytest.mark.parametrize(
    "answer",
    [
        {"content": "Yes.", "reasoning_content": "Yes."},
        {"content": "Yes.", "reasoning": "Yes."},
        {"content": "<think>\nYes.\n</think>\n\nYes."},
        {"content": [{"type": "thinking", "thinking": "Yes."}, {"type": "text", "text": "Yes."}]},
    ],
    ids=range(4),
)
def test_reasoning_goes_where_the_template_reads_it_or_is_refused(read, answer):
    record, cut = (
        {"messages": [*talk("a"), {"role": "assistant", **answer}]},
        "{{ m.content.split('</think>')[-1] }}",
    )
    keyed = writing("{% if m.thinking %}[{{ m.thinking }}]{% endif %}" + cut)
    assert read(record, chat_template=keyed)[0][1] == ["[Yes.]Yes." + END]
    inline = writing("{% if loop.last %}{{ m.content }}{% else %}" + cut + "{% endif %}")
    assert read(record, chat_template=inline)[0][1] == ["<think>\nYes.\n</think>\n\nYes." + END]
    with pytest.raises(UserError, match=r"line 1: .*leaves the reasoning of message 2 out of the loss"):
        read(record, chat_template=writing(cut))


def test_a_block_of_reasoning_is_not_put_after_the_templates_own_empty_one(read):
    template = writing(
        "{% if m.role == 'assistant' %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}"
    )
    [(_, answers)] = read({"messages": talk("a", "<think>hm</think>B")}, chat_template=template)
    assert answers == ["<think>hm</think>B" + END]
    [(_, answers)] = read({"messages": talk("a", "<think>\n</think>B")}, chat_template=template)
    assert answers == ["<think></think>B" + END]


def test_generation_blocks_do_not_lose_earlier_reasoning(read):
    template = writing("{{ m.content if loop.last else m.content.split('</think>')[-1] }}", MARKS_END)
    found = read({"messages": talk("a", "hm</think>B", "c", "so</think>C")}, chat_template=template)
    assert [answers for _, answers in found] == [["so</think>C" + END], ["hm</think>B" + END]]


@pytest.mark.parametrize("answer", ["{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"])
def test_a_system_message_that_only_a_prompt_has_precedes_every_answer(read, answer):
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'assistant' %}" + answer + END + "{% else %}"
        "{{ messages[0].content if loop.last }}[{{ m.content }}]{% endif %}{% endfor %}"
    )
    assert read({"messages": [SYSTEM, *talk("a", "b", "a", "d")]}, chat_template=template) == [
        (f"Be brief.[a]b{END}", ["b" + END]),
        (f"[a]b{END}Be brief.[a]d{END}", ["d" + END]),
    ]


REASONS = writing(
    "{% if m.role == 'assistant' %}<think>{{ m.thinking or m.content.split('</think>')[0].split('<think>')[-1] "
    "if m.thinking or '</think>' in m.content }}</think>{% endif %}{{ m.content.split('</think>')[-1] }}"
)


@pytest.mark.parametrize(
    ("default", "answer", "trained"),
    [("false", "<think>hm</think>B", "hm</think>B"), ("true", "B", "B")],
)
def test_a_templates_switch_for_reasoning_follows_the_answers(read, capsys, default, answer, trained):
    opening = "{{ '<think>' if enable_thinking | default(" + default + ") else '<think></think>' }}"
    template = (
        REASONS
        if default == "false"
        else writing("{{ '<think></think>' if loop.index is even }}{{ m.content }}")
    )
    template = template.replace("assistant\n{% endif %}", "assistant\n" + opening + "{% endif %}")
    if (
        default == "true"
    ):  # It writes an answer without reasoning in a way that no prompt for some begins with.
        template = template.replace("<think></think>", "</think>")
    record = {"messages": talk("a", answer)}
    assert read(record, chat_template=template)[0][1] == [trained + END]
    assert "enable_thinking is set to" in capsys.readouterr().err
    with pytest.raises(UserError, match="line 1: the chat template"):
        read(
            record | {"chat_template_kwargs": {"enable_thinking": default == "true"}}, chat_template=template
        )


def test_a_result_that_is_an_object_is_not_quoted(read):
    record = {"messages": [*talk("a"), {"role": "tool", "content": ARGUMENTS}, talk("", "b")[1]]}
    quoting = writing("{{ m.content | tojson if m.role == 'tool' else m.content }}")
    [(text, _)] = read(record, chat_template=quoting)
    assert f"tool\n{AS_JSON}{END}" in text and read(record)[0][0] == text


def test_arguments_may_be_a_map_of_parquet(tmp_path, folder, texts):
    text = pyarrow.string()
    calls = pyarrow.list_(pyarrow.struct({"name": text, "arguments": pyarrow.map_(text, text)}))
    messages = pyarrow.list_(pyarrow.struct({"role": text, "content": text, "tool_calls": calls}))
    column = pyarrow.array([asking({"name": "sky", "arguments": [("city", "Å")]})], messages)
    pyarrow.parquet.write_table(pyarrow.table({"messages": column}), tmp_path / "a.parquet")
    [(_, answers)] = texts(build(tmp_path / "a.parquet", folder, chat_template=calling()).train)
    assert answers == ['sky({"city": "Å"})' + END]


def test_a_call_with_no_name_is_refused(read):
    custom = {"type": "custom", "custom": {"name": "sky", "input": "now"}}
    with pytest.raises(UserError, match='tool call of message 2 of "messages" needs a "name"'):
        read({"messages": asking(custom)}, chat_template=calling())


def skipping(condition):
    return CHATML.replace("m in messages", f"m in messages if not ({condition})")


@pytest.mark.parametrize(
    ("template", "record", "loss"),
    [
        (
            skipping("m.role == 'system'"),
            {"messages": [SYSTEM, *talk("Be brief.", "b")]},
            'message 1, of the role "system"',
        ),
        (
            skipping("m.role == 'tool'"),
            {"messages": [*talk("a"), {"role": "tool", "content": "42"}, *talk("c", "d")]},
            "message 2, of",
        ),
        (
            writing("{{ m.content[:20] }}"),
            {"messages": talk("a", "one two three four five six")},
            "content of message 2",
        ),
        (
            writing("{{ m.content.split('</think>')[-1] }}"),
            {"messages": talk("Is </think> a tag?", "b")},
            "part of message 1",
        ),
        (
            calling(calls="(m.tool_calls or [])[:1]"),
            {"messages": asking(call(), call())},
            "tool call 2 of message 2",
        ),
        (calling("{{ c.function.name }}"), {"messages": asking(call())}, "tool call 1"),
        (calling(), {"messages": asking(call('{"city": '))}, "as a JSON object"),
        (
            calling().replace("m.content }}", "m.content if not m.tool_calls }}"),
            {"messages": asking(call(), content="Wait.")},
            "content of message 2",
        ),
        ("{# tools #}" + CHATML, {"messages": talk("a", "b"), "tools": [TOOL]}, 'tool 1 of "tools"'),
        (
            CHATML,
            {"messages": talk("a", "b"), "documents": [{"text": "Rain falls."}]},
            'document 1 of "documents"',
        ),
        ("{# tools #}" + CHATML, {"messages": talk("The sky?", "b"), "tools": [TOOL]}, 'tool 1 of "tools"'),
        (CHATML, {"messages": talk("Rain?", "b"), "documents": [{"text": "Rain"}]}, "document 1"),
        (REASONS, {"messages": talk("a", "Well. <think>hm</think>B")}, "reasoning of message 2"),
    ],
    ids=range(13),
)
def test_what_no_form_gets_written_is_refused_unless_the_check_is_off(read, template, record, loss):
    with pytest.raises(UserError, match=f"line 1: the chat template .*{loss}.*fit_to_template=false"):
        read(record, chat_template=template)
    assert read(record, chat_template=template, fit_to_template=False)


def test_a_template_may_trim_escape_and_obey_a_text(read):
    template = writing("{{ m.content | replace('/no_think', '') | trim | tojson(ensure_ascii=true) }}")
    [(_, answers)] = read({"messages": talk(" /no_think so\n", ' "é"\nb ')}, chat_template=template)
    assert answers == ['"\\"\\u00e9\\"\\nb"' + END]


def test_a_role_that_the_template_lacks_takes_its_usual_name(read):
    record = {"messages": [SYSTEM | {"role": "developer"}, *talk("a", "b")]}
    assert read(record, chat_template=skipping("m.role == 'developer'")) == read(
        {"messages": [SYSTEM, *talk("a", "b")]}
    )


@pytest.mark.parametrize("flag", ["train", "training", "loss"])
def test_other_trainers_flags_leave_an_answer_out_of_the_loss(read, flag):
    messages = talk("a", "b", "c", "d")
    messages[1][flag] = False
    assert read({"messages": messages})[0][1] == ["d" + END]


def test_what_is_passed_over_is_named(tmp_path, folder, capsys):
    records = [
        {"system": "Be long.", "messages": [SYSTEM, {"role": "user", "content": "a", "name": "Ann"}, *talk("b", "c")]},
        {"question": "a", "choices": ["x"], "answer": "b"},
        {"messages": talk("a", "b", "c"), "chosen": "d"},
        {"prompt": "a", "completion": "b" + END, "reasoning": "So.", "chat_template_kwargs": {"style": "dry"}},
        {"messages": [*talk("a"), {"role": "assistant", "content": "b", "reasoning_details": [{"text": "So."}]}]},
    ]  # fmt: skip
    write(tmp_path / "a.jsonl", records)
    (tmp_path / "b.jsonl.lz4").touch()
    build(tmp_path, folder)
    said = capsys.readouterr().err
    for words in (
        'is left out: "system"',
        'keys of messages: "name", "reasoning_details"',
        'not read: "choices", "chosen", "reasoning"',
        '"chat_template_kwargs": "style"',
        f'template adds: "{END}"',
        "b.jsonl.lz4",
    ):
        assert words in said
    build(write(tmp_path / "a.jsonl", [{"id": 1, "prompt": "a", "messages": talk("a", "b")}]), folder)
    assert "warning" not in capsys.readouterr().err
    with pytest.raises(UserError, match="the model takes only text"):
        build(write(tmp_path / "a.jsonl", [{"image": "a.png", "messages": talk("<image>", "b")}]), folder)


def test_a_dry_run_takes_the_keys_of_conversations(tmp_path, folder):
    data = {"chat_template": CHATML, "fit_to_template": True, "cache_dir": str(tmp_path / "cache")}
    config = with_model_sizes(Config.load(write_config(tmp_path, folder, [], data=data)))
    assert batches.sample_microbatch(config)["tokens"].shape == (1, 96)


def test_a_run_that_was_saved_before_records_were_fitted_keeps_its_samples(tmp_path, folder, monkeypatch):
    records = [{"messages": asking(call(json.dumps({"n": number})))} for number in range(5)]
    records.append({"messages": [*talk("a"), {"role": "assistant", "content": "b", "thinking": "Lost."}]})
    sections = {"train": {"steps": 3}, "data": {"chat_template": calling()}}
    config = Config.load(write_config(tmp_path, folder, records, **sections))
    unfitted = config.updated(data={"fit_to_template": False})
    pretrain(unfitted.updated(run_dir=tmp_path / "unbroken"))
    with pytest.raises(UserError, match="reasoning"):
        pretrain(config)
    with monkeypatch.context() as patch:
        state = ShuffledConversations.state_after
        patch.setattr(
            ShuffledConversations, "state_after", lambda *args: {"packings": state(*args)["packings"]}
        )
        pretrain(unfitted.updated(train={"stop_at_step": 1}))
    pretrain(config.updated(train={"stop_at_step": 2}))
    pretrain(config)
    losses = [[row["loss"] for row in read_metrics(tmp_path / name)] for name in ("run", "unbroken")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-9)
    assert [*show_step(config, 3, as_json=True)] == [*show_step(unfitted, 3, as_json=True)]


def answering(content, **fields):
    return [*talk("q"), {"role": "assistant", "content": content, **fields}]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"prompt": "q", "completion": "bad", "label": False}, "not to be learned"),
        ({"messages": answering("bad"), "weight": 0}, "not to be learned"),
        ({"messages": answering("bad", train="False")}, "is there to train on"),
        ({"messages": answering("bad", loss="perhaps")}, "true or false"),
        ({"messages": answering([{"type": "text", "text": "bad", "train": False}])}, "whole message"),
    ],
    ids=range(5),
)
def test_what_is_marked_as_bad_is_never_trained(read, record, words):
    with pytest.raises(UserError, match=words):
        read(record)


def test_a_prompt_and_its_completion_may_be_json_text(read):
    question, answer = talk("q", "a")
    assert read({"prompt": json.dumps([question]), "completion": json.dumps([answer])}) == read(
        {"messages": [question, answer]}
    )


def test_results_follow_their_calls_and_arguments_may_stand_beside_the_function(read):
    def talk_with(second, order):
        results = [{"role": "tool", "tool_call_id": name, "content": f"from {name}"} for name in order]
        messages = [*asking(call(), second | {"id": "c2"}), *results, talk("", "Rain.")[1]]
        return read({"messages": messages}, chat_template=calling())

    beside = {"function": {"name": "sky"}, "arguments": {"n": 7}}
    assert talk_with(beside, ["c2", "c1"]) == talk_with(call({"n": 7}), ["c1", "c2"])
