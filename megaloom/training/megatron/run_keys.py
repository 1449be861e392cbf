"""The config keys, beside the model's, with which a run of Megatron's was trained."""

from argparse import Namespace
from typing import Any

from megaloom.training.config.checkpoint import TakenOver
from megaloom.training.megatron.arguments import Arguments

STYLES = {"inverse-square-root": "inverse_sqrt", "WSD": "wsd"}


def run_sections(args: Arguments, schedule: dict[str, Any] | None, record: TakenOver) -> dict[str, Any]:
    """What a resume compares its config with, and so names wherever it goes on otherwise."""
    resets = ("reset_position_ids", "reset_attention_mask")
    data: dict[str, Any] = {
        name: bool(getattr(args, name)) and name.replace("_", "-") not in record.idle_flags for name in resets
    }
    data |= {"order": "megatron", "seq_length": args.seq_length, "eod_mask_loss": bool(args.eod_mask_loss)}
    data["order_samples"] = args.train_samples or (args.train_iters or 0) * record.batch_size
    train = {"loss_mean": loss_mean(args)}
    optimizer = {"clip_grad": args.clip_grad, "uncounted_samples": record.uncounted_samples}
    if args.optimizer != "sgd":
        optimizer |= {"betas": [args.adam_beta1, args.adam_beta2], "eps": args.adam_eps}
    if schedule is not None:
        lengths = schedule["lr_warmup_steps"], schedule["lr_decay_steps"]
        optimizer |= schedule_in_samples(
            schedule["lr_decay_style"], schedule["max_lr"], schedule["min_lr"], *lengths
        )
        optimizer["weight_decay"] = schedule["end_wd"]
    return {"seed": args.seed, "data": data, "train": train, "optimizer": optimizer}


def loss_mean(args: Namespace) -> str:
    """The two are the same unless some tokens don't count."""
    return "microbatches" if args.eod_mask_loss and not args.calculate_per_token_loss else "tokens"


def schedule_in_samples(style: str, lr: float, min_lr: float, warmup: float, decay: float) -> dict[str, Any]:
    schedule = STYLES.get(style, style)
    warmup = max(round(warmup), schedule == "inverse_sqrt")
    is_constant = schedule == "constant"
    return {
        "schedule": schedule,
        "lr": lr,
        "min_lr": 0.0 if is_constant else min_lr,
        "warmup_samples": int(warmup),
        "warmup_from_zero": warmup > 0,
        "decay_samples": None if is_constant else round(decay),
    }
