"""Trains a tiny model of every causal decoder in the installed transformers, beside plain transformers.

python -m benchmarks.census [MODEL_TYPE ...] [--layouts zero3 pp2 tp2 recompute lora muon fp8] [--output FILE]

Each model is saved by transformers and read through `init_from`. The layouts are tried on two ranks, and the other
features on one. The exit status is 1 if any is wrong or crashes, and is not refused.
"""

import argparse
import gc
import json
import os
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.census_plain import Plain, tiny_configs, train_plainly
from benchmarks.census_trials import TRIALS, config_for, outcome_of
from megaloom import UserError
from megaloom.core.errors import RankFailed
from megaloom.training import launch
from megaloom.training.config.checks import check_run, with_model_sizes

_MODELS_A_JOB = 16  # Starting a job costs more than a trial.
_SECONDS_A_TRIAL = 120

Task = tuple[Path, str]
"""A model's folder, which is named for its type, and the file in it that will hold an outcome."""


def on_rank(tasks: list[Task]) -> None:
    """Writes each outcome as it comes, since a failure ends the job."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    gc.freeze()  # Or each full collection walks through all that is imported.
    for folder, name in tasks:
        outcome = save_plain(folder) if name == "plain" else _try(folder, name)
        if os.environ["RANK"] == "0":
            (folder / name).write_text(outcome)


def save_plain(folder: Path) -> str:
    try:
        *firsts, last = tiny_configs(folder.name)
        for keys in (*firsts, last):
            try:
                plain = train_plainly(keys, folder / "model")
                break
            except Exception:
                if keys is last:
                    raise
    except Exception as error:
        return f"fails {' '.join(str(error).split())[:200]}"
    torch.save(tuple(plain), folder / "plain.pt")
    return "trains" + " with a plan" * plain.has_plan


def _try(folder: Path, name: str) -> str:
    if not (folder / "plain.pt").exists():
        return ""
    trial = TRIALS[name]
    try:
        check_run(with_model_sizes(config := config_for(folder / "model", trial)), trial.ranks)
    except UserError as error:  # All ranks find this alike, so the job can go on.
        return f"refused {error}"
    return outcome_of(config, trial, Plain(*torch.load(folder / "plain.pt")))


def census_of(kinds: list[str], layouts: list[str]) -> dict[str, dict[str, str]]:
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, kind) for kind in kinds]
        for folder in folders:
            folder.mkdir()
        for ranks in (1, 2):
            names = ["plain"] * (ranks == 1) + [name for name in layouts if TRIALS[name].ranks == ranks]
            _run(ranks, [(folder, name) for folder in folders for name in names])
        return {
            folder.name: {name: text for name in ("plain", *layouts) if (text := (folder / name).read_text())}
            for folder in folders
        }


def _run(ranks: int, tasks: list[Task]) -> None:
    """In one job, and in a new one after each failure."""
    while tasks:
        try:
            launch.run_ranks(ranks, on_rank, tasks, timeout=_SECONDS_A_TRIAL * len(tasks))
            return
        except (UserError, RankFailed) as error:
            (folder, name), *tasks = [each for each in tasks if not Path(*each).exists()] or tasks[-1:]
            (folder / name).write_text(f"{'refused' if isinstance(error, UserError) else 'CRASHES'} {error}")


def summary(outcomes: dict[str, dict[str, str]], layouts: list[str]) -> str:
    trained = [each for each in outcomes.values() if each.get("plain", "").startswith("trains")]
    lines = [
        f"transformers {transformers.__version__} trains {len(trained)} of {len(outcomes)} at this size."
    ]
    for layout in layouts:
        among = [
            each for each in trained if layout in each and (layout != "tp2" or each["plain"].endswith("plan"))
        ]
        counts = Counter(each[layout].split()[0].lower() for each in among)
        share = counts["agrees"] / max(len(among), 1)
        lines.append(
            f"{layout}: of {len(among)}, {', '.join(f'{n} {word}' for word, n in counts.items())} ({share:.0%})"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "kinds", nargs="*", metavar="MODEL_TYPE", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    )
    usual = [name for name in TRIALS if name not in ("ep2", "cp2")]
    parser.add_argument("--layouts", nargs="+", choices=TRIALS, default=usual)
    parser.add_argument(
        "--output", type=Path, help="a JSON file for every outcome, which a later call adds to"
    )
    args = parser.parse_args()
    # Slow to import, so the fork server does it for all ranks. Saving a model imports deepspeed if that is there.
    for module in (
        "transformers.modeling_utils",
        "transformers.modeling_layers",
        "transformers.masking_utils",
        "transformers.models.auto.modeling_auto",
        "transformers.generation.utils",
        "accelerate",
        "deepspeed",
    ):
        launch.preload(module)
    outcomes = json.loads(args.output.read_text()) if args.output and args.output.exists() else {}
    kinds = list(dict.fromkeys(args.kinds))
    for first in range(0, len(kinds), _MODELS_A_JOB):
        for kind, new in census_of(kinds[first : first + _MODELS_A_JOB], args.layouts).items():
            outcomes[kind] = outcomes.get(kind, {}) | new
            print(kind, *(f"{name}: {text}" for name, text in new.items()), sep="\n  ", flush=True)
        if args.output:
            args.output.write_text(json.dumps(outcomes, indent=1))
    print(summary(outcomes, args.layouts))
    texts = (text for each in outcomes.values() for text in each.values())
    sys.exit(any(text.startswith(("WRONG", "CRASHES")) for text in texts))


if __name__ == "__main__":
    main()
