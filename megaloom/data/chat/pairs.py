"""From a preference pair to two sequences. An answer is all that follows the prompt, as in TRL."""

from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from megaloom.data.chat.messages import Remarks
from megaloom.data.chat.omissions import Transcript, omissions
from megaloom.data.chat.packing import PackedPairs
from megaloom.data.chat.pair_records import (
    EMPTY_ANSWER,
    EMPTY_PROMPT,
    EQUAL_ANSWERS,
    SIDES,
    Flaw,
    MessagePair,
    TextPair,
    pair_of,
    shared_length,
)
from megaloom.data.chat.readers import Example, Reader, Rendered
from megaloom.data.chat.records import Conversation
from megaloom.data.chat.template import ChatTemplate, check_characters
from megaloom.data.chat.transcripts import ChatFormat, Encoded, Method
from megaloom.data.ingest.files import BadInput

_NO_TEMPLATE = 'the texts are read without the chat template, which needs "prompt" as a list of messages'


class PairReader(Reader):
    key, noun, packing, may_lose = "preferences", "pair", PackedPairs, 0.5

    @property
    def settings(self) -> tuple[object, ...]:
        return (self.end,)

    @cached_property
    def _chat(self) -> ChatFormat:
        """Made when it is needed, since plain texts do with a tokenizer that has no template."""
        return _PairFormat(self.tokenizer, fit=self.fits, processor=self.processor)

    def _render(self, record: Any, is_row: bool, folder: Path) -> Rendered:
        pair = pair_of(record, mend=self.fits, is_row=is_row)
        if isinstance(pair, Flaw):
            return Rendered([], {}, pair.cause)
        if isinstance(pair, TextPair):
            if self.end is None:
                raise BadInput("the tokenizer has no token to end a plain answer with. Set data.eod_token.")
            texts = [check_characters(pair.prompt + answer) for answer in pair.answers]
            sides = [Transcript(text, [range(len(pair.prompt), len(text))], []) for text in texts]
            return Rendered(sides, pair.remarks, is_plain=True)
        sides, remarks = self._chat.transcripts(pair)
        if (token := self._chat.end_of_turn) is None:
            remarks["answers end with no special token, so generation won't stop there"] = []
        elif token != self.end:
            remarks[
                f"answers end with a token at which generation stops only with data.eod_token={token}"
            ] = []
        return Rendered(sides, remarks)

    def _encode(self, batch: list[Rendered]) -> list[Example]:
        texts = []
        for chosen, rejected in (one.transcripts for one in batch if not one.flaw):
            texts += [_prompt_of(chosen), chosen.text, rejected.text]
        encoded = (encoding.ids for encoding in self.tokenizer.encode_with_offsets(texts))
        return [
            Example([], {}, one.flaw) if one.flaw else self._example(one, *islice(encoded, 3))
            for one in batch
        ]

    def _example(self, pair: Rendered, prompt: list[int], *sides: list[int]) -> Example:
        remarks: Remarks = pair.remarks
        if pair.is_plain:
            assert self.end is not None
            # A prompt with special tokens has been through a template.
            if self.tokenizer.chat_templates and self.tokenizer.control_ids.isdisjoint(prompt):
                remarks = remarks | {_NO_TEMPLATE: []}
            begin = [*self.tokenizer.begin]
            begin = [] if prompt[: len(begin)] == begin else begin
            prompt = begin + prompt
            sides = tuple(begin + ids + [self.end] * (ids[-1:] != [self.end]) for ids in sides)
        # A token may span the prompt's end. Both answers then begin before it, so that they have one context.
        start = min(shared_length(prompt, ids) for ids in sides)
        if sides[0] == sides[1]:  # The template or the tokenizer has dropped the difference.
            return Example([], {}, EQUAL_ANSWERS)
        if not start or start == min(map(len, sides)):
            return Example([], {}, EMPTY_ANSWER if start else EMPTY_PROMPT)
        return Example(
            [Encoded(ids, bytearray(start) + b"\1" * (len(ids) - start)) for ids in sides], remarks
        )


class _PairFormat(ChatFormat):
    """Its conversations are `MessagePair`s, and their transcripts are the chosen and the rejected side."""

    def _methods(self, template: ChatTemplate) -> list[Method]:
        return [self._by_sides]

    def _omissions(self, form: Conversation, transcripts: list[Transcript]) -> list[str]:
        assert isinstance(form, MessagePair)
        sides = zip(SIDES, form.sides(), transcripts, strict=True)
        return [f'{lost} (with "{name}")' for name, side, text in sides for lost in omissions(side, [text])]

    def _by_sides(self, template: ChatTemplate, pair: Conversation) -> list[Transcript]:
        assert isinstance(pair, MessagePair)
        try:
            found = [self._by_prefixes(template, side) for side in pair.sides()]
        except BadInput:
            if not template.has_marks:
                raise
            # Only now, since a block may begin before the generation prompt ends.
            found = [self._as_marked(template, side) for side in pair.sides()]
        if any(len(transcripts) > 1 for transcripts in found):
            raise BadInput(
                "the chat template rewrites an answer's earlier messages once others follow, so the answer is no "
                "one sequence. Give one message for each answer, or another template in data.chat_template."
            )
        [chosen], [rejected] = found
        if _prompt_of(chosen) != _prompt_of(rejected):
            raise BadInput(
                "the chat template writes the prompt in another way for each answer. Give one that doesn't in "
                "data.chat_template."
            )
        return [chosen, rejected]


def _prompt_of(side: Transcript) -> str:
    return side.text[: side.answers[0].start]
