"""Tokens that have no .bin file, presented as a corpus."""

import hashlib
from functools import cached_property
from pathlib import Path

import numpy as np

from megaloom.data.corpus.reader import Corpus, CorpusIndex


class MemoryCorpus(Corpus):
    def __init__(self, name: Path, tokens: np.ndarray, bounds: np.ndarray) -> None:
        """`bounds` has where each document starts, and then their total."""
        self.bin_path = self.idx_path = name
        self._tokens, self._bounds = tokens, bounds
        self.dtype, self.num_tokens = tokens.dtype, len(tokens)
        self.num_sequences = self.num_documents = len(bounds) - 1

    def index(self) -> CorpusIndex:
        return self._index

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._tokens[start:stop]

    @cached_property
    def _index(self) -> CorpusIndex:
        bounds = self._bounds
        return CorpusIndex(np.diff(bounds), bounds[:-1] * self.dtype.itemsize, np.arange(len(bounds)))

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.blake2b(self._tokens.astype("<i4").tobytes(), digest_size=8).hexdigest()
