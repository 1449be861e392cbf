"""Data blending: which source each sample comes from, for any position without replaying the ones before.

Picture a clock that ticks once a sample. A source of weight w has its k-th sample due at (k + phase) / w, and
samples are taken as they fall due. How many of each are due by any time then has a closed form. The phases
differ, or many light sources of equal weight would all fall due together.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megaloom.data.sampling.samples import generator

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


class _Fork(NamedTuple):
    """A node of a binary tree whose leaves are the sources."""

    share: float
    """The lighter branch's. It is at most a half, so no rounding can give that two samples at once."""
    lighter: "_Fork | int"
    heavier: "_Fork | int"


_Path = list[tuple[float, bool]]
"""From the root to a source: each fork's share, and whether the way goes down its lighter branch."""


class LanedBlend:
    """A blend whose positions are dealt to lanes in turn, and which can also count a source in each lane.

    A lane's samples go down a Huffman tree of the weights. Of the first n that reach a fork, floor(n * share + offset)
    take the lighter branch. The lanes' offsets are spread evenly over [0, 1), so their roundings cancel (systematic
    sampling), and in another order at each depth, so forks are independent. One lane is the plain blend.
    """

    def __init__(self, weights: Sequence[float], lanes: int) -> None:
        self._plain, self._lanes = Blend(weights), lanes
        self.weights = self._plain.weights
        self._root = _huffman_tree(self.weights.tolist())
        self._paths: dict[int, _Path] = {}
        pending: list[tuple[_Fork | int, _Path]] = [(self._root, [])]
        while pending:
            node, path = pending.pop()
            if isinstance(node, int):
                self._paths[node] = path
            else:
                pending.append((node.lighter, [*path, (node.share, True)]))
                pending.append((node.heavier, [*path, (node.share, False)]))
        depths = range(max(map(len, self._paths.values())))
        self._offsets = [(generator("lanes", depth).permutation(lanes) + 0.5) / lanes for depth in depths]

    def __getitem__(self, position: int) -> tuple[int, int, int, int]:
        """A sample's source and lane, and how many that source gave before it in all and in that lane."""
        if self._lanes == 1:
            source, item = self._plain[position]
            return source, 0, item, item
        (count, lane), node, offsets = divmod(position, self._lanes), self._root, iter(self._offsets)
        while isinstance(node, _Fork):
            offset = float(next(offsets)[lane])
            before, after = (int(n * node.share + offset) for n in (count, count + 1))
            node, count = (node.lighter, before) if after > before else (node.heavier, count - before)
        return node, lane, int(self.taken_by_lane(position, node).sum()), count

    def taken_before(self, position: int) -> np.ndarray:
        if self._lanes == 1:
            return self._plain.taken_before(position)
        return np.array([self.taken_by_lane(position, source).sum() for source in range(len(self.weights))])

    def taken_by_lane(self, position: int, source: int) -> np.ndarray:
        if self._lanes == 1:
            return self._plain.taken_before(position)[source : source + 1]
        rows, lane = divmod(position, self._lanes)
        counts = rows + (np.arange(self._lanes) < lane).astype(np.int64)
        for (share, is_lighter), offsets in zip(self._paths[source], self._offsets, strict=False):
            lighter = (counts * share + offsets).astype(np.int64)
            counts = lighter if is_lighter else counts - lighter
        return counts


def _huffman_tree(weights: list[float]) -> _Fork | int:
    heap: list[tuple[float, int, _Fork | int]] = [(weight, i, i) for i, weight in enumerate(weights)]
    heapq.heapify(heap)
    while len(heap) > 1:
        (light, number, lighter), (heavy, _, heavier) = heapq.heappop(heap), heapq.heappop(heap)
        heapq.heappush(heap, (light + heavy, number, _Fork(light / (light + heavy), lighter, heavier)))
    return heap[0][2]
