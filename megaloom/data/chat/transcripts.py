"""From a conversation to token ids, and the loss mask: which of them the assistant writes.

Answers are found by position and never by searching, since a user may quote anything.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import NamedTuple

from megaloom.core.errors import UserError
from megaloom.data.chat.fitting import forms_of
from megaloom.data.chat.images import MARK, Picture, Processor, spelled_out
from megaloom.data.chat.messages import Message, Remarks
from megaloom.data.chat.omissions import END_OF_THOUGHT, Transcript, omissions, tagged
from megaloom.data.chat.records import Conversation
from megaloom.data.chat.remarks import remarks_on
from megaloom.data.chat.template import ChatTemplate, chat_template_of
from megaloom.data.ingest.files import BadInput
from megaloom.data.ingest.formats import listed
from megaloom.data.text_encoding import printable
from megaloom.data.tokenizers.tokenizer import LibraryTokenizer, Tokenizer

_STAND_IN = "megaloom7stand3in"
_SHAPES_KEPT = 4096

Method = Callable[[ChatTemplate, Conversation], list[Transcript]]


class Encoded(NamedTuple):
    ids: list[int]
    is_answer: bytearray
    images: Sequence[Picture] = ()


class Ending(NamedTuple):
    """What a template writes after an answer's content."""

    token: int | None = None
    """The end-of-turn token, without which a model never learns to stop."""
    trailer: str = ""
    """What follows that token, such as a line end, which the model never gets to write."""
    unmarked: str = ""
    """What a {% generation %} block lacks to reach the end of that token."""


class ChatFormat:
    """A tokenizer with its chat templates."""

    def __init__(self, tokenizer: Tokenizer, *, fit: bool = True, processor: Processor | None = None) -> None:
        """Without `fit`, a template gets the records as they are, and its text is not checked."""
        tokenizer = with_special_tokens(tokenizer)
        self.tokenizer, self.fits, self.processor = tokenizer, fit, processor
        self._sound_shapes: set[str] = set()
        in_parts = processor is not None and _takes_parts(tokenizer, processor)
        self._template = chat_template_of(tokenizer, takes_parts=in_parts)
        self._tool_template = chat_template_of(tokenizer, for_tools=True, takes_parts=in_parts)
        self._endings = {one: self._find_ending(one) for one in (self._template, self._tool_template)}
        self.end_of_turn = self._endings[self._template].token
        stops = {self.end_of_turn, tokenizer.eod}
        self._stops = {tokenizer.decode([token]) for token in stops if token is not None} - {""}

    def prompt(self, question: str) -> list[int]:
        """The ids after which a model answers."""
        try:
            text = self._template.render([{"role": "user", "content": question}], {}, as_prompt=True)
        except BadInput as problem:
            raise UserError(f"--prompt: {problem.cause}") from None
        return self.tokenizer.encode((self.processor.opening(text) if self.processor else "") + text)

    def transcripts(self, conversation: Conversation) -> tuple[list[Transcript], Remarks]:
        """One, unless the template rewrites earlier turns. Each answer is trained in exactly one."""
        template = self._template_for(conversation)
        form, transcripts = self._fitted(template, conversation)
        remarks = form.remarks | remarks_on(conversation, template, transcripts, self._stops)
        return [self._with_images(each, conversation) for each in transcripts], remarks

    def _template_for(self, conversation: Conversation) -> ChatTemplate:
        template = self._tool_template if "tools" in conversation.variables else self._template
        calls = ["tool_calls"] if any(message.get("tool_calls") for message in conversation.messages) else []
        for name in ("tools", "tool_calls"):
            if name in (*conversation.variables, *calls) and not template.mentions(name):
                raise BadInput(
                    f'it has "{name}", which the chat template would leave out. Remove them, or give a template '
                    "that writes them in data.chat_template."
                )
        if conversation.images and not (self.processor and self.processor.takes_images):
            raise BadInput(
                "it has an image, and the model takes only text. For one with a vision tower, set "
                "model.provider=transformers and model.images=true."
            )
        return template

    def _with_images(self, transcript: Transcript, conversation: Conversation) -> Transcript:
        if (processor := self.processor) is None:
            return transcript
        asked = conversation.messages[: transcript.numbers[-1]]
        needed = sum((message.get("content") or "").count(MARK) for message in asked)
        if (count := transcript.text.count(processor.placeholder)) not in (needed, len(conversation.images)):
            raise BadInput(
                f"it has {len(conversation.images)} images, but its text has {printable(processor.placeholder)} "
                f"{count} times. Give each image as a part, and keep that token out of the text."
            )
        images = conversation.images[:count]
        fillings = [processor.text_for(image.size()) for image in images]
        text, answers = spelled_out(transcript.text, transcript.answers, fillings, processor.placeholder)
        opening = processor.opening(text)
        answers = [range(span.start + len(opening), span.stop + len(opening)) for span in answers]
        return Transcript(opening + text, answers, transcript.numbers, images)

    def _fitted(
        self, template: ChatTemplate, conversation: Conversation
    ) -> tuple[Conversation, list[Transcript]]:
        """The first form that the template writes whole."""
        methods = self._methods(template)
        if not self.fits:
            return conversation, methods[0](template, conversation)
        errors, losses = [], []
        for form in forms_of(conversation, template):
            for method in methods:
                try:
                    transcripts = method(template, form)
                except BadInput as problem:
                    errors.append(problem)
                    break
                lost = self._omissions(form, transcripts) or self._hidden_omissions(method, template, form)
                if not lost:
                    return form, transcripts
                losses.append(lost)
        if not losses:
            raise errors[0]
        raise BadInput(
            f"the chat template {min(losses, key=len)[0]}. Change the record, or give another template in "
            "data.chat_template. To train on what it writes all the same, set data.fit_to_template=false."
        )

    def _methods(self, template: ChatTemplate) -> list[Method]:
        # Where blocks would leave something out, as the reasoning of earlier turns, the prompts may not.
        return [self._as_marked, self._by_prefixes] if template.has_marks else [self._by_prefixes]

    def _omissions(self, form: Conversation, transcripts: list[Transcript]) -> list[str]:
        return omissions(form, transcripts)

    def encode(self, transcripts: list[Transcript]) -> list[Encoded]:
        """A token that is partly an answer's, such as a word with the space before it, is the answer's."""
        encodings = self.tokenizer.encode_with_offsets([transcript.text for transcript in transcripts])
        encoded = []
        for transcript, encoding in zip(transcripts, encodings, strict=True):
            ids, offsets = encoding.ids, encoding.offsets
            is_answer = bytearray(len(ids))
            for answer in filter(None, transcript.answers):
                first = bisect_right(offsets, answer.start, key=itemgetter(1))
                stop = bisect_left(offsets, answer.stop, key=itemgetter(0))
                begins_before = first < stop and offsets[first][0] < answer.start
                if begins_before and ids[first] in self.tokenizer.control_ids:
                    first += 1  # A header's token that has swallowed the white space after it.
                is_answer[first:stop] = b"\1" * (stop - first)
            encoded.append(Encoded(ids, is_answer, transcript.images))
        return encoded

    def _hidden_omissions(self, method: Method, template: ChatTemplate, form: Conversation) -> list[str]:
        """What is left out though its words are elsewhere in the text. That depends on a conversation's shape."""
        turns = [*map(_shape_of, form.messages)]
        settings = {key: key in ("tools", "documents") or value for key, value in form.variables.items()}
        if (shape := repr((method.__name__, turns, form.answers, settings))) in self._sound_shapes:
            return []
        try:
            lost = self._omissions(probe := tagged(form), method(template, probe))
        except BadInput:  # The template reads the texts, and the tags are in its way.
            return []
        if not lost and len(self._sound_shapes) < _SHAPES_KEPT:
            self._sound_shapes.add(shape)
        return lost

    def _by_prefixes(self, template: ChatTemplate, conversation: Conversation) -> list[Transcript]:
        """An answer is what its message adds to the prompt that a model would be given for it."""
        messages, variables = conversation.messages, conversation.variables
        whole = template.render(messages, variables)
        transcripts = [Transcript(whole, [], [])]
        for number in reversed(conversation.answers):
            is_last = number == len(messages) - 1
            text = whole if is_last else template.render(messages[: number + 1], variables)
            if number:
                prompt = template.render(messages[:number], variables, as_prompt=True)
            else:  # Templates can't render a conversation of no messages.
                greeting = {"role": "assistant", "content": _STAND_IN}
                prompt = template.render([greeting], variables).partition(_STAND_IN)[0]
            if number and not text.startswith(prompt):
                text = self._continued(template, conversation, number, prompt, text)
            answered = text.removesuffix(self._endings[template].trailer)
            if not answered.startswith(prompt) or answered == prompt:
                raise BadInput(
                    f"the chat template does not write message {number + 1} as a continuation of its prompt, "
                    f"which ends with {listed([prompt[-30:]])}, so the answer's tokens are not known. Give one that "
                    "does, or one with {% generation %} around the answers, in data.chat_template."
                )
            if not transcripts[-1].text.startswith(answered):
                # Later turns change this one, so it is trained where it is the last, as when it is generated.
                transcripts.append(Transcript(text, [], []))
            transcripts[-1].answers.insert(0, range(len(prompt), len(answered)))
            transcripts[-1].numbers.insert(0, number)
        return [transcript for transcript in reversed(transcripts) if transcript.answers]

    def _continued(
        self, template: ChatTemplate, conversation: Conversation, number: int, prompt: str, text: str
    ) -> str:
        """The prompt and then the answer, where `text` has the earlier turns in another way than a prompt has.

        Mistral's templates, for one, write the system message only into a turn that nothing follows.
        """
        *earlier, last, answer = conversation.messages[: number + 1]
        earlier.append(last | {"content": f"{last.get('content') or ''}{_STAND_IN}"})
        asked = template.render(earlier, conversation.variables, as_prompt=True)
        both = template.render([*earlier, answer], conversation.variables)
        header, rest = (one.rpartition(_STAND_IN)[2] for one in (asked, both))
        if _STAND_IN in asked and _STAND_IN in both and rest.startswith(header) and text.endswith(rest):
            return prompt + rest.removeprefix(header)
        return text

    def _as_marked(self, template: ChatTemplate, conversation: Conversation) -> list[Transcript]:
        messages, rest = conversation.messages, self._endings[template].unmarked
        text, blocks = template.render_marked(messages, conversation.variables)
        turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        if not blocks or (turns != conversation.answers and len(blocks) != len(turns)):
            raise BadInput(
                f"the chat template makes {len(blocks)} {{% generation %}} blocks of {len(turns)} answers. "
                "Give one that makes a block of each in data.chat_template."
            )
        if turns != conversation.answers:
            blocks = [blocks[turns.index(number)] for number in conversation.answers]
        answers = [
            range(block.start, block.stop + len(rest)) if text.startswith(rest, block.stop) else block
            for block in blocks
        ]
        return [Transcript(text, answers, conversation.answers)]

    def _find_ending(self, template: ChatTemplate) -> Ending:
        exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _STAND_IN}]
        for opening in ([], [{"role": "system", "content": "Be brief."}]):  # Some templates demand one.
            try:
                text, blocks = template.render_marked(opening + exchange, {})
            except BadInput:
                continue
            _, found, tail = text.rpartition(_STAND_IN)
            if not found:
                raise UserError(
                    "The chat template leaves out the content of the assistant's messages. Check data.chat_template."
                )
            [encoding] = self.tokenizer.encode_with_offsets([tail])
            for token, (_, stop) in zip(encoding.ids, encoding.offsets, strict=True):
                if token in self.tokenizer.control_ids:
                    end = len(text) - len(tail) + stop
                    return Ending(token, text[end:], text[blocks[-1].stop : end] if blocks else "")
            break
        return Ending()


def with_special_tokens(tokenizer: Tokenizer) -> LibraryTokenizer:
    """The tokenizer, if it knows a special token by its text."""
    if not isinstance(tokenizer, LibraryTokenizer):
        raise UserError(
            "Conversations and pairs need a tokenizer.json, since SentencePiece would spell out their special "
            "tokens. Load the tokenizer with transformers' AutoTokenizer and save it again, which writes one."
        )
    return tokenizer


def _takes_parts(tokenizer: LibraryTokenizer, processor: Processor) -> bool:
    """A template for text would write a list of parts as Python prints it."""
    text, template = "", chat_template_of(tokenizer, takes_parts=True)
    with suppress(BadInput):
        text = template.render([{"role": "user", "content": MARK + _STAND_IN}], {})
    writes_images = processor.placeholder in text and f"'{_STAND_IN}'" not in text
    if processor.takes_images and not writes_images:
        raise UserError(
            "The chat template writes no images. Give the processor's in data.chat_template, or set model.images=false."
        )
    return writes_images


def _shape_of(message: Message) -> tuple[object, ...]:
    filled, thinks = [*filter(message.get, message)], END_OF_THOUGHT in (message.get("content") or "")
    return message["role"], filled, len(message.get("tool_calls", ())), thinks
