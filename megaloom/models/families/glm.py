"""GLM-4.5 (arXiv:2508.06471) and its successors: DeepSeek-V3's experts, under grouped queries and partial RoPE."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from megaloom.models.architecture import same_as
from megaloom.models.families.deepseek import DEEPSEEK_V3, expert_keys, with_experts
from megaloom.models.families.grouped_routing import GroupedRoutingProvider, router_keys
from megaloom.models.families.llama import llama_keys, llama_tensors
from megaloom.models.families.qwen import QK_NORMS
from megaloom.models.huggingface import Key, RotaryKeys

_SIZES = {"num_layers": 46, "num_heads": 96, "num_kv_heads": 8, "ffn_size": 10944, "vocab_size": 151552}

_GLM4_MOE = replace(
    DEEPSEEK_V3,
    model_type="glm4_moe",
    architecture="Glm4MoeForCausalLM",
    other_types={},
    keys=[
        *expert_keys(layers=46, dense=1, experts=128, size=1408),
        *router_keys(groups=1, top_groups=1, scale=1.0, top_k=8),
        *llama_keys("bias", max_positions=131072, norm_eps=1e-5, **_SIZES),
        Key("attention_bias", "qkv_bias", False),
        Key("use_qk_norm", "qk_norm", False),
        RotaryKeys(default_fraction=0.5),
    ],
    tensors=with_experts([*llama_tensors("mlp."), *QK_NORMS]),
)


class Glm4MoEProvider(GroupedRoutingProvider):
    huggingface = _GLM4_MOE

    rotary_fraction: Annotated[float, Field(gt=0, le=1)] = 0.5
    qkv_bias: bool = True
    num_experts: NonNegativeInt = 128
    top_k: PositiveInt = 8
    shared_ffn_size: NonNegativeInt = same_as("expert_ffn_size")
    dense_layers: list[NonNegativeInt] = Field(default=[0])
