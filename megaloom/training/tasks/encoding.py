"""From the harness's texts to tokens and back, by the rules of its transformers back end."""

from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from megaloom.core.errors import UserError
from megaloom.data.chat.template import ChatTemplate, chat_template_of
from megaloom.data.chat.transcripts import ChatFormat
from megaloom.data.ingest.files import BadInput
from megaloom.training.inference.sampling import Sampling
from megaloom.training.tasks.messages import Setup

_GO_ON_HERE = "megaloom7go3on "  # Its space shows whether a template trims the message.
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1, "top_k": 0, "min_p": 0}


class Window(NamedTuple):
    tokens: np.ndarray
    ending: int
    """How many of the last tokens are scored."""
    is_cut: bool = False


class Prompt(NamedTuple):
    tokens: np.ndarray
    sampling: Sampling
    stops: tuple[str, ...]
    is_cut: bool


class Encoding:
    def __init__(self, setup: Setup) -> None:
        tokenizer = self._tokenizer = setup.tokenizer
        self._begin, self._length = setup.begin_tokens, setup.max_length
        self._special = frozenset(tokenizer._spellings()[1])
        self._template: ChatTemplate | None = None
        ends = [tokenizer.eod, *setup.end_tokens]
        if setup.train.eval_chat:
            chat = ChatFormat(tokenizer)
            self._template, ends = chat_template_of(chat.tokenizer), [*ends, chat.end_of_turn]
        self.stop_tokens = frozenset(token for token in ends if token is not None)
        bos = tokenizer._settings.named_tokens.get("bos_token")
        choices = None if bos is None else tokenizer.token_id(bos), *self._begin[:1], *ends
        # What a text with no context is conditioned on.
        self._opening = [token for token in choices if token is not None][:1]
        if not self._opening:
            raise UserError("Tasks need a token that begins or ends a text. Set data.eod_token.")
        self._opening_text = tokenizer.decode(self._opening)
        self._context = lru_cache(maxsize=1)(self._encode)  # A question's choices come one after another.

    def pair(self, context: str, continuation: str) -> Window:
        """A context's last spaces belong to the continuation, whose tokens are those that the whole text has more."""
        if context:
            before = self._context(context.rstrip())
            ending = self._encode(context + continuation)[len(before) :]
        else:
            before, ending = [], self._tokenizer.encode(continuation)
            ending = ending[1:] if ending[:1] == self._opening else ending
        if not ending:
            raise UserError(f"the answer {continuation!r} adds no token to its context. Mend the task.")
        if len(ending) > self._length:
            raise UserError(f"an answer has {len(ending)} tokens, {self._beyond_the_model()}")
        whole = (before or self._opening) + ending
        return Window(_packed(whole[-self._length - 1 :]), len(ending), len(whole) > self._length + 1)

    def windows(self, text: str) -> list[Window]:
        """Each token is scored once. The last window reaches back, so that it is full too."""
        whole, length = self._opening + self._encode(text), self._length
        spans = [(start, min(start + length, len(whole))) for start in range(1, len(whole), length)]
        return [Window(_packed(whole[max(end - length - 1, 0) : end]), end - start) for start, end in spans]

    def prompt(self, context: str, options: dict[str, Any]) -> Prompt:
        """Takes the options as the harness has normalised them."""
        sampling = _sampling(options)
        if (room := self._length - sampling.max_new_tokens) < 1:
            wanted = sampling.max_new_tokens + 1
            raise UserError(
                f"a prompt and max_gen_toks new tokens are {wanted} or more, {self._beyond_the_model()}"
            )
        tokens = self._encode(context) or self._opening
        eos = [] if self._tokenizer.eod is None else [self._tokenizer.decode([self._tokenizer.eod])]
        stops = tuple(stop for stop in dict.fromkeys([*options["until"], *eos]) if stop is not None)
        return Prompt(_packed(tokens[-room:]), sampling, stops, len(tokens) > room)

    def answer(self, new: list[int], stops: tuple[str, ...]) -> str:
        text = self._tokenizer.decode([token for token in new if token not in self._special])
        for stop in filter(None, stops):
            text = text.partition(stop)[0]
        return text

    def chat(self, messages: list[dict[str, Any]], add_generation_prompt: bool = True) -> str:
        with suppress(BadInput):  # Some templates refuse a system message, and the harness then does without.
            return self._render(messages, add_generation_prompt)
        try:
            return self._render(
                [each for each in messages if each["role"] != "system"], add_generation_prompt
            )
        except BadInput as problem:
            raise UserError(f"A task can't be put as a chat: {problem.cause}") from None

    def _render(self, messages: list[dict[str, Any]], as_prompt: bool) -> str:
        assert self._template is not None
        if as_prompt:
            return self._template.render(messages, {}, as_prompt=True)
        # The model is to go on with the last message, so the template's end of turn is cut off.
        last = messages[-1] | {"content": messages[-1]["content"] + _GO_ON_HERE}
        text, mark, rest = self._template.render([*messages[:-1], last], {}).rpartition(_GO_ON_HERE.strip())
        if not mark:
            raise BadInput("the chat template leaves out the start of the answer.")
        return text if rest.startswith(" ") else text.rstrip()

    def _encode(self, text: str) -> list[int]:
        return ([] if text.startswith(self._opening_text) else self._begin) + self._tokenizer.encode(text)

    def _beyond_the_model(self) -> str:
        return f"and the model takes {self._length}. Choose another task, or raise model.max_positions."


def _sampling(options: dict[str, Any]) -> Sampling:
    samples, known = options["do_sample"], {"until", "max_gen_toks", "do_sample", "temperature", "top_p"}
    known |= set() if samples else {"top_k", "min_p"}
    for key, value in options.items():
        if key not in known and value not in (None, _NEUTRAL.get(key)):
            raise UserError(
                f"it generates with {key}={value}, and megaloom offers only temperature and top_p. Remove that key "
                "from a copy of the task's YAML."
            )
    if not samples:
        return Sampling(options["max_gen_toks"])
    if not options.get("temperature"):
        raise UserError(
            "it has do_sample, but no temperature above 0. Give one in a copy of the task's YAML."
        )
    return Sampling(options["max_gen_toks"], float(options["temperature"]), float(options.get("top_p") or 1))


def _packed(tokens: list[int]) -> np.ndarray:
    """A large task has tens of millions, which as Python's own numbers would take ten times the memory."""
    return np.array(tokens, dtype=np.int32)
