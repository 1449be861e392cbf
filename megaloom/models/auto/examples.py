"""Made-up documents for a shrunken copy, alone as plain transformers takes them, and packed as a run does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megaloom.core.randomness import derive_seed
from megaloom.models.auto.blueprint import Blueprint
from megaloom.models.auto.images import Processor, per_token
from megaloom.models.auto.shrinking import TEXT_IDS, renamed_ids

Document = dict[str, Tensor]
"""The arguments of a model's forward(), for one sequence."""

_SIZES = [(64, 64), (96, 64)]


def document(length: int, key: object, image: Document | None = None) -> Document:
    """`length` tokens of text, with the image's own after the first."""
    generator = torch.Generator().manual_seed(derive_seed("document", key))
    ids = torch.randint(TEXT_IDS.start, TEXT_IDS.stop, (1, length), generator=generator, device="cpu")
    if image is None:
        return {"input_ids": ids}
    text = {name: ids if name == "input_ids" else ids * 0 for name in per_token(image)}
    return image | {
        name: torch.cat([each[:, :1], image[name], each[:, 1:]], 1) for name, each in text.items()
    }


def example_image(blueprint: Blueprint, number: int = 0) -> Document | None:
    """What the processor makes of some noise, in the copy's vocabulary."""
    if not blueprint.with_images:
        return None
    from PIL import Image

    generator = torch.Generator().manual_seed(number)
    pixels = torch.randint(
        256, (*_SIZES[number % 2], 3), dtype=torch.uint8, generator=generator, device="cpu"
    )
    inputs, ids = Processor.of(blueprint).alone(Image.fromarray(pixels.numpy())), renamed_ids(blueprint)
    as_text = {each: TEXT_IDS[each % len(TEXT_IDS)] for each in inputs["input_ids"][0].tolist()}
    return inputs | {"input_ids": inputs["input_ids"].apply_((as_text | ids).__getitem__)}


def length_of(inputs: Document) -> int:
    return inputs["input_ids"].shape[1]


def joined(documents: Sequence[Document], dim: int = 1) -> Document:
    """One after another, or with `dim` 0 as the rows of a batch."""
    fields = {name for each in documents for name in per_token(each)}
    names = dict.fromkeys(name for each in documents for name in each)
    return {
        name: torch.cat([each.get(name, each["input_ids"] * 0) for each in documents], dim)
        if name in fields
        else torch.cat([each[name] for each in documents if name in each])
        for name in names
    }


def as_batch(
    rows: Sequence[Sequence[Document]], apart: bool = False, from_zero: bool = False
) -> dict[str, Any]:
    """The last two are `data.reset_attention_mask` and `data.reset_position_ids`."""
    batch = joined([joined(row) for row in rows], 0)
    batch["tokens"] = batch.pop("input_ids")
    batch["labels"] = (7 * batch["tokens"] + torch.arange(batch["tokens"].shape[1])) % TEXT_IDS.stop
    lengths = [[length_of(each) for each in row] for row in rows]
    if apart:
        batch["cu_seqlens"] = torch.tensor([0, *(each for row in lengths for each in row)]).cumsum(0).int()
    if from_zero:
        batch["position_ids"] = torch.stack([torch.cat([*map(torch.arange, row)]) for row in lengths])
    return batch
