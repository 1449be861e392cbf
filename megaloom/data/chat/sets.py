"""From the `data` section to the data sets of conversations or of preference pairs."""

import hashlib
import os
import time
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import chain, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megaloom.core.errors import UserError
from megaloom.data.chat.accounts import Account
from megaloom.data.chat.cache import Contents, cached, key_of
from megaloom.data.chat.images import Processor, StoredImages
from megaloom.data.chat.mock import mock_pairs
from megaloom.data.chat.packing import PackedConversations
from megaloom.data.chat.pairs import PairReader
from megaloom.data.chat.readers import ConversationReader, Example, Reader
from megaloom.data.chat.records import find_files
from megaloom.data.config import DataConfig, split_shares
from megaloom.data.corpus.mock import MOCK
from megaloom.data.notices import say
from megaloom.data.overlaps import TrainedFiles
from megaloom.data.sampling.names import entry_names
from megaloom.data.text_encoding import printable
from megaloom.data.tokenizers.load import load_tokenizer

_PURPOSES = ("training", "validation", "testing")
_ARRAYS = ("ids", "is_answer", "bounds")
_IMAGE_ARRAYS = ("image_content", "image_bounds", "first_images")
_PROGRESS_SECONDS = 30


class _Part:
    """Gathers the conversations for one purpose."""

    def __init__(self, reader: Reader, seq_length: int) -> None:
        self.ids, self.bounds = array("H" if reader.tokenizer.vocab_size <= 2**16 else "I"), array("q", [0])
        self.is_answer = bytearray()
        self.account, self._seq_length = Account(reader.packing.group), seq_length
        self.image_content, self._image_digests = bytearray(), bytearray()
        self.image_bounds, self.first_images = array("q", [0]), array("q", [0])

    def add(self, example: Example, place: str) -> None:
        if not self.account.admits(example, place, self._seq_length):
            return
        for sequence in example.sequences:
            self.ids.extend(sequence.ids)
            self.is_answer += sequence.is_answer
            self.bounds.append(len(self.ids))
            for image in sequence.images:
                self.image_content += image.stored()
                self.image_bounds.append(len(self.image_content))
                # By the record's own spelling, so that moving the folder changes nothing.
                self._image_digests += hashlib.blake2b(os.fsencode(image.source), digest_size=8).digest()
            self.first_images.append(len(self.image_bounds) - 1)

    def fingerprint(self) -> str:
        """A short name for all that decides the samples."""
        digest = hashlib.blake2b(str(self._seq_length).encode(), digest_size=8)
        for name in _ARRAYS:
            digest.update(getattr(self, name))
        digest.update(self._image_digests)
        return digest.hexdigest()


class ConversationSets(NamedTuple):
    names: list[str]
    train: list[PackedConversations]
    valid: dict[str, PackedConversations]
    test: dict[str, PackedConversations]


def conversation_sets(
    config: DataConfig, vocab_size: int, processor: Processor | None = None
) -> ConversationSets:
    """Every rank gets the same samples, with no communication.

    With weights, each entry of `data.conversations` or `data.preferences` is split and packed by itself.
    """
    if MOCK in config.preferences:
        train, valid, test = mock_pairs(config, vocab_size)
        return ConversationSets([MOCK], [train], {"": valid} if valid else {}, {"": test} if test else {})
    reader = _open_reader(config, vocab_size, processor)
    entries = getattr(config, reader.key)
    is_blend = len(entries) > 1 and bool(config.weights or config.phases)
    names = entry_names(entries) if is_blend or len(entries) == 1 else [reader.key]
    _check_overlaps(config, reader.key, is_blend)
    sets = ConversationSets(names, [], {}, {})
    for name, own in zip(names, [[entry] for entry in entries] if is_blend else [entries], strict=True):
        # Held-out files belong to no source, and are read with the first.
        once: dict[str, list[str]] = {"valid_paths": [], "test_paths": []} if sets.train else {}
        part = config.model_copy(update={reader.key: own, **once})
        train, *held_out = _packed(part, reader, f" of {printable(name)}" if is_blend else "")
        sets.train.append(train)
        for named, samples, files in zip(
            (sets.valid, sets.test), held_out, (part.valid_paths, part.test_paths), strict=True
        ):
            if len(samples):
                named[name if is_blend and not files else ""] = samples
    if not reader.fits:
        say(
            "note: nothing checks that the chat template writes the records whole, since the run began so or sets "
            "data.fit_to_template=false. Set it to true to check and mend them, which may begin a new epoch."
        )
    for warning in reader.warnings():
        say(f"warning: {warning}")
    return sets


def _check_overlaps(config: DataConfig, trained_key: str, is_blend: bool) -> None:
    # Entries that are packed together have each file once, and so one split.
    trained = TrainedFiles(trained_key, config.split if is_blend else "100")
    for entry in getattr(config, trained_key):
        trained.add(entry, find_files([entry])[0])
    for key in ("valid_paths", "test_paths"):
        # No refusal, since a run that began so must go on with the same samples.
        if overlap := trained.first_of(find_files(getattr(config, key))[0]):
            say(
                f"warning: {overlap}, so the run trains on it and the loss on data.{key} is too low. Narrow that, "
                "or move the file. At a resume, either begins a new epoch."
            )


def _packed(config: DataConfig, reader: Reader, whose: str) -> list[PackedConversations]:
    """One source's samples for training, validation and test."""
    files = {key: _files(config, key) for key in (reader.key, "valid_paths", "test_paths")}
    if config.cache_dir is None:
        arrays, notes = _tokenise(files, reader, config)
    else:
        shares = split_shares(config.split)
        settings = (
            config.seq_length,
            shares,
            files,
            reader.fits,
            reader.tokenizer._saved_files(),
            _decided_by_images(reader.processor, files),
            *reader.settings,
        )
        arrays, notes = cached(
            Path(config.cache_dir).expanduser(),
            lambda: key_of(chain(*files.values()), settings),
            lambda: _tokenise(files, reader, config),
        )
    sets = []
    for purpose, own_files, (account, name) in zip(
        _PURPOSES, (None, *[*files.values()][1:]), notes, strict=True
    ):
        ids, is_answer, bounds = (arrays[f"{purpose}_{kind}"] for kind in _ARRAYS)
        stored = (arrays[f"{purpose}_{kind}"] for kind in _IMAGE_ARRAYS)
        images = None if reader.processor is None else StoredImages(reader.processor, *stored)
        name += "" if config.pack else "-apart"
        sets.append(reader.packing(ids, is_answer, bounds, config.seq_length, name, images, config.pack))
        which = f"{reader.noun}s{'' if own_files else whose} for {purpose}"
        if purpose == "training":
            Account(**account).check(which, config.seq_length, reader.may_lose)
        Account(**account).report(which, sets[-1], config.seq_length)
    return sets


def _decided_by_images(processor: Processor | None, files: dict[str, list[Path]]) -> list[object]:
    """Where their paths lead from, and the processor's settings, which show in what it makes of a few sizes."""
    if processor is None:
        return []
    texts = [processor.text_for(size) for size in ((40, 40), (500, 300), (3000, 4000))]
    return [
        processor.takes_images,
        processor.opening(""),
        *texts,
        *(path.absolute() for path in chain(*files.values())),
    ]


def _files(config: DataConfig, key: str) -> list[Path]:
    paths, passed_over = find_files(getattr(config, key))
    if passed_over:
        say(
            f"warning: data.{key} passes over {len(passed_over):,} of its folders' files, such as "
            f"{printable(passed_over[0])}. A folder supplies its JSON, or else its Parquet. Name the others in a glob."
        )
    return paths


def _tokenise(files: dict[str, list[Path]], reader: Reader, config: DataConfig) -> Contents:
    parts = [_Part(reader, config.seq_length) for _ in _PURPOSES]
    advice = "" if config.cache_dir else " With data.cache_dir, this is done only once."
    purposes_by_key = (_purposes(split_shares(config.split)), repeat(1), repeat(2))
    for (key, paths), purposes in zip(files.items(), purposes_by_key, strict=True):
        count, last_said = 0, time.monotonic()
        for (example, place), purpose in zip(reader.examples(paths), purposes, strict=False):
            parts[purpose].add(example, place)
            count += 1
            if time.monotonic() - last_said > _PROGRESS_SECONDS:
                last_said = time.monotonic()
                # Whichever rank fills a cache is the only one at work.
                say(f"Tokenised {count:,} {reader.noun}s so far.{advice}", any_rank=not advice)
        if paths and not count:
            raise UserError(f"data.{key}={printable(getattr(config, key))} holds no {reader.noun}.")
    arrays = {
        f"{purpose}_{name}": np.asarray(getattr(part, name))
        for purpose, part in zip(_PURPOSES, parts, strict=True)
        for name in (*_ARRAYS, *_IMAGE_ARRAYS)
    }
    return arrays, [(asdict(part.account), part.fingerprint()) for part in parts]


def _open_reader(config: DataConfig, vocab_size: int, processor: Processor | None) -> Reader:
    kind = PairReader if config.preferences else ConversationReader
    if config.tokenizer is None:
        raise UserError(f"data.{kind.key} needs a tokenizer. Set data.tokenizer.")
    template = config.chat_template or (processor.chat_template if processor else None)
    tokenizer = load_tokenizer(config.tokenizer, chat_template=template)
    if tokenizer.vocab_size > vocab_size:
        raise UserError(
            f"model.vocab_size={vocab_size} is below the {tokenizer.vocab_size} tokens of "
            f"data.tokenizer={config.tokenizer}. Use a tokenizer that fits the model."
        )
    return kind(tokenizer, config, processor)


def _purposes(shares: Sequence[float]) -> Iterator[int]:
    """0, 1 or 2 for each conversation. The held-out ones are evenly spaced, since files are often sorted."""
    held_out = shares[1] + shares[2]
    counts = [0, 0, 0]
    while True:
        held = counts[1] + counts[2] + 1
        if held > (counts[0] + held) * held_out + 1e-6 or not counts[0]:
            purpose = 0
        else:
            purpose = 1 if counts[2] + 1 > held * shares[2] / held_out + 1e-6 else 2
        counts[purpose] += 1
        yield purpose
