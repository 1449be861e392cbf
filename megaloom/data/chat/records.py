"""The conversations in a user's files."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

from megaloom.core.errors import UserError
from megaloom.data.chat.images import Picture, take_images
from megaloom.data.chat.messages import (
    REASONING_KEYS,
    TRAINING_FLAGS,
    Message,
    Remarks,
    in_order_of_calls,
    messages_of,
    parsed,
    without_nulls,
)
from megaloom.data.chat.padding import without_padding
from megaloom.data.ingest import formats, parquet
from megaloom.data.ingest.files import FORMAT_BY_SUFFIX, BadInput, find_inputs, format_suffix
from megaloom.data.ingest.formats import ReadOptions, listed
from megaloom.data.text_encoding import printable, reading_input

T = TypeVar("T")

_SUFFIXES = [suffix for suffix, kind in FORMAT_BY_SUFFIX.items() if kind == "json"]
_OPTIONS = ReadOptions(size_advice="Put each conversation on a line of its own.")
_FORMS = 'Give "messages", or "prompt" and "completion".'
LISTS = ("messages", "conversations", "conversation")
_PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
    ("question", "response"),
    ("question", "answer"),
    ("query", "response"),
    ("problem", "solution"),
    ("input", "output"),
    ("inputs", "targets"),
)
_BESIDE_THE_QUESTION = ("input", "context")
QUESTIONS = tuple(dict.fromkeys(question for question, _ in _PAIRS))
SETTINGS = ("system", "system_prompt", "tools", "functions", "documents", "chat_template_kwargs")
# Beside a list of messages, other keys are taken to be about the conversation and no part of it.
_PARTS = (
    *("instruction", "prompt", "history", "chosen", "choices", "response", "output", "answer", "completion"),
    *("tool_calls", "enable_thinking", "reasoning_effort", *LISTS, *_BESIDE_THE_QUESTION, *REASONING_KEYS),
    *("system_message", "system_instruction", "systemInstruction", "instructions", "preamble"),
)
# With these, preference sets mark an answer that a model should avoid.
_VERDICTS = ("label", "kto_tag", "weight", *TRAINING_FLAGS)
NOT_READ = "these keys are not read"
_MEDIA = ("video", "videos", "audio", "audios")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    answers: list[int]
    """Which of the messages are trained."""
    variables: dict[str, Any]
    """What else the template is given, such as tools."""
    remarks: Remarks = field(default_factory=dict)
    """What the user should know of how the record was read."""
    images: list[Picture] = field(default_factory=list)


def find_files(inputs: Sequence[str]) -> tuple[list[Path], list[Path]]:
    """Those to read, and those in folders that are passed over and may hold conversations too."""
    # A folder that has both often has the same conversations twice.
    paths, passed_over = find_inputs(inputs, _SUFFIXES, or_else=[".parquet"])
    for path in paths:
        if path.exists() and not path.is_file():
            raise UserError(
                f"{printable(path)}: every rank reads the conversations, so a pipe won't do. Save them in a file."
            )
    tables = {".parquet", ".arrow", ".csv", ".tsv", *_SUFFIXES}
    return paths, [path for path in passed_over if tables & set(map(str.lower, path.suffixes))]


def read_records(paths: Sequence[Path], read: Callable[[Any, bool, Path], T]) -> Iterator[tuple[T, str]]:
    """What `read` makes of each record, with its file and line. It is told whether that is a table's row, and where."""
    for path in paths:
        try:
            with reading_input(path), path.open("rb") as file:
                yield from _read(path, file, read)
        except BadInput as problem:
            raise UserError(problem.in_file(path)) from None


def _read(
    path: Path, file: io.BufferedReader, read: Callable[[Any, bool, Path], T]
) -> Iterator[tuple[T, str]]:
    name = printable(path)
    records: formats.JsonRecords
    if is_table := parquet.is_parquet(file):
        records = parquet.rows(file, attrgetter("names"), lambda rows: _plain(rows.to_pylist()))
    elif format_suffix(path) in (".bin", ".idx", ".csv", ".tsv", ".arrow"):
        raise BadInput("conversations and pairs are read from JSON and Parquet only. Convert it to JSONL.")
    else:
        records = formats.json_records(formats.open_text(file, _OPTIONS), _OPTIONS)
    for item in records:
        if isinstance(item, BadInput):
            raise item
        record, place = item
        try:
            made = read(record, is_table, path.parent)
        except BadInput as problem:
            raise BadInput(problem.cause, place) from None
        yield made, f"{name}, {place}"


def _plain(value: Any) -> Any:
    """With dicts for maps, which pyarrow gives as lists of tuples."""
    if isinstance(value, list) and not (value and isinstance(value[0], tuple)):
        return [*map(_plain, value)]
    if isinstance(value, list | dict):
        return {key: _plain(item) for key, item in dict(value).items()}
    return value


def conversation_of(record: Any, *, mend: bool, is_row: bool, folder: Path) -> Conversation:
    if not isinstance(record, dict):
        raise BadInput(f"a conversation must be a JSON object. {_FORMS}")
    record = without_nulls(record)
    remarks = check_record(record, mend=mend)
    context, rest = _turns(record, remarks, mend)
    return conversation_from(record, context, rest, remarks, mend=mend, is_row=is_row, folder=folder)


def check_record(record: dict[str, Any], *, mend: bool) -> Remarks:
    """Of the keys beside its messages."""
    remarks: Remarks = {}
    if mend and (media := [key for key in _MEDIA if record.get(key)]):
        raise BadInput(
            f"it has {listed(media)}, and only text and images are read. Remove the line, or that key."
        )
    if mend and (marks := [key for key in _VERDICTS if _says_no(key, record.get(key))]):
        raise BadInput(f"its {listed(marks)} marks it as not to be learned. Remove the line, or that key.")
    for pair in (("system", "system_prompt"), ("tools", "functions")):
        kept, lost = (parsed(record.get(key)) for key in pair)
        if kept and lost and kept != lost:
            remarks[f'"{pair[0]}" is read, and another key for the same is left out'] = [pair[1]]
    return remarks


def conversation_from(
    record: dict[str, Any],
    context: list[Message],
    rest: list[Message],
    remarks: Remarks,
    *,
    mend: bool,
    is_row: bool,
    folder: Path,
) -> Conversation:
    """These messages, with the record's system message, tools and images. The answers in `rest` are trained."""
    if mend:
        context, rest = in_order_of_calls(context), in_order_of_calls(rest)
    if system := next((key for key in ("system", "system_prompt")[: 1 + mend] if record.get(key)), None):
        present = [message.get("content") for message in context + rest if message["role"] == "system"]
        if not present:
            context = messages_under(record, system, mend, "system") + context
        elif record[system] not in present:
            remarks["the messages have a system message, and another is left out"] = [system]

    answers = [
        number
        for number, message in enumerate(rest, len(context))
        if message["role"] == "assistant" and message.get("weight", 1)
    ]
    if not answers:
        raise BadInput(
            'no message of the role "assistant" is there to train on. Add one, or remove the line.'
        )
    messages, variables = context + rest, _variables(record, mend)
    # Runs that began unfitted passed over what is listed beside the messages.
    images = [Picture(source, folder) for source in take_images(messages, record if mend else {})]
    if mend:
        messages, variables = without_padding(record, messages, variables, remarks, is_row=is_row)
    return Conversation(messages, answers, variables, remarks, images)


def _says_no(key: str, value: Any) -> bool:
    """A label of 0 may be a class's number."""
    return str(value).strip().lower() in ("false", *(() if key == "label" else ("0", "0.0")))


def _are_objects(value: Any, *keys: str) -> bool:
    """Whether it is a list of objects that all have these keys."""
    return isinstance(value, list) and all(isinstance(one, dict) and one.keys() >= {*keys} for one in value)


def _is_conversation(value: Any) -> bool:
    return bool(turns := parsed(value)) and _are_objects(turns, "role")


def _turns(record: dict[str, Any], remarks: Remarks, mend: bool) -> tuple[list[Message], list[Message]]:
    """Those that are only context, and those whose answers are trained."""
    if "messages" in record and "completion" in record:
        raise BadInput(f'it has both "messages" and "completion". {_FORMS}')
    if "messages" not in record and "prompt" in record and "completion" in record:
        pair = ("prompt", "completion")
        as_text = [key for key in pair if isinstance(record[key], str) and _is_conversation(record[key])]
        if mend and _is_conversation(record["prompt"]):
            record = record | {key: parsed(record[key]) for key in as_text}
        elif as_text:
            remarks["a list of messages is taken as plain text"] = as_text
        context = messages_under(record, "prompt", mend, "user")
        rest = messages_under(record, "completion", mend, "assistant")
        remarks |= unread(record, pair, context + rest)
        return context, rest
    if key := next((key for key in LISTS if key in record), None):
        rest = messages_under(record, key, mend)
        remarks |= unread(record, (key,), rest)
        return [], rest
    for question, answer in _PAIRS:
        if question not in record or answer not in record:
            continue
        asked = asked_in(record, question, (answer,), remarks)
        if not isinstance(record[answer], str):
            raise BadInput(f'"{answer}" must be text.')
        return [], [*asked, {"role": "assistant", "content": record[answer]}]
    raise BadInput(f"no conversation (it has {listed(list(record)) or 'no key with a value'}). {_FORMS}")


def asked_in(
    record: dict[str, Any], question: str, answers: Sequence[str], remarks: Remarks
) -> list[Message]:
    """The messages before the answer, in a form such as Alpaca's."""
    keys = [question, *(key for key in _BESIDE_THE_QUESTION if key in record and key != question)]
    if wrong := [key for key in keys if not isinstance(record[key], str)]:
        raise BadInput(f'"{wrong[0]}" must be text.')
    # These forms have no standard, so another key may be a part of the task.
    if others := sorted(record.keys() - {*keys, *answers, *SETTINGS, "history", "id", "image", "images"}):
        remarks[NOT_READ] = others
    texts = [*_history(record), "\n\n".join(record[key] for key in keys if record[key])]
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def unread(record: dict[str, Any], read: Sequence[str], messages: list[Message]) -> Remarks:
    """Public sets often repeat a message's text in a column of its own, and then nothing is lost."""
    texts = [value for message in messages for value in message.values() if isinstance(value, str)]
    keys = [
        key
        for key, value in record.items()
        if key in _PARTS and key not in read and value != []
        if not (isinstance(value, str) and any(value.strip() in text for text in texts))
    ]
    return {NOT_READ: keys} if keys else {}


def _history(record: dict[str, Any]) -> list[str]:
    pairs = parsed(record.get("history")) or []
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and [*map(type, pair)] == [str, str] for pair in pairs
    ):
        raise BadInput('"history" must be a list of pairs, each of a question and its answer.')
    return [text for pair in pairs for text in pair]


def messages_under(record: dict[str, Any], key: str, mend: bool, role: str | None = None) -> list[Message]:
    value = record[key]
    if role is not None and isinstance(value, str):
        return [{"role": role, "content": value}]
    if key == "system" and _are_objects(value, "text"):
        value = [{"role": role, "content": value}]
    if not isinstance(value := parsed(value), list):
        raise BadInput(f'"{key}" must be {"text or " if role else ""}a list of messages.')
    return [
        message
        for number, entry in enumerate(value, 1)
        for message in messages_of(entry, f'message {number} of "{key}"', mend=mend)
    ]


def _variables(record: dict[str, Any], mend: bool) -> dict[str, Any]:
    variables = parsed(record.get("chat_template_kwargs", {}))
    if not isinstance(variables, dict):
        raise BadInput('"chat_template_kwargs" must be an object.')
    variables = without_nulls(variables) if mend else variables
    for key, name in {"functions": "tools", "tools": "tools", "documents": "documents"}.items():
        if key == "functions" and not mend:
            continue
        value = parsed(record.get(key)) or []
        value = [*map(parsed, value)] if isinstance(value, list) else value
        if not _are_objects(value):
            raise BadInput(f'"{key}" must be a list of objects.')
        if mend and name == "tools":
            value = [_as_openai_has_it(tool, key) for tool in value]
        variables = variables | ({name: value} if value else {})
    return variables


def _as_openai_has_it(tool: dict[str, Any], key: str) -> dict[str, Any]:
    if "input_schema" in tool:  # Anthropic's
        tool = {"parameters" if name == "input_schema" else name: value for name, value in tool.items()}
    elif key != "functions":
        return tool
    return {"type": "function", "function": tool}
