"""From a run of token ids to the tensors that a model trains on."""

import hashlib
from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import numpy as np
import torch

from megaloom.data.config import DataConfig
from megaloom.data.corpus.reader import Corpus
from megaloom.data.tokenizers.vocabulary import Vocabulary

Sample = dict[str, torch.Tensor]


class Passage(NamedTuple):
    """The text of one sample."""

    ids: np.ndarray
    corpus: Corpus
    pieces: list[range]
    """Where the ids are in the corpus."""

    @classmethod
    def read(cls, corpus: Corpus, pieces: list[range]) -> Self:
        return cls(corpus.read_all(pieces), corpus, pieces)

    def document_at(self, offset: int) -> tuple[np.ndarray, np.ndarray]:
        """As much as the passage has of one token's document, and the sentence borders in that part."""
        for piece in self.pieces:
            if offset < len(piece):
                break
            offset -= len(piece)
        part, borders = self.corpus.document_within(piece, piece[offset])
        return self.corpus.read(part.start, part.stop), borders - part.start


class SampleFormat(ABC):
    """What a sample holds, whichever order it is drawn in. Passages begin `stride` tokens apart."""

    overlap = 0
    """Tokens that a passage shares with the next."""
    shuffles_sentences = False
    """Whether the megatron order may part a document's sentences."""

    def __init__(self, config: DataConfig, vocabulary: Vocabulary, stride: int) -> None:
        self.config, self.vocabulary = config, vocabulary
        self.stride, self.width = stride, stride + self.overlap

    @abstractmethod
    def fields(self, passage: Passage, key: tuple[object, ...]) -> dict[str, np.ndarray]:
        """From 2 to `width` ids, of which fewer are padded. `key` seeds whatever is random."""

    def make(self, passage: Passage, *key: object) -> Sample:
        self.vocabulary.check_ids(passage.ids, passage.corpus)
        return {name: torch.from_numpy(array) for name, array in self.fields(passage, key).items()}


class HeldOutSamples(torch.utils.data.Dataset[Sample]):
    """A range of tokens in file order, cut into passages. No seed changes its samples."""

    def __init__(self, corpus: Corpus, tokens: range, sample_format: SampleFormat) -> None:
        self._corpus, self._format, self._stop = corpus, sample_format, tokens.stop
        self._starts = range(tokens.start, tokens.stop - 1, sample_format.stride)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: int) -> Sample:
        start = self._starts[number]
        piece = range(start, min(start + self._format.width, self._stop))
        return self._format.make(Passage.read(self._corpus, [piece]), "held out", start)


def padded(ids: np.ndarray, length: int) -> np.ndarray:
    result = np.zeros(length, np.int64)
    result[: len(ids)] = ids
    return result


def generator(*key: object) -> np.random.RandomState:
    """Its draws depend on nothing but the key."""
    seed = int.from_bytes(hashlib.blake2b(" ".join(map(str, key)).encode(), digest_size=16).digest())
    # NumPy promises that RandomState's results never change, which it does not for Generator's.
    return np.random.RandomState(np.random.PCG64(seed))
