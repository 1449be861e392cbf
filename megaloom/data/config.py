"""The `data` section of the run config."""

import math
import os
from itertools import pairwise
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationInfo, field_validator, model_validator

from megaloom.core.paths import local_path
from megaloom.core.section import Count, Section
from megaloom.core.urls import is_url, refuse_secrets

_SOURCES = ("paths", "texts", "conversations", "preferences")
_NOT_WITH_CHATS = {
    "paths": "a run reads either corpora or {}",
    "texts": "a run reads either documents or {}",
    "order": "they are shuffled afresh for each epoch",
    "reset_position_ids": "each counts its positions from 0",
    "reset_attention_mask": "none may attend to another",
    "eod_mask_loss": "the loss is on the assistant's tokens",
}

NO_SOURCES: dict[str, Any] = {
    **{key: [] for key in (*_SOURCES, "valid_paths", "test_paths", "phases")},
    **dict.fromkeys(("weights", "chat_template", "fit_to_template", "cache_dir", "text_key", "skip_bad")),
    "pack": True,
}
"""What a tool sets before it puts data of its own in the place of a run's."""


class DataPhase(Section):
    until_step: Count | None = None
    """The last step that has these weights. The last phase may go without an end."""
    until_tokens: Count | None = None
    """Or it ends with the step in which the run reaches this many tokens."""
    weights: list[float]
    """As data.weights."""

    @model_validator(mode="after")
    def _check_end(self) -> Self:
        if self.until_step and self.until_tokens:
            raise ValueError("A phase of data.phases has both until_step and until_tokens. Keep one.")
        return self


class DataConfig(Section):
    """Which tokens a run reads, and in what order."""

    paths: list[str] = Field(default=[])
    """Tokenised corpora: each a .bin/.idx prefix, or the name of either file. `<mock>` is made up."""
    texts: list[str] = Field(default=[])
    """JSON lines or Parquet, tokenised while training. Each entry is a source: a file, folder, glob or URL."""
    text_key: str | None = None
    """For raw text: the JSON key or Parquet column that holds it. Default: text."""
    skip_bad: bool | None = None
    """For raw text: leave out a bad record with a warning. By default it stops the run."""
    conversations: list[str] = Field(default=[])
    """For fine-tuning, in the place of paths: JSONL or Parquet files of conversations, or folders or globs of them."""
    preferences: list[str] = Field(default=[])
    """For train.preference: files of prompt, chosen and rejected. The keys for conversations hold for them too."""
    chat_template: str | None = None
    """For conversations: a Jinja file or text, or one of the tokenizer's templates by name. By default, its own."""
    fit_to_template: bool | None = None
    """For conversations: mend or refuse what the template would lose. Default: true, or as the run began."""
    cache_dir: str | None = None
    """For conversations: a folder that keeps their tokens for other ranks and later starts."""
    pack: bool = True
    """For conversations: put several in a sample. Without it each, or each pair, has a sample to itself."""
    weights: list[float] | None = None
    """Each source's share of the samples: paths and then texts, conversations or preferences. By default, by size."""
    phases: list[DataPhase] = Field(default=[])
    """Other weights for the run's first stretches, in order. After the last of them, data.weights holds."""
    workers: NonNegativeInt = 0
    """Processes on each rank that prepare samples. With 0, a thread does. The samples are the same."""
    tokenizer: str | None = None
    """A Hugging Face name or folder, a tokenizer file, or "bytes". Not needed if model.vocab_size is set."""
    seq_length: int = 1024
    """Tokens in a sample."""
    split: str = "98,1,1"
    """Shares of each source's documents or conversations for training, validation and test."""
    valid_paths: list[str] = Field(default=[])
    """Corpora, texts or conversations for validation alone. With these or test_paths, split defaults to 100,0,0."""
    test_paths: list[str] = Field(default=[])
    """Corpora, texts or conversations for the test alone."""
    order: Literal["stream", "megatron"] = "stream"
    """stream can be lengthened or reweighted at a resume; megatron draws the samples that Megatron draws."""
    order_samples: PositiveInt | None = None
    """For order=megatron, which depends on it: how many training samples are asked for. Default: the run's."""
    reset_position_ids: bool = False
    """Count positions from 0 again after each end-of-document token. Always on for conversations."""
    reset_attention_mask: bool = False
    """Stop attention at each end-of-document token. Always on for conversations."""
    eod_mask_loss: bool = False
    """Leave out of the loss what is predicted from an end-of-document token."""
    eod_token: int | None = None
    """The id of the end-of-document token. By default, the tokenizer's."""

    @model_validator(mode="before")
    @classmethod
    def _derive_defaults(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if fields.get("valid_paths") or fields.get("test_paths"):
            fields = {"split": "100,0,0", **fields}
        if fields.get("conversations") or fields.get("preferences"):
            fields = {"reset_position_ids": True, "reset_attention_mask": True, **fields}
        return fields

    @field_validator(*_SOURCES, "valid_paths", "test_paths", "weights", mode="before")
    @classmethod
    def _accept_a_lone_item(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | os.PathLike | int | float) else value

    @field_validator(*_SOURCES, "valid_paths", "test_paths", mode="before")
    @classmethod
    def _accept_path_objects(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [_spelled_out(item) for item in value]
        return [] if value is None else _spelled_out(value)

    @field_validator(*_SOURCES, "valid_paths", "test_paths")
    @classmethod
    def _check_urls(cls, entries: list[str], info: ValidationInfo) -> list[str]:
        return [refuse_secrets(entry, f"data.{info.field_name}") for entry in entries]

    @field_validator("phases", mode="before")
    @classmethod
    def _accept_a_lone_phase(cls, value: Any) -> Any:
        return [value] if isinstance(value, dict) else [] if value is None else value

    @field_validator("tokenizer", "chat_template", "cache_dir", mode="before")
    @classmethod
    def _accept_a_path_object(cls, value: Any) -> Any:
        return _spelled_out(value)

    @field_validator("cache_dir")
    @classmethod
    def _check_local(cls, folder: str | None) -> str | None:
        if folder is not None:
            local_path(folder, "data.cache_dir")
        return folder

    @field_validator("split", mode="before")
    @classmethod
    def _accept_numbers(cls, value: Any) -> str:
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        split_shares(text)
        return text

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.seq_length < 1:
            raise ValueError(f"data.seq_length={self.seq_length} must be at least 1.")
        if self.eod_token is not None and self.eod_token < 0:
            raise ValueError(f"data.eod_token={self.eod_token} must be a token id, 0 or more.")
        if self.order_samples is not None and self.order != "megatron":
            raise ValueError(f"data.order_samples has no effect with data.order={self.order}. Remove it.")
        return self

    @model_validator(mode="after")
    def _check_keys_of_chats(self) -> Self:
        if self.conversations and self.preferences:
            raise ValueError(
                "A run reads either data.conversations or data.preferences. Leave one of them out."
            )
        if (key := chat_key(self)) is None:
            for name in ("chat_template", "fit_to_template", "cache_dir", "pack"):
                if getattr(self, name) != type(self).model_fields[name].default:
                    raise ValueError(
                        f"data.{name} is only for data.conversations and data.preferences. Leave it out."
                    )
            return self
        for name, reason in _NOT_WITH_CHATS.items():
            default = name.startswith("reset_") or type(self).model_fields[name].default
            if (value := getattr(self, name)) != default:
                shown = str(value).lower() if isinstance(value, bool) else value
                raise ValueError(
                    f"data.{name}={shown} does not go with data.{key}: {reason.format(key)}. Leave it out."
                )
        if url := next(filter(is_url, (*getattr(self, key), *self.valid_paths, *self.test_paths)), None):
            raise ValueError(f"{url} is a URL, and {key} are read from files only. Download it first.")
        return self

    @model_validator(mode="after")
    def _check_keys_of_texts(self) -> Self:
        has_held_out_files = bool(self.valid_paths or self.test_paths) and not chat_key(self)
        for name in ("text_key", "skip_bad"):
            if getattr(self, name) is not None and not (self.texts or has_held_out_files):
                raise ValueError(f"data.{name} is only for data.texts. Leave it out.")
        for name in ("texts", "phases"):
            if getattr(self, name) and self.order == "megatron":
                raise ValueError(f"Megatron's order has no data.{name}. Use data.order=stream.")
        return self

    @model_validator(mode="after")
    def _check_phases(self) -> Self:
        ends = [phase.until_step or phase.until_tokens or math.inf for phase in self.phases]
        if any(phase.until_step for phase in self.phases) and any(
            phase.until_tokens for phase in self.phases
        ):
            raise ValueError("data.phases has both until_step and until_tokens. Use one of them throughout.")
        if any(earlier >= later for earlier, later in pairwise(ends)):
            raise ValueError(
                "Each phase of data.phases must end later than the one before it. Give all but the last an "
                "until_step or until_tokens, in rising order."
            )
        if math.inf in ends and self.weights is not None:
            raise ValueError(
                "data.weights would never hold, since the last phase of data.phases has no end. Remove one of them."
            )
        return self

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        keys = [key for key in _SOURCES if getattr(self, key)] or ["paths"]
        count = sum(len(getattr(self, key)) for key in keys)
        of_phases = {f"data.phases[{i}].weights": phase.weights for i, phase in enumerate(self.phases)}
        for name, weights in ({"data.weights": self.weights} | of_phases).items():
            if weights is not None and len(weights) != count:
                sources = " with ".join(f"data.{key}" for key in keys)
                raise ValueError(
                    f"{name} has {len(weights)} and {sources} has {count} entries. Give one weight for each."
                )
            if weights is not None and (min(weights, default=0) < 0 or not any(weights)):
                raise ValueError(f"{name}={weights} must be 0 or more, with at least one above 0.")
        return self

    @model_validator(mode="after")
    def _check_held_out_data_has_one_origin(self) -> Self:
        for name, share in zip(("valid_paths", "test_paths"), split_shares(self.split)[1:], strict=True):
            if share and getattr(self, name):
                raise ValueError(
                    f"data.split={self.split} holds out documents for the same purpose as data.{name}. "
                    "Leave data.split out, or set that share to 0."
                )
        return self


def _spelled_out(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def chat_key(config: DataConfig) -> str | None:
    """`conversations` or `preferences`, if the run reads one of them. Both are packed whole, and share their keys."""
    return next((key for key in ("conversations", "preferences") if getattr(config, key)), None)


def eod_options(config: DataConfig) -> list[str]:
    """The options that are on and need to know where documents end."""
    names = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss")
    return [name for name in names if getattr(config, name)]


def split_shares(split: str) -> list[float]:
    """The training, validation and test shares, which sum to 1."""
    try:
        numbers = [float(part) for part in split.replace("/", ",").split(",")]
    except ValueError:
        numbers = []
    if not 1 <= len(numbers) <= 3 or not all(0 <= number < math.inf for number in numbers) or not numbers[0]:
        raise ValueError(
            f"data.split={split} must be up to three shares, for training, validation and test, "
            "with the first above 0. An example is 98,1,1."
        )
    numbers += [0.0] * (3 - len(numbers))
    total = numbers[0] + numbers[1] + numbers[2]  # Not `sum`, whose rounding depends on Python's version.
    return [number / total for number in numbers]
