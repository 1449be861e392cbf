"""Megatron's parallelism, ZeRO and FSDP, precision, evaluation and monitoring flags as config keys."""

from argparse import Namespace

from megaloom.core.errors import UserError
from megaloom.training.megatron.model_flags import Keys


def parallel_keys(args: Namespace, keys: Keys) -> Keys:
    """`keys` has the model's."""
    strategy = "zero1" if args.use_distributed_optimizer else "ddp"
    fields: Keys = {
        "data_parallel": "zero3" if args.use_torch_fsdp2 or args.use_megatron_fsdp else strategy,
        "sequence_parallel": args.sequence_parallel and args.tensor_model_parallel_size > 1,
    }
    needs_whole_rows = args.attention_dropout or keys["model.sliding_window"]
    if args.context_parallel_size > 1 and (needs_whole_rows or args.cp_comm_type == ["a2a"]):
        fields["context_parallel"] = "all_to_all"
    if args.num_experts:
        fields["expert_tp"] = args.expert_tensor_parallel_size
    if args.use_tp_pp_dp_mapping:
        fields["order"] = "tp-cp-ep-pp-dp"
    if chunk := args.num_layers_per_virtual_pipeline_stage:
        # Megatron can count the embedding and the loss as a layer each. Our stages are balanced by cost.
        layers, pp = keys["model.num_layers"], max(args.pipeline_model_parallel_size, 1)
        fields["vpp"] = -(-layers // (pp * chunk))
    return {f"parallel.{name}": value for name, value in fields.items()}


def train_keys(args: Namespace, keys: Keys) -> Keys:
    """`keys` has the data's."""
    if args.fp16 and (args.bf16 or args.fp8_format):
        raise UserError("--fp16 goes with neither --bf16 nor --fp8-format. Remove it.")
    fields: Keys = {"precision": "fp8" if args.fp8_format else "bf16" if args.bf16 else "fp32"}
    if args.fp16:
        scaling = {"initial_loss_scale": args.initial_loss_scale, "loss_scale_window": args.loss_scale_window}
        fields = {"precision": "fp16", **scaling}
    if args.recompute_activations:
        fields["recompute"] = "selective"
    shares = keys["data.split"].split(",")
    has_validation = keys.get("data.valid_paths") or any(share.strip("0.") for share in shares[1:2])
    if args.eval_iters and args.eval_interval and has_validation:
        fields |= {"eval_interval": args.eval_interval, "eval_batches": args.eval_iters}
        fields["eval_batch_size"] = args.eval_global_batch_size
    return {f"train.{name}": value for name, value in (fields | _watchers(args)).items()}


def _watchers(args: Namespace) -> Keys:
    fields: Keys = {}
    if args.manual_gc:
        fields["gc_interval"] = args.manual_gc_interval or args.eval_interval
    if args.profile:
        steps = f"{args.profile_step_start + 1}-{args.profile_step_end}"
        fields["profile"] = {"steps": steps, "ranks": args.profile_ranks or [0]}
    if project := args.wandb_project:
        fields["wandb"] = {"project": project, "name": args.wandb_exp_name, "entity": args.wandb_entity}
    return fields
