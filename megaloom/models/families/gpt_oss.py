"""gpt-oss (arXiv:2508.10925): attention sinks, a window in every other layer, and experts with biases and a clamp."""

from dataclasses import replace
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from megaloom.models.architecture import every
from megaloom.models.families.llama import LLAMA, LlamaProvider, llama_keys, llama_tensors
from megaloom.models.families.qwen import is_sparse
from megaloom.models.huggingface import Key, Keys, RotaryKeys, Tensors
from megaloom.models.huggingface.keys import (
    SLIDING,
    BalanceKey,
    layers_of,
    nullable,
    read_full_layers,
    write_layer_types,
)
from megaloom.models.layer_config import ClampConfig, ExpertsConfig, LayerConfig

_OURS, _THEIRS = "layers.{layer}.", "model.layers.{layer}."
_EXPERTS = _THEIRS + "mlp.experts."
_SIZES = {"num_layers": 36, "hidden_size": 2880, "num_heads": 64, "num_kv_heads": 8, "head_size": 64}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def _read_layers(unread: dict[str, Any]) -> dict[str, Any]:
    size = unread.pop("intermediate_size", 2880)
    full = read_full_layers(unread, layers_of(unread, 36), SLIDING, lambda layer: layer % 2 == 1)
    return {"full_attention_layers": full, "ffn_size": size, "expert_ffn_size": size}


def _alternating(model: Any) -> list[int]:
    """Their gates and values take turns."""
    return [*range(0, 2 * model.expert_ffn_size, 2), *range(1, 2 * model.expert_ffn_size, 2)]


_GPT_OSS = replace(
    LLAMA,
    model_type="gpt_oss",
    architecture="GptOssForCausalLM",
    keys=[
        Keys(
            _read_layers,
            lambda model: write_layer_types(model, SLIDING) | {"intermediate_size": model.expert_ffn_size},
        ),
        *llama_keys(
            "bias", "ffn_size", "activation", vocab_size=201088, max_positions=131072, norm_eps=1e-5, **_SIZES
        ),
        Key("attention_bias", "qkv_bias", True),
        Key("num_local_experts", "num_experts", 128),
        Key("num_experts_per_tok", "top_k", 4),
        Key("swiglu_limit", "swiglu_limit", 7.0),
        Key("swiglu_alpha", "swiglu_alpha", 1.702),
        BalanceKey(),
        nullable("sliding_window", "sliding_window", 128),
        RotaryKeys(default_theta=150000.0, default_scaling=_YARN),
    ],
    ignored_keys=["hidden_act", "experts_per_token", "initial_context_length"],
    tensors=[
        *llama_tensors("mlp."),
        Tensors(_OURS + "attention.sinks", _THEIRS + "self_attn.sinks"),
        Tensors(_OURS + "mlp.router", _THEIRS + "mlp.router"),
        Tensors(_OURS + "mlp.router.logit_bias", _THEIRS + "mlp.router.bias"),
        Tensors(
            _OURS + "mlp.up.weight",
            _EXPERTS + "gate_up_proj",
            transposed=True,
            order=_alternating,
            order_dim=1,
            when=is_sparse,
        ),
        Tensors(
            _OURS + "mlp.up.bias",
            _EXPERTS + "gate_up_proj_bias",
            order=_alternating,
            order_dim=1,
            when=is_sparse,
        ),
        Tensors(_OURS + "mlp.down.weight", _EXPERTS + "down_proj", transposed=True),
        Tensors(_OURS + "mlp.down.bias", _EXPERTS + "down_proj_bias"),
    ],
    heads_divide_hidden=False,
)


class GptOssProvider(LlamaProvider):
    huggingface = _GPT_OSS

    rope_theta: PositiveFloat = 150000.0
    bias: bool = True
    sliding_window: PositiveInt | None = 128
    full_attention_layers: list[NonNegativeInt] = every(2)
    num_experts: NonNegativeInt = 32
    top_k: PositiveInt = 4

    swiglu_limit: PositiveFloat = 7.0
    """The MLP's gates are clamped at this from above, and its values from both sides."""
    swiglu_alpha: PositiveFloat = 1.702
    """The MLP computes gate × sigmoid(alpha × gate) × (value + 1)."""

    @property
    def experts_config(self) -> ExpertsConfig:
        return super().experts_config.updated(logit_bias=True)

    def layer_config(self, index: int) -> LayerConfig:
        mlp = {"clamp": ClampConfig(self.swiglu_limit, self.swiglu_alpha)}
        return super().layer_config(index).updated(attention={"sinks": True, "bias": self.qkv_bias}, mlp=mlp)
