"""Samples and batches out of any kind of data set."""

from collections.abc import Iterable, Iterator, MutableMapping, Sized
from itertools import islice
from typing import Any

import torch
from torch.utils.data import default_collate

from megaloom.core.errors import UserError
from megaloom.data.draws import Scope, seeded_sample
from megaloom.data.iterables import Endless, is_iterable
from megaloom.data.sampling.order import OrderedSamples, Reshuffled


class Reader:
    """Any training set, by ascending positions."""

    def __init__(self, dataset: Any, seed: int, scope: Scope, state: dict[str, Any] | None) -> None:
        if is_iterable(dataset):
            dataset = Endless(dataset, state)
        elif isinstance(dataset, Sized) and not isinstance(dataset, OrderedSamples):
            dataset = Reshuffled(dataset, seed)
        self._dataset, self._seed, self._scope = dataset, seed, scope

    def sample(self, number: int) -> Any:
        dataset = self._dataset
        if isinstance(dataset, Sized) and number >= len(dataset):
            raise UserError(f"The training data ends after {len(dataset):,} samples.")
        # An iterable set may have seeded a stream of its own, which must go on.
        with self._scope() if isinstance(dataset, Endless) else self._scope(self._seed, "sample", number):
            return dataset[number]

    def state_at(self, number: int) -> dict[str, Any]:
        if not isinstance(self._dataset, Endless):
            return {}
        with self._scope():
            return self._dataset.state_at(number)


def read_samples(
    dataset: Any,
    numbers: Iterable[int],
    seed: int,
    scope: Scope = seeded_sample,
    state: dict[str, Any] | None = None,
) -> Iterator[Any]:
    """The samples that training meets at these ascending positions. An iterable set goes on from `state`."""
    yield from map(Reader(dataset, seed, scope, state).sample, numbers)


def evaluation_batches(
    dataset: Any, *, dp_rank: int, dp_size: int, micro_batch_size: int, limit: int | None
) -> Iterator[tuple[Any, bool]]:
    """This rank's microbatches of the first `limit` samples, each with whether it counts.

    Ranks must run the same number of forward passes, so one with nothing left gets a filler and False.
    """
    iterable = is_iterable(dataset)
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
