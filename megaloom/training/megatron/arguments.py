"""The arguments that a checkpoint stores: which release wrote them, and what they made it compute."""

from argparse import Namespace
from typing import Any

from megaloom.core.errors import UserError
from megaloom.data.text_encoding import printable
from megaloom.training.megatron.model_flags import MODEL_TABLE, Flag

# No checkpoint names its release. Each of these arguments came with one: 0.14, 0.15 and so on.
_FIRST_RELEASE = 13
_NEWCOMERS = """rope_type window_size attention_output_gate async_strategy null_tokenizer_eod_id freeze_all_layers
    megatron_fsdp_version"""

_RENAMED = {"norm_epsilon": "layernorm_epsilon", "apply_layernorm_1p": "layernorm_zero_centered_gamma"}
_NEGATED = {
    "no_position_embedding": "add_position_embedding",
    "no_bias_gelu_fusion": "bias_gelu_fusion",
    "disable_bias_linear": "add_bias_linear",
    "bert_no_binary_head": "bert_binary_head",
}
# Each makes the same tensors mean something else, or makes it a model that we can't read.
_LACKING = """
    use_legacy_models apply_residual_connection_post_layernorm quick_geglu glu_linear_offset
    activation_func_clamp_value window_attn_skip_freq no_rope_freq qk_l2_norm use_mup moe_apply_probs_on_input
    moe_latent_size moe_mlp_glu_interleave_size moe_shared_expert_glu_interleave_size enable_mhc_connections
    hybrid_layer_pattern hybrid_override_pattern is_hybrid_model heterogeneous_layers_config_path
    heterogeneous_layers_config_encoded_json experimental_attention_variant mtp_use_repeated_layer mtp_hsm
    retro_add_retriever decoder_seq_length"""

IDLE: dict[str, Any] = {
    "openai-gelu": False,
    "rope-scaling-factor": 8.0,
    "window-size": None,
    "reset-attention-mask": False,
    "reset-position-ids": False,
    "rampup-batch-size": None,
}
"""The flags that may have had no effect, and the value that then held."""


class Arguments(Namespace):
    """One that its release lacked is None."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)


def release_of(stored: Arguments) -> int:
    """13 for 0.13 and all before it, and 20 for 0.20 and all after it."""
    known = [
        number for number, name in enumerate(_NEWCOMERS.split(), _FIRST_RELEASE + 1) if name in vars(stored)
    ]
    return max(known, default=_FIRST_RELEASE)


def idle_flags(stored: Arguments) -> list[str]:
    is_local, is_16_bit = stored.transformer_impl == "local", stored.bf16 or stored.fp16
    heads = stored.micro_batch_size * stored.num_attention_heads // stored.tensor_model_parallel_size
    fits_kernel = 16 < stored.seq_length <= 4096 and stored.seq_length % 4 == heads % 4 == 0
    # That kernel knows only the causal mask, and Transformer Engine's attention only that and a window.
    has_fused_softmax = is_local and stored.masked_softmax_fusion and is_16_bit and fits_kernel
    has_mask = is_local and not has_fused_softmax and stored.create_attention_mask_in_dataloader is not False
    had_effect = {
        "openai-gelu": False,
        "rope-scaling-factor": not stored.use_rope_scaling,
        "window-size": not has_fused_softmax,
        "reset-attention-mask": has_mask and not stored.window_size,
        "reset-position-ids": stored.position_embedding_type == "learned_absolute",
        "rampup-batch-size": "step_batch_size_schedule" not in vars(stored),
    }
    return changed_by([flag for flag in IDLE if not had_effect[flag]], stored)


def changed_by(idle: list[str], args: Namespace) -> list[str]:
    """Those of the idle flags that `args` give."""
    return [
        flag
        for flag in IDLE
        if flag in idle and getattr(args, flag.replace("-", "_")) not in (None, IDLE[flag])
    ]


def as_read_by(release: int | None, idle: list[str], args: Namespace) -> Namespace:
    """Flags with the meaning that a release gave them. `release` is None for a run that Megatron never trained."""
    held = {flag.replace("-", "_"): IDLE[flag] for flag in idle}
    return Namespace(**vars(args) | held | {"release": release})


def model_flags(stored: Arguments) -> Namespace:
    """The flags that describe the model, as if they had been typed."""
    lacking = [f"--{name.replace('_', '-')}" for name in _LACKING.split() if getattr(stored, name)]
    lacking += [f"--softmax-type {stored.softmax_type}"] * (stored.softmax_type not in (None, "vanilla"))
    lacking += [f"--spec {stored.spec}"] * (stored.spec not in (None, ["local"]))
    values = {}
    for flag in (flag for flags in MODEL_TABLE.values() for flag in flags):
        value = values[flag.name.replace("-", "_")] = _typed(flag, stored)
        if isinstance(flag.kind, tuple) and value not in (flag.default, *flag.kind):
            lacking.append(f"--{flag.name} {value}")
    if lacking:
        raise UserError(
            f"It was trained with {printable(lacking[0])}, and megaloom can't read such a checkpoint."
        )
    return as_read_by(release_of(stored), idle_flags(stored), Namespace(**values))


def _typed(flag: Flag, stored: Arguments) -> Any:
    name = flag.name.replace("-", "_")
    if name in _NEGATED:
        return getattr(stored, _NEGATED[name]) is False
    value = vars(stored).get(name, vars(stored).get(_RENAMED.get(name, name)))
    if name in ("moe_router_load_balancing_type", "moe_aux_loss_coeff"):
        value = value[0] if isinstance(value, list) else value
        value = "none" if value == "global_aux_loss" else value  # The weights mean the same without it.
    if value is None:
        return flag.default
    if name == "window_size":
        return ",".join(map(str, value))
    return value if isinstance(flag.kind, tuple) else flag.kind(value)
