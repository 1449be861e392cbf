"""From a data set to one rank's micro-batches.

A run reads one sequence of samples, whatever its layout. Consecutive microbatches of that sequence are dealt
to the data-parallel ranks in turn.
"""

from collections.abc import Iterable, Iterator, MutableMapping, Sized
from itertools import count, islice
from typing import Any, Self

import torch
from torch.utils.data import IterableDataset, default_collate

from megaloom.core.errors import UserError
from megaloom.data.draws import Scope, seeded_sample
from megaloom.data.prefetcher import Prefetcher
from megaloom.data.sampling.order import OrderedSamples, Reshuffled


class TrainLoader:
    """An endless iterator of this rank's microbatches, read ahead on a thread."""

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
    ) -> None:
        """`state` comes from `state_dict`. `seed` shuffles a user's map-style data set.

        A step may take any number of microbatches. `global_batch_size` decides how many are read ahead.
        """
        self._round_size = dp_size * micro_batch_size
        if global_batch_size % self._round_size:
            raise ValueError(
                f"A batch of {global_batch_size} is no multiple of {dp_size} × {micro_batch_size}."
            )
        self._order = dataset.order if isinstance(dataset, OrderedSamples) else "custom"
        # Megatron reads any data set as items 0, 1, 2, ..., and stores only how far it came.
        if state and state.get("by_megatron") and self._order == "custom":
            if isinstance(dataset, Sized) or _is_iterable(dataset):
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

        first = self.consumed + dp_rank * micro_batch_size
        numbers = (start + i for start in count(first, self._round_size) for i in range(micro_batch_size))

        def batches(scope: Scope) -> Iterator[Any]:
            samples = read_samples(self._dataset, numbers, seed, scope)
            for start in count(first, self._round_size):
                taken = list(islice(samples, micro_batch_size))
                with scope(seed, "collate", start):
                    batch = collate(self._dataset, taken)
                yield batch

        # A step fetches all its microbatches at once, so a whole step's worth must be waiting.
        depth = 2 * global_batch_size // self._round_size
        self._batches = Prefetcher(batches, depth, pin_memory, may_draw=self._order == "custom")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        batch = self._batches.take()
        self.consumed += self._round_size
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
        return state

    def close(self) -> None:
        self._batches.close()


def read_samples(
    dataset: Any, numbers: Iterable[int], seed: int, scope: Scope = seeded_sample
) -> Iterator[Any]:
    """The samples that training meets at these ascending positions."""
    if _is_iterable(dataset):
        samples, position = _repeat(dataset), 0
        for number in numbers:
            with scope():  # It may have seeded a stream of its own, which must go on.
                sample = next(islice(samples, number - position, None))
            yield sample
            position = number + 1
        return
    if isinstance(dataset, Sized) and not isinstance(dataset, OrderedSamples):
        dataset = Reshuffled(dataset, seed)
    for number in numbers:
        if isinstance(dataset, Sized) and number >= len(dataset):
            raise UserError(f"The training data ends after {len(dataset):,} samples.")
        with scope(seed, "sample", number):
            sample = dataset[number]
        yield sample


def evaluation_batches(
    dataset: Any, *, dp_rank: int, dp_size: int, micro_batch_size: int, limit: int | None
) -> Iterator[tuple[Any, bool]]:
    """This rank's microbatches of the first `limit` samples, each with whether it counts.

    Ranks must run the same number of forward passes, so one with nothing left gets a filler and False.
    """
    iterable = _is_iterable(dataset)
    if not iterable and not isinstance(dataset, Sized):
        raise UserError(f"{type(dataset).__name__} has no __len__, which a validation or test set needs.")
    # Of a map-style data set, only the samples of this rank are read.
    entries = islice(dataset if iterable else range(len(dataset)), limit)
    for number, dealt in enumerate(iter(lambda: list(islice(entries, dp_size * micro_batch_size)), [])):
        mine = dealt[dp_rank * micro_batch_size : (dp_rank + 1) * micro_batch_size]
        samples = [entry if iterable else _held_out(dataset, entry) for entry in mine or dealt[:1]]
        with seeded_sample("held out", "collate", number * dp_size + dp_rank):
            batch = collate(dataset, samples)
        yield batch, bool(mine)


def _held_out(dataset: Any, number: int) -> Any:
    with seeded_sample("held out", number):
        return dataset[number]


def collate(dataset: Any, samples: list[Any]) -> Any:
    if (collate_fn := getattr(dataset, "collate_fn", None)) is not None:
        batch = collate_fn(samples)
    else:
        try:
            batch = default_collate(samples)
        except (TypeError, RuntimeError) as error:
            raise UserError(
                f"The samples of {type(dataset).__name__} cannot be stacked into a batch ({error}). "
                "Give the data set a collate_fn(samples) method."
            ) from error
    if isinstance(batch, MutableMapping) and "document_ids" in batch and "cu_seqlens" not in batch:
        batch["cu_seqlens"] = _document_bounds(batch["document_ids"])
    return batch


def _document_bounds(document_ids: torch.Tensor) -> torch.Tensor:
    """Where documents start in the flattened [batch, sequence] tokens, and then the total."""
    begins = torch.ones_like(document_ids, dtype=torch.bool)
    begins[:, 1:] = document_ids[:, 1:] != document_ids[:, :-1]
    return torch.cat([begins.flatten(), begins.new_ones(1)]).nonzero().flatten().int()


def _is_iterable(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def _repeat(dataset: Any) -> Iterator[Any]:
    total = 0
    for epoch in count():
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        before = total
        for sample in dataset:
            total += 1
            yield sample
        if total == before:
            raise UserError(
                f"The training data ran out after {total:,} samples. "
                "Give a data set that is not empty and can be iterated again, or train for fewer steps."
            )
