"""A Hugging Face model of any other family."""

import os
from pathlib import Path
from typing import Any

from torch import Tensor

from megaloom.core import comm
from megaloom.core.checkpoint import boxes
from megaloom.core.checkpoint.source import Selected, TensorSource
from megaloom.core.errors import UserError
from megaloom.data.text_encoding import printable
from megaloom.models.auto.provider import TransformersProvider
from megaloom.models.auto.weights import ModuleWeights
from megaloom.models.building import router_biases
from megaloom.models.huggingface import Family
from megaloom.models.huggingface.folder import CONFIG, Folder
from megaloom.models.huggingface.stored import check_quantization
from megaloom.models.huggingface.usage import Usage
from megaloom.models.huggingface.weights import stored_tensors
from megaloom.models.provider import ModelProvider
from megaloom.training.config import config_file
from megaloom.training.saved_models.base import SavedModel, Shapes


class TransformersModel(SavedModel):
    """A Hugging Face model that transformers builds."""

    provider: TransformersProvider

    def __init__(
        self, folder: Folder, kind: type[ModelProvider], shape_only: bool, trusts_code: bool
    ) -> None:
        self.name, self._folder, self.unused = folder.name, folder, list[str]()
        files = str(local.absolute()) if os.path.isdir(local := Path(self.name).expanduser()) else self.name
        try:
            if not shape_only:
                check_quantization(folder.config)
            fields = {"config": folder.config, "files_from": files, "trust_remote_code": trusts_code}
            self.provider = config_file.validate(kind, fields, "model")  # type: ignore[assignment]
        except UserError as error:
            raise UserError(f"{self.name}, {CONFIG}: {printable(error)}") from None
        self._wanted = self.provider

    def read_for(self, provider: TransformersProvider) -> None:
        """Its config may have fewer layers, or untie the head. New tokens are added later."""
        fields = provider.model_dump(exclude_unset=True) | {"vocab_size": self.provider.vocab_size}
        self._wanted = type(provider)(**fields)

    def tokenizer(self) -> str | None:
        return self.name if self._folder.has_tokenizer() else None

    @property
    def usage(self) -> Usage:
        return Usage.of(self._folder)

    def huggingface_config(self, family: Family) -> dict[str, Any]:
        return self.provider.config

    def weights(self, shapes: Shapes, group: comm.Group | None = None) -> TensorSource:
        skeleton, ties = self._wanted.skeleton, self.provider.skeleton.model.all_tied_weights_keys
        self._weights = ModuleWeights(
            self.name, stored_tensors(self._folder), skeleton.model, skeleton.transposed, ties
        )
        self.unused = self._weights.unused
        # Without buffers, and the second names of what is tied.
        return Selected(self._weights, set(skeleton.names.values()))

    def router_biases(self) -> dict[str, Tensor]:
        shapes = {
            name: shape for name, shape in router_biases(self._wanted).items() if name in self._weights.shapes
        }
        return {name: self._weights.read(name, boxes.whole(shape)) for name, shape in shapes.items()}
