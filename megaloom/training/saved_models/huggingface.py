"""A Hugging Face model of one of our families."""

from functools import cache
from typing import Any

from torch import Tensor

from megaloom.core import comm
from megaloom.core.checkpoint import boxes
from megaloom.core.checkpoint.source import TensorSource
from megaloom.core.errors import UserError
from megaloom.data.text_encoding import printable
from megaloom.models.building import router_biases
from megaloom.models.families.registry import provider_name
from megaloom.models.huggingface import Family
from megaloom.models.huggingface.folder import CONFIG, Folder
from megaloom.models.huggingface.stored import QUANTIZATION, check_quantization
from megaloom.models.huggingface.usage import Usage
from megaloom.models.huggingface.weights import HuggingFaceWeights
from megaloom.models.provider import ModelProvider, family_owner
from megaloom.training.config import config_file
from megaloom.training.saved_models.base import SavedModel, Shapes
from megaloom.training.saved_models.provider import saved_provider


class HuggingFaceModel(SavedModel):
    def __init__(
        self, folder: Folder, reader: type[ModelProvider], kind: type[ModelProvider] | None, shape_only: bool
    ) -> None:
        name, self.name, self._folder = folder.name, folder.name, folder
        assert reader.huggingface is not None
        owner, self._family = family_owner(reader), reader.huggingface
        try:
            if not shape_only:
                check_quantization(self._folder.config)
            stated = config_file.validate(owner, self._family.read_config(self._folder.config))
        except UserError as error:
            way_out = " Or set model.provider=transformers." * (
                "does not implement" in str(error) and QUANTIZATION not in str(error)
            )
            raise UserError(f"{name}, {CONFIG}: {printable(error)}{way_out}") from None
        fields = stated.model_dump()
        if not shape_only:
            fields["mtp_depth"] = self._family.stored_mtp_depth(cache(self._folder.tensor_names), stated)
        self.provider = saved_provider(name, provider_name(owner), fields, kind or owner)

    def tokenizer(self) -> str | None:
        return self.name if self._folder.has_tokenizer() else None

    @property
    def usage(self) -> Usage:
        return Usage.of(self._folder, self._family.text_config(self._folder.config))

    @property
    def is_multimodal(self) -> bool:
        return "text_config" in self._folder.config

    @property
    def unknown_keys(self) -> list[str]:
        return self._family.unknown_keys(self._folder.config)

    def huggingface_config(self, family: Family) -> dict[str, Any]:
        own = self._family.text_config(self._folder.config)
        written = family.write_config(self.provider)
        # One that the source leaves out has transformers' default, which need not be ours.
        kept = {key: value for key, value in written.items() if key not in family.training_keys()}
        return kept | {key: own[key] for key in family.training_keys() if key in own}

    def weights(self, shapes: Shapes, group: comm.Group | None = None) -> TensorSource:
        self._biases = router_biases(self.provider)
        self._weights = HuggingFaceWeights(self._folder, self._family, self.provider, shapes, self._biases)
        return self._weights

    def router_biases(self) -> dict[str, Tensor]:
        return {name: self._weights.read(name, boxes.whole(shape)) for name, shape in self._biases.items()}
