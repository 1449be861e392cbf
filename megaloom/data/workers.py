"""`data.workers`: processes that each run an endless iterator ahead, through torch's DataLoader."""

import io
import multiprocessing
import os
import pickle
import signal
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from megaloom.core.errors import UserError
from megaloom.core.torch_private import forget_being_a_worker

# A scheduler sends these to all of a job's processes, and the rank needs its data until it has saved.
_FOR_THE_RANK = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class Workers:
    """Each has a DataLoader of its own, since a shared one would choose which worker makes what."""

    def __init__(self, jobs: Sequence[Callable[[], Iterator[Any]]], depth: int) -> None:
        """Forks, so that a data set need not be picklable."""
        stop, stopper = multiprocessing.Pipe(duplex=False)
        self._end_stuck_ones = weakref.finalize(self, lambda _: stopper.send_bytes(b"stop"), stop)
        loaders = (
            DataLoader(
                _Job(job, stop),
                batch_size=None,
                num_workers=1,
                prefetch_factor=depth,
                multiprocessing_context="fork",
                generator=torch.Generator(),  # Or it would draw from the global one.
            )
            for job in jobs
        )
        self._results = [iter(loader) for loader in loaders]

    def take(self, worker: int) -> Any:
        if isinstance(item := pickle.loads(next(self._results[worker])), UserError):
            raise item
        return item

    def close(self) -> None:
        self._results.clear()  # torch ends a worker when its iterator goes.
        self._end_stuck_ones()


class _Job(IterableDataset[bytes]):
    def __init__(self, items: Callable[[], Iterator[Any]], stop: Connection) -> None:
        self._items, self._stop = items, stop

    def __iter__(self) -> Iterator[bytes]:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads did not survive the fork.
        # Or a data set might shard or seed itself otherwise, and torch would stack batches in shared memory.
        forget_being_a_worker()
        for number in _FOR_THE_RANK:
            signal.signal(number, signal.SIG_IGN)
        threading.Thread(target=self._end_with_rank, daemon=True).start()
        # As bytes, since a tensor would take a descriptor, and shared memory that containers are short of.
        items = map(_pickled, self._items())
        fresh_heap = ThreadPoolExecutor(1)  # The main thread's is in fragments, where a tokenizer is slower.
        try:
            while True:
                yield fresh_heap.submit(next, items).result()
        except UserError as error:  # torch would put a traceback into its message.
            yield pickle.dumps(UserError(str(error)))

    def _end_with_rank(self) -> None:
        """At once, since it shares the rank's connections and the lock on the run."""
        rank = multiprocessing.parent_process()
        assert rank is not None
        wait([rank.sentinel, self._stop])
        os._exit(0)


def _tensor_of(array: Any) -> torch.Tensor:
    return torch.from_numpy(array)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor:
            with suppress(TypeError, RuntimeError):  # numpy has no bf16, for one.
                return _tensor_of, (value.numpy().copy(),)  # Many times as fast as torch's own way.
        return NotImplemented


def _pickled(item: Any) -> bytes:
    try:
        _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(item)
        return buffer.getvalue()
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(
            f"A batch can't be sent from a worker ({error}). Make it of tensors and of classes that can be "
            "imported, or set data.workers=0."
        ) from None
