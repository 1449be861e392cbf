"""The `data` section of the run config."""

import math
import os
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from megaloom.core.paths import local_path
from megaloom.core.section import Section

_NOT_WITH_CONVERSATIONS = {
    "paths": "a run reads either corpora or conversations",
    "weights": "an epoch reads every conversation once",
    "order": "they are shuffled afresh for each epoch",
    "reset_position_ids": "each counts its positions from 0",
    "reset_attention_mask": "none may attend to another",
    "eod_mask_loss": "the loss is on the assistant's tokens",
}


class DataConfig(Section):
    """Which tokens a run reads, and in what order."""

    paths: list[str] = Field(default=[])
    """Tokenised corpora: each a .bin/.idx prefix, or the name of either file. `<mock>` is made up."""
    conversations: list[str] = Field(default=[])
    """For fine-tuning, in the place of paths: JSONL or Parquet files of conversations, or folders or globs of them."""
    chat_template: str | None = None
    """For conversations: a Jinja file or text, or one of the tokenizer's templates by name. By default, its own."""
    fit_to_template: bool | None = None
    """For conversations: mend or refuse what the template would lose. Default: true, or as the run began."""
    cache_dir: str | None = None
    """For conversations: a folder that keeps their tokens for other ranks and later starts."""
    pack: bool = True
    """For conversations: put several in a sample. Without it each is padded, as recurrent models from transformers need."""
    weights: list[float] | None = None
    """Each path's share of the training samples. By default, in proportion to its size."""
    tokenizer: str | None = None
    """A Hugging Face name or folder, a tokenizer file, or "bytes". Not needed if model.vocab_size is set."""
    seq_length: int = 1024
    """Tokens in a sample."""
    split: str = "98,1,1"
    """Shares of each path's documents, or of the conversations, for training, validation and test."""
    valid_paths: list[str] = Field(default=[])
    """Corpora or conversations for validation alone. With these or test_paths, split defaults to 100,0,0."""
    test_paths: list[str] = Field(default=[])
    """Corpora or conversations for the test alone."""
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
        if fields.get("conversations"):
            fields = {"reset_position_ids": True, "reset_attention_mask": True, **fields}
        return fields

    @field_validator("paths", "conversations", "valid_paths", "test_paths", "weights", mode="before")
    @classmethod
    def _accept_a_lone_item(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | os.PathLike | int | float) else value

    @field_validator("paths", "conversations", "valid_paths", "test_paths", mode="before")
    @classmethod
    def _accept_path_objects(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [_spelled_out(item) for item in value]
        return [] if value is None else _spelled_out(value)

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
    def _check_keys_of_conversations(self) -> Self:
        if not self.conversations:
            for name in ("chat_template", "fit_to_template", "cache_dir"):
                if getattr(self, name) is not None:
                    raise ValueError(f"data.{name} is only for data.conversations. Leave it out.")
            return self
        for name, reason in _NOT_WITH_CONVERSATIONS.items():
            default = name.startswith("reset_") or type(self).model_fields[name].default
            if (value := getattr(self, name)) != default:
                shown = str(value).lower() if isinstance(value, bool) else value
                raise ValueError(
                    f"data.{name}={shown} does not go with data.conversations: {reason}. Leave it out."
                )
        return self

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.weights is None:
            return self
        if len(self.weights) != len(self.paths):
            raise ValueError(
                f"data.weights has {len(self.weights)} and data.paths has {len(self.paths)} entries. "
                "Give one weight for each path."
            )
        if min(self.weights, default=0) < 0 or not any(self.weights):
            raise ValueError(f"data.weights={self.weights} must be 0 or more, with at least one above 0.")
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
