"""DeepSeek-V3 (arXiv:2412.19437), and Kimi K2 and Moonlight: latent attention, fine-grained and shared experts."""

from dataclasses import replace
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from megaloom.models.architecture import EMBEDDING, HEAD, same_as
from megaloom.models.families.grouped_routing import GroupedRoutingProvider, router_keys
from megaloom.models.families.llama import LLAMA, llama_keys, llama_tensors
from megaloom.models.families.mixtral import FUSED_EXPERTS
from megaloom.models.families.qwen import SPARSE_MLP
from megaloom.models.huggingface import Key, Keys, RotaryKeys, Tensors
from megaloom.models.huggingface.keys import layers_of, nullable, whole_number
from megaloom.models.huggingface.multi_token import depth_keys, mixing_rows, with_mtp
from megaloom.models.layer_config import LatentConfig, LayerConfig

_OURS, _THEIRS = "layers.{layer}.", "model.layers.{layer}."
_SHARED = _THEIRS + "mlp.shared_experts."


def expert_keys(layers: int, dense: int, experts: int, size: int) -> list[Key | Keys]:
    """The arguments are the family's defaults."""

    def read(unread: dict[str, Any]) -> dict[str, Any]:
        first = whole_number(unread, "first_k_dense_replace", dense)
        shared = whole_number(unread, "n_shared_experts", 1)
        for key in ("first_k_dense_replace", "n_shared_experts"):
            unread.pop(key, None)
        return {
            "dense_layers": list(layers_of(unread, layers)[:first]),
            "shared_ffn_size": shared * whole_number(unread, "moe_intermediate_size", size),
        }

    def write(model: Any) -> dict[str, Any]:
        shared = model.shared_ffn_size // model.expert_ffn_size
        return {"first_k_dense_replace": len(model.dense_layers), "n_shared_experts": shared}

    sizes = [
        Key("n_routed_experts", "num_experts", experts),
        Key("moe_intermediate_size", "expert_ffn_size", size),
    ]
    return [Keys(read, write), *sizes, depth_keys("num_nextn_predict_layers", "num_mtp_layers")]


def _read_heads(unread: dict[str, Any]) -> dict[str, Any]:
    kept, turned = whole_number(unread, "qk_nope_head_dim", 128), whole_number(unread, "qk_rope_head_dim", 64)
    for key in ("qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim", "head_dim"):
        unread.pop(key, None)
    is_interleaved = bool(unread.pop("rope_interleave", True))
    return {"head_size": kept + turned, "rotary_head_size": turned, "rope_interleaved": is_interleaved}


def _write_heads(model: Any) -> dict[str, Any]:
    sizes = {"qk_nope_head_dim": model.head_size - model.rotary_size, "qk_rope_head_dim": model.rotary_size}
    return sizes | {"rope_interleave": model.rope_interleaved}


def with_experts(rows: list[Tensors]) -> list[Tensors]:
    """A family's rows for attention, with those for the rest of the model."""
    rows = [
        *rows,
        *SPARSE_MLP,
        Tensors(_OURS + "mlp.shared.up", _SHARED + "gate_proj", _SHARED + "up_proj"),
        Tensors(_OURS + "mlp.shared.down", _SHARED + "down_proj"),
    ]
    around = (_THEIRS + name for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
    return [*with_mtp(rows, _THEIRS), *mixing_rows(*around)]


_ATTENTION = {
    "query_down": "q_a_proj",
    "query_norm": "q_a_layernorm",
    "kv_down": "kv_a_proj_with_mqa",
    "kv_norm": "kv_a_layernorm",
    "kv": "kv_b_proj",
}

DEEPSEEK_V3 = replace(
    LLAMA,
    model_type="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    other_types={"kimi_k2": "DeepseekV3ForCausalLM"},
    keys=[
        *expert_keys(layers=61, dense=3, experts=256, size=2048),
        *router_keys(groups=8, top_groups=4, scale=2.5, top_k=8),
        Keys(_read_heads, _write_heads),
        *llama_keys(
            "bias",
            "head_size",
            num_layers=61,
            hidden_size=7168,
            num_heads=128,
            ffn_size=18432,
            vocab_size=129280,
            max_positions=4096,
        ),
        nullable("q_lora_rank", "query_rank", 1536),
        Key("kv_lora_rank", "kv_rank", 512),
        Key("v_head_dim", "value_size", 128),
        Key("attention_bias", "qkv_bias", False),
        RotaryKeys(),
    ],
    fixed_keys={"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
    ignored_keys=["auto_map", "pretraining_tp", "ep_size", "aux_loss_alpha", "seq_aux"],
    tensors=with_experts(
        [
            *llama_tensors("attention.qkv", "mlp."),
            *(
                Tensors(f"{_OURS}attention.{ours}", f"{_THEIRS}self_attn.{theirs}")
                for ours, theirs in _ATTENTION.items()
            ),
            Tensors(
                _OURS + "attention.query",
                _THEIRS + "self_attn.q_b_proj",
                when=lambda model, **_: model.query_rank,
            ),
            Tensors(
                _OURS + "attention.query",
                _THEIRS + "self_attn.q_proj",
                when=lambda model, **_: not model.query_rank,
            ),
        ]
    ),
    other_tensors=with_mtp(FUSED_EXPERTS, _THEIRS),
    buffers=with_mtp(
        [Tensors(_OURS + "mlp.router.bias", _THEIRS + "mlp.gate.e_score_correction_bias")], _THEIRS
    ),
    repeated_tensors={_THEIRS + "embed_tokens.weight": EMBEDDING, _THEIRS + "shared_head.head.weight": HEAD},
    heads_divide_hidden=False,
)


class DeepseekV3Provider(GroupedRoutingProvider):
    huggingface = DEEPSEEK_V3

    head_size: int = 192
    norm_eps: PositiveFloat = 1e-6
    num_experts: NonNegativeInt = 256
    top_k: PositiveInt = 8
    shared_ffn_size: NonNegativeInt = same_as("expert_ffn_size")
    dense_layers: list[NonNegativeInt] = Field(default=[0])
    routed_scale: PositiveFloat = 2.5

    kv_rank: PositiveInt = 512
    """The width of the latent vector from which all heads' keys and values come."""
    query_rank: PositiveInt | None = 1536
    """The same for queries. `null` projects them in one step."""
    rotary_head_size: PositiveInt = 64
    """How many of `head_size`'s features RoPE turns."""
    value_size: PositiveInt = 128
    """Of a head's values."""
    rope_interleaved: bool = True
    """Whether RoPE pairs neighbouring features, and not the two halves."""
    latent_norm_eps: PositiveFloat | None = 1e-6
    """Of the latent vectors' norms. transformers has this value whatever `norm_eps` is. `null` leaves them out."""

    @model_validator(mode="after")
    def _check_rotary(self) -> Self:
        if self.rotary_fraction != 1 or self.rotary_head_size % 2:
            raise ValueError(
                "This family takes an even model.rotary_head_size, and no model.rotary_fraction."
            )
        return self

    @property
    def rotary_size(self) -> int:
        return self.rotary_head_size

    def layer_config(self, index: int) -> LayerConfig:
        layer, scaling = super().layer_config(index), self.rope_scaling
        growth = 1.0 if scaling is None else scaling.growth(scaling.mscale_all_dim)
        attention = {
            "latent": LatentConfig(
                self.kv_rank, self.query_rank, self.rope_interleaved, self.latent_norm_eps
            ),
            "value_size": self.value_size,
            "scale": (layer.attention.scale or self.head_size**-0.5) * growth**2,
            "bias": self.qkv_bias or self.bias,
        }
        return layer.updated(attention=attention)

    def shrink(self, changes: dict[str, Any]) -> dict[str, Any]:
        if "head_size" in changes:
            ranks = {"kv_rank": 16, "query_rank": self.query_rank and 16}
            changes = changes | ranks | {"head_size": 16, "rotary_head_size": 8, "value_size": 8}
        return super().shrink(changes)
