"""What the orders of training samples have in common."""

from abc import ABC, abstractmethod
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

import numpy as np

from megaloom.core.errors import UserError
from megaloom.data.corpus.reader import Corpus
from megaloom.data.sampling.samples import Passage, Sample, SampleFormat, generator


class Source(NamedTuple):
    """The part of a corpus that belongs to one split."""

    corpus: Corpus
    lower: float = 0.0
    upper: float = 1.0

    def part_of(self, count: int) -> range:
        """Which of the corpus's `count` documents or sequences it has, rounded as Megatron rounds."""
        return range(round(self.lower * count), round(self.upper * count))

    @property
    def documents(self) -> range:
        return self.part_of(self.corpus.num_documents)

    @property
    def tokens(self) -> range:
        """Where its documents are in the .bin."""
        documents = self.documents
        return range(*self.corpus.document_starts(np.array([documents.start, documents.stop])).tolist())


class Progress(NamedTuple):
    """How far a run has read a source."""

    name: str
    tokens: int
    epoch_tokens: int


class OrderedSamples(ABC):
    """A data set that is already in training order, so a loader reads items 0, 1, 2, ... as they are."""

    order: str
    """Its name in a saved state. A run cannot go on in another."""
    lanes = 1
    """Samples whose numbers are this far apart share their work, and so are best made by one process."""

    @abstractmethod
    def __getitem__(self, number: int) -> Sample: ...

    @abstractmethod
    def source_of(self, number: int) -> str | None:
        """Where a sample comes from, for a reader."""

    @abstractmethod
    def progress_after(self, samples: int) -> list[Progress]: ...

    def state_after(self, samples: int) -> dict[str, Any]:
        """What a resume must know beyond the number of samples consumed."""
        return {}

    def resumed(self, state: dict[str, Any]) -> Self:
        """The data set whose items, from number `state["samples"]` on, continue the run that saved it."""
        return self


class CorpusSamples(OrderedSamples):
    """Samples that are made of passages."""

    seed: int
    sample_format: SampleFormat

    @abstractmethod
    def draw(self, number: int) -> Passage:
        """The text of a sample."""

    def __getitem__(self, number: int) -> Sample:
        return self.sample_format.make(self.draw(number), "sample", self.seed, number)


class Reshuffled:
    """A map-style data set over and over, in a fresh order for each epoch."""

    def __init__(self, dataset: Any, seed: int) -> None:
        self._dataset, self._size = dataset, len(dataset)
        if not self._size:
            raise UserError("The training data set is empty.")
        self._order_of = lru_cache(maxsize=1)(partial(permutation, self._size, seed))

    def __getitem__(self, number: int) -> Any:
        epoch, offset = divmod(number, self._size)
        return self._dataset[int(self._order_of(epoch)[offset])]


def permutation(count: int, *key: object) -> np.ndarray:
    """A shuffle of range(count) that depends on nothing but the key."""
    return generator(*key).permutation(count)
