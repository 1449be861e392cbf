"""T5 (Raffel et al. 2019, arXiv:1910.10683): an encoder-decoder that is trained by span corruption."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from megaloom.core.errors import UserError
from megaloom.core.sharding import Init
from megaloom.core.tensor_parallel import normal
from megaloom.models.architecture import same_as
from megaloom.models.families.bidirectional import BidirectionalProvider
from megaloom.models.families.encoder_decoder import EncoderDecoder
from megaloom.models.huggingface import Family, Key, Keys, Tensors
from megaloom.models.layer_config import GATED, Activation, NormType
from megaloom.models.layers.attention import CrossAttention
from megaloom.models.layers.block import Block
from megaloom.models.stage_plan import Layer, StagePlan

_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gated-gelu": "geglu_tanh",
    "gated-silu": "swiglu",
    "gelu_new": "gelu_tanh",
    "silu": "silu",
    "gated-gelu_new": "geglu_tanh",
    "gated-swish": "swiglu",
}


def _read_stacks(unread: dict[str, Any]) -> dict[str, Any]:
    encoder = unread.pop("num_layers", None) or 6
    decoder = unread.pop("num_decoder_layers", None) or encoder
    return {"encoder_layers": encoder, "num_layers": encoder + decoder}


def _read_activation(unread: dict[str, Any]) -> dict[str, Any]:
    """transformers obeys a `dense_act_fn` that contradicts `feed_forward_proj`. That stays unread, and is refused."""
    named = str(unread.get("feed_forward_proj") or "relu")
    if unread.get("dense_act_fn") == ("gelu_new" if named == "gated-gelu" else named.removeprefix("gated-")):
        del unread["dense_act_fn"]
    return {}


def _read_head(unread: dict[str, Any]) -> dict[str, Any]:
    """One switch there tied the head and scaled its input. transformers 5 has a second for the scale."""
    tied, scaled = (unread.pop(key, None) for key in ("tie_word_embeddings", "scale_decoder_outputs"))
    fields = {"tie_embeddings": False not in (tied, scaled)}
    return fields | ({"scale_head_input": True} if scaled and tied is False else {})


def _stack(name: str, mlp_index: int) -> list[Tensors]:
    ours, theirs = name + ".{layer}.", name + ".block.{layer}.layer."
    up, mlp = ours + "mlp.up", f"{theirs}{mlp_index}.DenseReluDense."
    return [
        Tensors(f"{name}_positions", f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias"),
        Tensors(ours + "attention_norm", theirs + "0.layer_norm"),
        Tensors(ours + "attention.qkv", *(f"{theirs}0.SelfAttention.{part}" for part in "qkv")),
        Tensors(ours + "attention.output", theirs + "0.SelfAttention.o"),
        Tensors(ours + "mlp_norm", f"{theirs}{mlp_index}.layer_norm"),
        Tensors(up, mlp + "wi", when=lambda model, layer: model.activation not in GATED),
        Tensors(up, mlp + "wi_0", mlp + "wi_1", when=lambda model, layer: model.activation in GATED),
        Tensors(ours + "mlp.down", mlp + "wo"),
    ]


_OURS, _THEIRS = "decoder.{layer}.cross_attention", "decoder.block.{layer}.layer.1."

_T5 = Family(
    model_type="t5",
    architecture="T5ForConditionalGeneration",
    keys=[
        Keys(
            _read_stacks,
            lambda model: {"num_layers": model.encoder_layers, "num_decoder_layers": model.decoder_layers},
        ),
        Keys(_read_head, lambda model: {"tie_word_embeddings": model.tie_embeddings}),
        Key("d_model", "hidden_size", 512),
        Key("num_heads", "num_heads", 8),
        Key("d_kv", "head_size", 64),
        Key("d_ff", "ffn_size", 2048),
        Key("vocab_size", "vocab_size", 32128),
        Keys(_read_activation, lambda _: {}),
        Key("feed_forward_proj", "activation", "relu", values=_ACTIVATIONS),
        Key("layer_norm_epsilon", "norm_eps", 1e-6),
        Key("relative_attention_num_buckets", "relative_buckets", 32),
        Key("relative_attention_max_distance", "relative_max_distance", 128),
        Key("decoder_start_token_id", "decoder_start_token", 0),
        Key("dropout_rate", "hidden_dropout"),
    ],
    fixed_keys={"is_encoder_decoder": True},
    ignored_keys=["n_positions", "initializer_factor", "is_gated_act", "classifier_dropout"],
    tensors=[
        Tensors("embedding", "shared"),
        *_stack("encoder", mlp_index=1),
        Tensors("encoder_norm", "encoder.final_layer_norm"),
        *_stack("decoder", mlp_index=2),
        Tensors(_OURS + "_norm", _THEIRS + "layer_norm"),
        Tensors(_OURS + ".query", _THEIRS + "EncDecAttention.q"),
        Tensors(_OURS + ".kv", _THEIRS + "EncDecAttention.k", _THEIRS + "EncDecAttention.v"),
        Tensors(_OURS + ".output", _THEIRS + "EncDecAttention.o"),
        Tensors("final_norm", "decoder.final_layer_norm"),
        Tensors("head", "lm_head"),
    ],
    ignored_tensors=["*.EncDecAttention.relative_attention_bias.weight"],
    tied_tensors={f"{stack}.embed_tokens.weight": "shared.weight" for stack in ("encoder", "decoder")},
    heads_divide_hidden=False,
)


def _target_ratio(mask_share: float, mean_span: float) -> float:
    """A target's length over its input's. Both have a sentinel for each span."""
    spans = mask_share / mean_span
    return (mask_share + spans) / (1 - mask_share + spans)


def _default_decoder_length(fields: dict[str, Any]) -> int | None:
    """None until `max_positions` has been filled in from the data."""
    if (inputs := fields["max_positions"]) is None:
        return None
    # Two more, for the end token and for spans that round up.
    needed = inputs * _target_ratio(fields["mask_share"], fields["mean_span"]) + 2
    rounded = 16 * math.ceil(needed / 16)  # So that tensor-parallel ranks can share it.
    return min(rounded, inputs) if fields["positions"] == "learned" else rounded


class T5Provider(BidirectionalProvider):
    """`num_layers` counts both stacks, the encoder first."""

    huggingface = _T5
    training_fields = BidirectionalProvider.training_fields | {"decoder_length", "mean_span", "sentinels"}

    activation: Activation = "relu"
    norm: NormType = "rmsnorm"
    norm_eps: PositiveFloat = 1e-6
    positions: Literal["relative", "learned", "rope", "none"] = "relative"  # type: ignore[assignment]
    bias: bool = False
    scale_scores: bool = False

    encoder_layers: PositiveInt = Field(default_factory=lambda fields: max(fields["num_layers"] // 2, 1))
    """How many of `num_layers` are the encoder's. Default: half."""
    relative_buckets: Annotated[int, Field(ge=4)] = 32
    relative_max_distance: PositiveInt = 128
    """From here on, all distances share a bucket."""
    scale_head_input: bool = same_as("tie_embeddings")
    """Divide the head's input by √`hidden_size`. Default: `tie_embeddings`."""
    decoder_start_token: NonNegativeInt = 0
    mean_span: Annotated[float, Field(ge=1)] = 3.0
    """Tokens in an average corrupted span."""
    decoder_length: PositiveInt | None = Field(default_factory=_default_decoder_length)
    """Tokens in a sample's target. Default: enough for an input of `max_positions`."""
    sentinels: PositiveInt = 100
    """How many tokens `<extra_id_N>` there are to stand for spans."""

    @model_validator(mode="after")
    def _check_stacks(self) -> Self:
        if self.encoder_layers >= self.num_layers:
            raise ValueError(
                f"model.num_layers={self.num_layers} counts both stacks, so it must be above "
                f"model.encoder_layers={self.encoder_layers}."
            )
        if self.relative_max_distance <= self.relative_buckets // 2:
            raise ValueError(
                f"model.relative_max_distance={self.relative_max_distance} must be above half of "
                f"model.relative_buckets={self.relative_buckets}."
            )
        if self.positions != "relative" and (self.relative_buckets, self.relative_max_distance) != (32, 128):
            raise ValueError(
                f"model.relative_* have no effect with model.positions={self.positions}. Remove them."
            )
        if self.num_experts or self.qk_norm:
            raise ValueError("t5 has neither experts nor model.qk_norm. Remove those keys.")
        return self

    @property
    def decoder_layers(self) -> int:
        return self.num_layers - self.encoder_layers

    @property
    def embedding_init(self) -> Init:
        # So that the logits start out as large with the scale as without.
        return normal(self.init_std * self.hidden_size**0.5) if self.scale_head_input else self.init

    def build_model(self, stage: StagePlan) -> EncoderDecoder:
        return EncoderDecoder(self, stage)

    def build_block(self, layer: Layer) -> nn.Module:
        cross = CrossAttention(layer) if layer.index >= self.encoder_layers else None
        return Block(layer, self.build_attention(layer), self.build_mlp(layer), cross_attention=cross)

    def objective(self) -> dict[str, Any]:
        spans = {"mask_share": self.mask_share, "mean_span": self.mean_span}
        target = {"decoder_length": self.decoder_length, "start_token": self.decoder_start_token}
        return {"name": "corrupted_spans", **spans, **target}

    def special_tokens(self) -> list[str]:
        return [f"<extra_id_{number}>" for number in range(self.sentinels)]

    def check_run(self, parallel: Any, data: Any) -> None:
        super().check_run(parallel, data)
        targets = self._targets(data.seq_length)
        if parallel.sequence_parallel and targets % parallel.tp:
            raise UserError(
                f"With parallel.sequence_parallel, parallel.tp={parallel.tp} must divide "
                f"model.decoder_length={targets}."
            )
        if self.positions == "learned" and targets > (self.max_positions or data.seq_length):
            raise UserError(f"model.decoder_length={targets} is beyond model.max_positions. Raise that.")

    def shrink(self, changes: dict[str, Any]) -> dict[str, Any]:
        if "max_positions" not in changes:
            return changes
        length, ratio = changes["max_positions"], _target_ratio(self.mask_share, self.mean_span)
        unit = math.gcd(length, changes.get("num_heads", self.num_heads))  # So that tp divides it.
        # Two more, since a short sample's spans round up further.
        targets = min(math.ceil((length * ratio + 2) / unit) * unit, length * math.ceil(ratio))
        changes = changes | {"decoder_length": targets, "max_positions": max(length, targets)}
        if "num_layers" not in changes:
            return changes
        # Each span takes a sentinel and at least one token of the target.
        sentinels = min(self.sentinels, max(targets // 2, 1))
        return changes | {"encoder_layers": changes["num_layers"] // 2, "sentinels": sentinels}

    def _example_batch(self, length: int) -> dict[str, Tensor]:
        source, target = super()._example_batch(length), super()._example_batch(self._targets(length))
        return source | {"decoder_tokens": target["tokens"], "labels": target["labels"]}

    def _targets(self, seq_length: int) -> int:
        """`decoder_length`, also before its default is known."""
        return self.decoder_length or _default_decoder_length(dict(self, max_positions=seq_length)) or 1
