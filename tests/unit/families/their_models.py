"""Tiny models of transformers' own classes, with every switch of each family on in one of them."""

import copy

import torch

from tests.unit.huggingface.helpers import VOCAB

LENGTH = 80  # A chunk of the recurrences and a part of the next.
TOKENS = torch.randint(1, VOCAB, (2, LENGTH), generator=torch.Generator().manual_seed(1))

_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": None,
    "eos_token_id": 256,
    "pad_token_id": None,
}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
_ROUTER = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 8}
_ROUTER |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 4,
}
# With the usual eps, the norm of a nearly empty state magnifies transformers' own rounding to 1.6e-5.
_DELTA = {
    "head_dim": 16,
    "rms_norm_eps": 1e-2,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
_DELTA |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_SHARED = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 12,
}
_MAMBA = {"head_dim": 8, "mamba_num_heads": 6, "mamba_head_dim": 4, "n_groups": 2, "ssm_state_size": 5}
_LOCAL = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}

# The class and its config.
MODELS = {
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        _ROUTER
        | _LATENT
        | {"q_lora_rank": 12, "first_k_dense_replace": 1, "rms_norm_eps": 1e-2}
        | {"rope_parameters": _YARN | {"mscale": 0.8, "mscale_all_dim": 1.3}},
    ),
    "deepseek_v3 without a query rank": (
        "DeepseekV3ForCausalLM",
        _ROUTER
        | _LATENT
        | {"q_lora_rank": None, "first_k_dense_replace": 0, "n_shared_experts": 2}
        | {
            "rope_interleave": False,
            "attention_bias": True,
            "norm_topk_prob": False,
            "n_group": 1,
            "topk_group": 1,
        },
    ),
    "glm4_moe": (
        "Glm4MoeForCausalLM",
        _ROUTER | {"head_dim": 8, "attention_bias": True, "use_qk_norm": True},
    ),
    "gemma3": (
        "Gemma3ForCausalLM",
        _LOCAL
        | {"head_dim": 8, "query_pre_attn_scalar": 11, "final_logit_softcapping": 3.0, "attention_bias": True}
        | {
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
            }
        },
    ),
    "gpt_oss": (
        "GptOssForCausalLM",
        {
            "head_dim": 8,
            "sliding_window": 5,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "swiglu_limit": 0.9,
        }
        | {"rope_parameters": _YARN | {"truncate": False, "beta_fast": 4.0}},
    ),
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        _DELTA | _SHARED | {"mlp_only_layers": [1], "attention_bias": True},
    ),
    "qwen3_5": ("Qwen3_5ForCausalLM", _DELTA | {"tie_word_embeddings": True, "linear_conv_kernel_dim": 3}),
    "qwen3_5_moe": ("Qwen3_5MoeForCausalLM", _DELTA | _SHARED),
    "nemotron_h": (
        "NemotronHForCausalLM",
        _MAMBA
        | {
            "hybrid_override_pattern": "M-*M",
            "use_bias": True,
            "mlp_bias": True,
            "time_step_limit": [0.4, 1.5],
        },
    ),
    "nemotron_h with experts": (
        "NemotronHForCausalLM",
        _MAMBA
        | _ROUTER
        | {"hybrid_override_pattern": "ME*-E", "moe_shared_expert_intermediate_size": 12}
        | {"moe_latent_size": 16, "use_conv_bias": False},
    ),
    "llama with YaRN": ("LlamaForCausalLM", {"rope_parameters": _YARN | {"attention_factor": 1.2}}),
    "qwen2 with some windows": (
        "Qwen2ForCausalLM",
        {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
        | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 2.0}},
    ),
    "qwen3 with some windows": ("Qwen3ForCausalLM", _LOCAL | {"head_dim": 8, "use_sliding_window": True}),
    "qwen3_moe with a window": (
        "Qwen3MoeForCausalLM",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
        | {"use_sliding_window": True, "sliding_window": 4},
    ),
    "mistral with some windows": ("MinistralForCausalLM", _LOCAL | {"head_dim": 8}),
}


def their_config(name, **changes):
    import transformers

    kind, config = MODELS[name]
    return getattr(transformers, kind).config_class(**copy.deepcopy(_SIZES | config | changes))


def their_model(name, **changes):
    import transformers

    config = their_config(name, **changes)
    config._attn_implementation = config._experts_implementation = "eager"
    return randomized(getattr(transformers, MODELS[name][0])(config))


@torch.no_grad()
def randomized(module):
    """Everything moves from its starting value, the routers' biases too. Slow decays let a state last for chunks."""
    generator = torch.Generator().manual_seed(0)
    biases = [(name, buffer) for name, buffer in module.named_buffers() if "e_score" in name]
    for name, tensor in [*module.named_parameters(), *biases]:
        center = -3 if name.endswith("A_log") else float(bool((tensor == 1).all()))
        tensor.copy_(center + 0.2 * torch.randn(tensor.shape, generator=generator))
    return module.eval()
