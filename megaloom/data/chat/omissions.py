"""Checks a rendered conversation against its record: all that the record says must be in the text."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from megaloom.data.chat.images import Picture
from megaloom.data.chat.messages import REASONING_KEYS, Message, function_of
from megaloom.data.chat.records import Conversation

END_OF_THOUGHT = "</think>"
# Not a switch such as /no_think, which a template obeys and removes.
_WORD = re.compile(r"(?<![/\w])\w+")


class Transcript(NamedTuple):
    text: str
    answers: list[range]
    """Of characters."""
    numbers: list[int]
    """The messages that are trained in it."""
    images: Sequence[Picture] = ()


def omissions(conversation: Conversation, transcripts: list[Transcript]) -> list[str]:
    """What the template does wrong. An answer belongs in the loss, and any other message before the next answer."""
    found: list[str] = []
    first = 0
    for text, spans, numbers, _ in transcripts:
        spans = [span for span in spans if span] or spans  # Some templates open a block in every turn.
        is_paired = len(spans) == len(numbers)
        for place, number in enumerate(numbers):
            own = [spans[place]] if is_paired else spans
            prompt = text[: (own[0] if is_paired or not place else own[-1]).start]
            answer = "".join(text[span.start : span.stop] for span in own)
            if not place:
                found += _of_variables(conversation.variables, prompt)
            for earlier in range(first, number):
                found += _of_context(conversation.messages[earlier], earlier, prompt)
            found += _of_answer(conversation.messages[number], number, answer)
            first = number + 1
    return found


def tagged(conversation: Conversation) -> Conversation:
    """With a word of its own after each text, so that none can be taken for another."""
    tags = (f"megaloom{number}tag" for number in count())

    def tag(message: Message) -> Message:
        texts = [key for key in ("content", reasoning_key(message)) if key and message.get(key)]
        message = message | {key: f"{message[key]} {next(tags)}" for key in texts}
        if "content" in texts and split_thought(message["content"])[0].strip():
            tagged_end = f" {next(tags)}{END_OF_THOUGHT}"
            message["content"] = message["content"].replace(END_OF_THOUGHT, tagged_end, 1)
        if "tool_calls" in message:
            message["tool_calls"] = [tag_call(call) for call in message["tool_calls"]]
        return message

    def tag_call(call: dict[str, Any]) -> dict[str, Any]:
        if "name" not in function_of(call):  # A server's built-in tool.
            return call
        function = function_of(call) | {"name": f"{function_of(call)['name']}_{next(tags)}"}
        return function if function_of(call) is call else call | {"function": function}

    def tag_document(document: dict[str, Any]) -> dict[str, Any]:
        key = _text_key(document)
        return document | ({key: f"{document[key]} {next(tags)}"} if key else {})

    variables = dict(conversation.variables)
    for key, tag_entry in (("tools", tag_call), ("documents", tag_document)):
        if isinstance(entries := variables.get(key), list):
            variables[key] = [tag_entry(one) if isinstance(one, dict) else one for one in entries]
    return replace(conversation, messages=[*map(tag, conversation.messages)], variables=variables)


def reasoning_key(message: Message) -> str | None:
    return next((key for key in REASONING_KEYS if message.get(key, "").strip()), None)


def split_thought(content: str) -> tuple[str, str]:
    """The reasoning that a content opens with, and the rest."""
    thought, found, rest = content.partition(END_OF_THOUGHT)
    thought = thought.lstrip().removeprefix("<think>").strip("\n")
    return (thought, rest.lstrip("\n")) if found else ("", content)


def _of_variables(variables: dict[str, Any], prompt: str) -> Iterator[str]:
    for key, noun in (("tools", "tool"), ("documents", "document")):
        for number, entry in enumerate(variables.get(key) or [], 1):
            if not isinstance(entry, dict):
                continue
            wanted = function_of(entry).get("name") if key == "tools" else entry.get(_text_key(entry))
            if not _is_in(str(wanted or ""), prompt):
                yield f'leaves out {noun} {number} of "{key}"'


def _text_key(document: dict[str, Any]) -> str | None:
    keys = [key for key, value in document.items() if isinstance(value, str)]
    return max(keys, key=lambda key: (key in ("text", "content"), len(document[key])), default=None)


def _of_context(message: Message, number: int, prompt: str) -> Iterator[str]:
    name, content = f"message {number + 1}", message.get("content") or ""
    if message["role"] == "assistant":
        # A prompt rightly lacks earlier reasoning, however it is marked, and what was said beside a call.
        content = "" if "tool_calls" in message else "".join(_WORD.findall(split_thought(content)[1])[-1:])
    if not _is_in(content, prompt):
        yield f'leaves all or a part of {name}, of the role "{message["role"]}", out of the prompt'
    yield from _of_calls(message, name, prompt)


def _of_answer(message: Message, number: int, answer: str) -> Iterator[str]:
    name = f"message {number + 1}"
    thought, content = split_thought(message.get("content") or "")
    if not all(_is_in(one, answer) for one in (thought, *(message.get(key, "") for key in REASONING_KEYS))):
        yield f"leaves the reasoning of {name} out of the loss"
    elif 0 < (message.get("content") or "").count(END_OF_THOUGHT) < answer.count(END_OF_THOUGHT):
        yield f"adds a second block of reasoning to {name}"
    if not _is_in(content, answer):
        yield f"leaves all or a part of the content of {name} out of the loss"
    yield from _of_calls(message, name, answer)


def _of_calls(message: Message, name: str, text: str) -> Iterator[str]:
    for number, call in enumerate(message.get("tool_calls", ()), 1):
        function = function_of(call)
        arguments = function["arguments"]
        # As text, they must not be quoted again. As an object, they must not come out as Python prints one.
        garbled = json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, str) else str(arguments)
        is_garbled = arguments and isinstance(arguments, str | dict) and garbled in text
        if not all(_is_in(word, text) for word in _leaves([function.get("name"), arguments])):
            yield f"leaves out all or a part of tool call {number} of {name}"
        elif is_garbled and not (isinstance(arguments, str) and not arguments.lstrip().startswith("{")):
            yield f"does not write the arguments of tool call {number} of {name} as a JSON object"


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    elif value is not None:
        yield str(value)


def _is_in(part: str, text: str) -> bool:
    """Its words will do, in their order, since a template may trim, escape and indent."""
    if (part := part.strip()) in text or json.dumps(part)[1:-1] in text:
        return True
    text, position = text.casefold(), 0
    for word in _WORD.findall(part.casefold()):
        if (position := text.find(word, position)) < 0:
            return False
        position += len(word)
    return True
