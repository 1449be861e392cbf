"""A family of Hugging Face models: one table of config keys and one of tensors, for both directions."""

import itertools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from megaloom.core.checkpoint import boxes
from megaloom.core.errors import UserError
from megaloom.models.architecture import EMBEDDING, Architecture
from megaloom.models.huggingface import idle_keys
from megaloom.models.huggingface.keys import Key, Keys, unsupported
from megaloom.models.huggingface.names import Counterpart, Tensors, matches
from megaloom.models.huggingface.rotary_keys import RotaryKeys
from megaloom.models.huggingface.stored import QUANTIZATION


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    architecture: str
    """The class in transformers."""
    keys: Sequence[Key | Keys | RotaryKeys]
    tensors: Sequence[Tensors]
    fixed_keys: Mapping[str, Any] = field(default_factory=dict)
    """Switches that we implement in one position only. An export states them."""
    ignored_keys: Sequence[str] = ()
    """Patterns for keys that don't change what the model computes."""
    ignored_tensors: Sequence[str] = ()
    """Patterns for tensors that some files carry but that are no weights, such as a causal mask."""
    optional_tensors: Sequence[str] = ()
    """Patterns for tensors that a file may lack, or may have though the model has no use for them."""
    other_tensors: Sequence[Tensors] = ()
    """Rows for other ways in which files hold a parameter. They are only read."""
    tied_tensors: Mapping[str, str] = field(default_factory=dict)
    """Second names of tensors, and their first. A file may have either, or both."""
    old_endings: Mapping[str, str] = field(default_factory=dict)
    """How names end in old files, and what that is called now."""
    base_prefix: str = "model."
    """What the names lack in a file that was saved from the model without its head."""
    heads_divide_hidden: bool = True
    """Whether transformers insists on that, even where the head size is given."""
    other_types: Mapping[str, str] = field(default_factory=dict)
    """Further values of `model_type`, and their classes. Of a multimodal one, `text_config` is read."""
    other_prefixes: Mapping[str, str] = field(default_factory=dict)
    """How names begin in some files, such as multimodal ones, and what stands for that in the rows."""
    unused_keys: Sequence[str] = ()
    """Keys that transformers stores and never applies. They are passed over with a note."""
    buffers: Sequence[Tensors] = ()
    """Rows for the routers' biases."""
    repeated_tensors: Mapping[str, str] = field(default_factory=dict)
    """Their copies of our parameters in each `{layer}` of multi-token prediction. They are only written."""
    unused_text_keys: Sequence[str] = ()
    """Keys that only transformers' multimodal class never applies."""

    def text_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The config of the text model, which in a multimodal folder is a section."""
        section = config.get("text_config")
        if config.get("model_type") not in self.other_types or not isinstance(section, dict):
            return dict(config)
        outer = ("architectures", "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id")
        return section | {key: value for key, value in config.items() if key in outer and value is not None}

    def read_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The provider's fields. A key that might change the model and that no row knows is refused."""
        return self._read(config)[0]

    def unknown_keys(self, config: Mapping[str, Any]) -> list[str]:
        """Those that are passed over only because transformers does so too."""
        return self._read(config)[1]

    def training_keys(self) -> list[str]:
        """Those that an export writes, but that a run doesn't inherit."""
        rows = (row for row in self.keys if isinstance(row, Key))
        return [row.theirs for row in rows if row.ours in Architecture.training_fields]

    def _read(self, config: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        unread = self.text_config(config)
        never_applied = [*self.unused_keys, *(self.unused_text_keys if "text_config" in config else ())]
        unused = [key for key in never_applied if unread.pop(key, None)]
        fields: dict[str, Any] = {}
        origins: dict[str, str] = {}
        for row in self.keys:
            for name, value in row.read(unread).items():
                origin = f"{getattr(row, 'theirs', name)}={json.dumps(value)}"
                if name in fields and fields[name] != value:
                    raise UserError(f"megaloom does not implement {origins[name]} together with {origin}.")
                fields[name], origins[name] = value, origin
        scaling = fields.get("rope_scaling")
        if scaling and scaling["type"] == "yarn" and "max_positions" in fields:
            scaling.setdefault("original_max_positions", fields["max_positions"])

        classes = unread.pop("architectures", None) or []
        # The bare model, such as LlamaModel, is whole where the head is tied.
        names = (self.architecture, f"{self.model_type}Model", f"{self.model_type}WithLMHeadModel")
        same = {name.lower().replace("_", "") for name in (*names, *self.other_types.values())}
        if not isinstance(classes, list) or {str(name).lower().replace("_", "") for name in classes} - same:
            raise unsupported("architectures", classes, f"For this family it has {self.architecture}.")
        for key, only in {"is_causal": True, **self.fixed_keys}.items():
            if (value := unread.pop(key, only)) not in (only, None):
                raise unsupported(key, value)
        known = (QUANTIZATION, *idle_keys.BOOKKEEPING, *idle_keys.GENERATION, *self.ignored_keys)
        unknown = [
            key
            for key, value in unread.items()
            if not matches(key, known) and not idle_keys.changes_nothing(key, value, fields)
        ]
        for key in unknown:
            if not idle_keys.is_unknown_to_transformers(key, config):
                way_out = "If it doesn't change the model, remove it from a copy of the folder."
                raise unsupported(key, unread[key], way_out)
        return fields, unused + unknown

    def write_config(self, model: Architecture) -> dict[str, Any]:
        config: dict[str, Any] = {"architectures": [self.architecture], "model_type": self.model_type}
        config |= self.fixed_keys
        for row in self.keys:
            config |= row.write(model)
        return config

    def pieces(self, name: str, shape: tuple[int, ...], model: Architecture) -> list[Counterpart]:
        """The tensors that make up one of our parameters. Empty if the family has no place for it."""
        return [piece for row in self.tensors for piece in row.pieces(name, shape, model)]

    def buffer_pieces(self, name: str, shape: tuple[int, ...], model: Architecture) -> list[Counterpart]:
        return [
            replace(piece, is_buffer=True) for row in self.buffers for piece in row.pieces(name, shape, model)
        ]

    def repeated_pieces(
        self, shapes: Mapping[str, tuple[int, ...]], model: Architecture
    ) -> list[Counterpart]:
        pieces = []
        for layer in range(model.num_layers, model.num_layers + model.mtp_blocks):
            for theirs, ours in self.repeated_tensors.items():
                name = ours if ours in shapes else EMBEDDING  # A tied head
                pieces.append(Counterpart(theirs.format(layer=layer), name, boxes.whole(shapes[name])))
        return pieces

    def stored_mtp_depth(self, names: Callable[[], Collection[str]], model: Architecture) -> int:
        """Only the files tell: transformers keeps the key when it drops those blocks, and some makers write none."""
        size, found = model.hidden_size, set[str]()
        for depth in itertools.count():
            pieces = self.pieces(f"mtp.depths.{depth}.mix", (size, 2 * size), model)
            if not pieces or pieces[0].theirs in found or pieces[0].theirs not in names():
                break
            found.add(pieces[0].theirs)
        return len(found)
