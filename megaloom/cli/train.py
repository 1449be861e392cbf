"""megaloom train"""

import argparse
from collections.abc import Sequence

from megaloom.cli import common


def add_commands(commands: common.Commands) -> None:
    usage = "megaloom train [CONFIG] [--nproc N] [--dry-run] [--section.key VALUE ...]"
    parser = common.add_command(commands, "train", _run, "train a model", usage)
    common.add_run_arguments(parser)
    dry_run = "check one step for --nproc GPUs and predict its memory and traffic, with no GPU and no data"
    parser.add_argument("--dry-run", action="store_true", help=dry_run)


def _run(args: argparse.Namespace) -> None:
    """Train a model. Flags such as --train.steps 100 override the keys of CONFIG."""
    return _dry_run(args) if args.dry_run else _train(args)


def _dry_run(args: argparse.Namespace) -> None:
    from rich.console import Console

    from megaloom.tools.dry_run import dry_run
    from megaloom.tools.dry_run.summary import summarize
    from megaloom.training import launch

    world_size = args.nproc if common.starts_ranks(args.nproc) else launch.world_size()
    if common.is_first_rank():
        with Console(stderr=True).status("Reading the config") as status:
            run = dry_run(common.load_config(args.config, args.overrides), world_size, status.update)
        common.print_as_it_comes([summarize(run)])


def _train(args: argparse.Namespace) -> None:
    from megaloom.training import launch
    from megaloom.training.config.checks import with_model_sizes
    from megaloom.training.datasets import open_datasets
    from megaloom.training.job_checks import check_job

    with launch.one_report():
        if common.starts_ranks(args.nproc):
            config = with_model_sizes(common.load_config(args.config, args.overrides))
            check_job(config, args.nproc)
            open_datasets(config)
            launch.run_ranks(args.nproc, _train_rank, args.config, args.overrides)
        else:
            _train_rank(args.config, args.overrides)
    if args.config is None and common.is_first_rank():
        from megaloom.tools.demo_sample import demo_sample

        if (sample := demo_sample(common.load_config(None, args.overrides))) is not None:
            common.print_as_it_comes(sample)


def _train_rank(path: str | None, overrides: Sequence[str]) -> None:
    from megaloom.core.comm.ask_once import about_to_join
    from megaloom.training.loop import pretrain

    with about_to_join():
        config = common.load_config(path, overrides)
    pretrain(config)
