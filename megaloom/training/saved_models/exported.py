"""The tensors of an export, whether they come from a checkpoint or from a running model."""

from collections.abc import Mapping

import torch
from torch import Tensor

from megaloom.core.checkpoint import boxes
from megaloom.core.checkpoint.source import TensorSource, some_of
from megaloom.core.errors import UserError
from megaloom.models.auto.provider import TransformersProvider
from megaloom.models.auto.weights import as_in_files
from megaloom.models.building import parameter_shapes, router_biases
from megaloom.models.huggingface import Family
from megaloom.models.huggingface.names import Counterpart
from megaloom.models.layers.lora import Merged
from megaloom.models.provider import ModelProvider
from megaloom.training.saved_models.base import SavedModel, Shapes
from megaloom.training.saved_models.expressible import without_adapters


def exported(
    provider: ModelProvider,
    family: Family | None,
    weights: TensorSource,
    buffers: dict[str, Tensor],
    dtype: torch.dtype,
) -> tuple[TensorSource, list[Counterpart]]:
    """Their tensors, as pieces of a source. `family` is from `family_to_export`, and `weights` are `merged`."""
    if family is not None:
        return _WithBuffers(weights, buffers), _pieces(provider, family)
    assert isinstance(provider, TransformersProvider)
    in_files = _InFiles(provider, weights, buffers, dtype)
    return in_files, in_files.pieces


def merged(weights: TensorSource, provider: ModelProvider) -> TensorSource:
    return weights if provider.lora is None else Merged(weights, provider.lora)


def checked_weights(saved: SavedModel) -> TensorSource:
    weights = saved.weights(parameter_shapes(saved.provider))
    check_parameters(saved.name, saved.provider, weights.shapes)
    return weights


def check_parameters(owner: str, provider: ModelProvider, shapes: Shapes) -> None:
    if odd := sorted({name for name, _ in shapes.items() ^ parameter_shapes(provider).items()}):
        raise UserError(f"{owner} and its provider disagree about the parameters {some_of(odd)}.")


def _pieces(provider: ModelProvider, family: Family) -> list[Counterpart]:
    shapes = without_adapters(parameter_shapes(provider))
    pieces = [piece for name, shape in shapes.items() for piece in family.pieces(name, shape, provider)]
    for name, shape in router_biases(provider).items():
        pieces += family.buffer_pieces(name, shape, provider)
    return pieces + family.repeated_pieces(shapes, provider)


class _WithBuffers:
    def __init__(self, weights: TensorSource, buffers: dict[str, torch.Tensor]) -> None:
        self._weights, self._buffers, self.shapes = weights, buffers, weights.shapes

    def read(self, name: str, box: tuple[slice, ...]) -> torch.Tensor:
        return self._buffers[name][box] if name in self._buffers else self._weights.read(name, box)


class _InFiles:
    """A `TensorSource` by the files' names."""

    def __init__(
        self,
        provider: TransformersProvider,
        weights: TensorSource,
        buffers: Mapping[str, Tensor],
        dtype: torch.dtype,
    ) -> None:
        self._tensors = as_in_files(provider.skeleton, weights, buffers, dtype)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}

    @property
    def pieces(self) -> list[Counterpart]:
        return [
            Counterpart(name, name, boxes.whole(tensor.shape), own_dtype=tensor.dtype)
            for name, tensor in self._tensors.items()
        ]

    def read(self, name: str, box: boxes.Box) -> Tensor:
        return self._tensors[name].read(box)
