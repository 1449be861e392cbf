"""From Megatron's command line to a config."""

import re
import textwrap
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from megaloom.core.errors import UserError
from megaloom.data.text_encoding import printable
from megaloom.models.building import built_in_base
from megaloom.models.families.registry import BUILT_IN, find_provider, provider_name
from megaloom.models.provider import ModelProvider
from megaloom.tools.megatron.checkpoints import Origin, checkpoint_keys, find_origin
from megaloom.tools.megatron.data import data_keys
from megaloom.tools.megatron.differences import differences
from megaloom.tools.megatron.execution import parallel_keys, train_keys
from megaloom.tools.megatron.flags import FLAGS, TABLE
from megaloom.tools.megatron.logs import LogLines, TensorBoardTags
from megaloom.tools.megatron.parsing import parse
from megaloom.tools.megatron.schedule import batch_keys, optimizer_keys
from megaloom.tools.megatron.takeover import (
    as_trained,
    stored_schedule,
    takeover_notice,
    with_saved_tokenizer,
)
from megaloom.training.callbacks import Callback
from megaloom.training.config import config_file
from megaloom.training.config.checks import with_model_sizes
from megaloom.training.config.lengths import without_replaced_units
from megaloom.training.config.schema import Config, ParallelConfig
from megaloom.training.megatron.arguments import as_read_by, changed_by
from megaloom.training.megatron.checkpoint import MegatronCheckpoint
from megaloom.training.megatron.model import Script, model_keys, with_saved_sizes
from megaloom.training.megatron.model_flags import MODEL_TABLE, Keys, copied
from megaloom.training.saved_models import open_saved_model


@dataclass(frozen=True)
class Translation:
    config: Config
    loggers: list[Callback]
    notices: str
    """For the user, before the run starts."""


def translate(script: Script, words: Sequence[str], world_size: int) -> Translation:
    """It reads the tokenizer and looks into the checkpoint folders, and writes nothing."""
    args, without_effect, own_flags = parse(words)
    overrides = config_file.parse_flags(own_flags)
    origin = find_origin(args)
    record, begun = origin.taken_over, origin.goes_on
    idle = [] if record is None else changed_by(record.idle_flags, args)
    args = as_read_by(int(record.release.removeprefix("0.")) if record else None, idle, args)
    saved = _saved_provider(origin, overrides)
    if saved is not None and args.use_checkpoint_args:
        args = with_saved_sizes(with_saved_tokenizer(args, origin), saved)

    keys = copied(args, [flags for group, flags in TABLE.items() if group not in MODEL_TABLE])
    keys |= model_keys(script, args) | data_keys(script, args) | checkpoint_keys(args, origin)
    inherited = {} if saved is None else _inherited(keys, saved, args)
    notes = [f"{key} is taken from {origin.name}." for key in inherited if keys.get(key, 0) is None]
    keys |= inherited | as_trained(args, origin, keys, saved)
    keys |= parallel_keys(args, keys) | train_keys(args, keys)
    keys |= batch_keys(args, _replicas(config_file.merge(_nested(keys), overrides), world_size), begun)
    keys |= optimizer_keys(args, keys, begun)
    keys |= stored_schedule(args, origin, keys)
    values = config_file.merge(without_replaced_units(_nested(keys), overrides), overrides)
    config = with_model_sizes(Config.from_dict(values))

    is_overruled = args.global_batch_size not in (None, keys["train.global_batch_size"])
    if args.step_batch_size_schedule and is_overruled:
        without_effect.append("--global-batch-size (--step-batch-size-schedule takes its place)")
    notes += differences(script, args, config, origin)
    loggers: list[Callback] = [LogLines(args.log_throughput)]
    if args.tensorboard_dir:
        loggers.append(TensorBoardTags(args.tensorboard_dir))
    warnings = _warnings(args, origin, config)
    return Translation(
        config, loggers, _notices(takeover_notice(args, origin, idle), without_effect, notes, warnings)
    )


@contextmanager
def naming_flags() -> Iterator[None]:
    """Errors speak of config keys, which a user of Megatron's flags has never typed."""
    try:
        yield
    except UserError as error:
        for key in dict.fromkeys(re.findall(r"\b[a-z]+\.[a-z_]+\b|\brun_dir\b", str(error))):
            if names := [f"--{flag.name}" for flag in FLAGS.values() if flag.key == key]:
                error.args = (f"{error}\n  {key} comes from {', '.join(names)}.",)
        raise


def _saved_provider(origin: Origin, overrides: dict[str, Any]) -> ModelProvider | None:
    if isinstance(origin.checkpoint, MegatronCheckpoint):
        return origin.checkpoint.provider
    # A run of the user's own provider opens only where that is named.
    named = overrides["model"].get("provider") if isinstance(overrides.get("model"), dict) else None
    kind = None if named is None or str(named) in BUILT_IN else find_provider(str(named))
    return None if origin.name is None else open_saved_model(origin.name, kind).provider


def _inherited(keys: Keys, saved: ModelProvider, args: Namespace) -> Keys:
    """The saved model's family, and the parts of its shape that the flags leave open, such as the vocabulary."""
    shape = saved.model_dump(include=set(saved.shape_fields()) - {"max_positions"}, exclude_none=True)
    fields = {f"model.{name}": value for name, value in shape.items()}
    taken = {key: value for key, value in fields.items() if args.use_checkpoint_args or keys.get(key) is None}
    name = provider_name(built_in_base(type(saved)))
    if len({kind if kind in ("bert", "t5") else "gpt" for kind in (name, keys["model.provider"])}) > 1:
        raise UserError(f"The weights to load are for {name}, which this script does not train. Use another.")
    return taken | {"model.provider": name}


def _replicas(values: dict[str, Any], world_size: int) -> int:
    parallel = config_file.validate(ParallelConfig, values["parallel"], "parallel")
    return max(world_size // (parallel.tp * parallel.pp * parallel.cp), 1)


def _nested(keys: Keys) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in keys.items():
        section, _, name = key.rpartition(".")
        (values.setdefault(section, {}) if section else values)[name] = value
    return values


def _warnings(args: Namespace, origin: Origin, config: Config) -> Iterator[str]:
    if args.load and origin.name is None:
        yield f"--load {args.load} holds no checkpoint, so the run starts from random weights."
    if args.tokenizer_type in (None, "GPT2BPETokenizer") and config.data.tokenizer is None:
        yield (
            "the run keeps no tokenizer for `megaloom generate` and `export`. For one, put --merge-file beside "
            "--vocab-file as merges.txt."
        )


def _notices(
    opening: Iterable[str], without_effect: list[str], notes: list[str], warnings: Iterable[str]
) -> str:
    lines = list(opening)
    if without_effect:
        lines.append("These flags only select a kernel, tune or log, and have no effect here:")
        text = " ".join(without_effect)
        lines += [f"  {line}" for line in textwrap.wrap(text, 110, break_on_hyphens=False)]
    if notes:
        lines += ["Where this run differs from Megatron's:", *(f"  - {note}" for note in notes)]
    lines += [f"warning: {warning}" for warning in warnings]
    return printable("\n".join(lines))
