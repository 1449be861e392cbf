"""Megatron's three architectures as keys of the `model` section."""

from argparse import Namespace
from typing import Literal

from megaloom.core.errors import UserError
from megaloom.data.text_encoding import printable
from megaloom.models.provider import ModelProvider
from megaloom.training.megatron import layers as layer_fields
from megaloom.training.megatron.model_flags import MODEL_TABLE, Keys, copied

Script = Literal["gpt", "bert", "t5"]


def model_keys(script: Script, args: Namespace) -> Keys:
    """`args.release` is that of Megatron, if it trained the weights."""
    layers = args.num_layers or args.encoder_num_layers
    required = {
        "num-layers": layers,
        "hidden-size": args.hidden_size,
        "num-attention-heads": args.num_attention_heads,
        "max-position-embeddings": args.max_position_embeddings,
    }
    if missing := [f"--{name}" for name, value in required.items() if not value]:
        raise UserError(f"The model's shape needs {', '.join(missing)}, above 0.")
    fields = {
        "num_layers": layers,
        "num_kv_heads": args.num_query_groups if args.group_query_attention else args.num_attention_heads,
        "activation": _activation(args),
        "norm": args.normalization.lower(),
        "norm_placement": "pre",
        "bias": not args.disable_bias_linear,
        "qkv_bias": args.add_qkv_bias or not args.disable_bias_linear,
        "tie_embeddings": not args.untie_embeddings_and_output_weights,
        "num_experts": args.num_experts or 0,
        "scale_scores": True,
        "scale_output_init": True,
        "sliding_window": _window(args.window_size),
        **_positions(args),
        **({"mtp_loss_weight": args.mtp_loss_scaling_factor} if args.mtp_num_layers else {}),
        **(layer_fields.experts(args, layers) if args.num_experts else {}),
    }
    needed = layer_fields.family_fields(args, fields)
    if needed and script != "gpt":
        raise UserError(f"{layer_fields.family_flags(args)[0]} is only for pretrain_gpt.py. Remove it.")
    fields |= needed or {"gpt": _gpt, "bert": _bert, "t5": _t5}[script](args, fields)
    is_used = {
        "Latent attention": args.multi_latent_attention,
        "Linear attention": args.experimental_attention_variant,
        "Experts": args.num_experts,
        "BERT and T5": script != "gpt",
    }
    groups = (flags for group, flags in MODEL_TABLE.items() if is_used.get(group, True))
    return copied(args, groups) | {f"model.{name}": value for name, value in fields.items()}


def with_saved_sizes(args: Namespace, saved: ModelProvider) -> Namespace:
    """For `--use-checkpoint-args`: the sizes that other keys are derived from."""
    encoder = getattr(saved, "encoder_layers", saved.num_layers)
    sizes = {
        "num_layers": encoder,
        "decoder_num_layers": saved.num_layers - encoder,
        "hidden_size": saved.hidden_size,
        "num_attention_heads": saved.num_heads,
        "max_position_embeddings": args.max_position_embeddings or saved.max_positions,
        "num_experts": saved.num_experts,
        "moe_layer_freq": str([int(saved.is_sparse(layer)) for layer in range(encoder)]),
        "mtp_num_layers": saved.mtp_depth,
    }
    return Namespace(**vars(args) | sizes)


def _gpt(args: Namespace, fields: Keys) -> Keys:
    """Every field is given, so the provider only decides what Hugging Face calls the model."""
    # Only that family's router has a bias at any rate, and its prediction blocks read what Megatron's read.
    if args.release and (args.mtp_num_layers or (args.num_experts and args.moe_router_enable_expert_bias)):
        return {"provider": "glm4_moe"}
    if fields["positions"] != "rope":
        return {"provider": "gpt"}
    if args.qk_layernorm:
        return {"provider": "qwen3_moe" if args.num_experts else "qwen3"}
    if args.num_experts:
        return {"provider": "mixtral"}
    if fields["qkv_bias"] and not fields["bias"]:
        return {"provider": "qwen2"}
    return {"provider": "mistral" if fields["sliding_window"] else "llama"}


def _bert(args: Namespace, fields: Keys) -> Keys:
    has_pairs = not args.bert_no_binary_head
    return {
        "provider": "bert",
        "sentence_head": has_pairs,
        "num_segments": 2 * has_pairs,
        "short_share": args.short_seq_prob,
    }


def _t5(args: Namespace, fields: Keys) -> Keys:
    decoder_layers = args.decoder_num_layers or args.num_layers
    if not (decoder_layers and args.decoder_seq_length and args.vocab_extra_ids):
        raise UserError("T5 needs --decoder-num-layers, --decoder-seq-length and --vocab-extra-ids, above 0.")
    relative = {
        "relative_buckets": args.relative_attention_num_buckets,
        "relative_max_distance": args.relative_attention_max_distance,
    }
    return {
        "provider": "t5",
        "encoder_layers": fields["num_layers"],
        "num_layers": fields["num_layers"] + decoder_layers,
        "decoder_length": args.decoder_seq_length,
        "sentinels": args.vocab_extra_ids,
        "head_bias": fields["tie_embeddings"],
        "scale_head_input": False,
        **(relative if fields["positions"] == "relative" else {}),
    }


def _activation(args: Namespace) -> str:
    if args.swiglu and args.squared_relu:
        raise UserError("--swiglu and --squared-relu are two activations. Remove one.")
    if args.swiglu or args.squared_relu:
        return "swiglu" if args.swiglu else "squared_relu"
    # Megatron fuses the bias with a GELU unless told not to, and that kernel is the tanh approximation.
    is_fused = not (args.no_bias_gelu_fusion or args.disable_bias_linear)
    return "gelu_tanh" if is_fused or args.openai_gelu else "gelu"


def _positions(args: Namespace) -> Keys:
    kind = "rope" if args.use_rotary_position_embeddings else args.position_embedding_type
    if kind != "rope":
        if args.no_position_embedding:
            raise UserError("--no-position-embedding is only for rope. Use --position-embedding-type none.")
        return {"positions": kind.removesuffix("_absolute")}
    linear, scaling = args.rotary_seq_len_interpolation_factor, None
    if linear and args.use_rope_scaling:
        raise UserError(
            "--use-rope-scaling and --rotary-seq-len-interpolation-factor don't combine. Remove one."
        )
    if linear or args.use_rope_scaling:
        scaling = {"type": "linear" if linear else "llama3", "factor": linear or args.rope_scaling_factor}
    return {"positions": "rope", "rotary_fraction": args.rotary_percent, "rope_scaling": scaling}


def _window(text: str | None) -> int | None:
    if text is None:
        return None
    before, _, after = (part.strip() for part in text.strip("'\"()").partition(","))
    if not before.isdecimal() or after != "0":
        raise UserError(f"--window-size {printable(text)} must be N,0: the N tokens before, and none after.")
    return int(before) + 1
