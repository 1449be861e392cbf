"""The corpora and raw texts that the `data` section names, opened and checked."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from megaloom.core.errors import UserError
from megaloom.data.config import eod_options, split_shares
from megaloom.data.corpus.mock import MOCK, MOCK_SHARES, MockCorpus
from megaloom.data.corpus.reader import Corpus, source_names
from megaloom.data.notices import say
from megaloom.data.overlaps import TrainedFiles
from megaloom.data.sampling.names import entry_names
from megaloom.data.sampling.order import Source
from megaloom.data.sampling.samples import SampleFormat
from megaloom.data.texts.encoder import Encoder
from megaloom.data.texts.source import LargeText, TextPart, is_text, open_text, text_files


class Opened(NamedTuple):
    name: str
    """In the metrics."""
    label: str
    """In full."""
    content: Corpus | LargeText

    def part(self, lower: float = 0.0, upper: float = 1.0) -> Source | TextPart:
        if isinstance(self.content, LargeText):
            return TextPart(self.content, lower, upper)
        return Source(self.content, lower, upper)

    def split(self, split: str) -> list[Source | TextPart]:
        """Its parts for training, validation and test."""
        shares = MOCK_SHARES if isinstance(self.content, MockCorpus) else split_shares(split)
        return [self.part(*bounds) for bounds in pairwise(accumulate(shares, initial=0.0))]


class Sources:
    def __init__(self, sample_format: SampleFormat) -> None:
        config = self._config = sample_format.config
        self._vocabulary, self._trained = sample_format.vocabulary, TrainedFiles("texts", config.split)
        if not config.texts and not any(map(is_text, (*config.valid_paths, *config.test_paths))):
            for name in ("text_key", "skip_bad"):
                if getattr(config, name) is not None:
                    raise UserError(
                        f"data.{name} is only for raw text, and all sources are corpora. Leave it out."
                    )

    def open(self, paths: Sequence[str], texts: Sequence[str], *, is_held_out: bool = False) -> list[Opened]:
        corpora = [*map(self._corpus, paths)]
        names = source_names(corpora)
        opened = [
            Opened(name, str(corpus.bin_path.with_suffix("")), corpus)
            for name, corpus in zip(names, corpora, strict=True)
        ]
        named_texts = zip(entry_names(texts, names), texts, strict=True)
        return opened + [Opened(name, entry, self._text(entry, is_held_out)) for name, entry in named_texts]

    def open_held_out(self, entries: Sequence[str]) -> list[Opened]:
        texts = [*filter(is_text, entries)]
        if texts and self._config.order == "megatron":
            raise UserError(
                f"Megatron's order can't read raw text such as {texts[0]}. Use data.order=stream."
            )
        return self.open([entry for entry in entries if entry not in texts], texts, is_held_out=True)

    def _corpus(self, path: str) -> Corpus:
        vocabulary, options = self._vocabulary, eod_options(self._config)
        if path == MOCK:
            size, eod = vocabulary.text_size, vocabulary.eod
            corpus: Corpus = MockCorpus(size, size - 1 if eod is None else eod)
        else:
            corpus = Corpus(path)
        vocabulary.check_ids(corpus.probe, corpus)
        # The probe has the file's first and last token, so it meets a separator however long documents are.
        if options and corpus.num_tokens and (eod := vocabulary.eod) not in corpus.probe:
            raise UserError(
                f"data.{options[0]} would do nothing: the documents of {corpus.bin_path} do not end with token "
                f"{eod}. Set data.eod_token to the id that ends them, or preprocess the text again with one."
            )
        return corpus

    def _text(self, entry: str, is_held_out: bool) -> Corpus | LargeText:
        files = text_files(entry, warns=True)
        if not is_held_out:
            self._trained.add(entry, (file.name for file in files))
        elif overlap := self._trained.first_of(file.name for file in files):
            raise UserError(f"{overlap}. Narrow that, or move the file.")
        text = open_text(entry, files, self._config, self._encoder)
        for caution in text.cautions() if isinstance(text, LargeText) else ():
            say(f"warning: {caution}")
        return text

    @cached_property
    def _encoder(self) -> Encoder:
        encoder, size = Encoder(self._config), self._vocabulary.size
        if (needed := max(encoder.tokenizer.vocab_size, encoder.eod + 1)) > size:
            raise UserError(
                f"model.vocab_size={size} is below the {needed} ids that raw text gets from "
                f"data.tokenizer={self._config.tokenizer} and its end token. Use a tokenizer that fits the model."
            )
        return encoder
