"""megaloom eval"""

import argparse
import json
import math
from collections.abc import Sequence
from typing import Any

from megaloom.cli import common


def add_commands(commands: common.Commands) -> None:
    usage = "megaloom eval [CONFIG] [--nproc N] [options] [--section.key VALUE ...]"
    parser = common.add_command(commands, "eval", _evaluate, "measure loss and perplexity", usage)
    common.add_run_arguments(parser)
    add = parser.add_argument
    add("--split", choices=["valid", "test"], default="valid", help="(default: valid)")
    add("--weights", metavar="PATH", help="another checkpoint, run or Hugging Face model of the same shape")
    add("--json", action="store_true", help="print the metrics as one JSON object")


def _evaluate(args: argparse.Namespace) -> None:
    """Measure a run's newest checkpoint or, before it has one, its model.init_from."""
    from megaloom.tools.evaluate import with_weights
    from megaloom.training import launch
    from megaloom.training.config.checks import with_model_sizes
    from megaloom.training.job_checks import check_job

    call = (args.config, args.overrides, args.split, args.weights)
    with launch.one_report():
        if common.starts_ranks(args.nproc):
            config = with_weights(common.load_config(args.config, args.overrides), args.weights)
            check_job(with_model_sizes(config), args.nproc)
            result = launch.run_ranks(args.nproc, _evaluate_rank, *call)[0]
        else:
            result = _evaluate_rank(*call)
    if common.is_first_rank():
        print(_as_json(result) if args.json else _as_text(result, args.split))


def _evaluate_rank(
    path: str | None, overrides: Sequence[str], split: str, weights: str | None
) -> dict[str, Any]:
    from megaloom.core.comm.ask_once import about_to_join
    from megaloom.tools.evaluate import evaluate_saved, with_weights

    with about_to_join():
        config = with_weights(run := common.load_config(path, overrides), weights)
    return evaluate_saved(config, split, run)


def _as_json(result: dict[str, Any]) -> str:
    # JSON has no NaN.
    unsound = [key for key, value in result.items() if isinstance(value, float) and not math.isfinite(value)]
    return json.dumps(result | dict.fromkeys(unsound))


def _as_text(result: dict[str, Any], split: str) -> str:
    limit = result["max_samples"]
    extent = "all" if limit is None else f"up to {limit:,} samples a source (see train.eval_batches)"
    metrics = [f"{key} {value:.6f}" for key, value in result.items() if key.startswith(split)]
    return "\n".join([f"{result['weights']} on the {split} data, {extent}:", *metrics])
