"""Reading a tokenised corpus: Megatron's .bin and .idx pair.

The .bin holds bare token ids. The .idx holds a header, each sequence's length in tokens, each sequence's
start in bytes, and the number of each document's first sequence. A document is one sequence, unless it was
split into sentences.
"""

import hashlib
import mmap
import os
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megaloom.core.errors import UserError
from megaloom.core.paths import is_there, place_of
from megaloom.core.stores.path import Place, StorePath
from megaloom.core.stores.patience import concurrently
from megaloom.core.urls import is_url
from megaloom.data.corpus.stored import StoredPair
from megaloom.data.text_encoding import reading_input

MAGIC = b"MMIDIDX\0\0"
VERSION = 1
HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
DTYPES: dict[int, np.dtype] = {
    code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()
}

_PROBES = 8
_PROBE_TOKENS = 1024
_SAMPLE_BYTES = 2**15


class CorpusIndex(NamedTuple):
    lengths: np.ndarray  # [sequences], in tokens
    byte_starts: np.ndarray  # [sequences]
    first_sequences: np.ndarray  # [documents + 1]


class _Stamp(NamedTuple):
    """What the file system says of a file. It changes with the content, but also with a `touch`."""

    size: int
    inode: int
    modified: int

    @classmethod
    def of(cls, file: str | int) -> "_Stamp":
        status = os.stat(file)
        return cls(status.st_size, status.st_ino, status.st_mtime_ns)


def pair_paths(name: str | Path) -> tuple[Path, Path]:
    """The .bin and .idx files that a prefix, or the name of either file, stands for."""
    prefix = os.path.expanduser(name)
    if prefix.endswith((".bin", ".idx")) and not os.path.exists(f"{prefix}.idx"):
        prefix = prefix[:-4]
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


def _existing_pair(name: str | Path) -> tuple[Path, Path]:
    pair = pair_paths(name)
    missing = [path for path in pair if not (is_there(path) and path.is_file())]
    if len(missing) == 1:
        raise UserError(f"{missing[0]} is missing. A corpus needs both its .bin and its .idx file.")
    if not missing:
        return pair
    given = Path(os.path.expanduser(name))
    if os.path.isfile(given):
        raise UserError(f"{name} is not a .bin/.idx corpus. Tokenise it with `megaloom data preprocess`.")
    near = given.glob("*.idx") if os.path.isdir(given) else given.parent.glob("*.idx")
    prefixes = sorted(str(path.with_suffix("")) for path in near)[:5]
    advice = f"Corpora near it: {', '.join(prefixes)}." if prefixes else "Check the path."
    raise UserError(f"There is no corpus {name}: {pair[0]} and its .idx are missing. {advice}")


class Corpus:
    """An open pair. Opening takes the same short time at any size, and refuses a damaged pair.

    It keeps no file open, so each read checks that the files are still those that were opened.
    """

    bin_path: Place
    idx_path: Place
    _stored: StoredPair | None = None

    def __init__(self, name: str | Path) -> None:
        self._opened: dict[Place, tuple[_Stamp, bytes]] = {}
        self._sizes: dict[Place, int] = {}
        if isinstance(place := place_of(name), StorePath):
            stored = self._stored = StoredPair(place)
            self.bin_path, self.idx_path = stored.bin_path, stored.idx_path
            self._sizes.update(stored.sizes.items())
        else:
            self.bin_path, self.idx_path = _existing_pair(place if is_url(name) else name)
            self._sizes.update((path, len(self._map(path))) for path in (self.bin_path, self.idx_path))
        self.dtype, self.num_sequences, self.num_documents = self._read_header()
        self.num_tokens = self._sizes[self.bin_path] // self.dtype.itemsize
        self._check_index()

    def index(self) -> CorpusIndex:
        """The index arrays, mapped for as long as the caller keeps them."""
        memory, count = self._map(self.idx_path), self.num_sequences
        return CorpusIndex(
            np.frombuffer(memory, "<i4", count, HEADER.size),
            np.frombuffer(memory, "<i8", count, HEADER.size + 4 * count),
            np.frombuffer(memory, "<i8", self.num_documents + 1, HEADER.size + 12 * count),
        )

    def read(self, start: int, stop: int) -> np.ndarray:
        """A read-only view of a range of tokens."""
        if self._stored is not None:
            size = self.dtype.itemsize
            return np.frombuffer(self._stored.read(int(start) * size, int(stop) * size), self.dtype)
        with suppress(OSError):  # A map outlives its file's name, but shows what is written into the file.
            if _Stamp.of(str(self.bin_path)) != self._opened[self.bin_path][0]:
                self._map(self.bin_path)
        return _mapped_tokens(self)[start:stop]

    def read_all(self, pieces: list[range]) -> np.ndarray:
        """Joined. From an object store they are fetched side by side."""
        if self._stored is None:
            return np.concatenate([self.read(piece.start, piece.stop) for piece in pieces])
        return np.concatenate(concurrently(lambda piece: self.read(piece.start, piece.stop), pieces))

    def document(self, number: int) -> np.ndarray:
        return self.read(*self.document_starts(np.array([number, number + 1])))

    def document_starts(self, numbers: np.ndarray) -> np.ndarray:
        """Where these documents begin, in tokens. The number after the last document gives the end."""
        if not self.num_sequences:
            return np.zeros_like(numbers)
        _, byte_starts, first_sequences = self.index()
        sequences = numbers if self._sequences_are_documents else first_sequences[numbers]
        self.require_sound(sequences.min() >= 0 and sequences.max() <= self.num_sequences)
        # Not `take`, which would first copy the whole array because the file leaves it unaligned.
        starts = byte_starts[np.minimum(sequences, self.num_sequences - 1)] // self.dtype.itemsize
        starts[sequences == self.num_sequences] = self.num_tokens
        self.require_sound(starts.min() >= 0 and starts.max() <= self.num_tokens)
        return starts

    def document_within(self, piece: range, position: int) -> tuple[range, np.ndarray]:
        """The part of `piece` that is in one token's document, and where sequences begin or end in that part."""
        _, byte_starts, first_sequences = self.index()
        size = self.dtype.itemsize
        # Not `searchsorted`, which would first copy the whole array because the file leaves it unaligned.
        document = bisect_right(first_sequences, bisect_right(byte_starts, position * size) - 1) - 1
        first, after = first_sequences[document : document + 2]
        self.require_sound(0 <= first < after <= self.num_sequences)
        start = int(byte_starts[first]) // size
        stop = int(byte_starts[after]) // size if after < self.num_sequences else self.num_tokens
        self.require_sound(start <= position < stop)
        part = range(max(start, piece.start), min(stop, piece.stop))
        starts = byte_starts[first:after]
        left, right = bisect_left(starts, part.start * size), bisect_right(starts, part.stop * size)
        inside = starts[left:right] // size
        return part, np.append(inside, stop) if stop == part.stop else inside

    @cached_property
    def _sequences_are_documents(self) -> bool:
        """The usual case, in which half of the index need never be read from disk."""
        picked = _spread(self.num_documents, _PROBES)
        same_count = self.num_documents == self.num_sequences
        return same_count and self.index().first_sequences[picked].tolist() == picked

    @cached_property
    def probe(self) -> np.ndarray:
        """A few stretches of tokens from all over the file, the first and last included."""
        if self.num_tokens <= _PROBES * _PROBE_TOKENS:
            return self.read(0, self.num_tokens).copy()
        starts = _spread(self.num_tokens - _PROBE_TOKENS, _PROBES)
        return self.read_all([range(start, start + _PROBE_TOKENS) for start in starts])

    @cached_property
    def fingerprint(self) -> str:
        """A short name made from the contents, which stays the same when the files are moved."""
        digest = hashlib.blake2b(f"{self.num_documents} {self.num_tokens}".encode(), digest_size=8)
        digest.update(self.probe.astype("<i8").tobytes())
        return digest.hexdigest()

    def require_sound(self, condition: bool | np.bool_) -> None:
        """Opening checks only a sample of the index, so whoever reads more of it checks that part."""
        if not condition:
            raise UserError(f"{self.idx_path} is damaged: its offsets disagree. Copy or preprocess it again.")

    def _read_header(self) -> tuple[np.dtype, int, int]:
        path, size = self.idx_path, self._sizes[self.idx_path]
        header = bytes(self._map(path)[: HEADER.size])
        if not MAGIC.startswith(header[: len(MAGIC)]):
            raise UserError(f"{path} is not a Megatron index. Make one with `megaloom data preprocess`.")
        if size < HEADER.size:
            raise UserError(f"{path} is cut off after {size} bytes. Copy or preprocess it again.")
        _, version, code, sequences, boundaries = HEADER.unpack(header)
        if version != VERSION:
            raise UserError(f"{path} has format version {version}. Only version {VERSION} can be read.")
        if code not in DTYPES:
            raise UserError(f"{path} has dtype code {code}, which is no integer type, so it holds no tokens.")
        expected = HEADER.size + 12 * sequences + 8 * boundaries
        # A multimodal index has one more byte a sequence, which no flag announces.
        if size not in (expected, expected + sequences) or not boundaries:
            raise UserError(
                f"{path} is cut off or damaged: it has {size:,} bytes and its header calls for {expected:,}. "
                "Copy or preprocess it again."
            )
        return DTYPES[code], sequences, boundaries - 1

    def _check_index(self) -> None:
        lengths, byte_starts, first_sequences = self.index()
        self.require_sound(first_sequences[0] == 0 and first_sequences[-1] == self.num_sequences)
        described = 0
        if self.num_sequences:
            picked = np.array(_spread(self.num_sequences - 1, _PROBES))
            ends = byte_starts[picked] + lengths[picked].astype(np.int64) * self.dtype.itemsize
            followed = picked < self.num_sequences - 1
            follow_on = (ends == byte_starts[picked + followed])[followed].all()
            self.require_sound(byte_starts[0] == 0 and follow_on)
            described = int(ends[-1])
        if described != self._sizes[self.bin_path]:
            raise UserError(
                f"{self.bin_path} has {self._sizes[self.bin_path]:,} bytes but {self.idx_path.name} "
                f"describes {described:,}. It is cut off, or the two are not a pair. "
                "Copy or preprocess them again."
            )

    def _map(self, place: Place) -> mmap.mmap | bytes:
        path = place if self._stored is None else self._stored.local_index()
        assert isinstance(path, Path)
        with reading_input(path), path.open("rb") as file:
            size = self._sizes[place] if self._stored else self._check_same(path, file.fileno())
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b""

    def _check_same(self, path: Path, descriptor: int) -> int:
        """Refuse another file than was first seen under this name, and return the size."""
        now, (before, known) = _Stamp.of(descriptor), self._opened.get(path, (None, b""))
        if now == before:
            return now.size
        starts = sorted(set(_spread(max(now.size - _SAMPLE_BYTES, 0), _PROBES)))
        sample = hashlib.sha256(b"".join(os.pread(descriptor, _SAMPLE_BYTES, at) for at in starts)).digest()
        if before is not None:
            # People touch files to keep them from a purge, and some mounts renumber their inodes.
            is_new_file = now.inode != before.inode and now.modified != before.modified
            if is_new_file or now.size != before.size or sample != known:
                raise UserError(
                    f"{path} was rewritten while it was being read. Put the old pair back, or start again to "
                    "read the new one."
                )
        self._opened[path] = now, sample
        return now.size


# Each map holds a file descriptor, and a blend can have more sources than a process may have descriptors.
@lru_cache(maxsize=256)
def _mapped_tokens(corpus: Corpus) -> np.ndarray:
    memory = corpus._map(corpus.bin_path)
    if isinstance(memory, mmap.mmap):
        memory.madvise(mmap.MADV_RANDOM)  # Documents are shuffled, so reading ahead is wasted.
    return np.frombuffer(memory, corpus.dtype)


def _spread(last: int, count: int) -> list[int]:
    """`count` evenly spaced numbers from 0 to `last`."""
    return [last * step // (count - 1) for step in range(count)]


def source_names(corpora: Iterable[Corpus]) -> list[str]:
    """A name for each corpus in logs: its file name, with as many folders as it takes to tell them apart."""
    paths = [corpus.bin_path.with_suffix("").parts for corpus in corpora]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(set(paths)):
        depth += 1
    return [str(Path(*parts[-depth:])) for parts in paths]
