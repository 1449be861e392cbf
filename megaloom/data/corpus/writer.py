"""Writing and merging .bin/.idx pairs, byte for byte as Megatron writes them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from megaloom.core.errors import UserError
from megaloom.core.files import atomically, sync
from megaloom.core.paths import local_path
from megaloom.data.corpus.reader import DTYPES, HEADER, MAGIC, VERSION, Corpus, pair_paths

_CHUNK = 2**22  # Elements handled at a time, to bound temporary arrays.


def token_dtype(vocab_size: int) -> np.dtype:
    """The dtype for ids below `vocab_size`. The threshold is Megatron's, so that the files are equal."""
    return np.dtype("<u2" if vocab_size < 65_500 else "<i4")


class CorpusWriter:
    """Tokens go straight to disk. Only the index is kept, at 8 bytes a document."""

    def __init__(self, bin_file: BinaryIO, dtype: np.dtype) -> None:
        self._bin_file = bin_file
        self._dtype = dtype
        self._lengths: list[np.ndarray] = []
        self._sequence_counts: list[np.ndarray] = []

    def add_document(self, tokens: ArrayLike) -> None:
        self.add_tokens(tokens)
        self.add_entries([np.size(tokens)], [1])

    def add_tokens(self, tokens: ArrayLike) -> None:
        self._bin_file.write(_narrowed(tokens, self._dtype, "Token id").tobytes())

    def add_entries(self, lengths: ArrayLike, sequence_counts: ArrayLike) -> None:
        """Describe added tokens: the length of each sequence, and how many sequences each document has."""
        self._lengths.append(_narrowed(lengths, np.dtype("<i4"), "A document's length of"))
        self._sequence_counts.append(_narrowed(sequence_counts, np.dtype("<i4"), "A sentence count of"))

    def entries_from(self, call: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """What `add_entries` was given, from that call of it on."""
        return list(zip(self._lengths[call:], self._sequence_counts[call:], strict=True))

    def write_index(self, file: BinaryIO) -> None:
        code = next(code for code, dtype in DTYPES.items() if dtype == self._dtype)
        sequences, documents = sum(map(len, self._lengths)), sum(map(len, self._sequence_counts))
        file.write(HEADER.pack(MAGIC, VERSION, code, sequences, documents + 1))
        for lengths in self._lengths:
            file.write(lengths.tobytes())
        size = _write_starts(file, self._lengths, self._dtype.itemsize)
        assert size == self._bin_file.tell(), "the entries do not describe the tokens"
        file.write(_write_starts(file, self._sequence_counts, 1).to_bytes(8, "little"))


@contextmanager
def write_corpus(prefix: str | Path, dtype: np.dtype) -> Iterator[CorpusWriter]:
    """The pair appears only if the block ends well. Until then an older pair of that name is left alone."""
    # The index goes first and comes last, so a crash cannot pair the old one with new tokens.
    with (
        writing_pair(prefix) as (bin_path, idx_path),
        atomically(idx_path) as idx_draft,
        atomically(bin_path) as bin_draft,
    ):
        with bin_draft.open("xb") as tokens, idx_draft.open("xb") as index:
            yield (writer := CorpusWriter(tokens, dtype))
            writer.write_index(index)
        for draft in (bin_draft, idx_draft):  # A full disk may show only now.
            sync(draft)
        idx_path.unlink(missing_ok=True)


@contextmanager
def writing_pair(prefix: str | Path) -> Iterator[tuple[Path, Path]]:
    """The names of the .bin and the .idx, in a folder that exists."""
    if os.path.basename(prefix) in ("", ".", ".."):
        raise UserError(f"The output {prefix} is a folder. Give a prefix such as {Path(prefix, 'corpus')}.")
    bin_path, idx_path = pair_paths(local_path(prefix, "--output"))
    try:
        bin_path.parent.mkdir(parents=True, exist_ok=True)
        yield bin_path, idx_path
    except OSError as error:
        raise UserError(f"{bin_path} cannot be written: {error.strerror}.") from error


def merge_corpora(inputs: Sequence[str | Path], output: str | Path) -> None:
    """Join corpora in the order given, in a dtype that holds all their ids."""
    corpora = [Corpus(name) for name in inputs]
    if pair_paths(output)[0].resolve() in {corpus.bin_path.resolve() for corpus in corpora}:
        raise UserError(f"The output {output} is also an input. Choose another prefix.")
    with write_corpus(output, np.result_type(*(corpus.dtype for corpus in corpora))) as writer:
        for corpus in corpora:
            # Read in order, not through the map, which is set up for scattered reads.
            with corpus.bin_path.open("rb") as file:
                while chunk := file.read(_CHUNK * corpus.dtype.itemsize):
                    writer.add_tokens(np.frombuffer(chunk, corpus.dtype))
            index = corpus.index()
            corpus.require_sound(index.lengths.sum(dtype=np.int64) == corpus.num_tokens)
            writer.add_entries(index.lengths.copy(), np.diff(index.first_sequences))


def _narrowed(values: ArrayLike, dtype: np.dtype, what: str) -> np.ndarray:
    array, limits = np.asarray(values), np.iinfo(dtype)
    if array.size and array.dtype != dtype:
        for extreme in (int(array.min()), int(array.max())):
            if not limits.min <= extreme <= limits.max:
                raise UserError(f"{what} {extreme:,} does not fit the corpus's {dtype.name}.")
    return array.astype(dtype, copy=False)


def _write_starts(file: BinaryIO, size_arrays: list[np.ndarray], unit: int) -> int:
    """Write where each of a run of items starts, given their sizes, and return where the last one ends."""
    end = 0
    for array in size_arrays:
        for first in range(0, len(array), _CHUNK):
            sizes = array[first : first + _CHUNK].astype(np.int64) * unit
            ends = end + np.cumsum(sizes)
            file.write((ends - sizes).astype("<i8").tobytes())
            end = int(ends[-1])
    return end
