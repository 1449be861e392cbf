"""The samples that a run trains on at one step, found without training."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from itertools import groupby
from operator import itemgetter
from typing import Any

from megaloom.core.errors import UserError
from megaloom.data.chat.order import ShuffledConversations
from megaloom.data.config import chat_key
from megaloom.data.reading import read_samples
from megaloom.data.sampling.megatron_order import MegatronSamples
from megaloom.data.sampling.order import OrderedSamples
from megaloom.data.text_encoding import printable
from megaloom.data.tokenizers.load import load_tokenizer
from megaloom.data.tokenizers.tokenizer import Tokenizer
from megaloom.training.config.checks import with_model_sizes
from megaloom.training.config.schema import Config
from megaloom.training.datasets import open_datasets
from megaloom.training.run.data_history import stretch_of
from megaloom.training.run.tokenizer import with_own_tokenizer


def step_samples(config: Config, step: int) -> Iterator[dict[str, Any]]:
    """A record for each sample of a step's global batch, in order. Steps count from 1."""
    stretch = stretch_of(_with_tokenizer(config), step)
    config, position = with_own_tokenizer(stretch.config), stretch.loader_state
    dataset = open_datasets(config).train
    packings = stretch.packings
    if isinstance(dataset, ShuffledConversations) and packings and not _were_read(dataset, packings):
        raise UserError(
            f"data.{chat_key(config.data)} no longer gives the samples that step {step} read. Put the old files and "
            "template back to see them."
        )
    if step > config.train.steps and isinstance(dataset, MegatronSamples):
        raise UserError(
            f"--step {step} is beyond train.steps={config.train.steps}, on which data.order=megatron "
            "depends. Give the train.steps of the run."
        )
    if position is not None and isinstance(dataset, OrderedSamples):
        dataset = dataset.resumed(position)
    numbers = stretch.samples_of(step)
    samples = read_samples(dataset, numbers, config.seed, state=position)
    for number, sample in zip(numbers, samples, strict=True):
        record: dict[str, Any] = {"step": step, "sample": number}
        if isinstance(dataset, OrderedSamples) and (source := dataset.source_of(number)) is not None:
            record["source"] = source
        fields = _plain(sample)
        yield record | (fields if isinstance(fields, dict) else {"value": fields})


def show_step(config: Config, step: int, *, as_json: bool) -> Iterator[str]:
    """What to print for each sample: a JSON line, or a heading and the decoded text."""
    config = _with_tokenizer(config)
    name = None if as_json else with_own_tokenizer(config).data.tokenizer
    tokenizer = None if name is None else load_tokenizer(name)
    is_chat = bool(chat_key(config.data))
    for record in step_samples(config, step):
        yield json.dumps(record) if as_json else printable(_readable(record, tokenizer, is_chat))


def _were_read(conversations: ShuffledConversations, packings: list[str]) -> bool:
    return all(source.fingerprint in packings for source in conversations.sources)


def _with_tokenizer(config: Config) -> Config:
    """Conversations and raw text can't be read without one, and model.init_from may be what supplies it."""
    data = config.data
    return with_model_sizes(config) if (chat_key(data) or data.texts) and data.tokenizer is None else config


def _readable(record: dict[str, Any], tokenizer: Tokenizer | None, is_chat: bool) -> str:
    heading = [f"{name} {record.pop(name)}" for name in ("step", "sample", "source") if name in record]
    ids = record.get("tokens", record.get("input_ids"))
    if not isinstance(ids, list) or not all(isinstance(token, int) and token >= 0 for token in ids):
        body = json.dumps(record, ensure_ascii=False)
    elif is_chat and tokenizer is not None and record.keys() >= {"loss_mask", "document_ids", "padding_mask"}:
        body = _conversations(ids, record, tokenizer)
    else:
        body = " ".join(map(str, ids)) if tokenizer is None else tokenizer.decode(ids)
    return f"--- {', '.join(heading)} ---\n{body}"


def _conversations(ids: list[int], record: dict[str, Any], tokenizer: Tokenizer) -> str:
    """A packed sample's conversations or pairs, with the text that is in the loss between ⟦ and ⟧."""
    is_trained = [0, *record["loss_mask"][:-1]]  # The mask is about the next token.
    places = zip(record["document_ids"], is_trained, ids, record["padding_mask"], strict=True)
    blocks = []
    for document, own in groupby((place for place in places if not place[3]), itemgetter(0)):
        text, tokens = "", []
        of_pair = f"pair {document // 2}, {('chosen', 'rejected')[document % 2]}"
        blocks.append(f"- {of_pair if 'answer_ids' in record else f'conversation {document}'} -\n")
        for trained, run in groupby(own, itemgetter(1)):
            # A token's text depends on what came before it.
            tokens += [place[2] for place in run]
            shown, text = len(text), tokenizer.decode(tokens)
            blocks.append(f"⟦{text[shown:]}⟧" if trained else text[shown:])
        blocks.append("" if blocks[-1].endswith("\n") else "\n")
    return "".join(blocks) + f"- {sum(record['padding_mask'])} tokens of padding -"


def _plain(value: Any) -> Any:
    """Any sample in JSON's types, since a provider's data set may yield anything."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else repr(value)
