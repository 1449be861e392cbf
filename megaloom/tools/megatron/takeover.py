"""What a job takes from the checkpoint that it starts from, so that it computes what was trained."""

from argparse import Namespace
from collections.abc import Iterator

from megaloom.core.errors import UserError
from megaloom.models.provider import ModelProvider
from megaloom.tools.megatron.checkpoints import Origin, run_folder
from megaloom.tools.megatron.flags import FLAGS
from megaloom.training.megatron.checkpoint import MegatronCheckpoint
from megaloom.training.megatron.model_flags import Keys
from megaloom.training.megatron.run_keys import loss_mean

_SCHEDULE = (
    "schedule",
    "lr",
    "min_lr",
    "warmup_samples",
    "warmup_from_zero",
    "decay_samples",
    "weight_decay",
)
_TOKENIZER = (
    "tokenizer_type",
    "tokenizer_model",
    "vocab_file",
    "merge_file",
    "vocab_size",
    "null_tokenizer_eod_id",
)


def with_saved_tokenizer(args: Namespace, origin: Origin) -> Namespace:
    """For `--use-checkpoint-args`."""
    if args.tokenizer_type or not isinstance(origin.checkpoint, MegatronCheckpoint):
        return args
    return Namespace(**vars(args) | {name: getattr(origin.checkpoint.args, name) for name in _TOKENIZER})


def as_trained(args: Namespace, origin: Origin, keys: Keys, saved: ModelProvider | None) -> Keys:
    trained: Keys = {}
    if origin.taken_over is not None and saved is not None and saved.vocab_size is not None:
        # Its padding rows are in the softmax. A larger vocabulary is checked as for any saved model.
        trained["model.vocab_size"] = max(saved.vocab_size, keys.get("model.vocab_size") or 0)
    if origin.goes_on is not None:
        trained["train.loss_mean"] = loss_mean(args)
    elif origin.resumes and origin.checkpoint is not None and "model.drop_policy" in keys:
        # A run may have begun before there was a choice.
        model = origin.checkpoint.config.get("model", {})
        if model.get("capacity_factor") and model.get("drop_policy", "sequence") == "sequence":
            trained["model.drop_policy"] = "sequence"
    return trained


def stored_schedule(args: Namespace, origin: Origin, keys: Keys) -> Keys:
    """Like Megatron, this refuses flags that would bend the schedule, unless they say which of the two holds."""
    if (
        origin.goes_on is None
        or origin.checkpoint is None
        or args.override_opt_param_scheduler
        or args.no_load_optim
    ):
        return {}
    section = origin.checkpoint.config["optimizer"]
    stored = {f"optimizer.{name}": section[name] for name in _SCHEDULE if name in section}
    if args.use_checkpoint_opt_param_scheduler:
        return stored
    for key in (key for key, value in stored.items() if origin.is_megatron and keys[key] != value):
        raise UserError(
            f"The flags give {key}={keys[key]}, but {origin.name} has {stored[key]}. Add "
            "--use-checkpoint-opt-param-scheduler for its schedule, or --override-opt-param-scheduler for theirs."
        )
    return {}


def takeover_notice(args: Namespace, origin: Origin, idle: list[str]) -> Iterator[str]:
    if (record := origin.taken_over) is not None:
        what = "the run" if origin.goes_on else "its model"
        yield f"Megatron {record.release} trained these weights, and {what} goes on as that release computed it."
    if idle:
        yield "These flags had no effect there, and so have none here. The config key in brackets does have one:"
        yield from (f"  --{flag} (--{FLAGS[flag].key})" for flag in idle)
    if args.save and run_folder(args) != args.save:
        yield f"{args.save} is left to Megatron. The run saves to {run_folder(args)}, and resumes there."
