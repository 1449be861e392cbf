"""Chat templates: a stranger's Jinja, run in a sandbox with what transformers offers it."""

import json
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from megaloom.core.errors import UserError, either
from megaloom.data.chat.images import in_parts
from megaloom.data.chat.messages import JsonText, Message
from megaloom.data.ingest.files import BadInput
from megaloom.data.text_encoding import printable
from megaloom.data.tokenizers.tokenizer import LibraryTokenizer

# Lone surrogates, which no valid text has.
_OPEN, _CLOSE = "\ud800", "\ud801"
_MARKS = "megaloom_marks"
_TODAY = datetime(2025, 1, 1)  # Samples must not depend on the day of a run or of its resume.


class ChatTemplate:
    def __init__(self, source: str, tokens: Mapping[str, str], takes_parts: bool = False) -> None:
        """A processor's template `takes_parts`: it gets each content as a list of texts and images."""
        self._takes_parts = takes_parts
        self._source, self._defaults = source, {"tools": None, "documents": None, **tokens}
        try:
            self._template = _environment().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"The chat template is broken on its line {error.lineno}: {printable(error.message)} "
                "Give a sound one in data.chat_template."
            ) from None
        self.has_marks = bool(re.search(r"{%[-+]?\s*generation\s*[-+]?%}", source))
        """Whether it has {% generation %} blocks, which say what the assistant writes."""

    def mentions(self, name: str) -> bool:
        return name in self._source

    def render(
        self, messages: list[Message], variables: Mapping[str, Any], *, as_prompt: bool = False
    ) -> str:
        """`as_prompt` adds what comes before the assistant's next answer."""
        return check_characters(self._run(messages, variables, as_prompt, ("", "")))

    def render_marked(self, messages: list[Message], variables: Mapping[str, Any]) -> tuple[str, list[range]]:
        """The text, and which of its characters came from {% generation %} blocks."""
        text = self.render(messages, variables)
        marked = self._run(messages, variables, False, (_OPEN, _CLOSE))
        blocks = re.compile(f"{_OPEN}([^{_OPEN}{_CLOSE}]*){_CLOSE}")
        if blocks.sub(r"\1", marked) != text:
            raise BadInput(
                "the chat template nests its {% generation %} blocks or edits their text, so their place is not "
                "known. Give one that doesn't in data.chat_template."
            )
        found = enumerate(blocks.finditer(marked))
        return text, [range(block.start() - 2 * i, block.end() - 2 * i - 2) for i, block in found]

    def _run(
        self, messages: list[Message], variables: Mapping[str, Any], as_prompt: bool, marks: tuple[str, str]
    ) -> str:
        messages = [*map(in_parts, messages)] if self._takes_parts else messages
        ours = {"messages": messages, "add_generation_prompt": as_prompt, _MARKS: marks}
        try:
            return self._template.render({**self._defaults, **variables, **ours})
        except Exception as error:  # A template's expressions can raise anything.
            cause = printable(error).rstrip(".") or type(error).__name__
            raise BadInput(f"the chat template can't render this conversation: {cause}.") from None


def check_characters(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = printable(text[error.start])
        raise BadInput(f"the text has a lone surrogate, {half}, which is half of a character.") from None
    return text


def chat_template_of(
    tokenizer: LibraryTokenizer, *, for_tools: bool = False, takes_parts: bool = False
) -> ChatTemplate:
    """The one that transformers would choose."""
    templates = tokenizer.chat_templates
    source = templates.get("tool_use" if for_tools and "tool_use" in templates else "default")
    if source is None and templates:
        raise UserError(
            f"The tokenizer has no default chat template. Set data.chat_template to {printable(either(templates))}."
        )
    if not isinstance(source, str) or not source.strip():
        raise UserError("The tokenizer has no chat template. Set data.chat_template to a Jinja file.")
    return ChatTemplate(source, tokenizer.named_tokens, takes_parts)


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = self.call_method("_enclose", [nodes.Name(_MARKS, "load")])
        return nodes.CallBlock(call, [], [], body).set_lineno(line)

    def _enclose(self, marks: tuple[str, str], caller: Callable[[], str]) -> str:
        return marks[0] + caller() + marks[1]


def _environment() -> jinja2.Environment:
    extensions = [_Generation, loopcontrols]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: _TODAY.strftime(form)}
    # With these, each rank would get other samples.
    del environment.filters["random"], environment.globals["lipsum"]
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own sorts keys, and escapes what is special in HTML."""
    if unknown := options.keys() - {"separators", "sort_keys"}:
        raise TypeError(f"tojson has no option {min(unknown)}")
    value = json.loads(value) if isinstance(value, JsonText) else value
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
