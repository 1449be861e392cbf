"""The order in which packed conversations are trained."""

import copy
from collections.abc import Sequence
from typing import Any, Self

from megaloom.data.chat.packing import PackedConversations
from megaloom.data.sampling.order import OrderedSamples, Progress, Reshuffled
from megaloom.data.sampling.samples import Sample
from megaloom.data.sampling.schedule import Counters, Phase, Schedule, source_keys


class ShuffledConversations(OrderedSamples):
    """Like corpora, sources are known by content: others that a resume finds are read from their start."""

    order = "conversation"

    def __init__(
        self,
        sources: Sequence[PackedConversations],
        names: Sequence[str],
        phases: Sequence[Phase],
        seed: int,
        *,
        is_fitted: bool,
    ) -> None:
        self.sources, self._names, self._is_fitted = sources, names, is_fitted
        self.collate_fn = sources[0].collate_fn
        self._epochs = [Reshuffled(source, seed) for source in sources]
        self._keys = source_keys([source.fingerprint for source in sources])
        self._schedule = Schedule(self._keys, [*map(len, sources)], phases)

    def __getitem__(self, number: int) -> Sample:
        source, _, consumed = self._schedule[number]
        return self._epochs[source][consumed]

    def source_of(self, number: int) -> str | None:
        return self._names[self._schedule[number].source] if len(self.sources) > 1 else None

    def progress_after(self, samples: int) -> list[Progress]:
        read = zip(self._names, self._schedule.totals_after(samples), self.sources, strict=True)
        return [
            Progress(name, count * source.tokens // len(source), source.tokens)
            for name, count, source in read
        ]

    def state_after(self, samples: int) -> dict[str, Any]:
        packings = dict.fromkeys(self._keys, 0) | self._schedule.counters_after(samples).totals
        return {"packings": packings, "fitted": self._is_fitted} | self._schedule.state_after(samples)

    def resumed(self, state: dict[str, Any]) -> Self:
        resumed = copy.copy(self)
        resumed._schedule = self._schedule.resumed(state, Counters(state["packings"], {}))
        return resumed
