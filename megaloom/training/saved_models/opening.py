"""Tells from a name which kind of saved model it is."""

import os

from megaloom.core.checkpoint.foreign import is_megatron
from megaloom.core.errors import UserError
from megaloom.core.paths import place_of
from megaloom.core.stores.path import StorePath
from megaloom.models.auto.provider import TransformersProvider
from megaloom.models.families.registry import BUILT_IN, provider_name
from megaloom.models.huggingface.folder import CONFIG, Folder
from megaloom.models.provider import ModelProvider
from megaloom.training.saved_models.auto import TransformersModel
from megaloom.training.saved_models.base import SavedModel
from megaloom.training.saved_models.huggingface import HuggingFaceModel
from megaloom.training.saved_models.runs import MegatronModel, SavedRun


def is_run(name: str) -> bool:
    """Whether `init_from` takes it for a run or a checkpoint, and not for a Hugging Face name or folder."""
    if isinstance(path := place_of(name), StorePath):
        return not (path / CONFIG).exists()
    return bool(name) and os.path.isdir(path) and not os.path.lexists(path / CONFIG)


def open_saved_model(
    name: str, kind: type[ModelProvider] | None = None, shape_only: bool = False, trusts_code: bool = False
) -> SavedModel:
    """Read the config of a run, a checkpoint, or a Hugging Face name or folder. No weights are read yet.

    `kind` is the provider that the user named, if any. With `shape_only`, the folder need have no weights.
    """
    path = place_of(name)
    if name and is_megatron(path):
        return MegatronModel(name, kind)
    if is_run(name):
        if any(path.glob("adapter_config.json")):
            raise UserError(
                f"{name} holds only adapters. Name the run, or an export of it without --adapter."
            )
        if any(path.glob("model*.safetensors")):
            raise UserError(f"{name} has weights but no {CONFIG}. Copy the whole Hugging Face folder.")
        return SavedRun(name, kind, trusts_code)
    folder = Folder(name)
    model_type = folder.config.get("model_type")
    if kind is None or not issubclass(kind, TransformersProvider):
        families = {
            each: each.huggingface for each in (*filter(None, [kind]), *BUILT_IN.values()) if each.huggingface
        }
        for reader, family in families.items():
            if model_type in (family.model_type, *family.other_types):
                return HuggingFaceModel(folder, reader, kind, shape_only)
        if kind is not None:
            raise UserError(
                f"{name} has model_type={model_type!r}, which {provider_name(kind)} does not read. Leave the provider "
                "out, and transformers builds the model."
            )
    return TransformersModel(folder, kind or TransformersProvider, shape_only, trusts_code)


def open_source(provider: ModelProvider) -> SavedModel:
    """The model that `init_from` names."""
    trusts_code = isinstance(provider, TransformersProvider) and provider.trust_remote_code
    saved = open_saved_model(str(provider.init_from), type(provider), trusts_code=trusts_code)
    if isinstance(saved, TransformersModel) and isinstance(provider, TransformersProvider):
        saved.read_for(provider)
    return saved
