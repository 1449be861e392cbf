"""Images in conversations. In a message's text each is one mark, until the template and the processor spell it out."""

import base64
import io
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import default_collate

from megaloom.core.errors import UserError
from megaloom.data.ingest.files import BadInput
from megaloom.data.text_encoding import printable

MARK = "\U0010fffd"  # For private use, so no text has it.
PART_TYPES = ("image", "image_url", "input_image")

_USUAL_MARK = "<image>"
_PATH, _BYTES = b"p", b"b"
_ORIENTATION, _TURNED = 0x0112, (5, 6, 7, 8)

Source = str | bytes
"""A path as the record gives it, or a file's content."""


class Processor(Protocol):
    """What is needed of a model's own."""

    placeholder: str
    chat_template: str | None
    takes_images: bool

    def opening(self, text: str) -> str: ...

    def text_for(self, size: tuple[int, int]) -> str: ...

    def tensors(self, images: Sequence[Any], tokens: Tensor) -> dict[str, Tensor]: ...

    def token_fields(self, tokens: Tensor) -> dict[str, Tensor]: ...


class Picture(NamedTuple):
    source: Source
    folder: Path = Path()
    """That of the record's file."""

    def stored(self) -> bytes:
        if isinstance(self.source, bytes):
            return _BYTES + self.source
        return _PATH + bytes((self.folder / Path(self.source).expanduser()).absolute())

    @classmethod
    def from_stored(cls, stored: bytes) -> Self:
        return cls(stored[1:] if stored[:1] == _BYTES else stored[1:].decode(errors="surrogateescape"))

    def size(self) -> tuple[int, int]:
        """From the file's header, as a viewer shows it."""
        with self._opened() as image:
            if image.mode == "F":
                raise ValueError("its pixels are floating-point numbers, of no known range")
            # A TIFF's size is turned as it is opened.
            is_turned = image.format != "TIFF" and image.getexif().get(_ORIENTATION) in _TURNED
            return image.size[::-1] if is_turned else image.size

    def decoded(self) -> Any:
        from PIL import Image, ImageOps

        with self._opened() as image:
            image = ImageOps.exif_transpose(image)
            if image.mode.startswith("I"):  # Converting would clip 16 bits to white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            white = Image.new("RGBA", image.size, "white")
            return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        from PIL import Image

        is_path = isinstance(self.source, str)
        where = self.folder / Path(self.source).expanduser() if is_path else io.BytesIO(self.source)  # type: ignore[arg-type]
        try:
            with Image.open(where) as image:
                yield image
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            cause = (
                "it is in no format that is known"
                if isinstance(error, Image.UnidentifiedImageError)
                else error
            )
            name = f"the image {printable(where)}" if is_path else "an image"
            raise BadInput(
                f"{name} can't be read: {printable(getattr(cause, 'strerror', None) or cause).rstrip('.')}."
            ) from None


def source_of(value: Any) -> Source | None:
    """As transformers, datasets, OpenAI and Anthropic spell it. None for a part that only holds a place."""
    if isinstance(value, dict):
        for key in ("bytes", "base64", "data"):
            if content := value.get(key):
                return content if isinstance(content, bytes) else _from_base64(content)
        found = (source_of(value.get(key)) for key in ("image", "image_url", "source", "path", "url"))
        return next(filter(None, found), None)
    if isinstance(value, str) and value.startswith("data:"):
        return _from_base64(value.partition(",")[2])
    if isinstance(value, str) and "://" in (value := value.removeprefix("file://")):
        raise BadInput("an image is given as a URL, and none is fetched. Download it, and give its path.")
    if value is not None and not isinstance(value, str | bytes):
        raise BadInput("an image must be a path or bytes.")
    return value or None


def take_images(messages: list[dict[str, Any]], record: dict[str, Any]) -> list[Source]:
    """In the order of their marks. Those listed beside the messages fill empty parts, or else each `<image>`."""
    given = record.get("images") or record.get("image") or []
    listed = [source_of(each) for each in (given if isinstance(given, list) else [given])]
    in_parts = [source for message in messages for source in message.pop("images", ())]
    if listed and not in_parts:
        asking = [
            message for message in messages if message["role"] != "assistant" and message.get("content")
        ]
        if asking and not any(_USUAL_MARK in message["content"] for message in asking):
            first = next((message for message in asking if message["role"] == "user"), asking[0])
            first["content"] = _USUAL_MARK * len(listed) + first["content"]
        for message in (each for each in asking if _USUAL_MARK in each["content"]):
            # The line end after it is that of a template which has been applied to the record.
            message["content"] = (
                message["content"].replace(f"{_USUAL_MARK}\n", MARK).replace(_USUAL_MARK, MARK)
            )
    marks = sum((message.get("content") or "").count(MARK) for message in messages)
    in_parts += [None] * (marks - len(in_parts))
    if in_parts.count(None) != len(listed) or None in listed:
        raise BadInput(
            f"its messages have places for {in_parts.count(None)} images, but it lists {len(listed)}."
        )
    if any(MARK in (message.get("content") or "") for message in messages if message["role"] == "assistant"):
        raise BadInput("an answer holds an image, and only text is learned.")
    others = iter(listed)
    return [source or next(others) for source in in_parts]  # type: ignore[misc]


def in_parts(message: dict[str, Any]) -> dict[str, Any]:
    """As a processor's template takes it."""
    if type(content := message.get("content")) is not str:
        return message
    parts: list[dict[str, str]] = []
    for number, text in enumerate(content.split(MARK)):
        if number:
            parts.append({"type": "image"})
        if text or not content:
            parts.append({"type": "text", "text": text})
    return message | {"content": parts}


def spelled_out(
    text: str, spans: list[range], fillings: list[str], placeholder: str
) -> tuple[str, list[range]]:
    """The text with each placeholder replaced, and the spans moved along."""
    *pieces, last = text.split(placeholder)
    places = [end - len(placeholder) for end in accumulate(len(piece) + len(placeholder) for piece in pieces)]
    shifts = [0, *accumulate(len(filling) - len(placeholder) for filling in fillings)]
    ends = ([end + shifts[bisect_left(places, end)] for end in (span.start, span.stop)] for span in spans)
    whole = "".join(piece + filling for piece, filling in zip(pieces, fillings, strict=True)) + last
    return whole, [range(*each) for each in ends]


class StoredImages(NamedTuple):
    """Those of a set's sequences, end to end."""

    processor: Processor
    content: np.ndarray
    bounds: np.ndarray
    firsts: np.ndarray
    """Each sequence's first image, and then their number."""

    def inputs(self, sequences: np.ndarray, tokens: Tensor) -> dict[str, Any]:
        """What a sample of these sequences gives the model beside its tokens."""
        numbers = [each for sequence in sequences for each in range(*self.firsts[sequence : sequence + 2])]
        stored = (self.content[slice(*self.bounds[number : number + 2])].tobytes() for number in numbers)
        try:
            images = [Picture.from_stored(each).decoded() for each in stored]
        except BadInput as problem:
            raise UserError(f"In data.conversations, {problem.cause}") from None
        return self.processor.token_fields(tokens) | {
            "images": self.processor.tensors(images, tokens) if images else {}
        }


def collate_with_images(samples: list[dict[str, Any]]) -> dict[str, Tensor]:
    """The images' tensors are joined along their first dimension, and padded in the others."""
    batch = default_collate(
        [{name: each for name, each in sample.items() if name != "images"} for sample in samples]
    )
    shown = [sample["images"] for sample in samples if sample["images"]]
    for name in shown[0] if shown else ():
        tensors = [each[name] for each in shown]
        sizes = torch.tensor([each.shape for each in tensors]).amax(0).tolist()
        gaps = (
            [gap for dim in range(each.ndim - 1, 0, -1) for gap in (0, sizes[dim] - each.shape[dim])]
            for each in tensors
        )
        batch[name] = torch.cat([*map(F.pad, tensors, gaps)])
    return batch


def _from_base64(text: Any) -> bytes:
    try:
        return base64.b64decode("".join(str(text).split()), validate=True)
    except ValueError:
        raise BadInput("the bytes of an image must be in base64.") from None
