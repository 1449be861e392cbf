"""One message, from the spellings of servers and public sets to those of transformers."""

import itertools
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from megaloom.core.errors import either
from megaloom.data.chat import images
from megaloom.data.ingest.files import BadInput
from megaloom.data.ingest.formats import listed

Message = dict[str, Any]
Remarks = dict[str, list[str]]
"""Warnings about a record, each with the keys or tokens that it is about."""

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")

# Any other role may be a spelling of "assistant", whose turns would silently go untrained.
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")
_OTHER_NAMES = {
    "human": "user",
    "observation": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "bot", "ai"), "assistant"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
TRAINING_FLAGS = ("train", "training", "loss")
_TRUTHS = dict.fromkeys(("true", "1", "1.0"), True) | dict.fromkeys(("false", "0", "0.0"), False)
KNOWN_KEYS = frozenset(
    ("role", "content", "name", "weight", "tool_calls", "tool_call_id", "id", "type")
).union(REASONING_KEYS, TRAINING_FLAGS)


class JsonText(str):
    """A tool's result that the record has as an object. `tojson` writes that object, and does not quote the text."""


def messages_of(entry: Any, name: str, *, mend: bool) -> list[Message]:
    """One, or more if it holds tools' results. Without `mend`, keys that a template could be given stay as they are."""
    if not isinstance(entry := parsed(entry), dict):
        raise BadInput(f'{name} must be an object with "role" and "content".')
    message = without_nulls(entry)
    has = listed(list(message)) or "neither"
    if "role" not in message and message.keys() >= {"from", "value"}:  # ShareGPT
        message["role"], message["content"] = message.pop("from"), message.pop("value")
    if message.get("role") == "function_call" and "content" in message:
        message["role"], message["tool_calls"] = "assistant", message.pop("content")
        _mend_calls(message, name)
    if "refusal" in message and mend and not message.get("content"):
        message["content"] = message.pop("refusal")
    if mend:
        _mend_calls(message, name)
        if _is_left_out(message, name):
            message["weight"] = 0
    if "role" not in message or ("content" not in message and not message.get("tool_calls")):
        raise BadInput(f'{name} needs "role" and "content" (it has {has}).')
    role = str(message["role"]).strip().lower()
    if (role := _OTHER_NAMES.get(role, role)) not in _ROLES:
        raise BadInput(f"{name} has the role {listed([str(message['role'])])}. Use {either(_ROLES)}.")
    message["role"] = role
    if message.get("weight", 1) not in (0, 1):
        raise BadInput(f'the "weight" of {name} must be 1, or 0 to leave it out of the loss.')
    if mend and not all(isinstance(message.get(key, ""), str) for key in REASONING_KEYS):
        raise BadInput(f"the reasoning of {name} must be text.")
    content = message.get("content", "")
    if isinstance(content, str):
        return [message]
    if role in ("tool", "ipython", "function") and not (_are_parts(content) and (content or not mend)):
        return [message | {"content": JsonText(json.dumps(content, ensure_ascii=False))}]
    if mend and message.get("weight", 1) and isinstance(content, list):
        parts = [without_nulls(part) for part in content if isinstance(part, dict)]
        if any(_is_left_out(part, name, (*TRAINING_FLAGS, "weight")) for part in parts):
            raise BadInput(
                f"a part of {name} is marked as not trained, but only a whole message can be left out."
            )
    return _from_parts(message, name)


def in_order_of_calls(messages: list[Message]) -> list[Message]:
    """Tools answer as they finish, but most templates write no ids, so only the order says whose a result is."""
    ordered: list[Message] = []
    for are_results, group in itertools.groupby(messages, lambda message: "tool_call_id" in message):
        run = list(group)
        calls = [call.get("id") for call in ordered[-1].get("tool_calls", [])] if ordered else []
        if are_results and all(result["tool_call_id"] in calls for result in run):
            run.sort(key=lambda result: calls.index(result["tool_call_id"]))
        ordered += run
    return ordered


def _is_left_out(fields: dict[str, Any], name: str, flags: Sequence[str] = TRAINING_FLAGS) -> bool:
    """Tables write a flag as text too."""
    values = {flag: str(fields[flag]).strip().lower() for flag in flags if flag in fields}
    if odd := [flag for flag, value in values.items() if value not in _TRUTHS]:
        raise BadInput(f'the "{odd[0]}" of {name} must be true or false.')
    return not all(_TRUTHS[value] for value in values.values())


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """A data set that has been a table has every key in every row."""
    return {key: value for key, value in fields.items() if not is_null(value)}


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN.


def parsed(value: Any) -> Any:
    """What JSON text stands for. Tables and servers keep as text whatever varies in shape."""
    with suppress(ValueError, RecursionError):
        while isinstance(value, str):
            value = json.loads(value)
    return value


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """The part of a call or a tool that has its name."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def _mend_calls(message: Message, name: str) -> None:
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    # An empty list must go, since many templates only ask whether the key is there.
    if not (calls := parsed(calls)):
        return
    calls = [parsed(call) for call in (calls if isinstance(calls, list) else [calls])]
    if not all(isinstance(call, dict) for call in calls):
        raise BadInput(f'the "tool_calls" of {name} must be a list of objects.')
    if not all(function_of(call).get("name") for call in calls):
        raise BadInput(
            f'each tool call of {name} needs a "name", by itself or under "function". '
            "To pass on a call of another kind, set data.fit_to_template=false."
        )
    message["tool_calls"] = calls = [without_nulls(call) for call in calls]
    for call in calls:
        function = function_of(call)
        if "arguments" in call and function is not call and not function.get("arguments"):
            call["function"] = function | {"arguments": call.pop("arguments")}


def _are_parts(content: Any) -> bool:
    kinds = (*_TEXT_PARTS, *images.PART_TYPES)
    return isinstance(content, list) and all(isinstance(x, dict) and x.get("type") in kinds for x in content)


def _from_parts(message: Message, name: str) -> list[Message]:
    """A list of parts, as the APIs of OpenAI and Anthropic have them."""
    parts, results, message = message["content"], [], message | {"content": ""}
    for part in parts if isinstance(parts, list) else [{}]:
        match part:
            case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
                message["content"] += text
            case {"type": "thinking", "thinking": str(text)} | {"type": "reasoning", "text": str(text)}:
                message["reasoning_content"] = message.get("reasoning_content", "") + text
            case {"type": "tool_use", "id": number, "name": tool, "input": arguments}:
                call = {"id": number, "type": "function", "function": {"name": tool, "arguments": arguments}}
                message["tool_calls"] = [*message.get("tool_calls", []), call]
            case {"type": "tool_result", "tool_use_id": number}:
                result = {"role": "tool", "tool_call_id": number, "content": part.get("content") or ""}
                result |= {"is_error": True} if part.get("is_error") else {}
                results += messages_of(result, name, mend=True)
            case {"type": kind} if kind in images.PART_TYPES:
                message["content"] += images.MARK
                message["images"] = [*message.get("images", []), images.source_of(part)]
            case _:
                raise BadInput(f'the "content" of {name} must be text.')
    return results if results and not message["content"] else [*results, message]
