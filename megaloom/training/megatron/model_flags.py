"""Megatron's flags that describe the model. A checkpoint stores them too."""

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

Keys = dict[str, Any]
"""Config values by dotted key."""


@dataclass(frozen=True)
class Flag:
    name: str
    kind: type | tuple[str, ...]
    """`bool` takes no value and `list` any number. A tuple holds the choices that we have."""
    default: Any
    key: str
    """The config key that it sets or bears on."""
    note: str = ""
    """How, for the manual. A flag with no note has its value copied to `key`."""


def copied(args: Namespace, groups: Iterable[list[Flag]]) -> Keys:
    """The config keys that these groups of a table set outright."""
    flags = [flag for group in groups for flag in group if not flag.note]
    pairs = [(flag.key, getattr(args, flag.name.replace("-", "_"))) for flag in flags]
    return {key: value for key, value in pairs if value is not None}


_POSITIONS = ("learned_absolute", "rope", "relative", "none")
_BALANCING = ("aux_loss", "seq_aux_loss", "sinkhorn", "none")

# fmt: off
MODEL_TABLE = {
    "Model": [
        Flag("num-layers", int, None, "model.num_layers", "for T5, each stack's"),
        Flag("encoder-num-layers", int, None, "model.num_layers", "in the place of `--num-layers`"),
        Flag("hidden-size", int, None, "model.hidden_size"),
        Flag("ffn-hidden-size", int, None, "model.ffn_size"),
        Flag("num-attention-heads", int, None, "model.num_heads"),
        Flag("group-query-attention", bool, False, "model.num_kv_heads", "lets `--num-query-groups` count"),
        Flag("num-query-groups", int, 1, "model.num_kv_heads", "with `--group-query-attention`"),
        Flag("kv-channels", int, None, "model.head_size"),
        Flag("max-position-embeddings", int, None, "model.max_positions"),
        Flag("position-embedding-type", _POSITIONS, "learned_absolute", "model.positions", "renamed"),
        Flag("use-rotary-position-embeddings", bool, False, "model.positions", "`rope`"),
        Flag("no-position-embedding", bool, False, "model.positions", "only beside `rope`"),
        Flag("rotary-base", float, 10000.0, "model.rope_theta"),
        Flag("rotary-percent", float, 1.0, "model.rotary_fraction", "under `rope`"),
        Flag("rotary-interleaved", bool, False, "model.positions", "the same model, with its weights' rows reordered"),
        Flag("use-rope-scaling", bool, False, "model.rope_scaling", "`llama3`"),
        Flag("rope-scaling-factor", float, 8.0, "model.rope_scaling", "its factor"),
        Flag("rotary-seq-len-interpolation-factor", float, None, "model.rope_scaling", "`linear`"),
        Flag("window-size", str, None, "model.sliding_window", "`N,0` is a window of N + 1"),
        Flag("normalization", ("LayerNorm", "RMSNorm"), "LayerNorm", "model.norm", "in lower case"),
        Flag("norm-epsilon", float, 1e-5, "model.norm_eps"),
        Flag("apply-layernorm-1p", bool, False, "model.zero_centered_gain"),
        Flag("qk-layernorm", bool, False, "model.qk_norm"),
        Flag("attention-output-gate", bool, False, "model.output_gate", "true"),
        Flag("swiglu", bool, False, "model.activation", "`swiglu`"),
        Flag("squared-relu", bool, False, "model.activation", "`squared_relu`"),
        Flag("openai-gelu", bool, False, "model.activation", "`gelu_tanh`"),
        Flag("no-bias-gelu-fusion", bool, False, "model.activation", "`gelu`; the fused one is `gelu_tanh`"),
        Flag("disable-bias-linear", bool, False, "model.bias", "false"),
        Flag("add-qkv-bias", bool, False, "model.qkv_bias", "true"),
        Flag("untie-embeddings-and-output-weights", bool, False, "model.tie_embeddings", "false"),
        Flag("attention-dropout", float, 0.1, "model.attention_dropout"),
        Flag("hidden-dropout", float, 0.1, "model.hidden_dropout"),
        Flag("init-method-std", float, 0.02, "model.init_std"),
        Flag("mtp-num-layers", int, 0, "model.mtp_depth"),
        Flag("mtp-loss-scaling-factor", float, 0.1, "model.mtp_loss_weight", "with `--mtp-num-layers`"),
    ],
    "Latent attention": [
        Flag("multi-latent-attention", bool, False, "model.provider", "`deepseek_v3`"),
        Flag("q-lora-rank", int, None, "model.query_rank", "without it, `null`"),
        Flag("kv-lora-rank", int, 32, "model.kv_rank"),
        Flag("qk-head-dim", int, 128, "model.head_size", "with the next added"),
        Flag("qk-pos-emb-head-dim", int, 64, "model.rotary_head_size"),
        Flag("v-head-dim", int, 128, "model.value_size"),
        Flag("rope-type", ("rope", "yarn"), None, "model.rope_scaling", "by default `yarn`"),
        Flag("rotary-scaling-factor", float, 1.0, "model.rope_scaling", "YaRN's factor, from 4,096 positions"),
        Flag("mscale", float, 1.0, "model.rope_scaling", "`mscale`"),
        Flag("mscale-all-dim", float, None, "model.rope_scaling", "`mscale_all_dim`, by default 0"),
    ],
    "Linear attention": [
        Flag("experimental-attention-variant", ("gated_delta_net",), None, "model.provider", "`qwen3_5`"),
        Flag("linear-attention-freq", str, None, "model.full_attention_layers", "a period, or a list; 1 is linear"),
        Flag("linear-conv-kernel-dim", int, 4, "model.conv_size"),
        Flag("linear-key-head-dim", int, 128, "model.recurrent_key_size"),
        Flag("linear-value-head-dim", int, 128, "model.recurrent_value_size"),
        Flag("linear-num-key-heads", int, 16, "model.recurrent_key_heads"),
        Flag("linear-num-value-heads", int, 32, "model.recurrent_heads"),
    ],
    "Experts": [
        Flag("num-experts", int, None, "model.num_experts"),
        Flag("moe-router-topk", int, 2, "model.top_k"),
        Flag("moe-ffn-hidden-size", int, None, "model.expert_ffn_size"),
        Flag("moe-shared-expert-intermediate-size", int, 0, "model.shared_ffn_size"),
        Flag("moe-shared-expert-gate", bool, False, "model.shared_gate", "true"),
        Flag("moe-layer-freq", str, "1", "model.dense_layers", "a period, or a list such as `[0]+[1]*3`"),
        Flag("moe-router-score-function", ("softmax", "sigmoid"), "softmax", "model.router_score"),
        Flag("moe-router-pre-softmax", bool, False, "model.normalize_top_k", "false"),
        Flag("moe-router-num-groups", int, None, "model.expert_groups", "with the next"),
        Flag("moe-router-group-topk", int, None, "model.top_groups", "and `group_best` is top-k over this"),
        Flag("moe-router-topk-scaling-factor", float, None, "model.routed_scale", "unless it is 0"),
        Flag("moe-router-load-balancing-type", _BALANCING, "aux_loss", "model.balance_loss_scope", "or `sinkhorn`"),
        Flag("moe-aux-loss-coeff", float, 0.0, "model.balance_loss_weight", "times the number of sparse layers"),
        Flag("moe-z-loss-coeff", float, 0.0, "model.z_loss_weight", "likewise"),
        Flag("moe-router-enable-expert-bias", bool, False, "model.router_bias_rate", "lets the rate count"),
        Flag("moe-router-bias-update-rate", float, 1e-3, "model.router_bias_rate", "with the flag above"),
        Flag("moe-expert-capacity-factor", float, None, "model.capacity_factor"),
        Flag("moe-token-drop-policy", ("probs", "position"), "probs", "model.drop_policy", "`probs` is `weight`"),
    ],
    "BERT and T5": [
        Flag("mask-prob", float, 0.15, "model.mask_share"),
        Flag("short-seq-prob", float, 0.1, "model.short_share", "for BERT"),
        Flag("bert-no-binary-head", bool, False, "model.sentence_head", "false, and no segment embedding"),
        Flag("decoder-num-layers", int, None, "model.num_layers", "added to the encoder's"),
        Flag("decoder-seq-length", int, None, "model.decoder_length", "for T5"),
        Flag("relative-attention-num-buckets", int, 32, "model.relative_buckets", "under `relative`"),
        Flag("relative-attention-max-distance", int, 128, "model.relative_max_distance", "under `relative`"),
    ],
}
# fmt: on
