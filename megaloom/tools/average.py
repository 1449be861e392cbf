"""The mean of checkpoints (Izmailov et al. 2018, arXiv:1803.05407), as a checkpoint that has only weights."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from megaloom.core.checkpoint.from_sources import write_checkpoint
from megaloom.core.checkpoint.index import BUFFERS, INDEX, WEIGHTS
from megaloom.core.checkpoint.mean import Mean, Term
from megaloom.core.checkpoint.names import STEP
from megaloom.core.checkpoint.reader import TOKENIZER
from megaloom.core.checkpoint.source import TensorSource, some_of
from megaloom.core.errors import UserError
from megaloom.core.paths import place_of
from megaloom.core.stores.path import Place
from megaloom.data.text_encoding import printable
from megaloom.models.provider import ModelProvider
from megaloom.tools.average_checks import check_buffers, check_distinct, check_same_model, common_tokenizer
from megaloom.tools.new_folder import new_folder
from megaloom.training.console import warn
from megaloom.training.megatron.checkpoint import MegatronCheckpoint
from megaloom.training.run.usage import usage_of
from megaloom.training.saved_models import MegatronModel, SavedRun, is_run, open_saved_model
from megaloom.training.saved_models.exported import checked_weights, merged


def average(
    names: Sequence[str],
    folder: Place,
    weights: Sequence[float] | None = None,
    kind: type[ModelProvider] | None = None,
    trusts_code: bool = False,
) -> str:
    """Write `folder`, whole or not at all, and say what it holds. What has no mean is the last checkpoint's."""
    shares = _shares(names, weights)
    runs = [_open(name, kind, trusts_code) for name in names]
    check_same_model(runs)
    _check_output(folder, runs)
    with new_folder(folder, last=(INDEX,)) as draft:
        # Only now is it settled which of a run's checkpoints is its newest sound one.
        sources = [_weights_of(run) for run in runs]
        check_distinct(runs)
        counted = [each for each in zip(runs, sources, shares, strict=True) if each[2]]
        size = _write(draft, counted)
    lines = [f"Wrote {folder}: the mean of {len(runs)} checkpoints, {size / 1e6:,.1f} MB."]
    lines += [f"  {share:.6g} of {run.loaded_from}" for run, share in zip(runs, shares, strict=True)]
    if weights is not None and not math.isclose(sum(weights), 1):
        lines.append(f"The weights were divided by their sum, {sum(weights):g}.")
    if any(run.provider.lora for run in runs):
        lines.append("Each checkpoint's LoRA adapters were merged first, so the average has none.")
    return "\n".join(lines)


def _write(draft: Path, counted: Sequence[tuple[SavedRun, TensorSource, float]]) -> int:
    runs = [run for run, _, _ in counted]
    for run in runs:
        check_buffers(run)
    tokenizer, last, usages = common_tokenizer(runs), runs[-1], [usage_of(run) for run in runs]
    if names := [run.name for run, usage in zip(runs, usages, strict=True) if usage != usages[-1]]:
        warn(
            f"The begin or end tokens or the generation settings of {some_of(names)} differ. The average has "
            f"those of {last.name}."
        )
    weights = Mean([Term(run.loaded_from, source, share) for run, source, share in counted])
    buffers = Mean(
        [Term(run.loaded_from, run.checkpoint.section(BUFFERS), share) for run, _, share in counted]
    )
    origins = [
        {"path": run.loaded_from, "step": run.checkpoint.step, "share": share} for run, _, share in counted
    ]
    files = {} if tokenizer is None else tokenizer._saved_files()
    config = last.checkpoint.config
    size = write_checkpoint(
        draft,
        {WEIGHTS: weights, BUFFERS: buffers},
        step=last.checkpoint.step,
        config=config | {"model": config["model"] | {"lora": None}},
        extras={
            "usage": asdict(usages[-1]),
            "average": origins,
        },  # With no data position, no run resumes from it.
        attachments={f"{TOKENIZER}/{name}": content for name, content in files.items()},
    )
    if names := sorted(weights.unequal_integers | buffers.unequal_integers):
        warn(f"The integers in {printable(some_of(names))} differ. The average has those of {last.name}.")
    return size


def _shares(names: Sequence[str], weights: Sequence[float] | None) -> list[float]:
    if len(names) < 2:
        raise UserError(
            "An average takes at least two checkpoints, and a run's folder stands only for its newest. Name "
            "several, as with RUN_DIR/checkpoints/step_*."
        )
    weights = [1.0] * len(names) if weights is None else weights
    if len(weights) != len(names):
        raise UserError(
            f"--weights has {len(weights)} for {len(names)} checkpoints. Give one number for each."
        )
    for weight in weights:
        if not 0 <= weight < math.inf:
            raise UserError(f"--weights has {weight:g}. Each must be a finite number, 0 or more.")
    if not (largest := max(weights)):
        raise UserError("--weights are all 0. Make at least one larger.")
    total = math.fsum(weight / largest for weight in weights)  # Their own sum might overflow.
    return [weight / largest / total for weight in weights]


def _open(name: str, kind: type[ModelProvider] | None, trusts_code: bool) -> SavedRun:
    # Asked first, or a misspelt folder would be looked for on the hub.
    if not is_run(name):
        problem = "is not a run or a checkpoint" if name and place_of(name).exists() else "does not exist"
        raise UserError(f"{name or repr(name)} {problem}. Name a run's folder, or one of its checkpoints.")
    saved = open_saved_model(name, kind, trusts_code=trusts_code)
    assert isinstance(saved, SavedRun)
    return saved


def _weights_of(run: SavedRun) -> TensorSource:
    if isinstance(run, MegatronModel):
        try:
            run.checkpoint = MegatronCheckpoint(Path(run.loaded_from), with_optimizer=True)
        except UserError as error:
            warn(f"The master weights of {run.name} can't be read, so its model's are averaged. {error}")
    # The mean of the adapters' factors would not be the mean of the models.
    return merged(checked_weights(run), run.provider)


def _check_output(folder: Place, runs: Sequence[SavedRun]) -> None:
    for run in runs:
        if f"{folder.resolve()}/".startswith(f"{run.checkpoint.path.resolve()}/"):
            raise UserError(
                f"--output {folder} would write into {run.loaded_from}, which is an input. Name a new folder."
            )
    if STEP.fullmatch(folder.resolve().name):
        raise UserError(
            f"--output {folder} is named like a run's own checkpoints, so a run could take it for one. Choose a "
            "name such as average."
        )
