"""The model's config fields, from which each layer's description follows. A family is a preset of them."""

from contextlib import suppress
from inspect import get_annotations
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)
from torch.utils.weak import WeakIdKeyDictionary

from megaloom.core.section import Section
from megaloom.core.sharding import Init
from megaloom.core.tensor_parallel import normal
from megaloom.models.layer_config import (
    GATED,
    Activation,
    AttentionConfig,
    DropPolicy,
    ExpertsConfig,
    LayerConfig,
    MLPConfig,
    NormConfig,
    NormPlacement,
    NormType,
    RopeConfig,
    RouterCounts,
)
from megaloom.models.rope_scaling import RopeScaling

Probability = Annotated[float, Field(ge=0, lt=1)]
Positions = Literal["learned", "rope", "none"]

# The logical names of the two vocabulary tables. A tied head takes the first.
EMBEDDING, HEAD = "embedding.weight", "head.weight"

_LISTS_OF_LAYERS = ("dense_layers", "full_attention_layers")

# Not kept on the provider, whose copies with other fields would take it along.
_LAYER_CONFIGS = WeakIdKeyDictionary()


def same_as(name: str) -> Any:
    return Field(default_factory=lambda fields: fields[name])


def every(period: int) -> Any:
    """A default for a list of layers: the last of each `period`."""
    return Field(default_factory=lambda fields: list(range(period - 1, fields["num_layers"], period)))


def _default_ffn_size(fields: dict[str, Any]) -> int:
    hidden = fields["hidden_size"]
    # A gated MLP has three matrices, so two thirds of the width gives about as many weights.
    return max(8 * hidden // 3 // 64, 1) * 64 if fields["activation"] in GATED else 4 * hidden


class Architecture(Section):
    training_fields: ClassVar[frozenset[str]] = frozenset(
        {"dropout", "attention_dropout", "hidden_dropout", "init_std", "scale_output_init", "label_smoothing"}
        | {"capacity_factor", "balance_loss_weight", "balance_loss_scope", "z_loss_weight", "mtp_loss_weight"}
        | {"drop_policy", "sinkhorn", "router_counts", "freeze"}
    )
    """The fields that shape training, but not what given weights compute."""
    mtp_reads_normed: ClassVar[bool] = False
    """Whether multi-token prediction reads the states after the final norm, as published blocks expect."""

    num_layers: PositiveInt = 12
    hidden_size: PositiveInt = 768
    num_heads: PositiveInt = 12
    num_kv_heads: PositiveInt = same_as("num_heads")
    """Fewer than `num_heads` gives grouped-query attention. Default: `num_heads`."""
    head_size: int = Field(default_factory=lambda fields: fields["hidden_size"] // fields["num_heads"])
    """Default: `hidden_size / num_heads`."""
    activation: Activation = "gelu"
    ffn_size: PositiveInt = Field(default_factory=_default_ffn_size)
    """Default: 4 × `hidden_size`, or with a gated activation 8/3 × it, rounded down to a multiple of 64."""
    vocab_size: PositiveInt | None = None
    """Default: the tokenizer's."""
    tie_embeddings: bool = True
    """Whether the output head is the embedding."""

    norm: NormType = "layernorm"
    norm_placement: NormPlacement = "pre"
    """Before each branch, with a final norm, or after each residual sum. `sandwich` adds to `pre` one on its output."""
    norm_eps: PositiveFloat = 1e-5
    zero_centered_gain: bool = False
    """Store a norm's gain as its difference from 1."""

    positions: Positions = "learned"
    max_positions: PositiveInt | None = None
    """The longest sequence that the model takes. Default: `data.seq_length`."""
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: RopeScaling | None = None
    rotary_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of each head that `rope` rotates."""

    bias: bool = True
    """Whether linear layers have biases."""
    qkv_bias: bool = same_as("bias")
    """Default: `bias`."""
    head_bias: bool = False
    """Whether the output head has one."""

    qk_norm: bool = False
    """Normalise each head's queries and keys."""
    scale_scores: bool = True
    """Divide attention scores by √`head_size`."""
    sliding_window: PositiveInt | None = None
    """The most tokens that one attends to, itself included."""
    full_attention_layers: list[NonNegativeInt] = Field(default=[])
    """The layers, counted from 0, that attend to all tokens where the others have a window or are recurrent."""

    num_experts: NonNegativeInt = 0
    """0 for a dense model."""
    top_k: PositiveInt = 2
    """Experts for each token."""
    expert_ffn_size: PositiveInt = same_as("ffn_size")
    """Default: `ffn_size`."""
    shared_ffn_size: NonNegativeInt = 0
    """The width of an MLP that every token takes beside its experts. For several shared experts, their sum."""
    dense_layers: list[NonNegativeInt] = Field(default=[])
    """The layers, counted from 0, that have a plain MLP in a sparse model."""
    router_score: Literal["softmax", "sigmoid"] = "softmax"
    normalize_top_k: bool = True
    """Scale the chosen experts' weights to add up to 1."""
    capacity_factor: PositiveFloat | None = None
    """In training, drop what an expert gets from one rank's microbatch beyond this many times its share."""
    drop_policy: DropPolicy = "sequence"
    """What a full expert keeps: the first sequences' tokens, those at the first positions, or the weightiest."""
    sinkhorn: bool = False
    """In training, choose experts by scores that Sinkhorn's iteration has evened out over one rank's microbatch."""
    balance_loss_weight: NonNegativeFloat = 0.01
    balance_loss_scope: Literal["sequence", "microbatch"] = "sequence"
    """What the loss balances. `microbatch`, which is Megatron's form, depends on the microbatch size."""
    z_loss_weight: NonNegativeFloat = 0.0
    """For the square of the router's log-sum-exp."""
    router_bias_rate: NonNegativeFloat = 0.0
    """Balance with no loss: after each step, move each expert's bias by this much against its load."""
    router_counts: RouterCounts = "choices"
    """`megatron`: the balance loss counts a top-k without bias or groups, and loads leave out dropped tokens."""

    mtp_depth: NonNegativeInt = 0
    """Further tokens to predict, each with one more block."""
    mtp_shared: bool = False
    """Use one block for every depth."""
    mtp_loss_weight: NonNegativeFloat = 0.1

    dropout: Probability = 0.0
    attention_dropout: Probability = same_as("dropout")
    """On attention weights. Default: `dropout`."""
    hidden_dropout: Probability = same_as("dropout")
    """On the embedding and on each branch's output. Default: `dropout`."""

    init_std: PositiveFloat = 0.02
    scale_output_init: bool = True
    """Divide `init_std` by √(2 × `num_layers`) for the projections that write to the residual stream."""
    label_smoothing: Probability = 0.0

    @model_validator(mode="before")
    @classmethod
    def _null_means_derived(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        derived = {name for name, field in cls.model_fields.items() if field.default_factory is not None}
        return {name: value for name, value in fields.items() if value is not None or name not in derived}

    @model_validator(mode="before")
    @classmethod
    def _settle_original_length(cls, fields: Any) -> Any:
        """YaRN's is written out at once, so that a later change of `max_positions` doesn't move it."""
        scaling = fields.get("rope_scaling") if isinstance(fields, dict) else None
        if isinstance(scaling, dict | RopeScaling) and isinstance(length := fields.get("max_positions"), int):
            with suppress(ValidationError):  # The field's own check words that better.
                known = RopeScaling.model_validate(scaling)
                if known.type == "yarn" and "original_max_positions" not in known.model_fields_set:
                    original = {"original_max_positions": max(round(length / known.factor), 1)}
                    return fields | {"rope_scaling": known.model_dump(exclude_unset=True) | original}
        return fields

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        self._check_shape()
        self._check_extras()
        return self

    def _check_shape(self) -> None:
        if self._is_derived("head_size") and self.hidden_size % self.num_heads:
            raise ValueError(
                f"model.num_heads={self.num_heads} does not divide model.hidden_size={self.hidden_size}. "
                "Change one of them, or set model.head_size."
            )
        if self.head_size < 1:
            raise ValueError(f"model.head_size={self.head_size} must be at least 1.")
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"model.num_kv_heads={self.num_kv_heads} does not divide model.num_heads={self.num_heads}."
            )
        if self.positions == "rope" and (self.rotary_size % 2 or not self.rotary_size):
            raise ValueError(
                f"Rotary positions turn pairs of features, but model.head_size={self.head_size} × "
                f"model.rotary_fraction={self.rotary_fraction} gives {self.rotary_size}. Make it even."
            )
        for name in ("rope_theta", "rope_scaling", "rotary_fraction"):
            if self.positions != "rope" and self._is_changed(name):
                raise ValueError(f"model.{name} needs model.positions=rope, not {self.positions}.")

    def _check_extras(self) -> None:
        sparse_only = "top_k shared_ffn_size dense_layers router_score normalize_top_k capacity_factor"
        sparse_only += (
            " balance_loss_weight balance_loss_scope z_loss_weight router_bias_rate sinkhorn router_counts"
        )
        for switch, names in (("num_experts", sparse_only), ("mtp_depth", "mtp_shared mtp_loss_weight")):
            for name in () if getattr(self, switch) else names.split():
                if self._is_changed(name):
                    raise ValueError(f"model.{name} has no effect with model.{switch}=0. Remove it.")
        if not self.num_experts and self.expert_ffn_size != self.ffn_size:
            raise ValueError("model.expert_ffn_size has no effect with model.num_experts=0. Remove it.")
        if self.capacity_factor is None and self._is_changed("drop_policy"):
            raise ValueError("model.drop_policy has no effect without model.capacity_factor. Remove it.")
        if self.sinkhorn and self.router_bias_rate:
            raise ValueError(
                "model.sinkhorn leaves no say to the router's bias. Set model.router_bias_rate=0."
            )
        if self.num_experts and self.top_k > self.num_experts:
            raise ValueError(f"model.top_k={self.top_k} is more than model.num_experts={self.num_experts}.")
        for name in _LISTS_OF_LAYERS:
            if max(layers := getattr(self, name), default=0) >= self.num_layers:
                raise ValueError(f"model.{name}={layers} must be below model.num_layers={self.num_layers}.")
        # A family that declares the field anew has other differences between its layers.
        has_pattern = sum("full_attention_layers" in get_annotations(kind) for kind in type(self).__mro__) > 1
        if self.full_attention_layers and self.sliding_window is None and not has_pattern:
            raise ValueError(
                "model.full_attention_layers has no effect without model.sliding_window. Remove it."
            )

    def _is_derived(self, name: str) -> bool:
        return name not in self.model_fields_set and type(self).model_fields[name].default_factory is not None

    def _is_changed(self, name: str) -> bool:
        field = type(self).model_fields[name]
        return bool(
            getattr(self, name) != field.get_default(call_default_factory=True, validated_data=vars(self))
        )

    @property
    def mtp_blocks(self) -> int:
        return min(self.mtp_depth, 1) if self.mtp_shared else self.mtp_depth

    def layer_config(self, index: int) -> LayerConfig:
        """The description of a layer. Those of multi-token prediction are numbered on from the last."""
        has_rope = self.positions == "rope"
        attention = AttentionConfig(
            self.num_heads,
            self.num_kv_heads,
            self.head_size,
            value_size=None,
            window=None if self.attends_fully(index) else self.sliding_window,
            scale=None if self.scale_scores else 1.0,
            dropout=self.attention_dropout,
            rope=RopeConfig(self.rotary_size, self.rope_theta, self.rope_scaling) if has_rope else None,
            qk_norm=self.qk_norm,
            qkv_bias=self.qkv_bias,
            bias=self.bias,
        )
        return LayerConfig(
            self.hidden_size,
            attention,
            MLPConfig(self.ffn_size, self.activation, self.bias),
            self.experts_config if self.is_sparse(index) else None,
            NormConfig(self.norm, self.norm_placement, self.norm_eps, self.zero_centered_gain),
            self.hidden_dropout,
            self.init,
            self.output_init,
        )

    @property
    def experts_config(self) -> ExpertsConfig:
        return ExpertsConfig(
            self.num_experts,
            self.top_k,
            self.expert_ffn_size,
            self.shared_ffn_size,
            self.router_score,
            self.normalize_top_k,
            self.capacity_factor,
            self.router_bias_rate,
            self.balance_loss_scope if self.balance_loss_weight else None,
            self.z_loss_weight > 0,
            drop_policy=self.drop_policy,
            sinkhorn=self.sinkhorn,
            counts=self.router_counts,
        )

    @property
    def layer_configs(self) -> tuple[LayerConfig, ...]:
        """For each block that a token goes through, in turn. A shared one for multi-token prediction repeats."""
        if self not in _LAYER_CONFIGS:
            last = self.num_layers + max(self.mtp_blocks, 1) - 1
            passes = range(self.num_layers + self.mtp_depth)
            _LAYER_CONFIGS[self] = tuple(self.layer_config(min(index, last)) for index in passes)
        return _LAYER_CONFIGS[self]

    @property
    def sparse_passes(self) -> list[ExpertsConfig]:
        """The mixtures of experts that a token goes through."""
        return [layer.experts for layer in self.layer_configs if layer.experts is not None]

    def is_sparse(self, layer: int) -> bool:
        """The blocks of multi-token prediction come after the last layer, and are of its kind."""
        return self.num_experts > 0 and min(layer, self.num_layers - 1) not in self.dense_layers

    def attends_fully(self, layer: int) -> bool:
        return min(layer, self.num_layers - 1) in self.full_attention_layers

    def first_layers(self, count: int) -> dict[str, Any]:
        """The fields that change with `num_layers`, if the model keeps only its first layers."""
        return {name: [layer for layer in getattr(self, name) if layer < count] for name in _LISTS_OF_LAYERS}

    def all_experts(self) -> dict[str, Any]:
        """The fields with which each token takes every expert."""
        return {"top_k": self.num_experts}

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.rotary_fraction)

    @property
    def init(self) -> Init:
        return normal(self.init_std)

    @property
    def embedding_init(self) -> Init:
        return self.init

    @property
    def output_init(self) -> Init:
        return normal(self.init_std / (2 * self.num_layers) ** 0.5) if self.scale_output_init else self.init
