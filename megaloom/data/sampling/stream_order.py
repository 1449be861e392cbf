"""`data.order: stream`: an endless blend of sources, each with a counter of its own."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from megaloom.data.notices import say
from megaloom.data.sampling.order import CorpusSamples, Progress, Source
from megaloom.data.sampling.samples import Passage, SampleFormat
from megaloom.data.sampling.schedule import Counters, Phase, Schedule, source_keys
from megaloom.data.sampling.token_stream import TokenStream
from megaloom.data.texts.source import TextPart
from megaloom.data.texts.stream import TextStream, quota_for


class Member(NamedTuple):
    name: str
    label: str
    part: Source | TextPart


class StreamSamples(CorpusSamples):
    """It has no length, and nothing in it depends on how long the run is."""

    order = "stream"

    def __init__(
        self,
        members: Sequence[Member],
        phases: Sequence[Phase],
        seed: int,
        sample_format: SampleFormat,
        batch_size: int,
    ) -> None:
        self.seed, self.sample_format, self._members, self._phases = seed, sample_format, members, phases
        parts = [member.part for member in members]
        self._keys = source_keys([content.fingerprint for content, _, _ in parts])
        self._texts = {key for key, part in zip(self._keys, parts, strict=True) if isinstance(part, TextPart)}
        self._arrange(*((batch_size, quota_for(sample_format.stride)) if self._texts else (1, 0)))

    def draw(self, number: int) -> Passage:
        source, lane, consumed = self._schedule[number]
        stream, stride, width = self._streams[source], self.sample_format.stride, self.sample_format.width
        if isinstance(stream, TextStream):
            return stream.sample_after(lane, consumed, width)
        return stream.sample_after(consumed, stride, width)

    def source_of(self, number: int) -> str:
        return self._members[self._schedule[number].source].label

    def progress_after(self, samples: int) -> list[Progress]:
        read = zip(self._members, self._schedule.totals_after(samples), self._streams, strict=True)
        return [Progress(member.name, tokens, stream.epoch_tokens) for member, tokens, stream in read]

    def state_after(self, samples: int) -> dict[str, Any]:
        totals, by_lane = self._schedule.counters_after(samples)
        state = {"tokens": totals} | self._schedule.state_after(samples)
        if self._quota:
            tokens = {key: counts.tolist() for key, counts in by_lane.items()}
            state["lanes"] = {"count": self.lanes, "quota": self._quota, "tokens": tokens}
        return state

    def resumed(self, state: dict[str, Any]) -> Self:
        resumed, by_lane = copy.copy(self), {}
        # The counters only mean something under the sizes that the run began with.
        if lanes := state.get("lanes"):
            resumed._arrange(lanes["count"], lanes["quota"])
            by_lane = {key: np.array(counts) for key, counts in lanes["tokens"].items()}
            if self._texts and 2 * self.sample_format.stride > lanes["quota"]:
                say(
                    f"warning: this run cuts raw text every {lanes['quota']:,} tokens or so, which suits its first "
                    "data.seq_length. For longer contexts, start a new run with model.init_from."
                )
        resumed._schedule = resumed._schedule.resumed(state, Counters(state["tokens"], by_lane))
        return resumed

    def _arrange(self, lanes: int, quota: int) -> None:
        self.lanes, self._quota = lanes, quota
        self._streams = [
            TextStream(part, f"{self.seed} {key}", lanes, quota)
            if isinstance(part, TextPart)
            else TokenStream(part, f"{self.seed} {key}")
            for (_, _, part), key in zip(self._members, self._keys, strict=True)
        ]
        sizes, stride = [stream.epoch_tokens for stream in self._streams], self.sample_format.stride
        self._schedule = Schedule(self._keys, sizes, self._phases, stride, lanes, self._texts)
