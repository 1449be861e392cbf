"""Mixtral (Jiang et al. 2024, arXiv:2401.04088): Llama with a mixture of experts (MoE) in every layer."""

from dataclasses import replace

from pydantic import NonNegativeInt, PositiveFloat

from megaloom.models.families.llama import LLAMA, LlamaProvider, llama_keys, llama_tensors
from megaloom.models.huggingface import Key, RotaryKeys, Tensors
from megaloom.models.huggingface.keys import BalanceKey

_OURS, _THEIRS = "layers.{layer}.mlp.", "model.layers.{layer}.block_sparse_moe."
_EXPERT = _THEIRS + "experts.{expert}."
_IN_MEMORY = "model.layers.{layer}.mlp."

# As transformers 5 holds them, and saves them with save_original_format=False.
FUSED_EXPERTS = [
    Tensors(_OURS + "router", _IN_MEMORY + "gate"),
    Tensors(_OURS + "up.weight", _IN_MEMORY + "experts.gate_up_proj"),
    Tensors(_OURS + "down.weight", _IN_MEMORY + "experts.down_proj"),
]

_MIXTRAL = replace(
    LLAMA,
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    keys=[
        *llama_keys("bias", num_kv_heads=8, ffn_size=14336, max_positions=131072, norm_eps=1e-5),
        Key("num_local_experts", "num_experts", 8),
        Key("num_experts_per_tok", "top_k", 2),
        BalanceKey(),
        Key("sliding_window", "sliding_window"),
        RotaryKeys(default_theta=1e6),
    ],
    tensors=[
        *llama_tensors("mlp."),
        Tensors(_OURS + "router", _THEIRS + "gate"),
        Tensors(_OURS + "up", _EXPERT + "w1", _EXPERT + "w3"),
        Tensors(_OURS + "down", _EXPERT + "w2"),
    ],
    other_tensors=FUSED_EXPERTS,
    # Like dropout, the router's noise is only for training.
    ignored_keys=[*LLAMA.ignored_keys, "attention_bias", "router_jitter_noise"],
    heads_divide_hidden=False,
)


class MixtralProvider(LlamaProvider):
    huggingface = _MIXTRAL

    num_experts: NonNegativeInt = 8
    rope_theta: PositiveFloat = 1e6
