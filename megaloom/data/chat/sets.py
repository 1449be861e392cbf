"""From the `data` section to the data sets of supervised fine-tuning (SFT)."""

import hashlib
import os
import time
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain, islice, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megaloom.core.errors import UserError
from megaloom.data.chat.cache import Contents, cached, key_of
from megaloom.data.chat.images import Processor, StoredImages
from megaloom.data.chat.messages import Remarks
from megaloom.data.chat.omissions import Transcript
from megaloom.data.chat.packing import PackedConversations
from megaloom.data.chat.records import find_files, read_conversations
from megaloom.data.chat.transcripts import ChatFormat, Encoded
from megaloom.data.config import DataConfig, split_shares
from megaloom.data.ingest.files import BadInput
from megaloom.data.ingest.formats import listed
from megaloom.data.notices import say
from megaloom.data.overlaps import TrainedFiles
from megaloom.data.sampling.names import entry_names
from megaloom.data.text_encoding import printable
from megaloom.data.tokenizers.load import load_tokenizer

_PURPOSES = ("training", "validation", "testing")
_ARRAYS = ("ids", "is_answer", "bounds")
_IMAGE_ARRAYS = ("image_content", "image_bounds", "first_images")
_BATCH_CHARACTERS = 2**20
_PROGRESS_SECONDS = 30
_NAMES_KEPT = 20


@dataclass
class _Account:
    """What became of the conversations for one purpose."""

    kept: int = 0
    divided: int = 0
    answer_tokens: int = 0
    too_long: int = 0
    longest: int = 0
    longest_place: str = ""
    remarks: dict[str, tuple[int, str, list[str]]] = field(default_factory=dict)
    """How often each was made, where first, and about what."""


class _Part:
    """Gathers the conversations for one purpose."""

    def __init__(self, vocab_size: int, seq_length: int) -> None:
        self.ids, self.bounds = array("H" if vocab_size <= 2**16 else "I"), array("q", [0])
        self.is_answer, self.account, self._seq_length = bytearray(), _Account(), seq_length
        self.image_content, self.image_bounds, self.first_images = (
            bytearray(),
            array("q", [0]),
            array("q", [0]),
        )
        self._image_digests = bytearray()

    def add(self, encoded: list[Encoded], place: str, remarks: Remarks) -> None:
        account, length = self.account, max(len(sequence.ids) for sequence in encoded)
        for remark, names in remarks.items():
            count, first, earlier = account.remarks.get(remark, (0, place, []))
            account.remarks[remark] = count + 1, first, sorted({*earlier, *names})[:_NAMES_KEPT]
        if length > account.longest:
            account.longest, account.longest_place = length, place
        if length > self._seq_length:
            account.too_long += 1  # Cutting it would teach answers that never end, or answers to no question.
            return
        account.kept += 1
        account.divided += len(encoded) > 1
        for sequence in encoded:
            self.ids.extend(sequence.ids)
            self.is_answer += sequence.is_answer
            self.bounds.append(len(self.ids))
            for image in sequence.images:
                self.image_content += image.stored()
                self.image_bounds.append(len(self.image_content))
                # By the record's own spelling, so that moving the folder changes nothing.
                self._image_digests += hashlib.blake2b(os.fsencode(image.source), digest_size=8).digest()
            self.first_images.append(len(self.image_bounds) - 1)
            account.answer_tokens += sequence.is_answer.count(1, 1)  # Nothing predicts the first.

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

    With weights, each entry of `data.conversations` is a source that is split and packed by itself.
    """
    chat, entries = _open_format(config, vocab_size, processor), config.conversations
    is_blend = len(entries) > 1 and bool(config.weights or config.phases)
    names = entry_names(entries) if is_blend or len(entries) == 1 else ["conversations"]
    _check_overlaps(config, is_blend)
    sets = ConversationSets(names, [], {}, {})
    for name, own in zip(names, [[entry] for entry in entries] if is_blend else [entries], strict=True):
        # Held-out files belong to no source, and are read with the first.
        once: dict[str, list[str]] = {"valid_paths": [], "test_paths": []} if sets.train else {}
        part = config.model_copy(update={"conversations": own, **once})
        train, *held_out = _packed(part, chat, f" of {printable(name)}" if is_blend else "")
        sets.train.append(train)
        for named, samples, files in zip(
            sets[2:], held_out, (part.valid_paths, part.test_paths), strict=True
        ):
            if len(samples):
                named[name if is_blend and not files else ""] = samples
    if not chat.fits:
        say(
            "note: nothing checks that the chat template writes the records whole, since the run began so or sets "
            "data.fit_to_template=false. Set it to true to check and mend them, which may begin a new epoch."
        )
    _warn_of_endless_answers(chat, config)
    return sets


def _check_overlaps(config: DataConfig, is_blend: bool) -> None:
    # Entries that are packed together have each file once, and so one split.
    trained = TrainedFiles("conversations", config.split if is_blend else "100")
    for entry in config.conversations:
        trained.add(entry, find_files([entry])[0])
    for key in ("valid_paths", "test_paths"):
        # No refusal, since a run that began so must go on with the same samples.
        if overlap := trained.first_of(find_files(getattr(config, key))[0]):
            say(
                f"warning: {overlap}, so the run trains on it and the loss on data.{key} is too low. Narrow that, "
                "or move the file. At a resume, either begins a new epoch."
            )


def _packed(config: DataConfig, chat: ChatFormat, whose: str) -> list[PackedConversations]:
    """One source's samples for training, validation and test."""
    files = {key: _files(config, key) for key in ("conversations", "valid_paths", "test_paths")}
    if config.cache_dir is None:
        arrays, notes = _tokenise(files, chat, config)
    else:
        shares = split_shares(config.split)
        settings = (
            config.seq_length,
            shares,
            files,
            chat.fits,
            chat.tokenizer._saved_files(),
            _decided_by_images(chat.processor, files),
        )
        arrays, notes = cached(
            Path(config.cache_dir).expanduser(),
            lambda: key_of(chain(*files.values()), settings),
            lambda: _tokenise(files, chat, config),
        )
    sets = []
    for purpose, own_files, (account, name) in zip(
        _PURPOSES, (None, *[*files.values()][1:]), notes, strict=True
    ):
        ids, is_answer, bounds = (arrays[f"{purpose}_{kind}"] for kind in _ARRAYS)
        stored = (arrays[f"{purpose}_{kind}"] for kind in _IMAGE_ARRAYS)
        images = None if chat.processor is None else StoredImages(chat.processor, *stored)
        name += "" if config.pack else "-apart"
        sets.append(PackedConversations(ids, is_answer, bounds, config.seq_length, name, images, config.pack))
        _report(purpose, "" if own_files else whose, _Account(**account), sets[-1], config.seq_length)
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


def _tokenise(files: dict[str, list[Path]], chat: ChatFormat, config: DataConfig) -> Contents:
    parts = [_Part(chat.tokenizer.vocab_size, config.seq_length) for _ in _PURPOSES]
    advice = "" if config.cache_dir else " With data.cache_dir, this is done only once."
    purposes_by_key = (_purposes(split_shares(config.split)), repeat(1), repeat(2))
    for (key, paths), purposes in zip(files.items(), purposes_by_key, strict=True):
        count, last_said = 0, time.monotonic()
        for (encoded, place, remarks), purpose in zip(_encode(paths, chat), purposes, strict=False):
            parts[purpose].add(encoded, place, remarks)
            count += 1
            if time.monotonic() - last_said > _PROGRESS_SECONDS:
                last_said = time.monotonic()
                # Whichever rank fills a cache is the only one at work.
                say(f"Tokenised {count:,} conversations so far.{advice}", any_rank=not advice)
        if paths and not count:
            raise UserError(f"data.{key}={printable(getattr(config, key))} holds no conversation.")
    arrays = {
        f"{purpose}_{name}": np.asarray(getattr(part, name))
        for purpose, part in zip(_PURPOSES, parts, strict=True)
        for name in (*_ARRAYS, *_IMAGE_ARRAYS)
    }
    return arrays, [(asdict(part.account), part.fingerprint()) for part in parts]


def _report(
    purpose: str, whose: str, account: _Account, packed: PackedConversations, seq_length: int
) -> None:
    tokens, samples, which = packed.tokens, len(packed), f"conversations{whose} for {purpose}"
    excess = (
        f"{account.too_long:,} of {account.too_long + account.kept:,} {which} are longer than "
        f"data.seq_length={seq_length}"
    )
    longest = f"The longest has {account.longest:,} tokens ({account.longest_place})."
    if account.kept:
        say(
            f"{account.kept:,} {which} fill {tokens / samples / seq_length:.0%} of {samples:,} "
            f"samples. {account.answer_tokens:,} of their {tokens:,} tokens are in the loss."
        )
    elif purpose == "training":
        raise UserError(f"{excess}. Raise it. {longest}")
    if account.too_long:
        say(f"warning: {excess}, and are left out. {longest}")
    for remark, (count, first, names) in account.remarks.items():
        about = f": {listed(names)}" if names else ""
        say(f"warning: in {count:,} of the {which}, {remark}{about} (first in {first}).")
    if account.divided:
        say(
            f"note: the chat template rewrites earlier turns, so {account.divided:,} became several sequences."
        )


def _open_format(config: DataConfig, vocab_size: int, processor: Processor | None) -> ChatFormat:
    if config.tokenizer is None:
        raise UserError("data.conversations needs a tokenizer. Set data.tokenizer.")
    template = config.chat_template or (processor.chat_template if processor else None)
    tokenizer = load_tokenizer(config.tokenizer, chat_template=template)
    if tokenizer.vocab_size > vocab_size:
        raise UserError(
            f"model.vocab_size={vocab_size} is below the {tokenizer.vocab_size} tokens of "
            f"data.tokenizer={config.tokenizer}. Use a tokenizer that fits the model."
        )
    return ChatFormat(tokenizer, fit=config.fit_to_template is not False, processor=processor)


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


def _encode(paths: list[Path], chat: ChatFormat) -> Iterator[tuple[list[Encoded], str, Remarks]]:
    for batch in _batches(paths, chat):
        encoded = iter(chat.encode([transcript for transcripts, *_ in batch for transcript in transcripts]))
        for transcripts, place, remarks in batch:
            yield list(islice(encoded, len(transcripts))), place, remarks


def _batches(paths: list[Path], chat: ChatFormat) -> Iterator[list[tuple[list[Transcript], str, Remarks]]]:
    batch, size = [], 0
    for conversation, place in read_conversations(paths, mend=chat.fits):
        try:
            transcripts, remarks = chat.transcripts(conversation)
        except BadInput as problem:
            raise UserError(f"{place}: {problem.cause}") from None
        batch.append((transcripts, place, remarks))
        size += sum(len(transcript.text) for transcript in transcripts)
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _warn_of_endless_answers(chat: ChatFormat, config: DataConfig) -> None:
    token, stop = chat.end_of_turn, chat.tokenizer.eod if config.eod_token is None else config.eod_token
    if token is None:
        say(
            "warning: the chat template ends an answer with no special token, so generation won't stop there."
        )
    elif token != stop:
        say(
            f"warning: answers end with {printable(chat.tokenizer.decode([token]))}, which is not the end token. "
            f"Set data.eod_token={token}, so that generation from the run and its export stops there."
        )
