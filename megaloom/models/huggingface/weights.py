"""The weights of a Hugging Face model under our names, read a box at a time."""

from collections.abc import Container, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from megaloom.core.checkpoint import boxes
from megaloom.core.checkpoint.source import some_of
from megaloom.core.errors import UserError
from megaloom.models.architecture import EMBEDDING, HEAD, Architecture
from megaloom.models.huggingface.family import Family
from megaloom.models.huggingface.folder import CONFIG, Folder
from megaloom.models.huggingface.names import Counterpart, matches
from megaloom.models.huggingface.stored import StoredTensor, dequantized, tensors_in

DTYPE_CODES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32", torch.float64: "F64"}
_COMPARED_AT_ONCE = 2**24  # elements


class HuggingFaceWeights:
    """A `TensorSource`. Opening it reads the files' headers, and checks them against `shapes` and `buffers`."""

    def __init__(
        self,
        folder: Folder,
        family: Family,
        model: Architecture,
        shapes: Mapping[str, tuple[int, ...]],
        buffers: Mapping[str, tuple[int, ...]],
    ) -> None:
        self._folder = folder
        stored = stored_tensors(folder, family.ignored_tensors)
        names = {prefix + _current_name(key, family) for key in stored for prefix in ("", family.base_prefix)}
        self._pieces = {name: _pieces_among(names, family, name, shapes[name], model) for name in shapes}
        self._pieces |= {name: family.buffer_pieces(name, shape, model) for name, shape in buffers.items()}
        expected = {piece.theirs: piece.shape for pieces in self._pieces.values() for piece in pieces}

        copies, heads = dict(family.tied_tensors), {}
        if embedding := self._pieces.get(EMBEDDING):  # A user's model may name it otherwise.
            pieces = family.pieces(HEAD, shapes[EMBEDDING], model)
            heads = {head.theirs: embedding[0].theirs for head in pieces}
        if model.tie_embeddings:
            copies |= heads

        self._theirs: dict[str, StoredTensor] = {}
        repeated = {piece.theirs for piece in family.repeated_pieces(shapes, model)}
        for key, tensor in stored.items():
            name = _current_name(key, family)
            name = family.base_prefix + name if family.base_prefix + name in expected else name
            is_unused = copies.get(name, name) not in expected and matches(name, family.optional_tensors)
            if not is_unused and name not in repeated:
                self._note(name, tensor)
        for copy, original in copies.items():
            self._merge_tied(copy, original, is_head=copy in heads)
        # transformers 5 calls every T5 tied, and leaves out a head that has not parted from the embedding.
        if not model.tie_embeddings and folder.config.get("tie_word_embeddings") is True:
            for head, original in heads.items():
                if head not in self._theirs and original in self._theirs:
                    self._note(head, self._theirs[original])

        absent = {name for name in expected.keys() - self._theirs if matches(name, family.optional_tensors)}
        expected = {name: shape for name, shape in expected.items() if name not in absent}
        present = {piece.ours for way in self._pieces.values() for piece in way if piece.theirs in expected}
        self.shapes = {name: shape for name, shape in shapes.items() if name in present}
        self._check(expected)

    def read(self, name: str, box: tuple[slice, ...]) -> Tensor:
        values = torch.empty(boxes.shape_of(box), dtype=self._dtype_of(name), device="cpu")
        for piece in self._pieces[name]:
            common = boxes.intersect(box, piece.box)
            if boxes.volume(common):
                values[boxes.relative(common, box)] = piece.read(
                    common, partial(self._read_theirs, piece.theirs)
                )
        return values

    def _read_theirs(self, name: str, box: tuple[slice, ...]) -> Tensor:
        return self._theirs[name].read(box)

    def _dtype_of(self, name: str) -> torch.dtype:
        codes = {self._theirs[piece.theirs].code for piece in self._pieces[name]}
        dtypes = [dtype for dtype, code in DTYPE_CODES.items() if code in codes]
        return torch.promote_types(dtypes[0], dtypes[-1])

    def _note(self, name: str, tensor: StoredTensor) -> None:
        if name in self._theirs:
            raise UserError(f"{self._folder.name} holds the tensor {name!r} twice. Copy the model again.")
        self._theirs[name] = tensor

    def _merge_tied(self, copy: str, original: str, is_head: bool) -> None:
        """A file may hold a tied tensor under either name, or under both."""
        if copy not in self._theirs:
            return
        if original in self._theirs and not self._are_equal(copy, original):
            fix = "Set tie_word_embeddings to false." if is_head else "Remove the one that is out of date."
            raise UserError(
                f"{self._folder.name}: {CONFIG} ties {copy} to {original}, but their values differ. {fix}"
            )
        self._theirs[original] = self._theirs.pop(copy)

    def _are_equal(self, first: str, second: str) -> bool:
        shape, code = self._theirs[first].shape, self._theirs[first].code
        if (shape, code) != (self._theirs[second].shape, self._theirs[second].code) or not shape:
            return False
        parts = boxes.cut_to_size(boxes.whole(shape), _COMPARED_AT_ONCE)
        return all(self._read_theirs(first, box).equal(self._read_theirs(second, box)) for box in parts)

    def _check(self, expected: Mapping[str, tuple[int, ...]]) -> None:
        where = self._folder.name
        if missing := [name for name in expected if name not in self._theirs]:
            raise UserError(f"{where} lacks {some_of(missing)}, which its {CONFIG} calls for.")
        if extra := [repr(name) for name in self._theirs if name not in expected]:
            raise UserError(f"{where} holds {some_of(extra)}, for which its {CONFIG} has no place.")
        for name, tensor in self._theirs.items():
            shape, code = tensor.shape, tensor.code
            if code not in DTYPE_CODES.values():
                raise UserError(
                    f"{where}: {name} is stored as {code}, and {CONFIG} names no quantisation that is read."
                )
            if shape != expected[name]:
                raise UserError(
                    f"{where}: {name} has the shape {shape}, but {CONFIG} makes it {expected[name]}."
                )


def stored_tensors(folder: Folder, ignored: Sequence[str] = ()) -> dict[str, StoredTensor]:
    stored: dict[str, StoredTensor] = {}
    for key, tensor in (each for path in folder.weight_files() for each in tensors_in(path)):
        if matches(key, ignored):
            continue
        if stored.setdefault(key, tensor) is not tensor:
            raise UserError(f"{folder.name} holds the tensor {key!r} twice. Copy the model again.")
    try:
        return dequantized(stored, folder.config)
    except UserError as error:
        raise UserError(f"{folder.name}: {error}") from None


def _current_name(name: str, family: Family) -> str:
    for old, new in family.other_prefixes.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    for old, new in family.old_endings.items():
        if name.endswith(old):
            return name.removesuffix(old) + new
    return name


def _pieces_among(
    names: Container[str], family: Family, name: str, shape: tuple[int, ...], model: Architecture
) -> list[Counterpart]:
    """A parameter's pieces in the way that the files have, or else in the usual one."""
    usual = family.pieces(name, shape, model)
    ways = (usual, *(list(row.pieces(name, shape, model)) for row in family.other_tensors))
    return next((way for way in ways if way and way[0].theirs in names), usual)
