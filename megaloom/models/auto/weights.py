"""Between a module's tensors and those in its files, through transformers' own table of conversions."""

import copy
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from megaloom.core.checkpoint import boxes
from megaloom.core.checkpoint.boxes import Box
from megaloom.core.checkpoint.source import TensorSource, some_of
from megaloom.core.errors import UserError
from megaloom.models.auto.blueprint import explained, library
from megaloom.models.auto.deferred import Deferred
from megaloom.models.auto.skeleton import Anatomy
from megaloom.models.huggingface.stored import StoredTensor
from megaloom.models.huggingface.weights import DTYPE_CODES

_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
_DTYPES |= {"I64": torch.int64, "I32": torch.int32, "U8": torch.uint8, "BOOL": torch.bool}
_COMPARED_AT_ONCE = 2**24  # elements


class ModuleWeights:
    """A `TensorSource` of a module's parameters and stored buffers. Opening it reads no more than what is tied."""

    def __init__(
        self,
        where: str,
        stored: Mapping[str, StoredTensor],
        model: nn.Module,
        transposed: Collection[str] = (),
        ties: Mapping[str, str] | None = None,
    ) -> None:
        """Those in `transposed` are given as [out, in]. What the files lack because of their own `ties` is a copy."""
        self._where, wanted = where, model.state_dict(keep_vars=True)
        found = {key: _deferred(where, key, tensor) for key, tensor in stored.items()}
        if hasattr(model, "all_tied_weights_keys"):
            with explained(f"transformers can't convert the weights of {where}"):
                found = dict(_converted(found, model, wanted))
        found |= {
            name: found[first] for name, first in (ties or {}).items() if name not in found and first in found
        }
        self.unused = _unless(model, "unexpected", [name for name in found if name not in wanted])
        """What the files hold and the module has no place for."""

        names: dict[Tensor, list[str]] = {}
        for name, tensor in wanted.items():
            names.setdefault(tensor, []).append(name)
        self._tensors: dict[str, Any] = {}
        for tensor, aliases in names.items():
            if present := [name for name in aliases if name in found]:
                self._check(present, found, tensor.shape)
                self._tensors |= dict.fromkeys(aliases, found[present[0]])
        if missing := _unless(model, "missing", [name for name in wanted if name not in self._tensors]):
            raise UserError(f"{where} lacks {some_of(missing)}, which the model has.")
        self._tensors |= {name: self._tensors[name].mT for name in transposed}
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}

    def read(self, name: str, box: Box) -> Tensor:
        return self._tensors[name].read(box)

    def _check(self, names: list[str], found: Mapping[str, Deferred], shape: torch.Size) -> None:
        first, *others = names
        for name in names:
            if found[name].shape != shape:
                raise UserError(
                    f"{self._where}: {name} has the shape {tuple(found[name].shape)}, and the model's {tuple(shape)}."
                )
        for name in others:
            parts = boxes.cut_to_size(boxes.whole(shape), _COMPARED_AT_ONCE)
            if found[name] is not found[first] and not all(
                found[first].read(box).equal(found[name].read(box)) for box in parts
            ):
                raise UserError(
                    f"{self._where}: the model ties {name} to {first}, but their values differ. Untie them, as with "
                    "model.config.tie_word_embeddings=false."
                )


def as_in_files(
    anatomy: Anatomy, weights: TensorSource, buffers: Mapping[str, Tensor], dtype: torch.dtype
) -> dict[str, Any]:
    """`Deferred` tensors, named and laid out as in the files that the model's makers publish."""
    tensors = {name: Deferred(each.shape, each.dtype, each.__getitem__) for name, each in buffers.items()}
    for name, shape in weights.shapes.items():
        tensor: Any = Deferred(shape, dtype, lambda box, name=name: weights.read(name, box))  # type: ignore[misc]
        tensors[name] = tensor.mT if name in anatomy.transposed else tensor
    with explained("transformers can't convert the weights"):
        return library("core_model_loading").revert_weight_conversion(anatomy.model, tensors)


def _deferred(where: str, key: str, tensor: StoredTensor) -> Deferred:
    if tensor.code not in _DTYPES:
        raise UserError(
            f"{where}: {key} is stored as {tensor.code}, and no quantisation that is read is named."
        )
    return Deferred(tensor.shape, _DTYPES[tensor.code], tensor.read)


def _converted(
    stored: Mapping[str, Deferred], model: Any, wanted: Mapping[str, Tensor]
) -> Iterator[tuple[str, Any]]:
    loading = library("core_model_loading")
    steps = library("conversion_mapping").get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    groups: dict[str, Any] = {}
    for key in sorted(stored, key=loading.dot_natural_key):  # Experts are stacked in this order.
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if name not in wanted:
            yield key, stored[key]
        elif pattern is None:
            yield name, stored[key]
        else:
            if name not in groups:
                groups[name] = copy.deepcopy(by_pattern[pattern])
            groups[name].add_tensor(name, key, pattern, stored[key])
    for name, group in groups.items():
        for target, tensor in group.convert(name, model=model, config=model.config).items():
            yield target, tensor[0] if isinstance(tensor, list) else tensor


def _unless(model: nn.Module, kind: str, names: list[str]) -> list[str]:
    """Without those that the model says may be so."""
    patterns = getattr(model, f"_keys_to_ignore_on_load_{kind}", None) or ()
    return [name for name in names if not any(re.search(pattern, name) for pattern in patterns)]
