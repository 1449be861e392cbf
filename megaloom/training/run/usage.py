"""What a run knows of how its model is to be used: the begin token of its documents, and its source's settings."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat

import numpy as np

from megaloom.core.checkpoint.reader import Checkpoint
from megaloom.core.errors import UserError
from megaloom.core.stores.patience import despite_bad_input
from megaloom.data.config import DataConfig
from megaloom.data.corpus.mock import MOCK
from megaloom.data.corpus.reader import Corpus
from megaloom.data.text_encoding import printable
from megaloom.data.tokenizers.framing import Frame
from megaloom.data.tokenizers.load import load_tokenizer
from megaloom.data.tokenizers.tokenizer import Tokenizer
from megaloom.models.huggingface.usage import Usage
from megaloom.models.provider import ModelProvider
from megaloom.training.console import warn
from megaloom.training.saved_models import (
    HuggingFaceModel,
    SavedModel,
    SavedRun,
    TransformersModel,
    open_saved_model,
    open_source,
)

_PROBED_DOCUMENTS = 8


def usage_of(saved: SavedModel) -> Usage:
    if isinstance(saved, SavedRun):
        return _stored(saved.checkpoint, type(saved.provider))
    return saved.usage if isinstance(saved, HuggingFaceModel | TransformersModel) else Usage()


def end_tokens(saved: SavedModel, usage: Usage, tokenizer: Tokenizer | None) -> list[int]:
    """Those of the source, and the one with which a run's documents ended."""
    own = usage.end if usage.end is not None or tokenizer is None else tokenizer.eod
    ends = usage.end_tokens
    if isinstance(saved, SavedRun):
        if (chosen := (saved.checkpoint.config.get("data") or {}).get("eod_token")) is not None:
            own = chosen
        return ends if own is None or own in ends else [own, *ends]
    return ends or ([] if own is None else [own])


def prompt_prefix(usage: Usage, tokenizer: Tokenizer) -> list[int]:
    """What the model expects before a text: Llama its begin token, and GPT-2 nothing."""
    return list(tokenizer.begin) if usage.begin is None else usage.begin


def usage_for_job(
    model: ModelProvider, data: DataConfig, tokenizer: Tokenizer | None, checkpoint: Checkpoint | None
) -> Usage:
    """What the job's checkpoints will record. For the first rank."""
    usage = Usage()
    if checkpoint is not None:
        usage = _stored(checkpoint, type(model))
    elif model.init_from is not None:
        usage = _inherited(open_source(model), tokenizer)
    if tokenizer is None or model.objective()["name"] != "next_token":
        return usage
    trained = [path for path, weight in zip(data.paths, data.weights or repeat(1)) if weight]  # noqa: B905
    trained = data.paths if data.phases else trained
    end = tokenizer.eod if data.eod_token is None else data.eod_token
    of_texts = [Frame(tokenizer.begin, () if end is None else (end,))] * len(data.texts)
    if not (frames := _frames_in(trained, tokenizer) + of_texts * _PROBED_DOCUMENTS):
        return usage
    begins = [list(frame.before) for frame in frames]
    # More data of another kind doesn't undo what the run has learned so far.
    begin = usage.begin if checkpoint is not None and usage.begin in begins else max(begins, key=begins.count)
    assert begin is not None
    if begin != prompt_prefix(usage, tokenizer) and (checkpoint is not None or not begin):
        lost = printable(tokenizer.decode(begin or prompt_prefix(usage, tokenizer)))
        warn(
            f"The model's texts {'did not begin' if begin else 'begin'} with {lost}, but the documents of data.paths "
            f"{'have' if begin else 'lack'} it. An export will follow the documents. Or preprocess them again."
        )
    check_begin([*trained, *data.valid_paths, *data.test_paths], begin, tokenizer)
    ends = {frame.after for frame in frames}
    return replace(usage, begin=begin, end=next(iter(ends.pop()), None) if len(ends) == 1 else None)


def check_begin(paths: Sequence[str], begin: list[int], tokenizer: Tokenizer) -> None:
    for path in paths:
        if other := next((f for f in _frames_in([path], tokenizer) if list(f.before) != begin), None):
            warn(
                f"Documents of {printable(path)} {'lack' if begin else 'begin with'} "
                f"{printable(tokenizer.decode(begin or other.before))}, unlike the model's other texts. Preprocess "
                f"them again {'without' if begin else 'with'} --no-bos."
            )


def _stored(checkpoint: Checkpoint, kind: type[ModelProvider]) -> Usage:
    if isinstance(record := checkpoint.extras.get("usage"), dict):
        return Usage(
            record.get("generation", {}), record.get("config", {}), record.get("begin"), record.get("end")
        )
    # The run is from a release that recorded nothing, so its inputs are asked.
    model, data = (checkpoint.config.get(key) or {} for key in ("model", "data"))
    folder, usage = checkpoint.tokenizer_folder, Usage()
    tokenizer = None if folder is None else load_tokenizer(folder)
    if (source := model.get("init_from")) is not None:
        try:
            saved = open_saved_model(source, kind)
            if not (isinstance(saved, SavedRun) and saved.checkpoint.config == checkpoint.config):
                usage = _inherited(saved, tokenizer)
        except UserError:
            warn(
                f"The run began from {printable(source)}, which can't be read. Its generation settings are lost."
            )
    if tokenizer is None or not set(data.get("paths") or ()) - {MOCK}:
        return usage
    # That release's own corpora never had a begin token.
    begins = [list(frame.before) for frame in _frames_in(data["paths"], tokenizer)]
    return replace(usage, begin=max(begins, key=begins.count, default=[]))


def _inherited(source: SavedModel, tokenizer: Tokenizer | None) -> Usage:
    usage, spec = usage_of(source), source.tokenizer()
    if tokenizer is None or spec is None:
        return usage
    with despite_bad_input():  # The run may have a tokenizer of its own because that one can't be read.
        old = load_tokenizer(spec)
        ends = end_tokens(source, usage, old)
        if ends not in (usage.end_tokens, [] if usage.end_tokens else [old.eod]):
            # The source run had an end token of its own, such as that of a turn.
            stated = {"eos_token_id": ends}
            usage = replace(usage, generation=usage.generation | stated, config=usage.config | stated)
        usage = replace(usage, end=None)

        def is_same(number: int) -> bool:
            return number < 0 or old.decode([number]) == tokenizer.decode([number])

        begin = usage.begin if all(map(is_same, usage.begin or ())) else None
        return replace(usage.keeping(is_same), begin=begin)
    return usage


def _frames_in(paths: Sequence[str], tokenizer: Tokenizer) -> list[Frame]:
    """For a few documents of each corpus: the tokenizer's begin ids if it has them, and its last if that is special."""
    named = tokenizer._settings.named_tokens.get("bos_token")
    bos = None if named is None else tokenizer.token_id(named)
    begin, special, frames = tokenizer.begin or (() if bos is None else (bos,)), tokenizer._spellings()[1], []
    for path in paths:
        with despite_bad_input():  # A provider may read other formats.
            corpus = Corpus(path)
            count = corpus.num_documents
            for number in np.linspace(0, count - 1, min(count, _PROBED_DOCUMENTS)):
                if len(ids := corpus.document(int(number))):
                    has_begin, last = tuple(ids[: len(begin)].tolist()) == begin, int(ids[-1])
                    frames.append(Frame(begin if has_begin else (), (last,) if last in special else ()))
    return frames
