"""Qwen3-Next and Qwen3.5: three layers of Gated DeltaNet to each of gated attention, and a gated shared expert."""

from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from megaloom.models.architecture import every, same_as
from megaloom.models.families.llama import LLAMA, llama_keys, llama_tensors
from megaloom.models.families.mixtral import FUSED_EXPERTS
from megaloom.models.families.qwen import QK_NORMS, SPARSE_MLP, Qwen3Provider, expert_keys
from megaloom.models.families.recurrent import RecurrentFields
from megaloom.models.huggingface import Key, Keys, RotaryKeys, Tensors
from megaloom.models.huggingface.keys import (
    BalanceKey,
    layers_of,
    read_full_layers,
    whole_number,
    write_layer_types,
)
from megaloom.models.huggingface.multi_token import depth_keys, mixing_rows, with_mtp
from megaloom.models.layer_config import ExpertsConfig, LayerConfig

_OURS, _THEIRS, _MTP = "layers.{layer}.", "model.layers.{layer}.", "mtp.layers.{depth}."
_MIXER, _NET, _SHARED = _OURS + "attention.", _THEIRS + "linear_attn.", _THEIRS + "mlp.shared_expert"
_LINEAR = "linear_attention"
_RECURRENT = {"taps": "conv1d.weight", "log_rate": "A_log", "step_bias": "dt_bias", "norm": "norm"}


def _keys(*without: str, num_layers: int, **defaults: int) -> list[Any]:
    def read(unread: dict[str, Any]) -> dict[str, Any]:
        layers, period = layers_of(unread, num_layers), whole_number(unread, "full_attention_interval", 4, 1)
        return {
            "full_attention_layers": read_full_layers(
                unread, layers, _LINEAR, lambda each: (each + 1) % period == 0
            )
        }

    return [
        Keys(read, lambda model: write_layer_types(model, _LINEAR)),
        *llama_keys(
            "bias",
            "activation",
            *without,
            num_layers=num_layers,
            num_heads=16,
            head_size=256,
            max_positions=32768,
            **defaults,
        ),
        Key("attention_bias", "qkv_bias", False),
        Key("linear_num_value_heads", "recurrent_heads", 32),
        Key("linear_value_head_dim", "recurrent_value_size", 128),
        Key("linear_num_key_heads", "recurrent_key_heads", 16),
        Key("linear_key_head_dim", "recurrent_key_size", 128),
        Key("linear_conv_kernel_dim", "conv_size", 4),
        depth_keys("mtp_num_hidden_layers", "num_nextn_predict_layers", most=1),
        # Without images, the three axes of multimodal RoPE all have the token's position.
        RotaryKeys(default_fraction=0.25, ignored_keys=["mrope_section", "mrope_interleaved"]),
    ]


def _sparse_keys(top_k: int) -> list[Key]:
    sizes = [
        Key("moe_intermediate_size", "expert_ffn_size", 512),
        Key("shared_expert_intermediate_size", "shared_ffn_size", 512),
    ]
    return [*sizes, Key("num_experts_per_tok", "top_k", top_k), BalanceKey()]


def _parts(model: Any) -> list[int]:
    """The rows of queries, keys, values, gates, betas and steps."""
    keys = model.recurrent_key_heads * model.recurrent_key_size
    values = model.recurrent_heads * model.recurrent_value_size
    return [keys, keys, values, values, model.recurrent_heads, model.recurrent_heads]


def _by_key_head(model: Any) -> list[int]:
    """In Qwen3-Next's two matrices, each key head has its share of all parts together."""
    order: list[int] = []
    for parts in (_parts(model)[:4], _parts(model)[4:]):
        shares, start = [part // model.recurrent_key_heads for part in parts], len(order)
        for index, share in enumerate(shares):
            firsts = range(start + sum(shares[:index]), start + sum(parts), sum(shares))
            order += [first + row for first in firsts for row in range(share)]
    return order


def _tensors(recurrent_input: Tensors) -> list[Tensors]:
    rows = [
        *llama_tensors("attention.", "mlp."),
        *QK_NORMS,
        *SPARSE_MLP,
        Tensors(
            _MIXER + "qkv",
            *(f"{_THEIRS}self_attn.{part}_proj" for part in "qkv"),
            rows=lambda model: [
                n * model.head_size for n in (2 * model.num_heads, *[model.num_kv_heads] * 2)
            ],
        ),
        Tensors(
            _MIXER + "output",
            _THEIRS + "self_attn.o_proj",
            when=lambda model, layer: model.attends_fully(layer),
        ),
        Tensors(
            _MIXER + "output", _NET + "out_proj", when=lambda model, layer: not model.attends_fully(layer)
        ),
        recurrent_input,
        *(Tensors(_MIXER + ours, _NET + theirs) for ours, theirs in _RECURRENT.items()),
        Tensors(_OURS + "mlp.shared.up", _SHARED + ".gate_proj", _SHARED + ".up_proj"),
        Tensors(_OURS + "mlp.shared.down", _SHARED + ".down_proj"),
        Tensors(_OURS + "mlp.shared_gate", _SHARED + "_gate.weight"),
    ]
    return [
        *with_mtp(rows, _MTP),
        *mixing_rows("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"),
    ]


_QWEN3_5 = replace(
    LLAMA,
    model_type="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    other_types={"qwen3_5": "Qwen3_5ForConditionalGeneration"},
    keys=_keys(num_layers=32, num_kv_heads=4, ffn_size=12288, vocab_size=248320),
    fixed_keys={"hidden_act": "silu", "attn_output_gate": True, "mtp_use_dedicated_embeddings": False},
    ignored_keys=["full_attention_interval", "mamba_ssm_dtype"],
    tensors=_tensors(
        Tensors(
            _MIXER + "input",
            *(f"{_NET}in_proj_{part}" for part in ("qkv", "z", "b", "a")),
            rows=lambda model: [sum(_parts(model)[:3]), *_parts(model)[3:]],
        )
    ),
    other_tensors=with_mtp(FUSED_EXPERTS, _MTP),
    other_prefixes={"model.language_model.": "model."},
    ignored_tensors=["model.visual.*"],
    heads_divide_hidden=False,
)

_QWEN3_5_MOE = replace(
    _QWEN3_5,
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    other_types={"qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration"},
    keys=[
        *_keys("ffn_size", num_layers=40, hidden_size=2048, num_kv_heads=2, vocab_size=248320),
        Key("num_experts", "num_experts", 256),
        *_sparse_keys(top_k=8),
    ],
    ignored_keys=[*_QWEN3_5.ignored_keys, "intermediate_size"],
    fixed_keys={**_QWEN3_5.fixed_keys, "norm_topk_prob": True},
)

_QWEN3_NEXT = replace(
    _QWEN3_5,
    model_type="qwen3_next",
    architecture="Qwen3NextForCausalLM",
    other_types={},
    keys=[
        expert_keys(layers=48, experts=512),
        *_keys(num_layers=48, hidden_size=2048, num_kv_heads=2, ffn_size=5632, vocab_size=151936),
        *_sparse_keys(top_k=10),
        Key("norm_topk_prob", "normalize_top_k", True),
    ],
    tensors=_tensors(
        Tensors(
            _MIXER + "input",
            _NET + "in_proj_qkvz",
            _NET + "in_proj_ba",
            rows=lambda model: [sum(_parts(model)[:4]), sum(_parts(model)[4:])],
            order=_by_key_head,
        )
    ),
)


class Qwen35Provider(Qwen3Provider, RecurrentFields):
    huggingface = _QWEN3_5
    mtp_reads_normed = True

    zero_centered_gain: bool = True
    rope_theta: PositiveFloat = 1e7
    rotary_fraction: Annotated[float, Field(gt=0, le=1)] = 0.25
    full_attention_layers: list[NonNegativeInt] = every(4)

    output_gate: bool = True
    """Whether each attention head's output is multiplied by a learned sigmoid of the token."""
    shared_gate: bool = True
    """The same for the shared expert's."""

    @model_validator(mode="after")
    def _refuse_a_window(self) -> Self:
        if self.sliding_window is not None:
            raise ValueError(
                "model.sliding_window has no effect, since layers attend fully or are recurrent."
            )
        return self

    def attends_fully(self, layer: int) -> bool:
        return layer >= self.num_layers or super().attends_fully(layer)

    @property
    def experts_config(self) -> ExpertsConfig:
        return super().experts_config.updated(shared_gate=self.shared_gate)

    def layer_config(self, index: int) -> LayerConfig:
        attention = {"output_gate": self.output_gate, "bias": self.qkv_bias}
        layer = super().layer_config(index).updated(attention=attention)
        if self.attends_fully(index):
            return layer
        return layer.updated(recurrence=self.recurrence("gated_delta_net"))


class Qwen35MoEProvider(Qwen35Provider):
    huggingface = _QWEN3_5_MOE

    num_experts: NonNegativeInt = 256
    top_k: PositiveInt = 8
    shared_ffn_size: NonNegativeInt = same_as("expert_ffn_size")


class Qwen3NextProvider(Qwen35MoEProvider):
    huggingface = _QWEN3_NEXT

    num_experts: NonNegativeInt = 512
    top_k: PositiveInt = 10
