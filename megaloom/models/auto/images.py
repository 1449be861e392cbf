"""A model's own processor, which turns an image into placeholder tokens and the inputs of the vision tower."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self
from unittest import mock

import torch
from torch import Tensor

from megaloom.core.errors import UserError
from megaloom.models.auto.blueprint import Blueprint, explained, library, local_files

_USUAL_SIZE = 64, 64


@dataclass(frozen=True)
class Processor:
    """It holds only names, so that it can go to the processes that prepare samples."""

    files: str
    runs_code: bool = False
    takes_images: bool = True

    @classmethod
    def of(cls, blueprint: Blueprint) -> Self:
        if blueprint.files is None:
            raise UserError("Images need the model's processor. Name its folder in model.files_from.")
        return cls(blueprint.files, blueprint.runs_code)

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image."""
        return str(_load(self).image_token)

    @property
    def chat_template(self) -> str | None:
        template = _load(self).chat_template
        return template.get("default") if isinstance(template, dict) else template

    def opening(self, text: str) -> str:
        """What it puts before a rendered conversation: unlike a tokenizer, the begin token where that is lacking."""
        begin = (tokenizer := _load(self).tokenizer).bos_token
        is_added = (
            begin and not text.startswith(begin) and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
        )
        return begin if is_added else ""

    def alone(self, image: Any) -> dict[str, Tensor]:
        """All that the model takes for a text of nothing but this image."""
        return self._process([image])

    def text_for(self, size: tuple[int, int]) -> str:
        """What takes the place of an image's placeholder."""
        return _text_for(self, size)

    def tensors(self, images: Sequence[Any], tokens: Tensor) -> dict[str, Tensor]:
        """For the images of a sample with these tokens."""
        made = self._process(images)
        token = _example(self, _USUAL_SIZE)["input_ids"].mode().values
        if (needed := (made["input_ids"] == token).sum()) != (found := (tokens == token).sum()):
            raise UserError(
                f"A sample has {found} tokens for its images, which take {needed}. If an image has changed, start "
                "again with an empty data.cache_dir."
            )
        return {name: each for name, each in made.items() if name not in per_token(made)}

    def token_fields(self, tokens: Tensor) -> dict[str, Tensor]:
        """Such as `token_type_ids`, which says which tokens stand for an image."""
        ids, fields = (example := _example(self, _USUAL_SIZE))["input_ids"], {}
        for name in set(per_token(example)) - {"input_ids"}:
            fields[name] = torch.zeros_like(tokens)
            for token, value in set(zip(ids[0].tolist(), example[name][0].tolist(), strict=True)):
                fields[name][tokens == token] = value
        return fields

    def _process(self, images: Sequence[Any]) -> dict[str, Tensor]:
        options = {"add_special_tokens": False, "return_tensors": "pt"}
        try:
            made = _load(self)(text=[self.placeholder * len(images)], images=[list(images)], **options)
        except (ValueError, TypeError) as error:
            sizes = ", ".join(f"{image.width} × {image.height}" for image in images)
            raise UserError(f"The processor of {self.files} refuses images of {sizes}: {error}") from None
        return {
            name: each for name, each in made.items() if isinstance(each, Tensor) and name != "attention_mask"
        }


def per_token(inputs: dict[str, Tensor]) -> list[str]:
    """The names of those that have a value for each token."""
    return [
        name
        for name, each in inputs.items()
        if name.endswith("ids") and each.shape == inputs["input_ids"].shape
    ]


@lru_cache(maxsize=4)
def _example(processor: Processor, size: tuple[int, int]) -> dict[str, Tensor]:
    from PIL import Image

    return processor.alone(Image.new("RGB", size))


@lru_cache(maxsize=2**14)
def _text_for(processor: Processor, size: tuple[int, int]) -> str:
    ids = _example(processor, size)["input_ids"][0]
    return _load(processor).tokenizer.decode(ids, clean_up_tokenization_spaces=False)


@lru_cache
def _load(processor: Processor) -> Any:
    transformers, folder = library(), local_files(processor.files)
    # A processor's part for video needs torchvision, which a run on images can do without.
    options = {"trust_remote_code": processor.runs_code, "video_processor": False}
    unchecked = mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class")
    with explained(f"The processor of {processor.files} can't be loaded"), unchecked:
        loaded = transformers.AutoProcessor.from_pretrained(folder, **options)
    if not hasattr(loaded, "image_processor") or not getattr(loaded, "image_token", None):
        raise UserError(f"{processor.files} has no processor for images among text.")
    return loaded
