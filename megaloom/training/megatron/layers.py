"""Megatron's experts, latent attention and linear attention as fields of the `model` section."""

import ast
import math
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from megaloom.core.errors import UserError
from megaloom.data.text_encoding import printable
from megaloom.training.megatron.model_flags import Keys

_YARN_POSITIONS = 4096
_LONGEST_PATTERN = 10_000


def experts(args: Namespace, layers: int) -> Keys:
    pattern = _pattern(
        "--moe-layer-freq", args.moe_layer_freq, layers, lambda layer, period: layer % period == 0
    )
    # Megatron adds each layer's auxiliary loss, where we take their mean.
    passes = sum(pattern) + pattern[-1] * args.mtp_num_layers
    balancing = args.moe_router_load_balancing_type
    fields = {
        "dense_layers": [layer for layer, is_sparse in enumerate(pattern) if not is_sparse],
        "balance_loss_weight": 0.0 if balancing == "none" else args.moe_aux_loss_coeff * passes,
        "balance_loss_scope": "sequence" if balancing == "seq_aux_loss" else "microbatch",
        "z_loss_weight": args.moe_z_loss_coeff * passes,
        "router_bias_rate": args.moe_router_bias_update_rate if args.moe_router_enable_expert_bias else 0.0,
        "router_counts": "megatron" if args.release else "choices",
    }
    if args.moe_expert_capacity_factor:
        fields["drop_policy"] = "weight" if args.moe_token_drop_policy == "probs" else "position"
    return fields | (_sinkhorn(args) if balancing == "sinkhorn" else _top_k(args))


def family_flags(args: Namespace) -> list[str]:
    """The flags given that only some of our families can express."""
    given = {
        "--multi-latent-attention": args.multi_latent_attention,
        "--experimental-attention-variant": args.experimental_attention_variant,
        "--attention-output-gate": args.attention_output_gate,
        "--moe-shared-expert-gate": _has_shared_gate(args),
        "--moe-router-group-topk": args.num_experts and args.moe_router_group_topk,
        "--moe-router-topk-scaling-factor": args.num_experts
        and args.moe_router_topk_scaling_factor not in (None, 0, 1),
    }
    return [flag for flag, value in given.items() if value]


def family_fields(args: Namespace, fields: Keys) -> Keys:
    """The provider that those flags need and its own fields, given the common ones. Without such flags, nothing."""
    if args.rope_type == "yarn" and not args.multi_latent_attention:
        raise UserError("--rope-type yarn is only for --multi-latent-attention. Remove it.")
    flags = family_flags(args)
    deepseek = [flag for flag in flags if flag.startswith(("--multi", "--moe-router"))]
    qwen = [flag for flag in flags if flag not in deepseek]
    if deepseek and qwen:
        raise UserError(f"megaloom has no model with both {deepseek[0]} and {qwen[0]}. Remove one.")
    if not flags:
        return {}
    if fields["positions"] != "rope" and (args.multi_latent_attention or qwen):
        raise UserError(f"{flags[0]} needs --position-embedding-type rope.")
    if qwen:
        return _hybrid(args, fields)
    own = _latent(args) if args.multi_latent_attention else {"provider": "glm4_moe"}
    return own | (_groups(args) if args.num_experts else {})


def _top_k(args: Namespace) -> Keys:
    if args.moe_router_score_function != "softmax":
        return {"normalize_top_k": args.moe_router_topk > 1}
    if args.moe_router_topk == 1 and not args.moe_router_pre_softmax:
        raise UserError("With --moe-router-topk 1 the router learns nothing. Add --moe-router-pre-softmax.")
    # A softmax over the chosen logits equals the chosen probabilities, scaled to add up to 1.
    return {"normalize_top_k": not args.moe_router_pre_softmax}


def _sinkhorn(args: Namespace) -> Keys:
    others = [flag for flag in family_flags(args) if flag.startswith("--moe-router")]
    others += ["--moe-aux-loss-coeff"] * bool(args.moe_aux_loss_coeff)
    others += ["--moe-router-enable-expert-bias"] * args.moe_router_enable_expert_bias
    if others:
        raise UserError(f"Sinkhorn routing has no use for {others[0]}. Remove it.")
    score = "sigmoid" if args.moe_router_topk == 1 else "softmax"
    return {"sinkhorn": True, "router_score": score, "normalize_top_k": False}


def _groups(args: Namespace) -> Keys:
    fields: Keys = {"routed_scale": args.moe_router_topk_scaling_factor or 1.0}
    if not (chosen := args.moe_router_group_topk):
        return fields
    if not args.moe_router_num_groups or chosen > args.moe_router_topk:
        raise UserError(
            "--moe-router-group-topk needs --moe-router-num-groups, and can't exceed --moe-router-topk."
        )
    if args.moe_router_num_groups > 1:
        by_logits = args.moe_router_score_function == "softmax" and not args.moe_router_pre_softmax
        fields |= {"group_best": args.moe_router_topk // chosen, "groups_by_logits": by_logits}
    return fields | {"expert_groups": args.moe_router_num_groups, "top_groups": chosen}


def _latent(args: Namespace) -> Keys:
    others = {
        "--rotary-interleaved": args.rotary_interleaved,
        "--rotary-percent": args.rotary_percent != 1,
        "--use-rope-scaling": args.use_rope_scaling,
        "--rotary-seq-len-interpolation-factor": args.rotary_seq_len_interpolation_factor,
    }
    for flag in (flag for flag, value in others.items() if value):
        raise UserError(
            f"--multi-latent-attention has rotary positions of its own, and no use for {flag}. Remove it."
        )
    return {
        "provider": "deepseek_v3",
        "num_kv_heads": args.num_attention_heads,
        "head_size": args.qk_head_dim + args.qk_pos_emb_head_dim,
        "query_rank": args.q_lora_rank,
        "qk_norm": False,
        "qkv_bias": False,
        "latent_norm_eps": args.norm_epsilon if args.qk_layernorm else None,
        "rope_scaling": _yarn(args),
    }


def _yarn(args: Namespace) -> Keys | None:
    factor, is_old = args.rotary_scaling_factor, args.release is not None and args.release < 14
    all_dim = float(is_old) if args.mscale_all_dim is None else args.mscale_all_dim
    if factor <= 1 or (args.rope_type == "rope" and not all_dim):
        return None
    if args.rope_type == "rope":
        raise UserError(
            "With --rope-type rope, megaloom can't scale the scores by --mscale-all-dim. Remove one."
        )
    positions = args.max_position_embeddings if is_old else _YARN_POSITIONS
    scaling = {"type": "yarn", "factor": factor, "original_max_positions": positions}
    if all_dim and args.mscale and (not is_old or args.mscale == all_dim):
        return scaling | {"mscale": args.mscale, "mscale_all_dim": all_dim}
    turned, whole = (1 + 0.1 * mscale * math.log(factor) for mscale in (args.mscale, all_dim))
    # Up to 0.13, the scores were scaled by --mscale too.
    return scaling | {
        "attention_factor": turned / whole,
        "mscale_all_dim": args.mscale if is_old else all_dim,
    }


def _has_shared_gate(args: Namespace) -> bool:
    return bool(args.num_experts and args.moe_shared_expert_intermediate_size and args.moe_shared_expert_gate)


def _hybrid(args: Namespace, fields: Keys) -> Keys:
    layers, flag = fields["num_layers"], family_flags(args)[0]
    if fields["qkv_bias"] != fields["bias"]:
        raise UserError(f"megaloom has no model with both {flag} and --add-qkv-bias alone. Remove one.")
    linear = [0] * layers
    if args.experimental_attention_variant:
        if not args.swiglu:
            raise UserError(
                f"{flag} needs --swiglu, since Megatron's linear attention takes the MLP's activation."
            )
        text = args.linear_attention_freq or ""
        linear = _pattern(
            "--linear-attention-freq", text, layers, lambda layer, period: (layer + 1) % period > 0
        )
    return {
        "provider": "qwen3_5_moe" if args.num_experts else "qwen3_5",
        "full_attention_layers": [layer for layer, is_linear in enumerate(linear) if not is_linear],
        "output_gate": args.attention_output_gate,
        "shared_gate": _has_shared_gate(args) or not args.moe_shared_expert_intermediate_size,
    }


def _pattern(flag: str, text: str, layers: int, by_period: Callable[[int, int], bool]) -> list[int]:
    try:
        found = _evaluate(ast.parse(text.strip("'\""), mode="eval").body)
    except (SyntaxError, TypeError, ValueError, RecursionError):
        found = None
    if isinstance(found, int) and found > 0:
        return [int(by_period(layer, found)) for layer in range(layers)]
    if isinstance(found, list) and len(found) == layers and all(item in (0, 1) for item in found):
        return found
    raise UserError(
        f"{flag} {printable(text)} must be a period above 0, or a list with a 0 or 1 for each of the {layers} layers."
    )


def _evaluate(node: ast.expr) -> Any:
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Mult)):
        return ast.literal_eval(node)
    left, right = _evaluate(node.left), _evaluate(node.right)
    if isinstance(node.op, ast.Add):
        return left + right
    if math.prod(len(side) if isinstance(side, list) else side for side in (left, right)) > _LONGEST_PATTERN:
        raise ValueError
    return left * right
