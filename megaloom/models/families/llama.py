"""Llama (Touvron et al. 2023, arXiv:2302.13971): RoPE, RMSNorm, SwiGLU, no biases, and optionally GQA."""

from dataclasses import replace
from typing import Any

from megaloom.models.architecture import Positions
from megaloom.models.huggingface import Family, Key, RotaryKeys, Tensors
from megaloom.models.layer_config import Activation, NormType
from megaloom.models.provider import ModelProvider

_OURS, _THEIRS = "layers.{layer}.", "model.layers.{layer}."
_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "geglu_tanh")


def qkv_rows(model: Any) -> list[int]:
    return [heads * model.head_size for heads in (model.num_heads, model.num_kv_heads, model.num_kv_heads)]


LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    keys=[
        Key("num_hidden_layers", "num_layers", 32),
        Key("hidden_size", "hidden_size", 4096),
        Key("num_attention_heads", "num_heads", 32),
        Key("num_key_value_heads", "num_kv_heads"),
        Key("head_dim", "head_size"),
        Key("intermediate_size", "ffn_size", 11008),
        Key("max_position_embeddings", "max_positions", 2048),
        Key("vocab_size", "vocab_size", 32000),
        Key("hidden_act", "activation", "silu", values=_ACTIVATIONS),
        Key("rms_norm_eps", "norm_eps", 1e-6),
        Key("tie_word_embeddings", "tie_embeddings", False),
        Key("attention_bias", "bias", False),
        Key("mlp_bias", "bias", False),
        RotaryKeys(),
        Key("attention_dropout", "attention_dropout"),
        Key("initializer_range", "init_std"),
    ],
    ignored_keys=["pretraining_tp", "is_llama_config", "max_sequence_length", "is_decoder"],
    tensors=[
        Tensors("embedding", "model.embed_tokens"),
        Tensors(_OURS + "attention_norm", _THEIRS + "input_layernorm"),
        Tensors(
            _OURS + "attention.qkv", *(f"{_THEIRS}self_attn.{part}_proj" for part in "qkv"), rows=qkv_rows
        ),
        Tensors(_OURS + "attention.output", _THEIRS + "self_attn.o_proj"),
        Tensors(_OURS + "mlp_norm", _THEIRS + "post_attention_layernorm"),
        Tensors(_OURS + "mlp.up", _THEIRS + "mlp.gate_proj", _THEIRS + "mlp.up_proj"),
        Tensors(_OURS + "mlp.down", _THEIRS + "mlp.down_proj"),
        Tensors("final_norm", "model.norm"),
        Tensors("head", "lm_head"),
    ],
    ignored_tensors=["*.rotary_emb.inv_freq"],
)


def llama_tensors(*without: str) -> list[Tensors]:
    """Llama's rows, less those for the parts of a layer whose names begin like one of `without`."""
    return [row for row in LLAMA.tensors if not row.ours.startswith(tuple(_OURS + part for part in without))]


def llama_keys(*without: str, **defaults: float) -> list[Key]:
    """Llama's plain keys, less those of the fields in `without`, and with a family's own `defaults` by field."""
    keys = [key for key in LLAMA.keys if isinstance(key, Key) and key.ours not in without]
    return [replace(key, default=defaults.get(key.ours, key.default)) for key in keys]


class LlamaProvider(ModelProvider):
    huggingface = LLAMA

    activation: Activation = "swiglu"
    norm: NormType = "rmsnorm"
    positions: Positions = "rope"
    bias: bool = False
    tie_embeddings: bool = False
