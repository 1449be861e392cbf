"""megaloom eval"""

import argparse
import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from megaloom.cli import common
from megaloom.core.errors import UserError

if TYPE_CHECKING:
    from megaloom.training.config.schema import Config
    from megaloom.training.tasks.messages import TaskScores

_TASK_OPTIONS = ("shots", "limit", "chat", "unsafe_code")  # Each stands for train.eval_NAME.


def add_commands(commands: common.Commands) -> None:
    usage = "megaloom eval [CONFIG] [--tasks NAME...] [--nproc N] [options] [--section.key VALUE ...]"
    parser = common.add_command(commands, "eval", _evaluate, "measure loss, perplexity or benchmarks", usage)
    common.add_run_arguments(parser)
    add = parser.add_argument
    add("--split", choices=["valid", "test"], help="(default: valid)")
    add("--weights", metavar="PATH", help="another checkpoint, run or Hugging Face model of the same shape")
    add("--json", action="store_true", help="print the metrics as one JSON object")
    add = parser.add_argument_group("benchmarks, by lm-evaluation-harness").add_argument
    add(
        "--tasks",
        nargs="*",
        metavar="NAME",
        help="tasks, groups, YAML files or folders (default: train.eval_tasks)",
    )
    add(
        "--shots",
        type=int,
        metavar="N",
        help="solved examples before each question (default: the task's own)",
    )
    add("--limit", type=common.count, metavar="N", help="take only the first N documents of each task")
    add("--chat", action="store_true", default=None, help="put the questions in the chat template")
    add("--unsafe-code", action="store_true", default=None, help="allow tasks that run the model's code")


def _evaluate(args: argparse.Namespace) -> None:
    """Measure a run's newest checkpoint or, before it has one, its model.init_from."""
    options = {name: value for name in _TASK_OPTIONS if (value := getattr(args, name)) is not None}
    if args.tasks is None and options:
        raise UserError(
            f"--{min(options).replace('_', '-')} has no effect without --tasks. Name some, or remove it."
        )
    if args.tasks is None:
        return _measure_loss(args, args.split or "valid")
    if args.split is not None:
        raise UserError("--split has no effect with --tasks, since each task names its own. Remove it.")
    flags = [*args.overrides, *(f"--train.eval_{name}={value}" for name, value in options.items())]
    if names := [name for word in args.tasks for name in word.split(",")]:
        flags.append(f"--train.eval_tasks={json.dumps(names, ensure_ascii=False)}")
    return _score_tasks(args, flags)


def _measure_loss(args: argparse.Namespace, split: str) -> None:
    from megaloom.tools.evaluate import with_weights
    from megaloom.training import launch
    from megaloom.training.config.checks import with_model_sizes
    from megaloom.training.job_checks import check_job

    call = (args.config, args.overrides, split, args.weights)
    with launch.one_report():
        if common.starts_ranks(args.nproc):
            config = with_weights(common.load_config(args.config, args.overrides), args.weights)
            check_job(with_model_sizes(config), args.nproc)
            result = launch.run_ranks(args.nproc, _evaluate_rank, *call)[0]
        else:
            result = _evaluate_rank(*call)
    if common.is_first_rank():
        print(json.dumps(_without_nan(result)) if args.json else _as_text(result, split))


def _evaluate_rank(
    path: str | None, overrides: Sequence[str], split: str, weights: str | None
) -> dict[str, Any]:
    from megaloom.core.comm.ask_once import about_to_join
    from megaloom.tools.evaluate import evaluate_saved, with_weights

    with about_to_join():
        config = with_weights(run := common.load_config(path, overrides), weights)
    return evaluate_saved(config, split, run)


def _score_tasks(args: argparse.Namespace, flags: list[str]) -> None:
    from megaloom.tools.evaluate import for_tasks
    from megaloom.training import launch
    from megaloom.training.config.checks import with_model_sizes
    from megaloom.training.job_checks import check_job

    call = (args.config, flags, args.weights, args.json)
    with launch.one_report():
        if common.starts_ranks(args.nproc):
            config = for_tasks(_config_for_tasks(args.config, flags, args.weights), args.nproc)
            check_job(with_model_sizes(config), args.nproc)
            text = launch.run_ranks(args.nproc, _score_rank, *call)[0]
        else:
            text = _score_rank(*call)
    if common.is_first_rank():
        common.print_as_it_comes([text])


def _score_rank(path: str | None, flags: Sequence[str], weights: str | None, as_json: bool) -> str:
    from rich.console import Console

    from megaloom.core.comm.ask_once import about_to_join
    from megaloom.tools.evaluate import score_saved

    with about_to_join():
        config = _config_for_tasks(path, flags, weights)
    with Console(stderr=True, quiet=not common.is_first_rank()).status(
        "Loading the model and the tasks"
    ) as status:
        source, tasks = score_saved(config, lambda share: status.update(f"{share:.0%} of the requests"))
    scope = {"weights": source, "limit": config.train.eval_limit, "chat": config.train.eval_chat}
    return _tasks_as_json(scope, tasks) if as_json else _tasks_as_text(scope, tasks)


def _config_for_tasks(path: str | None, flags: Sequence[str], weights: str | None) -> "Config":
    from megaloom.tools.evaluate import with_weights
    from megaloom.training.config.schema import Config

    if path is None and weights is not None:
        return Config.load(None, [*flags, f"--model.init_from={weights}"])
    return with_weights(common.load_config(path, flags), weights)


def _tasks_as_json(scope: dict[str, Any], tasks: list["TaskScores"]) -> str:
    def entry(task: "TaskScores") -> dict[str, Any]:
        errors = {f"{metric}_stderr": error for metric, error in task.standard_errors.items()}
        return {"shots": task.shots, "documents": task.documents} | _without_nan(task.metrics | errors)

    return json.dumps(scope | {"tasks": {task.name: entry(task) for task in tasks}})


def _tasks_as_text(scope: dict[str, Any], tasks: list["TaskScores"]) -> str:
    from megaloom.tools.text_table import text_table

    rows = []
    for task in tasks:
        counts = ["" if count is None else count for count in (task.shots, task.documents)]
        for metric, value in task.metrics.items():
            error = f"{task.standard_errors[metric]:.4f}" if metric in task.standard_errors else ""
            rows.append([task.name, *counts, metric, f"{value:.4f}", error])
    extent = f", on up to {scope['limit']:,} documents a task" if scope["limit"] else ""
    table = text_table(["task", "shots", "documents", "metric", "value", "standard error"], rows)
    return f"{scope['weights']}{', as a chat' * scope['chat']}{extent}:\n{table}"


def _without_nan(result: dict[str, Any]) -> dict[str, Any]:
    """JSON has none."""
    unsound = [key for key, value in result.items() if isinstance(value, float) and not math.isfinite(value)]
    return result | dict.fromkeys(unsound)


def _as_text(result: dict[str, Any], split: str) -> str:
    limit = result["max_samples"]
    extent = "all" if limit is None else f"up to {limit:,} samples a source (see train.eval_batches)"
    metrics = [f"{key} {value:.6f}" for key, value in result.items() if key.startswith(split)]
    return "\n".join([f"{result['weights']} on the {split} data, {extent}:", *metrics])
