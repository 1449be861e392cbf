"""megaloom export, megaloom generate and megaloom average"""

import argparse
import math
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from megaloom.cli.common import Commands, add_command, count, print_as_it_comes, tidy_on_termination
from megaloom.core.errors import UserError
from megaloom.core.paths import checked_place

if TYPE_CHECKING:
    from megaloom.models.provider import ModelProvider
    from megaloom.training.saved_models import SavedModel

_DTYPES = ["bf16", "fp16", "fp32", "fp64"]


def add_commands(commands: Commands) -> None:
    add = _add_command(commands, "export", _export)
    add("output", metavar="OUT_DIR", help="a new or empty folder, or its URL")
    add("--dtype", choices=_DTYPES, help="(default: as saved, which for a run is its master weights')")
    add("--max-shard-size", type=_bytes, metavar="SIZE", help="of one file (default: 5GB)")
    add(
        "--adapter", action="store_true", help="write a LoRA run's adapters for peft, instead of merging them"
    )

    add = _add_command(commands, "generate", _generate)
    add("--prompt", default="", metavar="TEXT", help="the text to continue (default: start a new document)")
    add("--chat", action="store_true", help="answer the prompt as an assistant, through the chat template")
    add("--max-new-tokens", type=count, default=100, metavar="N", help="(default: 100)")
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: 0, or 1 with --top-p)")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that add up to P")
    add("--seed", type=int, metavar="N", help="draw the same sample every time")
    add("--tokenizer", metavar="NAME", help="(default: the model's own)")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="(default: auto)")
    add("--precision", choices=["auto", *_DTYPES], default="auto", help="(default: bf16 on a GPU, else fp32)")

    add = add_command(commands, "average", _average).add_argument
    add(
        "checkpoints", nargs="+", metavar="CHECKPOINT", help="a checkpoint, or a run for its newest; or a URL"
    )
    add("--output", required=True, metavar="DIR", help="a new or empty folder, or its URL")
    add("--weights", nargs="+", type=float, metavar="W", help="one for each checkpoint (default: all equal)")
    _add_trust(add)


def _add_command(commands: Commands, name: str, run: Callable[..., None]) -> Callable[..., Any]:
    add = add_command(commands, name, run).add_argument
    add(
        "model",
        metavar="RUN_DIR",
        help="a run, one of its checkpoints, or a Hugging Face name or folder; or a URL",
    )
    _add_trust(add)
    return add


def _add_trust(add: Callable[..., Any]) -> None:
    add("--provider", metavar="NAME", help="the run's own provider, as file.py:Class; this runs its code")
    add("--trust-remote-code", action="store_true", help="run the code that comes with a Hugging Face model")


def _export(args: argparse.Namespace) -> None:
    """Write a model as a Hugging Face folder."""
    if args.adapter and args.max_shard_size:
        raise UserError("--max-shard-size does nothing with --adapter, which writes one file. Leave it out.")

    from megaloom.tools.export import SHARD_BYTES, export, export_adapter
    from megaloom.training.config.checks import DTYPES

    output = checked_place(args.output, "OUT_DIR")
    with tidy_on_termination():
        saved, dtype = _open(args), DTYPES.get(args.dtype)
        if args.adapter:
            print(export_adapter(saved, output, dtype))
        else:
            print(export(saved, output, dtype, args.max_shard_size or SHARD_BYTES))


def _generate(args: argparse.Namespace) -> None:
    """Continue a text with a model."""
    temperature = float(args.top_p is not None) if args.temperature is None else args.temperature
    if not 0 <= temperature < math.inf:
        raise UserError(f"--temperature {temperature} must be 0 or more.")
    if args.top_p is not None and not 0 < args.top_p <= 1:
        raise UserError(f"--top-p {args.top_p} must be above 0 and at most 1.")
    if args.top_p is not None and temperature == 0:
        raise UserError("--top-p does nothing at --temperature 0, which is greedy. Leave one of them out.")

    from megaloom.tools.generate import Sampling, generate

    sampling = Sampling(args.max_new_tokens, temperature, args.top_p or 1.0, args.seed)
    options = {name: getattr(args, name) for name in ("tokenizer", "device", "precision", "chat")}
    print_as_it_comes(generate(_open(args), args.prompt, sampling, **options))


def _average(args: argparse.Namespace) -> None:
    """Write the mean of checkpoints' weights."""
    from megaloom.tools.average import average

    output = checked_place(args.output, "--output")
    with tidy_on_termination():
        print(average(args.checkpoints, output, args.weights, _provider(args), args.trust_remote_code))


def _open(args: argparse.Namespace) -> "SavedModel":
    from megaloom.training.saved_models import open_saved_model

    return open_saved_model(args.model, _provider(args), trusts_code=args.trust_remote_code)


def _provider(args: argparse.Namespace) -> "type[ModelProvider] | None":
    from megaloom.models.families.registry import find_provider

    return None if args.provider is None else find_provider(args.provider)


def _bytes(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    with suppress(ValidationError):
        if size := TypeAdapter(ByteSize).validate_python(text):
            return int(size)
    raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 5GB")
