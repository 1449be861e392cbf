"""A model's own processor, which turns an image into placeholder tokens and the inputs of the vision tower."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from torch import Tensor

from megaloom.core.errors import UserError
from megaloom.models.auto.blueprint import Blueprint, explained, library, local_files


@dataclass(frozen=True)
class Processor:
    """It holds only names, so that it can go to the processes that prepare samples."""

    files: str
    runs_code: bool = False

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

    def alone(self, image: Any) -> dict[str, Tensor]:
        return self.inputs(self.placeholder, [image])

    def text_for(self, image: Any) -> str:
        """What takes the place of its placeholder."""
        return _load(self).tokenizer.decode(
            self.alone(image)["input_ids"][0], clean_up_tokenization_spaces=False
        )

    def inputs(self, text: str, images: Sequence[Any]) -> dict[str, Tensor]:
        with explained(f"The processor of {self.files} fails"):
            made = _load(self)(
                text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt"
            )
        return {
            name: each for name, each in made.items() if isinstance(each, Tensor) and name != "attention_mask"
        }


@lru_cache
def _load(processor: Processor) -> Any:
    transformers, folder = library(), local_files(processor.files)
    with explained(f"The processor of {processor.files} can't be loaded"):
        loaded = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=processor.runs_code)
    if not hasattr(loaded, "image_processor") or not getattr(loaded, "image_token", None):
        raise UserError(f"{processor.files} has no processor for images among text.")
    return loaded
