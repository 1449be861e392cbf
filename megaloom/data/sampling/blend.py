"""Data blending: which source each sample comes from, for any position without replaying the ones before.

Picture a clock that ticks once a sample. A source of weight w has its k-th sample due at (k + phase) / w, and
samples are taken as they fall due. How many of each are due by any time then has a closed form. The phases
differ, or many light sources of equal weight would all fall due together.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_ROUND_TICKS = 4096  # The samples due in this many ticks are sorted at a time.
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # Its multiples fill [0, 1) evenly, however many are taken.


class _Round(NamedTuple):
    start: int  # The position of its first sample.
    taken: np.ndarray  # [sources], samples taken before it
    sources: np.ndarray  # [samples]
    items: np.ndarray  # [samples], each sample's number within its source


class Blend:
    def __init__(self, weights: Sequence[float]) -> None:
        self.weights = np.array(weights, np.float64) / max(weights)
        self.weights /= self.weights.sum()
        self._phases = (0.5 + np.arange(len(weights)) * _GOLDEN_RATIO) % 1
        self._latest = self._sort_round(0)

    def __getitem__(self, position: int) -> tuple[int, int]:
        """The source of the sample at a position, and how many samples that source gave before it."""
        start, _, sources, items = self._round_at(position)
        return int(sources[position - start]), int(items[position - start])

    def taken_before(self, position: int) -> np.ndarray:
        """How many of the first `position` samples come from each source."""
        start, taken, sources, _ = self._round_at(position)
        return taken + np.bincount(sources[: position - start], minlength=len(taken))

    def stretch(self, position: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """What indexing gives, for `count` positions in a row."""
        parts, stop = [], position + count
        while position < stop:
            start, _, sources, items = self._round_at(position)
            parts.append(np.stack([each[position - start : stop - start] for each in (sources, items)]))
            position = start + len(sources)
        sources, items = np.concatenate(parts, axis=1)
        return sources, items

    def _round_at(self, position: int) -> _Round:
        latest = self._latest  # Read once, as the prefetching thread may replace it.
        if not latest.start <= position < latest.start + len(latest.sources):
            number = position // _ROUND_TICKS
            while self._due_before(number).sum() > position:
                number -= 1
            while self._due_before(number + 1).sum() <= position:
                number += 1
            latest = self._latest = self._sort_round(number)
        return latest

    def _due_before(self, round_number: int) -> np.ndarray:
        return np.ceil(round_number * _ROUND_TICKS * self.weights - self._phases).astype(np.int64)

    def _sort_round(self, number: int) -> _Round:
        taken, after = self._due_before(number), self._due_before(number + 1)
        sources = np.repeat(np.arange(len(taken)), after - taken)
        items = np.concatenate([np.arange(first, stop) for first, stop in zip(taken, after, strict=True)])
        order = np.argsort((items + self._phases[sources]) / self.weights[sources], kind="stable")
        return _Round(int(taken.sum()), taken, sources[order], items[order])


class _Row(NamedTuple):
    number: int
    sources: np.ndarray  # [lanes]
    items: np.ndarray  # [lanes], as the plain blend numbers them
    taken: np.ndarray  # [sources], by the plain blend before the row's first sample
    taken_by_all: np.ndarray  # [sources], that summed over each of the row's samples


class LanedBlend:
    """A blend whose positions are dealt to lanes in turn, and which can also count a source in each lane.

    Lane j runs the plain blend from its j-th draw on. So a lane, and a row of one sample from each lane, are both
    stretches of the plain blend, with its proportions and its closed form. One lane is the plain blend itself.
    """

    def __init__(self, weights: Sequence[float], lanes: int) -> None:
        self._blend, self._lanes = Blend(weights), lanes
        self.weights = self._blend.weights
        self._first = self._latest = self._make_row(0)

    def __getitem__(self, position: int) -> tuple[int, int, int, int]:
        """A sample's source and lane, and how many that source gave before it in all and in that lane."""
        row, lane = self._row_at(position)
        source, item = int(row.sources[lane]), int(row.items[lane])
        overall = row.taken_by_all[source] - self._first.taken_by_all[source] + item - row.taken[source]
        return source, lane, int(overall), item - int(np.count_nonzero(self._first.sources[:lane] == source))

    def taken_before(self, position: int) -> np.ndarray:
        row, lane = self._row_at(position)
        in_row = np.bincount(row.sources[:lane], minlength=len(self.weights))
        return row.taken_by_all - self._first.taken_by_all + in_row

    def taken_by_lane(self, position: int, source: int) -> np.ndarray:
        row, lane = self._row_at(position)
        now, first = row.sources == source, self._first.sources == source
        is_pending = np.arange(self._lanes) >= lane
        return row.taken[source] + now.cumsum() - (now & is_pending) - (first.cumsum() - first)

    def _row_at(self, position: int) -> tuple[_Row, int]:
        (number, lane), row = divmod(position, self._lanes), self._latest
        if row.number != number:
            row = self._latest = self._make_row(number)
        return row, lane

    def _make_row(self, number: int) -> _Row:
        taken = self._blend.taken_before(number)
        sources, items = self._blend.stretch(number, self._lanes)
        followers = np.bincount(sources, np.arange(self._lanes)[::-1], len(taken)).astype(np.int64)
        return _Row(number, sources, items, taken, self._lanes * taken + followers)
