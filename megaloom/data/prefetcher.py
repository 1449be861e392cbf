"""Reads batches ahead on a thread, and keeps that thread away from the generators that training has seeded."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from megaloom.core.device.hardware import current_gpu, default_device, use_gpu
from megaloom.core.torch_private import (
    TorchDispatchMode,
    address_of,
    pop_torch_dispatch_stack,
    push_on_torch_dispatch_stack,
)
from megaloom.core.torch_private import pin_memory as pinned
from megaloom.data.draws import Scope, global_states, seeded_sample, unseeded


class Prefetcher:
    """Runs an endless iterator, at most `depth` items ahead.

    The global generators are shared by all threads. So if the iterator `may_draw`, its first item is made while
    training waits for it, and if that touches them, so are all. A later first draw from torch's waits likewise.
    """

    def __init__(
        self, batches: Callable[[Scope], Iterator[Any]], depth: int, pin_memory: bool, may_draw: bool
    ) -> None:
        self._queue: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(depth)
        self._closed = threading.Event()
        self._error: BaseException | None = None
        self._turn, self._asked, self._made, self._draws = threading.Condition(), 0, 0, False
        self._seed_sample: Callable[[], object] | None = None
        device = current_gpu() if pin_memory and default_device().type == "cuda" else None
        items = batches(self._scope if may_draw else unseeded)
        arguments = items, device, may_draw
        self._thread = threading.Thread(target=self._fill, args=arguments, name="loader", daemon=True)
        self._thread.start()

    def take(self) -> Any:
        if self._closed.is_set():
            raise RuntimeError("The loader is closed.")
        if self._error is None:
            with self._turn:
                self._asked += 1
                self._turn.notify()
            batch, self._error = self._queue.get()
        if self._error is not None:
            raise self._error
        return batch

    def close(self) -> None:
        with self._turn:
            self._closed.set()
            self._turn.notify()
        while not self._queue.empty():  # Makes room for a put that is waiting.
            self._queue.get()
        # A user's data set may be stuck in a read, which must not keep the run from ending.
        self._thread.join(timeout=5)

    def _fill(self, batches: Iterator[Any], device: torch.device | None, may_draw: bool) -> None:
        if may_draw:
            # Entering a mode would also set flags that all threads share, and that torch.compile reads.
            push_on_torch_dispatch_stack(_BeforeDraws(self._before_draw))
        try:
            if device is not None:
                use_gpu(device)  # Or pinning would open a context on GPU 0.
            while not self._closed.is_set():
                batch = next(batches)
                self._made += 1
                self._queue.put((batch if device is None else pinned(batch), None))
        except BaseException as error:
            # Queued behind the good batches, so it surfaces only if training gets that far.
            self._queue.put((None, error))
        finally:
            if may_draw:
                pop_torch_dispatch_stack(None)

    @contextmanager
    def _scope(self, *key: object) -> Iterator[None]:
        with ExitStack() as stack:
            self._seed_sample = lambda: stack.enter_context(seeded_sample(*key))
            if self._draws or not self._made:
                self._await_turn()
            before = None if self._made else global_states()
            yield
            self._seed_sample = None
            self._draws |= before is not None and before != global_states()

    def _before_draw(self) -> None:
        self._draws = True
        self._await_turn()

    def _await_turn(self) -> None:
        with self._turn:
            self._turn.wait_for(lambda: self._asked > self._made or self._closed.is_set())
        if self._closed.is_set():
            raise RuntimeError("The loader is closed.")
        if (seed_sample := self._seed_sample) is not None:
            self._seed_sample = None
            seed_sample()


class _BeforeDraws(TorchDispatchMode):
    def __init__(self, call: Callable[[], None]) -> None:
        super().__init__()
        self._call = call

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first operator would import it, which takes seconds.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in operator.tags and not _has_own_generator(args, kwargs):
            self._call()
        return operator(*args, **kwargs)


def _has_own_generator(args: Any, kwargs: dict[str, Any]) -> bool:
    given = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator))
    return any(address_of(generator) != address_of(torch.default_generator) for generator in given)
