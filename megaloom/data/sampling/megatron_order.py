"""`data.order: megatron`: sample for sample what Megatron's GPT data sets draw.

The order depends on how many samples are asked for, and shuffles sequences rather than documents. Every
rounding and every draw from the generator below is part of it. Indices are built in memory on first use, so
there is no cache to share between nodes or to go stale.

The other objectives use the same order over whole documents, which is not what Megatron's BERT and T5 draw.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from megaloom.data.sampling.order import CorpusSamples, Progress, Source
from megaloom.data.sampling.samples import Passage, SampleFormat

_SURPLUS = 1.005  # A blend's member is built for this many times its share.
_SHORT_EPOCH = 0.8  # A last epoch of which less is needed is shuffled apart from the others.
_CHUNK = 4096  # A blend's draws are worked out this many at a time.


def count_tokens(source: Source, by_sequence: bool) -> int:
    """The tokens in a source when its split is counted in sequences, or else in documents."""
    corpus = source.corpus
    if not by_sequence:
        return len(source.tokens)
    sequences, byte_starts = source.part_of(corpus.num_sequences), corpus.index().byte_starts
    start, stop = (
        int(byte_starts[number]) // corpus.dtype.itemsize if number < len(byte_starts) else corpus.num_tokens
        for number in (sequences.start, sequences.stop)
    )
    return stop - start


class _Indices(NamedTuple):
    file_ends: np.ndarray  # Where each sequence of the shuffled epochs ends in the .bin,
    ends: np.ndarray  # and where it ends once they are joined.
    samples: np.ndarray


class _ShuffledEpochs:
    """Enough epochs of one source for `wanted` samples, joined and cut up."""

    def __init__(self, source: Source, wanted: int, sample_format: SampleFormat, seed: int) -> None:
        self.corpus, self._source = source.corpus, source
        self._wanted, self._format, self._seed = wanted, sample_format, seed
        self.tokens = count_tokens(source, sample_format.shuffles_sentences)
        self._epochs = max(-(-(wanted * sample_format.stride + sample_format.overlap) // self.tokens), 1)

    def __len__(self) -> int:
        return self._samples_in(self._epochs)

    def read(self, number: int) -> Passage:
        file_ends, ends, samples = self._indices
        position = int(samples[number]) * self._format.stride
        pieces, stop = [], position + self._format.width
        while position < stop:
            sequence = ends.searchsorted(position, side="right")
            start = int(file_ends[sequence] - (ends[sequence] - position))
            length = min(stop, int(ends[sequence])) - position
            pieces.append(range(start, start + length))
            position += length
        return Passage.read(self.corpus, pieces)

    def _samples_in(self, epochs: int) -> int:
        return (epochs * self.tokens - self._format.overlap) // self._format.stride

    def _units(self) -> tuple[np.ndarray, np.ndarray]:
        """The length of each sequence or document to shuffle, and where it ends in the .bin."""
        if not self._format.shuffles_sentences:
            documents = self._source.documents
            bounds = self.corpus.document_starts(np.arange(documents.start, documents.stop + 1))
            return np.diff(bounds), bounds[1:]
        sequences, index = self._source.part_of(self.corpus.num_sequences), self.corpus.index()
        part = slice(sequences.start, sequences.stop)
        lengths = index.lengths[part]
        return lengths, index.byte_starts[part] // self.corpus.dtype.itemsize + lengths

    @cached_property
    def _indices(self) -> _Indices:
        lengths, file_ends = self._units()
        self.corpus.require_sound((lengths >= 0).all() and (np.diff(file_ends) == lengths[1:]).all())

        sequences = np.tile(np.arange(len(lengths), dtype=np.min_scalar_type(len(lengths))), self._epochs)
        samples = np.arange(len(self), dtype=np.min_scalar_type(len(self)))
        earlier = self._samples_in(self._epochs - 1)
        apart = self._epochs > 1 and self._wanted - earlier < int(_SHORT_EPOCH * self._samples_in(1))
        generator = np.random.RandomState(self._seed)
        for array, last_epoch in ((sequences, len(sequences) - len(lengths)), (samples, earlier)):
            for piece in np.split(array, [last_epoch] if apart else []):
                generator.shuffle(piece)
        return _Indices(file_ends[sequences], np.cumsum(lengths[sequences], dtype=np.int64), samples)


class _GreedyBlend:
    """Each draw goes to the member furthest behind its share, so it depends on all draws before it."""

    def __init__(self, weights: np.ndarray) -> None:
        self._weights = weights
        self._taken_before_chunk = [np.zeros(len(weights))]
        self._latest: tuple[int, list[tuple[int, int]]] = (-1, [])

    def __getitem__(self, position: int) -> tuple[int, int]:
        """The member that gives the sample at a position, and the sample's number in it."""
        if len(self._weights) == 1:
            return 0, position
        wanted, offset = divmod(position, _CHUNK)
        return self._draws_of(wanted)[offset]

    def taken_before(self, position: int) -> list[int]:
        if len(self._weights) == 1:
            return [position]
        chunk, offset = divmod(position, _CHUNK)
        members = np.array([member for member, _ in self._draws_of(chunk)[:offset]], np.int64)
        taken = self._taken_before_chunk[chunk] + np.bincount(members, minlength=len(self._weights))
        return taken.astype(np.int64).tolist()

    def _draws_of(self, wanted: int) -> list[tuple[int, int]]:
        chunk, draws = self._latest
        while chunk != wanted:
            chunk = min(wanted, len(self._taken_before_chunk) - 1)
            draws = self._draw_chunk(chunk)
        self._latest = chunk, draws
        return draws

    def _draw_chunk(self, chunk: int) -> list[tuple[int, int]]:
        taken, draws = self._taken_before_chunk[chunk].copy(), []
        positions = np.maximum(np.arange(chunk * _CHUNK, (chunk + 1) * _CHUNK), 1)
        for shares in np.outer(positions, self._weights):
            member = int((shares - taken).argmax())
            draws.append((member, int(taken[member])))
            taken[member] += 1
        if chunk + 1 == len(self._taken_before_chunk):
            self._taken_before_chunk.append(taken)
        return draws


class MegatronSamples(CorpusSamples):
    order = "megatron"

    def __init__(
        self,
        sources: Sequence[Source],
        weights: Sequence[float] | None,
        wanted: int,
        seed: int,
        sample_format: SampleFormat,
        names: Sequence[str],
    ) -> None:
        """Each source must hold a whole passage. `wanted=0` asks for one epoch."""
        self.seed, self.sample_format, self._names = seed, sample_format, names

        def epochs_of(source: Source, size: int) -> _ShuffledEpochs:
            return _ShuffledEpochs(source, size, sample_format, seed)

        if weights and wanted:
            shares = _normalised(weights)
            targets = [math.ceil(wanted * share) for share in shares]
            sizes = [math.ceil(target * _SURPLUS) for target in targets]
            self._members = [epochs_of(*pair) for pair in zip(sources, sizes, strict=True)]
            self._length = sum(targets)
        else:
            self._members = [epochs_of(source, wanted if len(sources) == 1 else 0) for source in sources]
            shares = np.array([len(member) for member in self._members], np.float64)
            total = int(shares.sum())
            self._length = min(wanted, total) if wanted and len(sources) > 1 else total
        # One for the loader's thread, and one for the metrics, which lag behind it.
        self._blend, self._counted = _GreedyBlend(_normalised(shares)), _GreedyBlend(_normalised(shares))

    def __len__(self) -> int:
        return self._length

    def source_of(self, number: int) -> str:
        return str(self.draw(number).corpus.bin_path.with_suffix(""))

    def progress_after(self, samples: int) -> list[Progress]:
        read = zip(self._names, self._counted.taken_before(samples), self._members, strict=True)
        return [
            Progress(name, count * self.sample_format.stride, member.tokens) for name, count, member in read
        ]

    def draw(self, number: int) -> Passage:
        source, item = self._blend[range(self._length)[number]]
        member = self._members[source]
        # Rounding can ask a member for a few more than it holds. Megatron stops there; this goes round again.
        return member.read(item % len(member))


def _normalised(weights: Sequence[float] | np.ndarray) -> np.ndarray:
    array = np.array(weights, np.float64)
    return array / array.sum()
