"""From a data set to one rank's micro-batches.

A run reads one sequence of samples, whatever its layout. Consecutive microbatches of that sequence are dealt
to the data-parallel ranks in turn.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from itertools import count, islice
from typing import Any, Self

from megaloom.core.errors import UserError
from megaloom.data.draws import Scope, seeded_sample, unseeded
from megaloom.data.iterables import is_iterable
from megaloom.data.notices import say
from megaloom.data.prefetcher import Prefetcher
from megaloom.data.reading import Reader, collate, read_samples
from megaloom.data.sampling.order import OrderedSamples, Progress
from megaloom.data.workers import Workers

_Batches = Iterator[tuple[Any, dict[str, Any]]]
"""Each with what an iterable set adds to the loader's state after it."""


class TrainLoader:
    """An endless iterator of this rank's microbatches, read ahead on a thread or by workers."""

    def __init__(
        self,
        dataset: Any,
        *,
        dp_rank: int,
        dp_size: int,
        micro_batch_size: int,
        global_batch_size: int,
        pin_memory: bool = False,
        state: dict[str, Any] | None = None,
        seed: int = 0,
        workers: int = 0,
        lanes: int = 1,
    ) -> None:
        """`state` comes from `state_dict`. `seed` shuffles a user's map-style data set.

        A step may take any number of microbatches. `global_batch_size` decides how many are read ahead.
        `lanes` is as in `OrderedSamples`, for a user's set that may wrap one.
        """
        self._round_size = dp_size * micro_batch_size
        if global_batch_size % self._round_size:
            raise ValueError(
                f"A batch of {global_batch_size} is no multiple of {dp_size} × {micro_batch_size}."
            )
        self._order = dataset.order if isinstance(dataset, OrderedSamples) else "custom"
        # Megatron reads any data set as items 0, 1, 2, ..., and stores only how far it came.
        if state and state.get("by_megatron") and self._order == "custom":
            if isinstance(dataset, Sized) or is_iterable(dataset):
                raise UserError(
                    "To go on where Megatron stopped, the training set must be read as items 0, 1, 2, ... "
                    "Give it __getitem__, and neither __len__ nor __iter__."
                )
        elif state and state["order"] != self._order:
            raise UserError(
                f"The run read its data in {state['order']} order and cannot go on in {self._order} order. "
                "Restore data.order and the provider's data sets, or start a new run."
            )
        self._dataset = dataset.resumed(state) if state and isinstance(dataset, OrderedSamples) else dataset
        self.consumed: int = state["samples"] if state else 0
        """Samples, over all ranks and jobs."""

        self.waited = 0.0
        """Seconds for which this rank has waited for microbatches."""
        self._start, self._seed, self._size = state, seed, micro_batch_size
        self._first, self._offset = self.consumed, dp_rank * micro_batch_size
        self._own_state = {key: value for key, value in (state or {}).items() if key == "iterable"}
        self._states_ahead: deque[dict[str, Any]] = deque()

        # A step fetches all its microbatches at once, so a whole step's worth must be waiting.
        depth, may_draw = 2 * global_batch_size // self._round_size, self._order == "custom"
        lanes = self._dataset.lanes if isinstance(self._dataset, OrderedSamples) else lanes
        if lanes > 1 and lanes % self._round_size:
            say(
                f"warning: raw text keeps the {lanes} lanes of the run's first global batch size, which {dp_size} "
                f"ranks with microbatches of {micro_batch_size} can't share out. Several ranks tokenise each."
            )
        self._workers: Workers | None = None
        batches: Callable[[Scope], _Batches] = partial(self._make, count())
        if workers:
            batches, may_draw = self._start_workers(workers, lanes, depth)
        self._batches = Prefetcher(lambda scope: self._noting(batches(scope)), depth, pin_memory, may_draw)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        began = time.perf_counter()
        batch = self._batches.take()
        self.waited += time.perf_counter() - began
        self.consumed, self._own_state = self.consumed + self._round_size, self._states_ahead.popleft()
        return batch

    def skip(self, samples: int) -> None:
        """Pass over a step's samples. They are still read, since an iterable data set knows no other way on."""
        for _ in range(samples // self._round_size):
            next(self)

    def state_dict(self) -> dict[str, Any]:
        """What all ranks together have consumed. It is the same on each, and fits JSON."""
        state = {"order": self._order, "samples": self.consumed}
        if isinstance(self._dataset, OrderedSamples):
            state |= self._dataset.state_after(self.consumed)
        return state | self._own_state

    def progress(self) -> list[Progress]:
        """Of each source, over all ranks and jobs. A user's set has none."""
        return (
            self._dataset.progress_after(self.consumed) if isinstance(self._dataset, OrderedSamples) else []
        )

    def close(self) -> None:
        self._batches.close()
        if self._workers is not None:
            self._workers.close()

    def _number_of(self, sample: int) -> int:
        """The position in the run of one of this rank's samples, which count from the job's first."""
        batch, within = divmod(sample, self._size)
        return self._first + batch * self._round_size + self._offset + within

    def _make(self, batches: Iterable[int], scope: Scope) -> _Batches:
        reader = Reader(self._dataset, self._seed, scope, self._start)
        for batch in batches:
            start = self._number_of(batch * self._size)
            collated = self._collate([*map(reader.sample, range(start, start + self._size))], start, scope)
            yield collated, reader.state_at(start - self._offset + self._round_size)

    def _collate(self, samples: list[Any], start: int, scope: Scope) -> Any:
        with scope(self._seed, "collate", start):
            return collate(self._dataset, samples)

    def _noting(self, batches: _Batches) -> Iterator[Any]:
        for batch, state in batches:
            self._states_ahead.append(state)
            yield batch

    def _start_workers(self, wanted: int, lanes: int, depth: int) -> tuple[Callable[[Scope], _Batches], bool]:
        """Also says whether a user's code is left to run on the loader's thread."""
        is_custom, size = self._order == "custom", self._size
        if is_iterable(self._dataset) and wanted > 1:
            say(f"note: an iterable data set can only be read in order, so one of the {wanted} workers runs.")
            wanted = 1
        # A lane must stay with one worker. Where that would leave some idle, they share each microbatch.
        period = wanted if lanes == 1 else math.lcm(lanes, self._round_size) // self._round_size
        if by_sample := period < wanted:
            period, depth = period * size, depth * size
        if period < wanted:
            say(f"note: a rank has {period} samples in a step, so {period} of its {wanted} workers run.")
            wanted = period
        scope: Scope = seeded_sample if is_custom else unseeded

        def owner(item: int) -> int:
            return item % period % wanted

        def work(worker: int) -> Iterator[Any]:
            items = (item for item in count() if owner(item) == worker)
            if by_sample:
                return read_samples(self._dataset, map(self._number_of, items), self._seed, scope)
            return self._make(items, scope)

        def gather(scope: Scope) -> _Batches:
            items = (workers.take(owner(item)) for item in count())
            if not by_sample:
                return items
            starts = map(self._number_of, count(0, size))
            return ((self._collate([*islice(items, size)], start, scope), {}) for start in starts)

        jobs = [partial(work, worker) for worker in range(wanted)]
        workers = self._workers = Workers(jobs, max(depth // wanted, 2))
        return gather, is_custom and by_sample
