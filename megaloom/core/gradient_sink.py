"""Gradient accumulation fusion: a layer adds a weight's gradient straight into its bucket, even when compiled."""

import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_sinks: "WeakValueDictionary[int, GradientSink]" = WeakValueDictionary()
_numbers = itertools.count()


class Backlog:
    """A backward pass's work on the accumulators, in order. A split pass leaves all of it to `finish`."""

    def __init__(self, is_split: bool = False) -> None:
        self._queue: deque[Callable[[], object]] = deque()
        self._is_split = self.is_waiting = is_split

    def add(self, work: Callable[[], object]) -> None:
        """Do `work` now, or after what has been put off."""
        if self.is_waiting:
            self._queue.append(work)
        else:
            work()

    def catch_up(self) -> None:
        if not self._is_split:
            self.finish()

    @torch.no_grad()
    def finish(self) -> None:
        self.is_waiting = False
        while self._queue:
            self._queue.popleft()()


class GradientSink(ABC):
    """Where one parameter's gradient is accumulated."""

    def __init__(self, parameter: Tensor) -> None:
        number = next(_numbers)
        _sinks[number] = self
        # A tensor is an input of a compiled graph, where an integer would be a constant of it.
        # That lets all blocks share one compilation.
        parameter.gradient_handle = torch.tensor(number, device="cpu")  # type: ignore[attr-defined]

    @abstractmethod
    def add(self, accumulate: Callable[[Tensor], object]) -> None:
        """In a backward pass: call `accumulate` on the accumulator, which is shaped like the parameter."""

    def add_product(
        self,
        accumulate: Callable[..., object],
        *operands: Sequence[Tensor],
        reused: Sequence[Tensor],
        later: bool = False,
    ) -> None:
        """Call `accumulate(accumulator, *operands)`: now, or `later`, when the backlog next catches up.

        `reused` is what a compiled graph overwrites once the calling operation returns.
        """
        self.backlog.catch_up()
        self.backlog.is_waiting |= later
        if self.backlog.is_waiting:
            gone = {tensor.untyped_storage() for tensor in reused}
            operands = tuple(
                [x.clone() if x.untyped_storage() in gone or self.is_freed_early(x) else x for x in each]
                for each in operands
            )
        self.add(lambda total: accumulate(total, *operands))

    @property
    @abstractmethod
    def backlog(self) -> Backlog:
        """That of the running pass, through which `add` goes."""

    @abstractmethod
    def is_freed_early(self, tensor: Tensor) -> bool:
        """Whether the tensor's memory is a parameter's that may be gone by the time of a deferred call."""

    @abstractmethod
    def open_in_forward(self) -> Tensor:
        """The accumulator, for a layer that knows its gradient in the forward pass."""

    def open_in_backward(self) -> Tensor:
        """The accumulator, for a layer whose work can't wait in the backlog."""
        self.add(lambda _: None)  # Its owner learns that a gradient arrives.
        return self.open_in_forward()


def handle_of(parameter: Tensor) -> Tensor | None:
    return getattr(parameter, "gradient_handle", None) if parameter.requires_grad else None


def find_sink(handle: Tensor) -> GradientSink:
    return _sinks[int(handle)]


def sink_of(parameter: Tensor) -> GradientSink | None:
    handle = handle_of(parameter)
    return None if handle is None else _sinks.get(int(handle))
