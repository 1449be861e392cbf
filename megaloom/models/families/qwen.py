"""Qwen (Yang et al. 2024, arXiv:2407.10671; 2025, arXiv:2505.09388): Llama with QKV bias (2), QK-norm (3), MoE."""

from dataclasses import replace
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from megaloom.models.families.llama import LLAMA, LlamaProvider, llama_keys, llama_tensors
from megaloom.models.families.mixtral import FUSED_EXPERTS
from megaloom.models.huggingface import Key, Keys, RotaryKeys, Tensors
from megaloom.models.huggingface.keys import (
    SLIDING,
    BalanceKey,
    layers_of,
    nullable,
    read_full_layers,
    unsupported,
    whole_number,
    write_layer_types,
)

_OURS, _THEIRS = "layers.{layer}.", "model.layers.{layer}."
_EXPERT = _THEIRS + "mlp.experts.{expert}."
_SIZES = {"max_positions": 32768, "vocab_size": 151936}
_IDLE = ("sliding_window", "max_window_layers", "is_decoder")
# Null means one KV head for each head, but a missing key means 32.
_KV_HEADS = nullable("num_key_value_heads", "num_kv_heads", 32)


def _read_window(unread: dict[str, Any]) -> dict[str, Any]:
    window = unread.get("sliding_window", 4096)
    return (
        {"sliding_window": window} if unread.pop("use_sliding_window", False) and window is not None else {}
    )


def _write_window(model: Any) -> dict[str, Any]:
    window = model.sliding_window
    return {"use_sliding_window": window is not None} | ({"sliding_window": window} if window else {})


def _read_windowed_layers(unread: dict[str, Any]) -> dict[str, Any]:
    if not (window := _read_window(unread)):
        return {}
    layers, first = layers_of(unread, 32), whole_number(unread, "max_window_layers", 28)
    full = read_full_layers(unread, layers, SLIDING, lambda layer: layer < first)
    return {} if len(full) == len(layers) else window | {"full_attention_layers": full}


def _write_windowed_layers(model: Any) -> dict[str, Any]:
    return _write_window(model) | (write_layer_types(model, SLIDING) if model.sliding_window else {})


def expert_keys(layers: int, experts: int) -> Keys:
    """How many there are, and in which layers. The arguments are the family's defaults."""

    def read(unread: dict[str, Any]) -> dict[str, Any]:
        counts = [unread.pop(key, None) for key in ("num_local_experts", "num_experts")]
        every = whole_number(unread, "decoder_sparse_step", 1, 1)
        listed = unread.pop("mlp_only_layers", None) or []
        unread.pop("decoder_sparse_step", None)
        if not isinstance(listed, list):
            raise unsupported("mlp_only_layers", listed)
        return {
            "num_experts": next((count for count in counts if count is not None), experts),
            "dense_layers": [
                each for each in layers_of(unread, layers) if each in listed or (each + 1) % every
            ],
        }

    return Keys(read, lambda model: {"num_experts": model.num_experts, "mlp_only_layers": model.dense_layers})


def is_sparse(model: Any, layer: int) -> bool:
    return model.is_sparse(layer)


def is_dense(model: Any, layer: int) -> bool:
    return not model.is_sparse(layer)


QK_NORMS = [
    Tensors(_OURS + "attention.query_norm", _THEIRS + "self_attn.q_norm"),
    Tensors(_OURS + "attention.key_norm", _THEIRS + "self_attn.k_norm"),
]
SPARSE_MLP = [
    Tensors(_OURS + "mlp.up", _THEIRS + "mlp.gate_proj", _THEIRS + "mlp.up_proj", when=is_dense),
    Tensors(_OURS + "mlp.down", _THEIRS + "mlp.down_proj", when=is_dense),
    Tensors(_OURS + "mlp.router", _THEIRS + "mlp.gate"),
    Tensors(_OURS + "mlp.up", _EXPERT + "gate_proj", _EXPERT + "up_proj", when=is_sparse),
    Tensors(_OURS + "mlp.down", _EXPERT + "down_proj", when=is_sparse),
]

_QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    keys=[
        Keys(_read_windowed_layers, _write_windowed_layers),
        *llama_keys("bias", "num_kv_heads", ffn_size=22016, **_SIZES),
        RotaryKeys(),
        _KV_HEADS,
    ],
    ignored_keys=[*_IDLE, "attention_bias"],
    heads_divide_hidden=False,
)

_QWEN3 = replace(
    _QWEN2,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    keys=[
        *(key for key in _QWEN2.keys if getattr(key, "ours", None) != "head_size"),
        Key("head_dim", "head_size", 128),
    ],
    tensors=[*LLAMA.tensors, *QK_NORMS],
    ignored_keys=_IDLE,
)

_QWEN3_MOE = replace(
    _QWEN3,
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    keys=[
        Keys(_read_window, _write_window),
        expert_keys(layers=24, experts=128),
        *llama_keys("bias", num_layers=24, hidden_size=2048, num_kv_heads=4, ffn_size=6144, **_SIZES),
        RotaryKeys(),
        Key("moe_intermediate_size", "expert_ffn_size", 768),
        Key("num_experts_per_tok", "top_k", 8),
        Key("norm_topk_prob", "normalize_top_k", False),
        BalanceKey(),
    ],
    tensors=[*llama_tensors("mlp."), *QK_NORMS, *SPARSE_MLP],
    other_tensors=FUSED_EXPERTS,
)


class Qwen2Provider(LlamaProvider):
    huggingface = _QWEN2

    qkv_bias: bool = True
    norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 1e6


class Qwen3Provider(LlamaProvider):
    huggingface = _QWEN3

    qk_norm: bool = True
    norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 1e6


class Qwen3MoEProvider(Qwen3Provider):
    huggingface = _QWEN3_MOE

    num_experts: NonNegativeInt = 128
    top_k: PositiveInt = 8
