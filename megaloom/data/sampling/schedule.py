"""A run's blend over time: its phases, and how far each source has been read at any sample."""

import copy
import hashlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from megaloom.data.sampling.blend import LanedBlend


class Phase(NamedTuple):
    end: int | None
    """The number of the first sample after it. The last phase has none."""
    weights: Sequence[float] | None
    """None stands for the sources' sizes."""


class Draw(NamedTuple):
    source: int
    lane: int
    consumed: int
    """How far the source has been read before this sample: in this lane, if it is counted by lane."""


class Counters(NamedTuple):
    """By a source's key. One that has left the blend keeps its counters, in case it comes back."""

    totals: dict[str, int]
    by_lane: dict[str, np.ndarray]


class _Segment(NamedTuple):
    """Samples that are drawn under one set of weights."""

    start: int
    members: list[int]
    blend: LanedBlend
    name: str
    counters: Counters  # As of its start.


class Schedule:
    def __init__(
        self,
        keys: Sequence[str],
        sizes: Sequence[int],
        phases: Sequence[Phase],
        stride: int = 1,
        lanes: int = 1,
        counted_by_lane: Collection[str] = (),
    ) -> None:
        """Each sample adds `stride` to its source's counter."""
        self._keys, self._sizes, self._phases = keys, sizes, phases
        self._stride, self.lanes, self._by_lane = stride, lanes, counted_by_lane
        self._segments = self._plan(0, Counters({}, {}), {})

    def __getitem__(self, number: int) -> Draw:
        segment = self._segment_at(number)
        member, lane, overall, in_lane = segment.blend[number - segment.start]
        source, (totals, by_lane) = segment.members[member], segment.counters
        if (key := self._keys[source]) in self._by_lane:
            before = int(by_lane[key][lane]) if key in by_lane else 0
            return Draw(source, lane, before + in_lane * self._stride)
        return Draw(source, lane, totals.get(key, 0) + overall * self._stride)

    def totals_after(self, samples: int) -> list[int]:
        totals = self.counters_after(samples).totals
        return [totals.get(key, 0) for key in self._keys]

    def counters_after(self, samples: int) -> Counters:
        return self._moved(self._segment_at(samples), samples, 1)

    def state_after(self, samples: int) -> dict[str, Any]:
        segment = self._segment_at(samples)
        return {"blend": segment.name, "blend_start": segment.start}

    def resumed(self, state: dict[str, Any], counters: Counters) -> Self:
        """`state["ahead"]` is how many more samples the run has read than today's batch sizes would have."""
        resumed, ahead = copy.copy(self), state.get("ahead", 0)
        resumed._phases = [Phase(end and end + ahead, weights) for end, weights in self._phases]
        resumed._segments = resumed._plan(state["samples"], counters, state)
        return resumed

    def _plan(self, start: int, counters: Counters, state: dict[str, Any]) -> list[_Segment]:
        segments: list[_Segment] = []
        for end, weights in self._phases:
            if end is not None and end <= start:
                continue
            segment = self._segment(start, weights or self._sizes, counters)
            # The same blend goes on where it was. Another one starts now, from the sources' counters.
            if not segments and state.get("blend") == segment.name:
                segment = segment._replace(start=state["blend_start"])
                segment = segment._replace(counters=self._moved(segment, start, -1))
            segments.append(segment)
            if end is not None:
                start, counters = end, self._moved(segment, end, 1)
        return segments

    def _segment(self, start: int, weights: Sequence[float], counters: Counters) -> _Segment:
        members = [source for source, weight in enumerate(weights) if weight > 0]
        blend = LanedBlend([weights[source] for source in members], self.lanes)
        recipe = repr(([self._keys[source] for source in members], blend.weights.tolist()))
        name = hashlib.blake2b(recipe.encode(), digest_size=8).hexdigest()
        return _Segment(start, members, blend, name + f"-{self.lanes}" * (self.lanes > 1), counters)

    def _segment_at(self, number: int) -> _Segment:
        if number < (first := self._segments[0].start):
            raise IndexError(f"This stream begins at sample {first}, after {number}.")
        return self._segments[bisect_right(self._segments, number, key=lambda segment: segment.start) - 1]

    def _moved(self, segment: _Segment, samples: int, sign: int) -> Counters:
        """The segment's counters, plus or minus what it draws before sample number `samples`."""
        totals, by_lane = dict(segment.counters.totals), dict(segment.counters.by_lane)
        position, step = samples - segment.start, sign * self._stride
        for member, taken in enumerate(segment.blend.taken_before(position).tolist()):
            key = self._keys[segment.members[member]]
            totals[key] = totals.get(key, 0) + taken * step
            if key in self._by_lane:
                by_lane[key] = by_lane.get(key, 0) + segment.blend.taken_by_lane(position, member) * step
        return Counters(totals, by_lane)


def source_keys(fingerprints: Sequence[str]) -> list[str]:
    """Sources are known by content, so their counters survive a move or a reordering."""
    copies: Counter[str] = Counter()
    keys = []
    for fingerprint in fingerprints:
        keys.append(f"{fingerprint}-{copies[fingerprint]}" if copies[fingerprint] else fingerprint)
        copies[fingerprint] += 1
    return keys


def trained(phases: Sequence[Phase], count: int) -> tuple[list[int], list[Phase]]:
    """Which of `count` sources have a weight in some phase, and the phases over only those."""
    kept = [i for i in range(count) if any(weights is None or weights[i] > 0 for _, weights in phases)]
    return kept, [Phase(end, weights and [weights[i] for i in kept]) for end, weights in phases]
