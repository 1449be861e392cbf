"""Saved models, from Hugging Face, from a run or from Megatron."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from megaloom.core import comm
from megaloom.core.checkpoint import Checkpoint, boxes, open_checkpoint
from megaloom.core.checkpoint.buffers import read_buffers
from megaloom.core.checkpoint.foreign import is_megatron
from megaloom.core.checkpoint.index import BUFFERS
from megaloom.core.checkpoint.source import Selected, TensorSource, load_weights, some_of
from megaloom.core.checkpoint.store import candidates, first_sound
from megaloom.core.checkpoint.together import on_every_rank
from megaloom.core.errors import UserError
from megaloom.core.local_model import LocalModel
from megaloom.core.optimizer import DistributedOptimizer
from megaloom.core.paths import place_of
from megaloom.core.state import ParallelState
from megaloom.core.stores.path import StorePath
from megaloom.data.text_encoding import printable
from megaloom.data.tokenizers.load import load_tokenizer
from megaloom.models.auto.provider import TransformersProvider
from megaloom.models.auto.weights import ModuleWeights
from megaloom.models.building import parameter_shapes, router_biases
from megaloom.models.families.registry import BUILT_IN, NAMED, provider_name
from megaloom.models.grown import Grown
from megaloom.models.huggingface import Family
from megaloom.models.huggingface.folder import CONFIG, Folder
from megaloom.models.huggingface.stored import QUANTIZATION, check_quantization
from megaloom.models.huggingface.usage import Usage
from megaloom.models.huggingface.weights import HuggingFaceWeights, stored_tensors
from megaloom.models.layers.lora import LoRA, Merged, is_adapter
from megaloom.models.provider import SOURCES, ModelProvider, family_owner
from megaloom.training.config import config_file
from megaloom.training.megatron.checkpoint import MegatronCheckpoint

Shapes = Mapping[str, tuple[int, ...]]

# Training on longer sequences changes these on purpose, and no weight depends on them.
ROTARY_CONTEXT = ("max_positions", "rope_theta", "rope_scaling")
# Their null stands for a size that comes from the data.
_FILLED_IN = ("vocab_size", "max_positions")


class SavedModel(ABC):
    name: str
    provider: ModelProvider
    """With the saved shape. Dropout and the other choices of training are left at their defaults."""
    started_from: str | None = None
    """A run's own `model.init_from`."""
    has_own_chat_template = False
    """Whether it was trained with `data.chat_template`."""

    @property
    def loaded_from(self) -> str:
        return self.name

    @abstractmethod
    def tokenizer(self) -> str | None:
        """What to give `load_tokenizer`, if a tokenizer came with the model."""

    @abstractmethod
    def huggingface_config(self, family: Family) -> dict[str, Any]:
        """Its config.json, with the dropout and the losses' weights that it was trained with."""

    @abstractmethod
    def weights(self, shapes: Shapes, group: comm.Group | None = None) -> TensorSource:
        """`shapes` are the parameters of the model to fill. The ranks of `group` share the checking."""

    @abstractmethod
    def router_biases(self) -> dict[str, Tensor]:
        """Those that go with the last call of `weights`."""

    def stated(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Without the nulls that leave a size to the saved model. One that turns a feature off stays."""
        left_open = {
            name
            for name in self.provider.shape_fields()
            if name in _FILLED_IN or type(None) not in get_args(self._type_of(name))
        }
        return {name: value for name, value in fields.items() if value is not None or name not in left_open}

    def check_fields(self, fields: Mapping[str, Any]) -> None:
        """Refuse a field under which the weights would mean something else."""
        given = self.stated(fields)
        for name in self.provider.shape_fields():
            # A key of `config` that changes a tensor's shape is refused when that is read.
            may_change = name == "config" or (self.provider.positions != "learned" and name in ROTARY_CONTEXT)
            if name not in given or may_change:
                continue
            with suppress(ValidationError):  # The config's own check words that better.
                value = TypeAdapter(self._type_of(name)).validate_python(given[name])
                saved = getattr(self.provider, name)
                if name == "vocab_size" and value > saved:
                    self._check_growth(value, given.get("lora", self.provider.lora))
                elif value != saved and (name, value) != ("mtp_depth", 0):
                    raise UserError(
                        f"model.{name}={value} contradicts {self.name}, whose weights are for {name}={saved}. "
                        "Leave the key out, or give it that value."
                    )
        self._check_adapters(given.get("lora"))

    def _check_growth(self, size: int, lora: object) -> None:
        growth = f"model.vocab_size={size} adds tokens to the {self.provider.vocab_size} of {self.name}"
        if lora is not None:
            raise UserError(f"{growth}, but model.lora would freeze their rows. Train them without it first.")

    def _type_of(self, name: str) -> Any:
        return type(self.provider).model_fields[name].annotation

    def _check_adapters(self, given: object) -> None:
        if self.provider.lora is None or not isinstance(given, dict | LoRA):
            return
        saved = self.provider.lora.model_dump()
        with suppress(ValidationError):
            for key, value in LoRA.model_validate(saved | dict(given)):
                if value != saved[key]:
                    raise UserError(
                        f"model.lora.{key}={value} contradicts {self.name}, whose adapters have "
                        f"{key}={saved[key]}. Leave the key out, or export the run, which merges them, and "
                        "start from that folder."
                    )

    def load_into(
        self,
        model: LocalModel[Any],
        optimizer: DistributedOptimizer | None,
        state: ParallelState,
        allow_new: bool = False,
        vocab_size: int | None = None,
    ) -> list[str]:
        """Fill this rank's slices. With `allow_new`, parameters that weren't saved are left, and returned.

        New adapters are always allowed, since they start as no change. A model with none gets saved ones merged.
        `vocab_size` is the model's, which may be larger than the saved one.
        """
        shapes = {name: spec.shape for name, spec in model.specs.items()}
        tables = self._tables_to_grow(shapes, vocab_size)
        dropped = self._dropped_mtp(shapes)
        weights = self.weights({**shapes, **tables, **dropped}, state.host)
        if self.provider.lora is not None and not any(map(is_adapter, model.specs)):
            weights = Merged(weights, self.provider.lora)
        if tables:
            weights = Grown(weights, {name: shapes[name] for name in tables})
        if unused := [name for name in weights.shapes if name not in model.specs and name not in dropped]:
            raise UserError(f"{self.name} holds {printable(some_of(unused))}, which the model lacks.")
        new = {name for name in model.specs.keys() - weights.shapes.keys() if allow_new or is_adapter(name)}
        specs = {name: spec for name, spec in model.specs.items() if name not in new}
        parameters = {name: parameter for name, parameter in model.parameters.items() if name in specs}
        load_weights(weights, replace(model, parameters=parameters, specs=specs), optimizer)
        self._load_buffers(model, state)
        return [name for name in model.specs if name in new and not is_adapter(name)]

    def _load_buffers(self, model: LocalModel[Any], state: ParallelState) -> None:
        biases = self.router_biases()
        for name, buffer in (each for stage in model.stages.values() for each in stage.named_buffers()):
            if name in biases:
                buffer.copy_(biases[name])

    def _dropped_mtp(self, shapes: Shapes) -> Shapes:
        """The saved blocks of multi-token prediction, if the model does without."""
        if not self.provider.mtp_depth or any(name.startswith("mtp.") for name in shapes):
            return {}
        return {
            name: shape for name, shape in parameter_shapes(self.provider).items() if name.startswith("mtp.")
        }

    def _tables_to_grow(self, shapes: Shapes, vocab_size: int | None) -> Shapes:
        """The saved shapes of those parameters that have a row for each token."""
        if vocab_size in (None, self.provider.vocab_size):
            return {}
        return {
            name: shape
            for name, shape in parameter_shapes(self.provider).items()
            if shape[:1] == (self.provider.vocab_size,) and shapes.get(name) == (vocab_size, *shape[1:])
        }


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
        self.provider = _saved_provider(name, provider_name(owner), fields, kind or owner)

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


class SavedRun(SavedModel):
    def __init__(self, name: str, kind: type[ModelProvider] | None, trusts_code: bool = False) -> None:
        self.name, self._path = name, place_of(name)
        self.checkpoint = self._newest()
        fields, self._data = (dict(self.checkpoint.config.get(key) or {}) for key in ("model", "data"))
        saved_as, self.started_from = str(fields.pop("provider", None)), fields.get("init_from")
        self.has_own_chat_template = bool(self._data.get("chat_template"))
        if fields.get("trust_remote_code") and not trusts_code:
            raise UserError(
                f"{name} was trained with code from {printable(fields.get('files_from'))}, which is not run unasked. "
                "If you trust it, pass --trust-remote-code, or set model.trust_remote_code=true."
            )
        if kind is None and saved_as not in NAMED:
            raise UserError(
                f"{name} was trained with the provider {printable(saved_as)}, and code that a checkpoint names is "
                "not run unasked. If you trust it, name it with --provider, or in a config as model.provider."
            )
        if fields.get("positions") == "rope":
            fields["max_positions"] = max(fields.get("max_positions") or 1, self._data.get("seq_length", 1))
        self.provider = _saved_provider(name, saved_as, fields, kind or NAMED[saved_as])

    def _newest(self) -> Checkpoint:
        """A run's checkpoints all have one shape. Which has sound weights takes a pass over them, so it waits."""
        return first_sound(candidates(self._path), Checkpoint.check_files, None)

    @property
    def loaded_from(self) -> str:
        return str(self.checkpoint.path)

    def tokenizer(self) -> str | None:
        folder = self.checkpoint.tokenizer_folder
        return None if folder is None else str(folder)

    def huggingface_config(self, family: Family) -> dict[str, Any]:
        fields = self.checkpoint.config.get("model") or {}
        own = {name: fields[name] for name in self.provider.training_fields if name in fields}
        return family.write_config(self.provider.model_copy(update=own))

    def _check_growth(self, size: int, lora: object) -> None:
        super()._check_growth(size, lora)
        if names := self.provider.special_tokens():
            tokenizer = None if (spec := self.tokenizer()) is None else load_tokenizer(spec)
            if lacking := [name for name in names if tokenizer is None or tokenizer.token_id(name) is None]:
                raise UserError(
                    f"model.vocab_size={size} would move {some_of(lacking)}, which have the last ids of {self.name}. "
                    "Export the run, add your tokens to the export's tokenizer, and start from that folder."
                )

    def weights(self, shapes: Shapes, group: comm.Group | None = None) -> TensorSource:
        self.checkpoint = open_checkpoint(self._path, group)
        return self.checkpoint.weights

    def router_biases(self) -> dict[str, Tensor]:
        return {name: self.checkpoint.section(BUFFERS).read(name) for name in router_biases(self.provider)}

    def _load_buffers(self, model: LocalModel[Any], state: ParallelState) -> None:
        read_buffers(self.checkpoint, model, state)


class MegatronModel(SavedRun):
    checkpoint: MegatronCheckpoint

    def _newest(self) -> Checkpoint:
        return MegatronCheckpoint(Path(str(self._path)))

    def tokenizer(self) -> str | None:
        return self.checkpoint.tokenizer()

    def weights(self, shapes: Shapes, group: comm.Group | None = None) -> TensorSource:
        share = slice(None) if group is None else slice(group.rank, None, group.size)
        on_every_rank(lambda: self.checkpoint.check_files(share), group)
        return self.checkpoint.weights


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


def _saved_provider(
    name: str, saved_as: str, fields: Mapping[str, Any], kind: type[ModelProvider]
) -> ModelProvider:
    if kind in NAMED.values() and provider_name(kind) != saved_as:
        raise UserError(
            f"The provider {provider_name(kind)} contradicts {name}, whose weights are for {printable(saved_as)}. "
            "Name that provider."
        )
    if kind in NAMED.values() and (unknown := [key for key in fields if key not in kind.model_fields]):
        raise UserError(
            f"{name} sets model.{printable(unknown[0])}, which this release lacks. Upgrade megaloom."
        )
    kept = kind.model_fields.keys() - kind.training_fields - set(SOURCES)
    return config_file.validate(kind, {key: value for key, value in fields.items() if key in kept}, "model")
