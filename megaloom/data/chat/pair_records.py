"""The forms in which data sets write a prompt with a chosen and a rejected answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from megaloom.data.chat.images import MARK
from megaloom.data.chat.messages import REASONING_KEYS, Message, Remarks, parsed, without_nulls
from megaloom.data.chat.records import (
    LISTS,
    NOT_READ,
    QUESTIONS,
    SETTINGS,
    Conversation,
    asked_in,
    check_record,
    conversation_from,
    messages_under,
    unread,
)
from megaloom.data.ingest.files import BadInput
from megaloom.data.ingest.formats import listed

SIDES = ("chosen", "rejected")
EMPTY_PROMPT = "have an empty prompt"
EMPTY_ANSWER = "have an empty answer"
EQUAL_ANSWERS = "have two equal answers"

_NO_ANSWER = "differ in more than the assistant's answer"
_SAID = {"content", "tool_calls", "function_call"}
_FORM = 'Give "prompt", "chosen" and "rejected".'
_NO_IMAGES = "it has an image, and data.preferences takes only text. Remove the line."


class Flaw(NamedTuple):
    """A pair that says nothing of which answer is better. Public sets have a few."""

    cause: str


class TextPair(NamedTuple):
    prompt: str
    answers: list[str]
    remarks: Remarks


@dataclass(frozen=True, kw_only=True)
class MessagePair(Conversation):
    """The prompt and both answers in a row, so that whatever is done to fit a template is done to both."""

    starts: tuple[int, int]
    """Each answer's first message."""

    def sides(self) -> list[Conversation]:
        """The prompt with the chosen answer, and with the rejected one."""
        first, second = self.starts
        sides = []
        for answer in (self.messages[first:second], self.messages[second:]):
            numbers = [number for number, one in enumerate(answer, first) if one["role"] == "assistant"]
            sides.append(Conversation(self.messages[:first] + answer, numbers, self.variables))
        return sides


def pair_of(record: Any, *, mend: bool, is_row: bool) -> TextPair | MessagePair | Flaw:
    if not isinstance(record, dict):
        raise BadInput(f"a pair must be a JSON object. {_FORM}")
    if not record.keys() >= {*SIDES}:
        raise BadInput(f"no pair (it has {listed(list(record)) or 'no key'}). {_FORM}")
    has_prompt, record = "prompt" in record, without_nulls(record)
    if record.get("images") or record.get("image"):
        raise BadInput(_NO_IMAGES)
    remarks = check_record(record, mend=mend)
    if not record.keys() >= {*SIDES}:
        return Flaw(EMPTY_ANSWER)
    record |= {key: _unwrapped(record[key]) for key in ("prompt", *SIDES) if key in record}
    key = next((key for key in ("prompt", *LISTS, *QUESTIONS) if key in record), None)
    if key in ("prompt", None) and all(isinstance(record.get(one, ""), str) for one in ("prompt", *SIDES)):
        # A null prompt is one that got lost, so what the answers share is no stand-in for it.
        return _text_pair({"prompt": ""} | record if has_prompt else record, remarks)
    return _message_pair(record, key, remarks, mend, is_row)


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Of the beginning that both have."""
    return sum(1 for _ in takewhile(lambda both: both[0] == both[1], zip(one, other, strict=False)))


def _unwrapped(value: Any) -> Any:
    """A list for a lone message, and for messages that a table keeps as JSON text."""
    if isinstance(value, dict):
        return [value]
    entries = [inner] if isinstance(inner := parsed(value), dict) else inner
    are_messages = isinstance(entries, list) and all(
        isinstance(one, dict) and (one.keys() >= {"from", "value"} or ("role" in one and one.keys() & _SAID))
        for one in entries
    )
    return entries if are_messages and entries else value


def _text_pair(record: dict[str, Any], remarks: Remarks) -> TextPair | Flaw:
    if settings := [key for key in SETTINGS if parsed(record.get(key))]:
        raise BadInput(
            f"it has {listed(settings)}, but a pair of plain texts is read without the chat template. Give "
            '"prompt" as a list of messages, or remove that key.'
        )
    answers = [record[key] for key in SIDES]
    if answers[0] == answers[1]:
        return Flaw(EQUAL_ANSWERS)
    if (prompt := record.get("prompt")) is None:
        length = shared_length(*answers)
        # A space belongs to the word after it, and a text that only stops earlier still needs an answer.
        if length and (answers[0][length - 1] == " " or length == min(map(len, answers))):
            length -= 1
        prompt, answers = answers[0][:length], [answer[length:] for answer in answers]
        if others := [
            key for key, value in record.items() if isinstance(value, str) and key not in (*SIDES, "id")
        ]:
            remarks[f"the prompt is what both texts begin with, and {NOT_READ}"] = others
    elif all(answer.startswith(prompt) for answer in answers) and prompt.strip():
        remarks['both answers repeat the prompt, so remove "prompt" if they are whole texts'] = []
    if not all(answer.strip() for answer in answers):
        return Flaw(EMPTY_ANSWER)
    if not prompt.strip():
        return Flaw(EMPTY_PROMPT)
    remarks |= unread(record, ("prompt", *SIDES), [{"content": prompt + answer} for answer in answers])
    return TextPair(prompt, answers, remarks)


def _message_pair(
    record: dict[str, Any], key: str | None, remarks: Remarks, mend: bool, is_row: bool
) -> MessagePair | Flaw:
    prompt, chosen, rejected = _turns(record, key, remarks, mend)
    answers = chosen + rejected
    if any(MARK in (message.get("content") or "") for message in prompt + answers):
        raise BadInput(_NO_IMAGES)
    if not all(message.get("weight", 1) for message in answers if message["role"] == "assistant"):
        raise BadInput(
            "a message of an answer is marked as not trained, but an answer counts whole. Remove the mark."
        )
    if chosen == rejected:
        return Flaw(EQUAL_ANSWERS)
    if any(end["role"] != "assistant" for side in (chosen, rejected) for end in side[:1] + side[-1:]):
        return Flaw(_NO_ANSWER)
    if not all(
        any(_says_something(one) for one in side if one["role"] == "assistant") for side in (chosen, rejected)
    ):
        return Flaw(EMPTY_ANSWER)
    if not any(map(_says_something, prompt)):
        return Flaw(EMPTY_PROMPT)
    if prompt[-1] in (chosen[-1], rejected[-1]) and prompt[-1]["role"] == "assistant":
        raise BadInput("its prompt ends with one of its answers. Remove that message from the prompt.")
    if prompt[-1]["role"] == "assistant":
        remarks["the prompt ends with a message of the assistant, and each answer is another"] = []
    if others := sorted({message["role"] for message in answers} - {"assistant"}):
        remarks["an answer has messages of other roles, whose tokens count as its own"] = others
    whole = conversation_from(record, prompt, answers, remarks, mend=mend, is_row=is_row, folder=Path())
    count = len(whole.messages)
    return MessagePair(**vars(whole), starts=(count - len(answers), count - len(rejected)))


def _turns(
    record: dict[str, Any], key: str | None, remarks: Remarks, mend: bool
) -> tuple[list[Message], list[Message], list[Message]]:
    """The prompt, which `key` may hold, and the two answers."""
    chosen, rejected = (messages_under(record, side, mend, "assistant") for side in SIDES)
    shared = chosen[: shared_length(chosen, rejected)]
    # Public sets often have one of the conversations a second time.
    copies = [one for one in LISTS if parsed(record.get(one)) in [record[side] for side in SIDES]]
    if key == "prompt" and not isinstance(record[key], str):
        prompt = messages_under(record, key, mend, "user")
        repeated = len(prompt) if shared[: len(prompt)] == prompt else 0
    elif key is None or _are_whole(chosen, rejected, shared):
        prompt, repeated, key = shared, len(shared), None
    elif key == "prompt" or key in LISTS:
        prompt, repeated = messages_under(record, key, mend, "user"), 0
    else:
        return asked_in(record, key, SIDES, remarks), chosen, rejected
    remarks |= unread(record, (key or "", *SIDES, *copies), prompt + chosen + rejected)
    return prompt, chosen[repeated:], rejected[repeated:]


def _are_whole(chosen: list[Message], rejected: list[Message], shared: list[Message]) -> bool:
    """Whether they are conversations that begin with the prompt."""
    opens_with_prompt = any(message["role"] != "assistant" for message in chosen[:1] + rejected[:1])
    return opens_with_prompt or any(message["role"] == "user" for message in shared)


def _says_something(message: Message) -> bool:
    texts = (str(message.get(key) or "").strip() for key in ("content", *REASONING_KEYS))
    return any(texts) or bool(message.get("tool_calls"))
