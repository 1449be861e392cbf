"""A user's iterable data set, epoch after epoch, and from where a checkpoint left it."""

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from megaloom.core.checkpoint import extras
from megaloom.core.errors import UserError
from megaloom.data.notices import say


def is_iterable(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


class Endless:
    """Can be asked for ascending positions only."""

    def __init__(self, dataset: Any, state: dict[str, Any] | None) -> None:
        """`state` is the loader's. Unless it has the set's own, all earlier samples are read again."""
        self._dataset, self._is_checked = dataset, False
        self._has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        saved = state.get("iterable") if state and self._has_state else None
        self._epoch: int = saved["epoch"] if saved else 0
        self._position: int = state["samples"] if state and saved else 0
        self._samples = self._repeat(saved)

    def __getitem__(self, number: int) -> Any:
        return next(islice(self._samples, number - self._position, None))

    def state_at(self, number: int) -> dict[str, Any]:
        """What the loader's state needs, for a resume at that sample."""
        if not self._has_state:
            return {}
        if number > self._position:
            self[number - 1]  # The other ranks' samples, so that all ranks have one state.
        # A copy, since reading goes on before it is saved.
        state = {"iterable": {"epoch": self._epoch, "state": copy.deepcopy(self._dataset.state_dict())}}
        if not self._is_checked:
            self._is_checked = True
            try:
                extras.pack(state)
            except UserError as problem:
                say(f"warning: a resume will read the data set again from its start. {problem}")
                self._has_state = False
        return state if self._has_state else {}

    def _repeat(self, saved: dict[str, Any] | None) -> Iterator[Any]:
        while True:
            if hasattr(self._dataset, "set_epoch"):
                self._dataset.set_epoch(self._epoch)
            if saved:
                self._dataset.load_state_dict(copy.deepcopy(saved["state"]))
            before = self._position
            for sample in self._dataset:
                self._position += 1
                yield sample
            if self._position == before and not saved:  # A checkpoint may stand at an epoch's very end.
                raise UserError(
                    f"The training data ran out after {before:,} samples. "
                    "Give a data set that is not empty and can be iterated again, or train for fewer steps."
                )
            self._epoch, saved = self._epoch + 1, None
