"""`model.provider: transformers`."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Self

from pydantic import Field, NonNegativeFloat, field_validator, model_serializer
from torch import Tensor, nn

from megaloom.core.batch import required_field
from megaloom.core.errors import UserError, either
from megaloom.core.pipeline import Stage
from megaloom.core.urls import refuse_secrets
from megaloom.models.auto import limits
from megaloom.models.auto.blueprint import Blueprint, as_json, typed
from megaloom.models.auto.experts import sizes_of
from megaloom.models.auto.images import Processor
from megaloom.models.auto.shrinking import Splits, shrunk, with_top_k
from megaloom.models.auto.skeleton import Skeleton, skeleton_of
from megaloom.models.auto.stage import TransformersStage
from megaloom.models.auto.survey import survey_of
from megaloom.models.huggingface.stored import QUANTIZATION
from megaloom.models.provider import SOURCES, ModelProvider
from megaloom.models.stage_plan import StagePlan

_INHERITED = {*SOURCES, "lora", "freeze", "label_smoothing", "balance_loss_weight"}
_FROM_DATA = {"vocab_size", "max_positions"}
_IMAGE_SHARE = 0.5  # Of a sample's tokens, as the balance of the stages assumes.


class TransformersProvider(ModelProvider):
    """Any decoder that transformers builds. Its shape is in `config`, in transformers' own keys."""

    huggingface = None
    tokens_without_rows = 1  # A multimodal tokenizer's image token, beside its text model
    training_fields: ClassVar[frozenset[str]] = ModelProvider.training_fields | {"images"}

    config: dict[str, Any] = Field(default={})
    """What config.json holds. With `init_from` or `config_from`, only the keys to change."""
    files_from: str | None = None
    """The Hugging Face name or folder with the model's processor and code. Default: that of the source."""
    trust_remote_code: bool = False
    """Run the Python code in that folder, for a model that transformers does not have."""
    images: bool | None = None
    """Whether batches may hold images. Without them a vision tower is frozen. Default: for conversations."""
    shrunken_config: dict[str, Any] = Field(default={})
    """Keys for the narrow copy that is tried before training, where its own sizes don't fit the model."""
    balance_loss_weight: NonNegativeFloat = 0.0
    """For the router's softmax, over each sequence."""

    @classmethod
    def own_fields(cls) -> list[str]:
        return [
            name for name in cls.model_fields if name in _INHERITED or name not in ModelProvider.model_fields
        ]

    @classmethod
    def shape_fields(cls) -> list[str]:
        return ["config", "vocab_size"]

    @property
    def blueprint(self) -> Blueprint:
        how = self.files_from, self.trust_remote_code, bool(self.images), json.dumps(self.shrunken_config)
        return Blueprint(json.dumps(self.config), *how)

    @property
    def skeleton(self) -> Skeleton:
        return skeleton_of(self.blueprint)

    def shrunken(self, parallel: Any, length: int) -> Self:
        """A narrow copy that the layout can split, with no dropout. `length` is that of the run's samples."""
        splits_heads = parallel.cp if parallel.context_parallel == "all_to_all" else 1
        splits = Splits(max(parallel.tp, parallel.expert_tp or 1), splits_heads, parallel.ep, length)
        fields = self.model_dump() | dict.fromkeys(SOURCES)
        return type(self)(**fields | {"config": json.loads(shrunk(self.blueprint, splits).text)})

    def build_model(self, stage: StagePlan) -> Stage:
        return TransformersStage(self, stage)

    def loss_weights(self) -> dict[str, float]:
        return {"lm": 1.0} | ({"balance": self.balance_loss_weight} if self.balance_loss_weight else {})

    def loss_counts(self, batch: Any) -> dict[str, Tensor | float]:
        counts = {"lm": super().loss_counts(batch)["lm"]}
        if self.balance_loss_weight:
            counts["balance"] = len(required_field(batch, "labels")) * len(self.skeleton.experts)
        return counts

    def tally_sizes(self) -> dict[str, int]:
        return {path: sizes_of(stacked)[0] for path, stacked in self.skeleton.experts.items()}

    def check_tensor_parallel(self, tp: int) -> None:
        """`check_run` does, by the model's plan."""

    def check_run(self, parallel: Any, data: Any) -> None:
        limits.check_layout(self.blueprint, parallel)
        limits.check_packing(self.blueprint, data)
        if self.init_from is None:
            limits.check_start(self.blueprint)

    def all_experts(self) -> dict[str, Any]:
        return {"config": with_top_k(self.config, self.num_experts)}

    def _processor(self) -> Processor | None:
        if self.images:
            return Processor.of(self.blueprint)
        with suppress(UserError):  # Text alone can do without, but for a chat template that only it has.
            if self._has_vision_tower and (processor := Processor.of(self.blueprint)).chat_template:
                return replace(processor, takes_images=False)
        return None

    def _load_tallies(self) -> list[str]:
        return list(self.skeleton.experts)

    def _stored_buffers(self) -> dict[str, tuple[int, ...]]:
        stored = self.skeleton.model.state_dict()
        return {
            name: tuple(each.shape) for name, each in self.skeleton.model.named_buffers() if name in stored
        }

    def _settled_by(self, data: Any) -> dict[str, Any]:
        return (
            {} if self.images is not None else {"images": bool(data.conversations and self._has_vision_tower)}
        )

    def _flops_beside_text(self, length: int) -> float:
        """The vision tower's, from how many rows its matrices meet in a shrunken copy."""
        sizes = {name: each.numel() for each, name in self.skeleton.names.items()}
        by_token = (
            (2 if self.lora or self._freezes(name) else 6) * rows * sizes[name]
            for name, rows in (survey_of(self.blueprint).tower_rows if self.images else {}).items()
            if name in sizes
        )
        return sum(by_token) * length * _IMAGE_SHARE

    def _possible_cuts(self, cuts: list[int], is_given: bool) -> list[int]:
        allowed = limits.open_cuts(self.blueprint) or cuts  # With none, `check_run` refuses a pipeline.
        if is_given and (closed := [cut for cut in cuts if cut not in allowed]):
            raise UserError(
                f"parallel.layers_per_stage begins a stage at layer {closed[0]}, which needs more of the layers before "
                f"it than the residual stream. A stage may begin at {either(allowed)}."
            )
        return [min(allowed, key=lambda each: abs(each - cut)) for cut in cuts]

    @property
    def _has_vision_tower(self) -> bool:
        return any("image" in tower.input_modalities for tower in self.skeleton.towers.values())

    @field_validator("files_from")
    @classmethod
    def _has_no_secrets(cls, name: str | None) -> str | None:
        return name and refuse_secrets(name, "model.files_from")

    @field_validator("config", "shrunken_config")
    @classmethod
    def _as_stored(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """Quantised weights are read into plain ones."""
        try:
            return as_json(typed({name: value for name, value in keys.items() if name != QUANTIZATION}))
        except TypeError as error:
            raise ValueError(f"model.config must hold what JSON can: {error}.") from None

    def _check_shape(self) -> None:
        """The flat fields of our own families only mirror `config` here, for what plans and logs a run."""
        if "model_type" not in self.config:
            raise ValueError(
                "model.provider=transformers needs model.init_from, model.config_from or model.config.model_type."
            )
        for name in sorted(self.model_fields_set - _FROM_DATA - set(self.own_fields())):
            raise ValueError(
                f"model.{name} is for megaloom's own families. With model.provider=transformers, set the model's own "
                "key in model.config."
            )
        if self.vocab_size not in (None, self.skeleton.text_config.vocab_size):
            vars(self)["config"] = _with_vocabulary(self.config, self.vocab_size)
        mirrored = _mirrored(self.skeleton)
        if self.max_positions not in (None, mirrored["max_positions"]):
            raise ValueError(
                "With model.provider=transformers, set model.config.max_position_embeddings, not model.max_positions."
            )
        vars(self).update(mirrored)

    def _check_extras(self) -> None:
        skeleton, name = self.skeleton, self.blueprint.name
        if self.balance_loss_weight and not 0 < len(skeleton.experts) == len(skeleton.routers):
            raise ValueError(
                f"model.balance_loss_weight has no effect, since {name} shows no router's logits. Set it to 0."
            )
        if self.images and not self._has_vision_tower:
            raise ValueError(f"model.images=true, but {name} has no vision tower.")

    @model_serializer(mode="wrap")
    def _without_mirrors(self, dump: Any) -> dict[str, Any]:
        own = self.own_fields()
        return {name: value for name, value in dump(self).items() if name in own}


def _with_vocabulary(config: Mapping[str, Any], size: int | None) -> dict[str, Any]:
    if isinstance(config.get("text_config"), dict):
        return {**config, "text_config": _with_vocabulary(config["text_config"], size)}
    return {**config, "vocab_size": size}


def _mirrored(skeleton: Skeleton) -> dict[str, Any]:
    config = skeleton.text_config
    keys = config.to_dict()

    def size(name: str, otherwise: int) -> int:
        value = keys.get(config.attribute_map.get(name, name))
        return value if type(value) is int and value > 0 else otherwise

    hidden, heads = size("hidden_size", 1), size("num_attention_heads", 1)
    limit = size("max_position_embeddings", 2**31 - 1)
    tables = {module.weight for module in skeleton.model.modules() if isinstance(module, nn.Embedding)}
    tables.discard(getattr(skeleton.model.get_input_embeddings(), "weight", None))
    has_table = any(
        limit <= len(each) <= limit + 8 and ("pos" in name or each in tables)
        for each, name in skeleton.names.items()
        if each.ndim
    )
    sizes = {
        "num_layers": len(skeleton.layers),
        "vocab_size": config.vocab_size,
        "hidden_size": hidden,
        "num_heads": heads,
        "num_kv_heads": size("num_key_value_heads", heads),
        "head_size": size("head_dim", max(hidden // heads, 1)),
        "ffn_size": size("intermediate_size", 4 * hidden),
        "max_positions": limit,
        "positions": "learned"
        if has_table or any(each.shape[:1] == (limit,) for each in skeleton.model.buffers())
        else "none",
        "attention_dropout": max((keys.get(name) or 0.0) for name in ("attention_dropout", "attn_pdrop")),
    }
    for stacked in skeleton.experts.values():
        count, _, width = sizes_of(stacked)
        sizes |= {"num_experts": count, "expert_ffn_size": width, "top_k": size("num_experts_per_tok", 1)}
    return sizes
