"""From documents, or parts of them, to the ids that `data preprocess` would store."""

from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megaloom.core.errors import UserError
from megaloom.data.config import DataConfig
from megaloom.data.corpus.memory import MemoryCorpus
from megaloom.data.sampling.samples import Passage
from megaloom.data.tokenizers.load import load_tokenizer


class Fragment(NamedTuple):
    text: str
    is_start: bool = True
    """Whether a document begins with it."""


class Encoder:
    def __init__(self, config: DataConfig) -> None:
        if config.tokenizer is None:
            raise UserError("Raw text needs a tokenizer. Set data.tokenizer.")
        self.tokenizer = load_tokenizer(config.tokenizer)
        if (eod := self.tokenizer.eod if config.eod_token is None else config.eod_token) is None:
            raise UserError(
                f"data.tokenizer={config.tokenizer} has no token to end the documents of raw text with. "
                "Set data.eod_token to an id."
            )
        self.eod, self._begin = eod, self.tokenizer.begin

    def encode(self, fragments: Sequence[Fragment]) -> Iterator[list[int]]:
        """Each one's ids, with an end token. One that has no token stays empty."""
        encoded = self.tokenizer.encode_batch([fragment.text for fragment in fragments])
        for fragment, ids in zip(fragments, encoded, strict=True):
            if ids:
                ids[:0] = self._begin * fragment.is_start
                ids.append(self.eod)
            yield ids

    def fill(self, tokens: "array[int]", fragments: Iterator[Fragment], count: int) -> bool:
        """Add to `tokens` until it has `count`, and little more. False if the fragments ran out before."""
        while len(tokens) < count:
            batch, size = [], 0
            while size < 2 * (count - len(tokens)) and (fragment := next(fragments, None)):
                batch.append(fragment)
                size += len(fragment.text)
            if not batch:
                return False
            for ids in self.encode(batch):
                tokens.fromlist(ids)
        return True

    def passage(self, name: Path, ids: np.ndarray) -> Passage:
        bounds = np.concatenate([[0], np.flatnonzero(ids[:-1] == self.eod) + 1, [len(ids)]])
        return Passage(ids, MemoryCorpus(name, ids, bounds), [range(len(ids))])
