"""How many tokens a source's files hold, judged from their sizes and a few probes.

Every rank makes the same probes, and so finds the same. The result decides the samples, so changing how it is
found breaks the resume of existing runs.
"""

import hashlib
import json
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megaloom.data.ingest.files import format_suffix
from megaloom.data.ingest.formats import ReadOptions
from megaloom.data.ingest.stored import InputFile
from megaloom.data.texts.encoder import Encoder, Fragment
from megaloom.data.texts.records import open_records

_PROBES = 32  # For each kind of file.
_PROBE_CHARACTERS = 2**15
_DEEPEST = 2**19  # Bytes into a block that can only be read from its start.
_THREADS = 8


class Survey(NamedTuple):
    densities: np.ndarray
    """[files], tokens a stored byte."""
    sure_share: float
    """The share of that estimate which three quarters of the probes reach."""
    spread: float
    """The upper tenth of the probes, over the lower."""
    block_tokens: float
    """In a usual block that can only be read from its start."""
    block_bytes: float
    fingerprint: str


class _Probe(NamedTuple):
    texts: list[str]
    span: float
    block: float


def survey(files: Sequence[InputFile], options: ReadOptions, encoder: Encoder) -> Survey:
    sizes = np.array([file.size for file in files], np.int64)
    kinds = np.array([format_suffix(file.name) + Path(file.name).suffix.lower() for file in files])
    digest = hashlib.blake2b(sizes.astype("<i8").tobytes(), digest_size=8)
    densities, shares, blocks = np.zeros(len(files)), [], [(0.0, 0.0)]
    for kind in dict.fromkeys(kinds[sizes > 0].tolist()):
        ends = np.cumsum(sizes * (kinds == kind))
        spots = np.array([int(ends[-1]) * (2 * i + 1) // (2 * _PROBES) for i in range(_PROBES)])
        numbers = ends.searchsorted(spots, side="right")
        places = zip(numbers.tolist(), (spots - ends[numbers] + sizes[numbers]).tolist(), strict=True)
        with ThreadPoolExecutor(_THREADS) as pool:
            probes = list(pool.map(lambda place: _probe(files[place[0]], place[1], options), places))
        found = []
        for probe in probes:
            tokens = _count_tokens(probe.texts, encoder)
            digest.update(json.dumps([probe.texts, tokens]).encode())
            found.append(tokens / probe.span)
        if mean := math.fsum(found) / _PROBES:  # Not `sum`, whose rounding depends on Python's version.
            densities[kinds == kind] = mean
            shares += [density / mean for density in found]
            block = sorted(probe.block for probe in probes)[_PROBES // 2]
            blocks.append((block * mean, block))
    shares = sorted(shares) or [1.0]
    lowest, low, highest = (shares[int(len(shares) * part)] for part in (0.1, 0.25, 0.9))
    spread = highest / max(lowest, 0.01)
    return Survey(densities, min(max(low, 0.5), 1), spread, *max(blocks), digest.hexdigest())


def _probe(file: InputFile, offset: int, options: ReadOptions) -> _Probe:
    records = open_records(file, options)
    first, last = records.block_at(offset)
    start = first + (offset - first) % _DEEPEST
    texts, size, span = [], 0, 0.0
    for record in records.after(start):
        texts.append(records.text_of(record))
        size, span = size + len(texts[-1]), span + record.stop - record.start
        if size >= _PROBE_CHARACTERS or span >= _DEEPEST:
            break
    return _Probe(texts, span or 1, last - first)


def _count_tokens(texts: list[str], encoder: Encoder) -> int:
    """Of a long text, only the middle is tokenised, which is more like the rest than its beginning is."""
    texts, size = [*filter(None, texts)], _PROBE_CHARACTERS // 2
    middles = [Fragment(text[max(len(text) - size, 0) // 2 :][:size]) for text in texts]
    counts = zip(encoder.encode(middles), middles, texts, strict=True)
    return sum(len(ids) * len(text) // len(middle.text) for ids, middle, text in counts)
