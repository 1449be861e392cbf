"""The description of one layer. Shared layers read this, and never the provider."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Literal, Self, get_args, get_origin

from megaloom.core.errors import UserError, either, suggest
from megaloom.core.sharding import Init
from megaloom.models.rope_scaling import RopeScaling

Activation = Literal["gelu", "gelu_tanh", "relu", "squared_relu", "silu", "swiglu", "geglu", "geglu_tanh"]
NormType = Literal["layernorm", "rmsnorm"]
NormPlacement = Literal["pre", "post", "sandwich"]
DropPolicy = Literal["sequence", "position", "weight"]
RouterCounts = Literal["choices", "megatron"]

GATED = ("swiglu", "geglu", "geglu_tanh")


_MAY_BE_ZERO = ("dropout", "shared_size", "bias_rate", "count")
_IN_TRAINING_ONLY = (
    "dropout",
    "capacity_factor",
    "drop_policy",
    "sinkhorn",
    "counts",
    "balance_loss",
    "z_loss",
    "bias_rate",
    "init",
    "output_init",
    "key",
)


class _Description:
    def __post_init__(self) -> None:
        for each in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, each.name)
            is_off = value == 0 and each.name in _MAY_BE_ZERO
            is_amount = type(value) in (int, float) and each.type is not Init  # Weights may start anywhere.
            if is_amount and not (0 < value < math.inf or is_off):
                raise UserError(f"A layer's {each.name} must be above 0, not {value}.")
            if get_origin(each.type) is Literal and value not in get_args(each.type):
                choices = either(map(str, get_args(each.type)))
                raise UserError(f"A layer's {each.name} must be {choices}, not {value!r}.")

    def updated(self, **changes: Any) -> Self:
        """A copy with other values. A dictionary changes a part, as in `updated(attention={"window": 512})`."""
        fields = [each.name for each in dataclasses.fields(self) if each.init]  # type: ignore[arg-type]
        for name, value in changes.items():
            if name not in fields:
                raise UserError(f"{type(self).__name__} has no {name}. {suggest(name, fields)}")
            if not isinstance(value, dict):
                continue
            if name == "scaling":
                changes[name] = RopeScaling(**value)
            elif (part := getattr(self, name)) is None:
                raise UserError(f"The layer has no {name} to change. Turn that on in the model's fields.")
            else:
                changes[name] = part.updated(**value)
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


@dataclass(frozen=True)
class RopeConfig(_Description):
    size: int
    """How many of a head's features turn: the first ones."""
    theta: float
    scaling: RopeScaling | None
    key: str = field(init=False)
    """All of those, in a form that compiled code can compare."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", repr((self.size, self.theta, self.scaling)))
        super().__post_init__()


@dataclass(frozen=True)
class LatentConfig(_Description):
    kv_rank: int
    """The width of the vector from which all heads' keys and values come."""
    query_rank: int | None
    """The same for queries, or None if they come straight from the residual stream."""
    interleaved: bool
    """Whether RoPE pairs neighbouring features, and not the two halves."""
    eps: float | None
    """Of the norms on those two vectors, or None if they have none."""


@dataclass(frozen=True)
class AttentionConfig(_Description):
    num_heads: int
    num_kv_heads: int
    """Fewer than `num_heads` is grouped-query attention (GQA)."""
    head_size: int
    """Of queries and keys."""
    value_size: int | None
    """None for `head_size`."""
    window: int | None
    scale: float | None
    """Of the scores. None for 1 / √`head_size`."""
    dropout: float
    rope: RopeConfig | None
    qk_norm: bool
    qkv_bias: bool
    bias: bool
    soft_cap: float | None = None
    """The scores become cap × tanh(score / cap)."""
    sinks: bool = False
    """Whether each head learns one more score for its softmax, which lets it attend to nothing."""
    output_gate: bool = False
    """Whether each head's output is multiplied by a sigmoid of features that come with its query."""
    latent: LatentConfig | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dropout and (self.sinks or self.soft_cap):
            raise UserError(
                "Attention with sinks or a soft cap has no dropout. Set model.attention_dropout=0."
            )
        others = self.sinks or self.output_gate or self.qk_norm or self.num_kv_heads != self.num_heads
        if self.latent is not None and (others or self.rope is None or self.rope.size >= self.head_size):
            raise UserError(
                "Latent attention needs RoPE on a part of each head and model.num_kv_heads equal to model.num_heads, "
                "and has no qk_norm, sinks or gate."
            )


@dataclass(frozen=True)
class RecurrenceConfig(_Description):
    kind: Literal["gated_delta_net", "mamba2"]
    num_heads: int
    value_size: int
    num_key_heads: int
    """Each serves a group of heads, with its query."""
    key_size: int
    conv_size: int
    conv_bias: bool = False
    bias: bool = False
    min_step: float | None = None
    """For Mamba-2, like `max_step`."""
    max_step: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_heads % self.num_key_heads:
            raise UserError(
                f"model.recurrent_key_heads={self.num_key_heads} does not divide "
                f"model.recurrent_heads={self.num_heads}."
            )


@dataclass(frozen=True)
class ClampConfig(_Description):
    """gpt-oss's SwiGLU: gate × sigmoid(`alpha` × gate) × (value + 1), with both held within `limit`."""

    limit: float
    alpha: float


@dataclass(frozen=True)
class MLPConfig(_Description):
    size: int
    activation: Activation
    bias: bool
    clamp: ClampConfig | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.clamp is not None and self.activation != "swiglu":
            raise UserError(f"A clamped MLP needs model.activation=swiglu, not {self.activation}.")


@dataclass(frozen=True)
class ExpertsConfig(_Description):
    """They take the MLP's activation and bias. The weights of their auxiliary losses are the model's."""

    count: int
    top_k: int
    size: int
    shared_size: int
    score: Literal["softmax", "sigmoid"]
    normalize_top_k: bool
    capacity_factor: float | None
    bias_rate: float
    balance_loss: Literal["sequence", "microbatch", None]
    z_loss: bool
    keeps_bias: bool = False
    """Whether the router has the bias that steers its choice even at a `bias_rate` of 0."""
    logit_bias: bool = False
    """Whether the router's linear layer has a bias, which is trained."""
    groups: int = 1
    top_groups: int = 1
    """A token chooses only within this many groups of experts: those whose best scores add up to most."""
    group_best: int = 2
    """How many of a group's scores are added."""
    groups_by_logits: bool = False
    scale: float = 1.0
    """Of the routed experts' weights."""
    shared_gate: bool = False
    """Whether the shared expert's output is multiplied by a learned sigmoid of the token."""
    latent_size: int | None = None
    """If set, routed experts work on a projection of this width."""
    drop_policy: DropPolicy = "sequence"
    sinkhorn: bool = False
    counts: RouterCounts = "choices"

    def __post_init__(self) -> None:
        super().__post_init__()
        each, rest = divmod(self.count, self.groups)
        is_limited = self.top_groups < self.groups
        if (
            rest
            or self.top_groups > self.groups
            or (is_limited and not self.group_best <= each >= self.top_k / self.top_groups)
        ):
            raise UserError(
                f"model.expert_groups={self.groups} must cut model.num_experts={self.count} into equal groups of "
                f"{self.group_best} or more, and model.top_groups={self.top_groups} of them must hold "
                f"model.top_k={self.top_k}."
            )


@dataclass(frozen=True)
class NormConfig(_Description):
    kind: NormType
    placement: NormPlacement
    eps: float
    zero_centered: bool


@dataclass(frozen=True)
class LayerConfig(_Description):
    hidden_size: int
    attention: AttentionConfig
    mlp: MLPConfig
    experts: ExpertsConfig | None
    """If set, they take the MLP's place."""
    norm: NormConfig
    dropout: float
    """On each branch's output."""
    init: Init = field(compare=False)
    output_init: Init = field(compare=False)
    recurrence: RecurrenceConfig | None = None
    """If set, it takes attention's place."""
    branches: Literal["both", "attention", "mlp"] = "both"

    @property
    def attends(self) -> bool:
        return self.branches != "mlp" and self.recurrence is None


def at_inference(description: _Description) -> dict[str, Any]:
    """All that decides what given weights compute, under names such as `attention.window`."""
    flat: dict[str, Any] = {}
    for name, value in vars(description).items():
        if isinstance(value, _Description):
            flat |= {f"{name}.{inner}": each for inner, each in at_inference(value).items()}
        elif name not in _IN_TRAINING_ONLY:
            flat[name] = value
    if not isinstance(description, LayerConfig):
        return flat
    idle = ["attention."] * (not description.attends) + ["mlp.size"] * (description.experts is not None)
    return {name: value for name, value in flat.items() if not name.startswith(tuple(idle))}
