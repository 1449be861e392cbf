"""A large source of raw text as endless lanes of tokens, each of which can be read from any position.

Nobody knows how many tokens a range of bytes holds before tokenising it. So the source is cut into pieces of
equal bytes, and a visit to a piece gives a fixed quota of tokens, a little under what a usual piece holds. Which
piece a position lies in is then arithmetic. A piece's next visit goes on where the last one stopped, so no text is
lost. A piece that has less than the quota is filled up from the far end of its neighbour.

A lane is one place in the global batch, which stays on one rank under any layout. So a piece is read and tokenised
by one rank. A lane visits a run of neighbouring pieces, and then takes the next run of a shuffle of all runs. Runs
are long enough to be worth opening an archive or a row group for.

The sizes below and the shuffles' keys fix the order of every run. Changing one breaks the resume of existing runs.
"""

import hashlib
import math
from array import array
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch

from megaloom.core.errors import UserError
from megaloom.data.sampling.order import permutation
from megaloom.data.sampling.samples import Passage, Sample, SampleFormat
from megaloom.data.text_encoding import printable
from megaloom.data.texts.cursor import Cursor
from megaloom.data.texts.encoder import Fragment
from megaloom.data.texts.source import TextPart

_LEAST_QUOTA = 256
_BLOCKS_PER_RUN = 2


def quota_for(stride: int) -> int:
    """The tokens that a visit should give. More would make a resume tokenise more before its first batch."""
    return max(2**14, 16 * stride)


class _Piece:
    """Tokenised only as far as it has been read."""

    def __init__(
        self, part: TextPart, own: Iterator[Fragment], spare: Iterator[Fragment], quota: int
    ) -> None:
        self._encoder, self._own, self._spare, self._quota = part.text.encoder, own, spare, quota
        self._tokens = array("I")
        self._period: int | None = None  # Known once its own text has run out.

    def read(self, start: int, stop: int) -> np.ndarray:
        if self._period is None:
            if self._encoder.fill(self._tokens, self._own, stop):
                return np.array(self._tokens[start:stop], np.int32)
            self._period = max(len(self._tokens), self._quota)
        positions = np.arange(start, stop) % self._period
        self._encoder.fill(self._tokens, self._spare, int(positions.max(initial=0)) + 1)
        return np.frombuffer(self._tokens, np.uint32)[positions].astype(np.int32)


class TextStream:
    def __init__(self, part: TextPart, key: str, lanes: int, quota: int) -> None:
        """`key` seeds the shuffles. `quota` is a wish, which is fitted to the source's size."""
        self._part, self._key, self._lanes = part, key, lanes
        self.epoch_tokens = max(part.tokens, 1)
        sure = int(part.tokens * part.text.survey.sure_share)
        # Each lane gets equally many runs, so that all lanes end a round through the source together.
        visits = max(sure // (lanes * quota), 1)
        runs = max(visits // max(math.ceil(_BLOCKS_PER_RUN * part.text.survey.block_tokens / quota), 1), 1)
        self._run_length = visits // runs
        self._runs = min(lanes * runs, max(sure // _LEAST_QUOTA, 1))
        self._pieces = self._runs * self._run_length
        self._quota = max(sure // self._pieces, 1)
        self._readers: dict[int, _Lane] = {}
        self._visited = lru_cache(maxsize=lanes)(self._find_visit)

    def sample_after(self, lane: int, consumed: int, width: int) -> Passage:
        encoder, parts, stop = self._part.text.encoder, [], consumed + width
        if lane not in self._readers:
            self._readers[lane] = _Lane(self._part, self._key, self._pieces, self._quota)
        while consumed < stop:
            visit, offset = divmod(consumed, self._quota + 1)
            if offset == self._quota:  # Other text follows, so the document that was cut off gets an end.
                parts.append(np.array([encoder.eod], np.int32))
            else:
                earlier, piece = self._visited(lane, visit)
                start, count = earlier * self._quota + offset, min(stop - consumed, self._quota - offset)
                parts.append(self._readers[lane].piece(piece).read(start, start + count))
            consumed += len(parts[-1])
        return encoder.passage(self._part.text.path, np.concatenate(parts))

    def _find_visit(self, lane: int, visit: int) -> tuple[int, int]:
        """How often the piece of a lane's visit has been visited before, and its number."""
        turn, within = divmod(visit, self._run_length)
        earlier, slot = divmod(turn * self._lanes + lane, self._runs)
        return earlier, shuffled(slot, self._runs, f"{self._key} {earlier}") * self._run_length + within


class _Lane:
    def __init__(self, part: TextPart, key: str, count: int, quota: int) -> None:
        self._part, self._key, self._count, self._quota, self._cursor = part, key, count, quota, part.cursor()
        self.piece = lru_cache(maxsize=1)(self._open)
        # A neighbour that filled a piece up is the next in its run, and the cursor has gone past it.
        self._fragments = lru_cache(maxsize=1)(self._shuffled)

    def _open(self, number: int) -> _Piece:
        return _Piece(self._part, iter(self._fragments(number)), self._spare(number), self._quota)

    def _spare(self, number: int) -> Iterator[Fragment]:
        """First comes what the neighbour's own first visit is least likely to reach."""
        for step in range(1, 2 * self._count + 1):
            yield from reversed(self._fragments((number + step) % self._count))
        raise _too_little(self._part, "training")

    def _shuffled(self, number: int) -> list[Fragment]:
        found = self._part.piece(self._cursor, number, self._count)
        # The two at the edges may have been cut, and stay where the text breaks off anyway.
        inner = [found[1 + index] for index in permutation(max(len(found) - 2, 0), self._key, number)]
        return found[:1] + inner + found[1:][-1:]


class HeldOutText(torch.utils.data.Dataset[Sample]):
    """A sample for each range of about a sample's size, in file order. No seed or batch size changes them."""

    def __init__(self, part: TextPart, sample_format: SampleFormat) -> None:
        self._part, self._format = part, sample_format
        self._count = math.ceil(part.tokens / sample_format.stride)
        self._cursor: Cursor = part.cursor()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> Sample:
        number, text, tokens = range(self._count)[number], self._part.text, array("I")
        for step in range(self._count):  # A range may have no document of its own.
            found = self._part.piece(self._cursor, (number + step) % self._count, self._count)
            text.encoder.fill(tokens, iter(found), self._format.width)
            if tokens:
                passage = text.encoder.passage(text.path, np.array(tokens[: self._format.width], np.int32))
                return self._format.make(passage, "held out", number)
        raise _too_little(self._part, "validation or the test")


def shuffled(index: int, count: int, key: str) -> int:
    """One entry of a shuffle of range(count), with no table: a Feistel network, run until it lands in range."""
    bits = max(((count - 1).bit_length() + 1) // 2, 1)
    while True:
        left, right = divmod(index, 1 << bits)
        for turn in range(6):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ int.from_bytes(noise) % (1 << bits)
        if (index := left << bits | right) < count:
            return index


def _too_little(part: TextPart, purpose: str) -> UserError:
    return UserError(
        f"{printable(part.text.name)} has too few documents for {purpose}. Give that a larger share in data.split, "
        "or split the text into more records."
    )
