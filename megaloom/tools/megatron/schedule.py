"""Megatron's batch sizes, learning rates and optimizer as config keys."""

import math
import re
from argparse import Namespace

from megaloom.core.errors import UserError
from megaloom.core.optimizer.muon import ADAMW_RMS
from megaloom.data.text_encoding import printable
from megaloom.training.config.checkpoint import TakenOver
from megaloom.training.config.lengths import BatchPlan
from megaloom.training.megatron.model_flags import Keys
from megaloom.training.megatron.run_keys import STYLES, schedule_in_samples

_MAGNITUDES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def batch_keys(args: Namespace, dp: int, begun: TakenOver | None) -> Keys:
    """`begun` is for a run that Megatron began."""
    size = args.global_batch_size or (begun.batch_size if begun else args.micro_batch_size * dp)
    ends = []
    if args.step_batch_size_schedule and args.rampup_batch_size:
        raise UserError("--step-batch-size-schedule and --rampup-batch-size don't combine. Remove one.")
    if args.step_batch_size_schedule:
        starts, sizes = _steps(args.step_batch_size_schedule, args.seq_length or args.encoder_seq_length)
        size, ends = sizes[-1], list(zip(starts[1:], sizes, strict=False))
    elif args.rampup_batch_size:
        ends = _ramp(args.rampup_batch_size, size)
    # Of several stages that end at one sample, only the first is ever reached.
    stages = sorted((end, size) for end, size in dict(reversed(ends)).items() if end)
    keys: Keys = {"train.global_batch_size": size}
    if begun is not None:
        stages = _with_history(stages, size, begun)
        iteration = _iteration_size(args, size, begun)
        keys["data.order_samples"] = args.train_samples or (args.train_iters or 0) * iteration
        if args.train_samples and args.step_batch_size_schedule:
            # Megatron's last step reads on past the end.
            plan = _plan(stages, size)
            keys["train.samples"] = plan.samples_after(plan.steps_within(args.train_samples - 1) + 1)
    return keys | {"train.batch_ramp": [{"batch_size": size, "until_samples": end} for end, size in stages]}


def optimizer_keys(args: Namespace, keys: Keys, begun: TakenOver | None) -> Keys:
    """`keys` has the model's and the batches'."""
    schedule = STYLES.get(args.lr_decay_style, args.lr_decay_style)
    fields: Keys = {"schedule": schedule}
    if begun is None:
        fields |= _in_our_units(args, _lengths(args, schedule), schedule, keys)
    else:
        scale = _iteration_size(args, keys["train.global_batch_size"], begun) if args.train_iters else 1
        lengths = {name: length * scale for name, length in _lengths(args, schedule).items()}
        fields |= schedule_in_samples(schedule, args.lr, args.min_lr, lengths["warmup"], lengths["decay"])
        fields |= {
            "wsd_decay_samples": lengths.get("wsd_decay"),
            "uncounted_samples": begun.uncounted_samples,
        }
    if schedule == "wsd":
        fields["wsd_decay_style"] = args.lr_wsd_decay_style
    if args.optimizer == "sgd":
        fields |= {"name": "sgd", "momentum": args.sgd_momentum}
    else:
        fields |= {"name": "adamw", "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_eps}
    if "muon" in args.optimizer:
        fields |= {"name": "muon", "muon": _muon(args)}
    fields["overrides"] = [*_decoupled(args, schedule), *_decaying_norms(args)]
    return {f"optimizer.{name}": value for name, value in fields.items()}


def _iteration_size(args: Namespace, size: int, begun: TakenOver) -> int:
    """Under a schedule of batch sizes, Megatron takes an iteration for one microbatch on each of its replicas."""
    return begun.batch_size if args.step_batch_size_schedule else size


def _plan(stages: list[tuple[int, int]], size: int) -> BatchPlan:
    return BatchPlan([(each, None, end) for end, each in stages], size)


def _with_history(stages: list[tuple[int, int]], size: int, begun: TakenOver) -> list[tuple[int, int]]:
    """If the batch size was changed along the way, even steps stand for the past, of which only the sum is known."""
    if not begun.step or _plan(stages, size).samples_after(begun.step) == begun.samples:
        return stages
    smaller, larger_steps = divmod(begun.samples, begun.step)
    past = {begun.samples: smaller + 1} | {(begun.step - larger_steps) * smaller: smaller}
    return sorted(past.items()) + [stage for stage in stages if stage[0] > begun.samples]


def _muon(args: Namespace) -> Keys:
    is_spectral = args.muon_scale_mode == "spectral"
    return {
        "momentum": args.muon_momentum,
        "nesterov": args.muon_nesterov or args.muon_use_nesterov,
        "iterations": args.muon_num_ns_steps,
        "coefficients": args.muon_coefficient_type,
        "scale": "adamw" if is_spectral else "aspect",
        "gain": args.muon_extra_scale_factor / (ADAMW_RMS if is_spectral else 1),
        "matrices": "megatron",
    }


def _decoupled(args: Namespace, schedule: str) -> list[Keys]:
    if args.decoupled_lr is None:
        return []
    names = ["embedding.weight", *["head.weight"] * args.untie_embeddings_and_output_weights]
    rates = {"lr": args.decoupled_lr}
    if schedule != "constant":
        rates["min_lr"] = args.min_lr if args.decoupled_min_lr is None else args.decoupled_min_lr
    return [{"pattern": name, **rates} for name in names]


def _decaying_norms(args: Namespace) -> list[Keys]:
    if not (args.apply_wd_to_qk_layernorm and args.qk_layernorm):
        return []
    if args.multi_latent_attention:
        raise UserError(
            "megaloom has no --apply-wd-to-qk-layernorm with --multi-latent-attention. Remove it."
        )
    return [{"pattern": f"*.{norm}_norm.*", "weight_decay": args.weight_decay} for norm in ("query", "key")]


def _lengths(args: Namespace, schedule: str) -> Keys:
    """In the unit of the run's own length."""
    if bool(args.train_iters) == bool(args.train_samples):
        raise UserError("Give the run's length with one of --train-iters and --train-samples.")
    unit, other = ("iters", "samples") if args.train_iters else ("samples", "iters")
    for name in ("lr_warmup", "lr_decay", "lr_wsd_decay"):
        if getattr(args, f"{name}_{other}"):
            flag = name.replace("_", "-")
            raise UserError(f"--{flag}-{other} doesn't go with --train-{unit}. Use --{flag}-{unit}.")
    warmup, decay = getattr(args, f"lr_warmup_{unit}"), decay_length(args)
    if args.lr_warmup_fraction is not None:
        if warmup:
            raise UserError(f"--lr-warmup-fraction and --lr-warmup-{unit} give the same length. Keep one.")
        warmup = args.lr_warmup_fraction * decay
    lengths = {"warmup": warmup, "decay": decay}
    if schedule == "wsd":
        lengths["wsd_decay"] = getattr(args, f"lr_wsd_decay_{unit}")
        if not lengths["wsd_decay"]:
            raise UserError(f"--lr-decay-style WSD needs --lr-wsd-decay-{unit}.")
    return lengths


def _in_our_units(args: Namespace, lengths: Keys, schedule: str, batches: Keys) -> Keys:
    """Megatron counts its schedule in samples. Here an iteration is taken for the final batch size."""
    if schedule in ("constant", "inverse_sqrt"):
        del lengths["decay"]
    is_whole = math.isclose(lengths["warmup"], round(lengths["warmup"]))
    unit = "steps" if args.train_iters and is_whole and not batches["train.batch_ramp"] else "samples"
    scale = batches["train.global_batch_size"] if args.train_iters and unit == "samples" else 1
    fields = {f"{name}_{unit}": round(length * scale) for name, length in lengths.items()}
    if fields[f"warmup_{unit}"]:
        fields["warmup_from_zero"] = True
    return fields if schedule == "constant" else fields | {"min_lr": args.min_lr}


def decay_length(args: Namespace) -> int:
    """In the unit of the run's own length."""
    return int(args.lr_decay_iters or args.lr_decay_samples or args.train_iters or args.train_samples)


def _steps(text: str, seq_length: int) -> tuple[list[int], list[int]]:
    """The sample at which each batch size starts, and the sizes."""
    number = r"(\d+(?:\.\d*)?(?:E\+?\d\d?)?)([KMBT]?)"
    words = re.split(r"[\s,]+", text.strip("'\" ").upper())
    entries = [re.fullmatch(f"{number}:{number}", word) for word in words]

    def amount(digits: str, magnitude: str) -> int:
        return int(float(digits) * _MAGNITUDES[magnitude])

    pairs = sorted((amount(m[1], m[2]) // seq_length, amount(m[3], m[4])) for m in entries if m)
    starts, sizes = [start for start, _ in pairs], [size for _, size in pairs]
    if not all(entries) or starts[0] or len(set(starts)) < len(starts):
        raise UserError(
            f"--step-batch-size-schedule {printable(text)} must be pairs of a token count and a batch size, from "
            'token 0 on and at least a sample apart. An example is "0:256 10B:512".'
        )
    return starts, sizes


def _ramp(words: list[str], final: int) -> list[tuple[int, int]]:
    """Each batch size below `final`, after the sample at which it ends."""
    numbers = [int(word) for word in " ".join(words).split() if word.isdecimal()]
    first, increment, samples = numbers if len(numbers) == 3 else (0, 0, 0)
    if not (0 < first <= final and increment) or (final - first) % increment:
        raise UserError(
            f"--rampup-batch-size {printable(' '.join(words))} must be a first size, an increment that leads from "
            f"it to the global batch size of {final}, and a number of samples."
        )
    sizes = range(first, final, increment)
    return [(-(-samples * number // len(sizes)), size) for number, size in enumerate(sizes, 1)]
