"""What Megatron's two formats have in common."""

from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from megaloom.training.megatron import buckets, views
from megaloom.training.megatron.parameters import Parameter, Parameters, Place
from megaloom.training.megatron.pickles import Archive, ArchivedTensor
from megaloom.training.megatron.views import Stored

MASTER = "param"
MOMENTS = ("exp_avg", "exp_avg_sq")


class Files(ABC):
    """One iteration's folder. Errors other than a UserError are blamed on `index`."""

    index: Path
    """The file that says what the others hold."""
    common: dict[str, Any]
    """The state that is no rank's own: the arguments, the iteration and the schedule."""

    def bind(self, model: Parameters, args: Namespace) -> None:
        """Comes before all else, once `common` has told what the model is."""
        self._model, self._args = model, args
        self._starts = cache(self._find_starts)

    @abstractmethod
    def archives(self) -> list[Archive]:
        """All that hold tensors."""

    @abstractmethod
    def surplus(self) -> list[str]:
        """The weights that the model has no place for. One that is missing is an error."""

    @abstractmethod
    def weight(self, place: Place, parameter: Parameter) -> Stored: ...

    @abstractmethod
    def state_keys(self, place: Place, parameter: Parameter) -> Iterable[str]:
        """Those that the optimizer keeps for each element, with `MASTER` if it has master weights."""

    @abstractmethod
    def state(self, key: str, place: Place, parameter: Parameter) -> Stored: ...

    @abstractmethod
    def optimizer_header(self) -> Any:
        """Whatever holds the optimizer's step and loss scale."""

    @property
    def _has_expert_optimizer(self) -> bool:
        optimizer = self.common["optimizer"]
        return (isinstance(optimizer, list) and len(optimizer) > 1) or 1 in optimizer

    def _is_apart(self, parameter: Parameter) -> bool:
        """Whether the second optimizer has it."""
        return parameter.expert is not None and self._has_expert_optimizer

    def _members(self, place: Place, apart: bool, expert_rank: int) -> list[Parameter]:
        """What one optimizer has of a chunk, in the order of registration."""
        return [each for each in self._model.trained_at(place, expert_rank) if self._is_apart(each) == apart]

    def _buffer_index(self, place: Place, apart: bool) -> int:
        """A chunk without experts has no buffer for them."""
        return sum(any(self._members(Place(place.stage, chunk), apart, 0)) for chunk in range(place.chunk))

    def _gathered(
        self, key: str, place: Place, parameter: Parameter, state_of: Callable[[int], Any]
    ) -> Stored:
        """From the object in which a tensor-parallel rank's buckets lie end to end."""
        model, apart = self._model, self._is_apart(parameter)
        ranks, index = model.ranks_of(parameter), self._buffer_index(place, apart)

        def slice_of(rank: int) -> Stored:
            [vectors] = state_of(rank)[index].values()
            starts = self._starts(place, apart, model.expert_rank(parameter), vectors["numel_unpadded"])
            return views.unflattened(vectors[key], starts[parameter], parameter.local_shape(ranks))

        return parameter.from_slices(ranks, slice_of)

    def _find_starts(self, place: Place, apart: bool, expert_rank: int, length: int) -> dict[Parameter, int]:
        members = self._members(place, apart, expert_rank)
        return buckets.starts_in(length, members, self._model, place, self._args)


def numbers_under(names: tuple[str, ...], holder: Any, depth: int = 6) -> Iterator[float]:
    """Those with one of these keys, wherever the optimizer's class and the release have put them."""
    items = (
        holder.items() if isinstance(holder, dict) else enumerate(holder) if isinstance(holder, list) else ()
    )
    for key, value in items:
        if key in names and isinstance(value, ArchivedTensor):
            yield value.read((slice(0, 1),) * len(value.shape)).item()
        elif key in names and isinstance(value, int | float):
            yield value
        elif depth:
            yield from numbers_under(names, value, depth - 1)
