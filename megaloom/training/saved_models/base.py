"""What every saved model offers: its shape, a check of a config against it, and loading under any layout."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from megaloom.core import comm
from megaloom.core.checkpoint.source import TensorSource, load_weights, some_of
from megaloom.core.errors import UserError
from megaloom.core.local_model import LocalModel
from megaloom.core.optimizer import DistributedOptimizer
from megaloom.core.state import ParallelState
from megaloom.data.text_encoding import printable
from megaloom.models.building import parameter_shapes
from megaloom.models.grown import Grown
from megaloom.models.huggingface import Family
from megaloom.models.layers.lora import LoRA, Merged, is_adapter
from megaloom.models.provider import ModelProvider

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
        `vocab_size` is the model's, which may be larger than the saved one, or smaller: the tables' first rows.
        """
        shapes = {name: spec.shape for name, spec in model.specs.items()}
        tables = self._tables_to_resize(shapes, vocab_size)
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

    def _tables_to_resize(self, shapes: Shapes, vocab_size: int | None) -> Shapes:
        """The saved shapes of those parameters that have a row for each token."""
        if vocab_size in (None, self.provider.vocab_size):
            return {}
        return {
            name: shape
            for name, shape in parameter_shapes(self.provider).items()
            if shape[:1] == (self.provider.vocab_size,) and shapes.get(name) == (vocab_size, *shape[1:])
        }
