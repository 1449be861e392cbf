"""Raw documents to a .bin/.idx pair.

This process reads and writes, in order. Workers tokenise batches, only a few of which exist at a time. So
the output does not depend on the number of workers, nor the memory on the size of the input.
"""

import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
from array import array
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megaloom.core.errors import UserError
from megaloom.data.corpus.writer import CorpusWriter, token_dtype, write_corpus
from megaloom.data.ingest import text_cutting
from megaloom.data.ingest.resumable import Resumable
from megaloom.data.tokenizers.tokenizer import Tokenizer

_BATCH_CHARACTERS = 2**18
_SEQUENCES_AT_ONCE = 16


class _Batch(NamedTuple):
    texts: list[str]
    unfinished: bool  # The last text is a piece of a document that goes on in the next batch.


class _Encoded(NamedTuple):
    tokens: np.ndarray
    lengths: np.ndarray  # [sequences]
    owners: np.ndarray  # [sequences], the text that each belongs to
    unfinished: bool


@dataclass(frozen=True)
class _Encoder:
    tokenizer: Tokenizer
    split_sentences: bool

    def __call__(self, batch: _Batch) -> _Encoded:
        sequences, counts = batch.texts, [1] * len(batch.texts)
        if self.split_sentences:
            groups = [text_cutting.split_sentences(text) for text in batch.texts]
            sequences, counts = list(chain.from_iterable(groups)), [len(group) for group in groups]
        tokens, lengths = array("I"), []  # It takes unsigned numbers four times as fast.
        for first in range(0, len(sequences), _SEQUENCES_AT_ONCE):
            for ids in self.tokenizer.encode_batch(sequences[first : first + _SEQUENCES_AT_ONCE]):
                tokens.fromlist(ids)
                lengths.append(len(ids))
        owners = np.repeat(np.arange(len(counts)), counts)
        return _Encoded(np.array(tokens, np.int32), np.array(lengths), owners, batch.unfinished)


def preprocess(
    texts: Iterable[str],
    tokenizer: Tokenizer,
    output: str | Path,
    *,
    eod: int | None,
    begin: Sequence[int] = (),
    split_sentences: bool = False,
    workers: int | None = None,
    resumable: Resumable | None = None,
) -> None:
    """Tokenise texts into a corpus. Each document is between `begin` and `eod`. One with no token is left out.

    With `resumable`, whose documents the texts must be, it goes on where a killed command stopped.
    """
    # Sentences are short enough as they are, and must not be cut anywhere else.
    batches = _batches(texts, None if split_sentences else tokenizer)
    results = _encode_in_order(batches, _Encoder(tokenizer, split_sentences), workers or _usable_cores())
    dtype = token_dtype(tokenizer.vocab_size)
    corpus = write_corpus(output, dtype) if resumable is None else resumable.writing(output, dtype)
    with corpus as writer, closing(results):
        for texts_done in _write(results, writer, begin, eod):
            if resumable is not None:
                resumable.note(texts_done)
        if not any(len(lengths) for lengths, _ in writer.entries_from(0)):
            raise UserError("The tokenizer made no token of the input. Check the text and the tokenizer.")


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _batches(texts: Iterable[str], cutter: Tokenizer | None) -> Iterator[_Batch]:
    pending: list[str] = []
    size = 0
    for text in texts:
        if cutter is not None and len(text) > _BATCH_CHARACTERS:
            pieces = text_cutting.split_keeping_tokens(text, _BATCH_CHARACTERS, cutter)
            text = next(pieces)
            for following in pieces:
                yield _Batch([*pending, text], unfinished=True)
                pending, size, text = [], 0, following
        pending.append(text)
        size += len(text)
        if size >= _BATCH_CHARACTERS:
            yield _Batch(pending, unfinished=False)
            pending, size = [], 0
    if pending:
        yield _Batch(pending, unfinished=False)


def _write(
    results: Iterable[_Encoded], writer: CorpusWriter, begin: Sequence[int], eod: int | None
) -> Iterator[int]:
    """Whenever it stands between two documents, it yields how many texts it has written."""
    texts = 0
    carried = 0  # Tokens already written of a document that is not finished.
    for tokens, lengths, owners, unfinished in results:
        texts += int(owners[-1]) + (not unfinished)
        if begin:
            filled = np.flatnonzero(lengths)
            firsts = filled[np.diff(owners[filled], prepend=0 if carried else -1) > 0]
            starts = (np.cumsum(lengths) - lengths)[firsts]
            tokens = np.insert(tokens, starts.repeat(len(begin)), np.tile(begin, len(starts)))
            lengths[firsts] += len(begin)
        ends = np.cumsum(lengths)
        lengths[0] += carried
        kept = lengths > 0
        carried = int(lengths[-1]) if unfinished else 0
        kept[-1] &= not unfinished
        lengths, ends, owners = lengths[kept], ends[kept], owners[kept]
        last_sequences = np.flatnonzero(np.diff(owners, append=-1))
        if eod is not None:
            tokens = np.insert(tokens, ends[last_sequences], eod)
            lengths[last_sequences] += 1
        writer.add_tokens(tokens)
        writer.add_entries(lengths, np.diff(last_sequences, prepend=-1))
        if not unfinished:
            yield texts


def _encode_in_order(
    batches: Iterator[_Batch], encoder: _Encoder, workers: int
) -> Generator[_Encoded, None, None]:
    first = list(islice(batches, 2))
    if len(first) < 2:  # Done sooner than a worker could start.
        yield from map(encoder, first)
        return
    in_flight: deque[Future[_Encoded]] = deque()
    with _worker_pool(encoder, workers) as pool:
        for batch in chain(first, batches):
            in_flight.append(pool.submit(_encode_in_worker, batch))
            if len(in_flight) > 4 * workers:
                yield in_flight.popleft().result()
        for future in in_flight:
            yield future.result()


@contextmanager
def _worker_pool(encoder: _Encoder, workers: int) -> Iterator[ProcessPoolExecutor]:
    # Through a file, since sending a tokenizer waits for each worker to start before the next one can.
    with tempfile.NamedTemporaryFile(prefix="megaloom-tokenizer-") as file:
        pickle.dump(encoder, file)
        file.flush()
        # Spawned, since a fork would copy the tokenizer's threads in whatever state they are in.
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (file.name,))
        try:
            yield pool
        except BrokenProcessPool as error:
            raise UserError("A worker died, most likely for lack of memory. Use fewer --workers.") from error
        finally:
            pool.shutdown(cancel_futures=True)


_worker_encoder: _Encoder
# Loading a tokenizer leaves the main thread's heap in fragments, where encoding takes a third longer.
_fresh_heap = ThreadPoolExecutor(1)


def _start_worker(encoder_file: str) -> None:
    global _worker_encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The workers already fill the cores.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _worker_encoder = pickle.loads(Path(encoder_file).read_bytes())


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _encode_in_worker(batch: _Batch) -> _Encoded:
    return _fresh_heap.submit(_worker_encoder, batch).result()
