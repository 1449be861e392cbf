"""From a file's records to token sequences. Conversations and preference pairs differ only in this step."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from megaloom.data.chat.images import Processor
from megaloom.data.chat.messages import Remarks
from megaloom.data.chat.omissions import Transcript
from megaloom.data.chat.packing import PackedConversations
from megaloom.data.chat.records import conversation_of, read_records
from megaloom.data.chat.transcripts import ChatFormat, Encoded, with_special_tokens
from megaloom.data.config import DataConfig
from megaloom.data.text_encoding import printable
from megaloom.data.tokenizers.tokenizer import Tokenizer

_BATCH_CHARACTERS = 2**20


class Rendered(NamedTuple):
    transcripts: list[Transcript]
    remarks: Remarks
    flaw: str = ""
    """Why the record is left out, if it is."""
    is_plain: bool = False
    """Whether the texts are the record's own, which no template has given a begin or an end token."""


class Example(NamedTuple):
    sequences: list[Encoded]
    remarks: Remarks
    flaw: str = ""


class Reader(ABC):
    key: ClassVar[str]
    """The one of the `data` section that names its files."""
    noun: ClassVar[str]
    packing: ClassVar[type[PackedConversations]] = PackedConversations
    may_lose: ClassVar[float] = 1
    """A run is refused if more than this share of a source's records is left out."""

    def __init__(self, tokenizer: Tokenizer, config: DataConfig, processor: Processor | None) -> None:
        self.tokenizer, self.processor = with_special_tokens(tokenizer), processor
        self.fits = config.fit_to_template is not False
        self.end = tokenizer.eod if config.eod_token is None else config.eod_token

    @property
    def settings(self) -> tuple[object, ...]:
        """What else decides the examples, beside the files, the tokenizer, the processor and `fits`."""
        return ()

    def warnings(self) -> list[str]:
        """Those that are about no record."""
        return []

    def examples(self, paths: Sequence[Path]) -> Iterator[tuple[Example, str]]:
        """One for each record, with its file and line."""
        batch, places, size = [], [], 0
        for rendered, place in read_records(paths, self._render):
            batch.append(rendered)
            places.append(place)
            size += sum(len(transcript.text) for transcript in rendered.transcripts)
            if size >= _BATCH_CHARACTERS:
                yield from zip(self._encode(batch), places, strict=True)
                batch, places, size = [], [], 0
        yield from zip(self._encode(batch), places, strict=True)

    @abstractmethod
    def _render(self, record: Any, is_row: bool, folder: Path) -> Rendered: ...

    @abstractmethod
    def _encode(self, batch: list[Rendered]) -> list[Example]: ...


class ConversationReader(Reader):
    key, noun = "conversations", "conversation"

    def __init__(self, tokenizer: Tokenizer, config: DataConfig, processor: Processor | None) -> None:
        super().__init__(tokenizer, config, processor)
        self._chat = ChatFormat(tokenizer, fit=self.fits, processor=processor)

    def warnings(self) -> list[str]:
        if (token := self._chat.end_of_turn) is None:
            return ["the chat template ends an answer with no special token, so generation won't stop there."]
        if token == self.end:
            return []
        return [
            f"answers end with {printable(self.tokenizer.decode([token]))}, which is not the end token. "
            f"Set data.eod_token={token}, so that generation from the run and its export stops there."
        ]

    def _render(self, record: Any, is_row: bool, folder: Path) -> Rendered:
        conversation = conversation_of(record, mend=self.fits, is_row=is_row, folder=folder)
        return Rendered(*self._chat.transcripts(conversation))

    def _encode(self, batch: list[Rendered]) -> list[Example]:
        encoded = iter(self._chat.encode([transcript for one in batch for transcript in one.transcripts]))
        return [Example([*islice(encoded, len(one.transcripts))], one.remarks) for one in batch]
