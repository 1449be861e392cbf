"""Where a run starts: afresh, from its newest sound checkpoint, or from the one that the config names."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from megaloom.core.checkpoint import store
from megaloom.core.checkpoint.buffers import layout_of
from megaloom.core.checkpoint.foreign import is_megatron, refuse_megatron_format
from megaloom.core.checkpoint.index import INDEX_CHECKSUM
from megaloom.core.checkpoint.load import load_checkpoint, load_first_sound
from megaloom.core.checkpoint.reader import Checkpoint
from megaloom.core.checkpoint.source import holdings
from megaloom.core.checkpoint.together import on_first_rank
from megaloom.core.errors import UserError, either
from megaloom.core.files import DamagedCheckpoint
from megaloom.core.paths import is_there, place_of
from megaloom.core.stores.path import Place
from megaloom.models.building import built_in_base
from megaloom.models.families.registry import NAMED, provider_name
from megaloom.training.callbacks import Row
from megaloom.training.config.schema import Config, refuse_newer
from megaloom.training.megatron.checkpoint import MegatronCheckpoint
from megaloom.training.run.config_changes import changed_training, changes_since, is_same_experiment
from megaloom.training.run.folder import RunFolder
from megaloom.training.run.initial_weights import load_initial_weights
from megaloom.training.run.rollback_record import RollbackRecord
from megaloom.training.saved_models import ROTARY_CONTEXT, MegatronModel, SavedRun
from megaloom.training.step import Trainer

ROLLBACK = "rollback"
"""The key of `train.rollback`'s state in a checkpoint's extras."""


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint | None = None
    is_chosen: bool = False
    """Whether `checkpoint.resume_from` or `checkpoint.resume` led to it."""
    is_foreign: bool = False
    """Whether it lies outside the run's own line of checkpoints."""
    is_automatic: bool = False
    """Whether `train.rollback` led to it."""

    @property
    def step(self) -> int:
        """The last one that is done."""
        return 0 if self.checkpoint is None else self.checkpoint.step

    @property
    def data_position(self) -> dict[str, Any] | None:
        return None if self.checkpoint is None else self.checkpoint.extras["data"]

    @property
    def row(self) -> Row:
        """The last one that was logged."""
        saved = {} if self.checkpoint is None else self.checkpoint.extras["metrics"]
        return {key: math.nan if value is None else value for key, value in saved.items()}

    @property
    def rollbacks(self) -> list[RollbackRecord]:
        """Those that had been decided when it was saved."""
        saved = {} if self.checkpoint is None else self.checkpoint.extras.get(ROLLBACK, {})
        return [RollbackRecord.model_validate(record) for record in saved.get("records", ())]


def load_start(trainer: Trainer, folder: RunFolder) -> Start:
    """Load the run's state, or its initial weights. This changes nothing on disk, so a refusal loses nothing."""
    config, state = trainer.config, trainer.state
    path = on_first_rank(lambda: _choose(config, folder), state.host)
    if path is None:
        load_initial_weights(trainer)
        return Start(is_chosen=not config.checkpoint.resume)
    try:
        checkpoint = _load(path, trainer, config.checkpoint.load_optimizer)
    except DamagedCheckpoint as damage:
        raise UserError(
            f"{damage} There is no sound checkpoint in {path}, and the run won't start over by itself. "
            f"Restore one, name another in checkpoint.resume_from, or choose {_anew(config)}."
        ) from None
    is_foreign = checkpoint.path.parent.resolve() != folder.checkpoints.resolve()
    return Start(checkpoint, path != folder.checkpoints, is_foreign)


def reload(trainer: Trainer, path: Place, with_optimizer: bool) -> Start:
    """Load one of the run's checkpoints into a model that has trained, and leave nothing of that training."""
    trainer.optimizer.forget_states()
    trainer.optimizer.refresh_masters()
    for holding in holdings(trainer.model, trainer.optimizer):
        holding.values.zero_()  # No checkpoint holds the padding, and a NaN there would spread again.
    return Start(_load(path, trainer, with_optimizer), is_automatic=True)


def describe(start: Start, trainer: Trainer) -> list[str]:
    """Where the run resumes, and what has changed since."""
    if start.checkpoint is None:
        return []
    config, checkpoint = trainer.config, start.checkpoint
    lines = [f"Resuming after step {start.step} from {checkpoint.path}"]
    if config.checkpoint.resume_from is not None and not start.is_chosen:
        lines.append(f"  checkpoint.resume_from={config.checkpoint.resume_from} has already been carried out")
    if not config.checkpoint.load_optimizer:
        lines.append("  The optimizer starts afresh, since checkpoint.load_optimizer=false")
    changes = changes_since(checkpoint, config)
    old_dp, new_dp = checkpoint.index.layout.get("dp"), layout_of(trainer.state)["dp"]
    if old_dp != new_dp:
        changes["data-parallel size"] = old_dp, new_dp
    return lines + [f"  {key} changed: {_word(old)} -> {_word(new)}" for key, (old, new) in changes.items()]


def _choose(config: Config, folder: RunFolder) -> Place | None:
    """One checkpoint, a folder whose newest sound one counts, or None for a fresh start."""
    resumes, wanted = config.checkpoint.resume, config.checkpoint.resume_from
    for path in (folder.path, folder.checkpoints):
        refuse_megatron_format(path)
    saved, set_aside = store.saved_steps(folder.checkpoints), store.set_aside_steps(folder.checkpoints)
    if not saved:
        _refuse_false_start(config, folder, bool(set_aside))
    if wanted is not None and not (resumes and _has_gone_back(config, list(saved.values()))):
        steps, run = set_aside | saved, folder.checkpoints if folder.has_home else folder.path
        if isinstance(wanted, int) and wanted not in steps:
            hint = f"Use {either(sorted(steps))}." if steps else "It has none, so name a checkpoint's folder."
            raise UserError(f"checkpoint.resume_from={wanted}, but {run} has no such step. {hint}")
        return steps[wanted] if isinstance(wanted, int) else place_of(wanted)
    if not resumes or (wanted is None and _is_stale_beginning(config, saved)):
        return None
    if set_aside and not saved:
        raise UserError(
            f"{folder.checkpoints} holds only checkpoints that were set aside, and the run won't start over "
            f"by itself. Name one in checkpoint.resume_from, or choose {_anew(config)}."
        )
    return folder.checkpoints if saved else None


def _refuse_false_start(config: Config, folder: RunFolder, has_set_aside: bool) -> None:
    """A folder without checkpoints need not be that of a new run."""
    if store.saved_steps(folder.path) or is_there(folder.path / INDEX_CHECKSUM):
        raise UserError(
            f"run_dir={folder.path} is a checkpoint or a folder of them, not a run's folder. Give the folder that "
            f"holds {store.CHECKPOINTS}/, or a new one with this in checkpoint.resume_from."
        )
    section = config.checkpoint.model_dump(mode="json")
    if has_set_aside or not section["resume"] or not (step := folder.saved_step()):
        return
    wanted = section["resume_from"]
    if wanted is None or str(wanted) == folder.last_settings().get("resume_from"):
        raise UserError(
            f"The run saved step {step}, but {folder.checkpoints} holds no checkpoint, and the run won't start "
            "over by itself. Restore or mount that folder, name its new place in checkpoint.resume_from, or set "
            "checkpoint.resume=false to start anew."
        )


def _is_stale_beginning(config: Config, saved: dict[int, Place]) -> bool:
    """`train.rollback` saves step 0. While that is all, another seed or model must still give other weights."""
    if list(saved) != [0]:
        return False
    with suppress(DamagedCheckpoint):
        checkpoint = Checkpoint(saved[0])
        is_initial = checkpoint.config.get("checkpoint", {}).get("resume_from") is None
        return is_initial and ROLLBACK in checkpoint.extras and bool(changed_training(checkpoint, config))
    return False


def _has_gone_back(config: Config, saved: list[Place]) -> bool:
    """A requeued job repeats its command, and must not lose what it has trained since `checkpoint.resume_from`."""
    for path in saved:
        with suppress(DamagedCheckpoint):
            checkpoint = Checkpoint(path)
            is_known = "resume_from" in checkpoint.config.get("checkpoint", {})
            return is_same_experiment(checkpoint, config) and is_known
    return False


def _load(path: Place, trainer: Trainer, with_optimizer: bool) -> Checkpoint:
    config, model, optimizer, state = trainer.config, trainer.model, trainer.optimizer, trainer.state
    if is_megatron(path):
        return _take_over(path, trainer)
    if with_optimizer:
        return load_checkpoint(path, model, optimizer, state, accept=lambda found: _check_fits(found, config))
    checkpoint = store.open_checkpoint(path, state.host)
    _check_fits(checkpoint, config)
    SavedRun(str(checkpoint.path), type(config.model)).load_into(model, optimizer, state)
    return checkpoint


def _take_over(path: Path, trainer: Trainer) -> Checkpoint:
    """Load a checkpoint of Megatron's."""
    config, model, state = trainer.config, trainer.model, trainer.state

    def accept(checkpoint: Checkpoint) -> None:
        saved_as = checkpoint.config["model"]["provider"]
        if saved_as != provider_name(built_in_base(type(config.model))):
            raise UserError(
                f"{checkpoint.path} has a model of the family {saved_as}. Name that in model.provider, "
                "or a subclass of its provider."
            )
        _check_fits(checkpoint, config)

    if config.checkpoint.load_optimizer:
        open_one = partial(MegatronCheckpoint, with_optimizer=True)
        return load_first_sound([path], open_one, model, trainer.optimizer, state, accept)
    saved = MegatronModel(str(path), type(config.model))
    accept(saved.checkpoint)
    saved.load_into(model, trainer.optimizer, state)
    return saved.checkpoint


def _check_fits(checkpoint: Checkpoint, config: Config) -> None:
    if "data" not in checkpoint.extras:
        raise UserError(
            f"{checkpoint.path} was not saved by a training run, so it has no data position. To start from "
            "its weights, name it in model.init_from."
        )
    refuse_newer(checkpoint.config, f"The config in {checkpoint.path}")
    model = checkpoint.config.get("model", {})
    kind = NAMED.get(model.get("provider"))
    if kind is not None and (unknown := sorted(model.keys() - {"provider", *kind.model_fields})):
        raise UserError(
            f"{checkpoint.path} sets model.{unknown[0]}, which this release lacks. Upgrade megaloom."
        )
    # Several of these leave every tensor's shape as it is, and change only what its values mean.
    fixed = {*config.model.shape_fields(), *config.model.added_fields}
    # A longer context changes those on purpose. Learned positions still can't grow, since they are a tensor.
    shape = {f"model.{name}" for name in fixed if name not in ROTARY_CONTEXT}
    for key, (old, new) in changes_since(checkpoint, config).items():
        if key in shape:
            while key.startswith("model.config") and isinstance(old, dict) and isinstance(new, dict):
                name = next(name for name in old | new if old.get(name, ...) != new.get(name, ...))
                key, old, new = f"{key}.{name}", old.get(name), new.get(name)
            own = checkpoint.tokenizer_folder if key == "model.vocab_size" else None
            hint = "" if own is None else f" If the tokenizer has changed, the run's own is in {own}."
            raise UserError(
                f"{key}={_word(new)}, but {checkpoint.path} was saved with {_word(old)}, and a run can't "
                f"change its model's shape. Restore it, or choose {_anew(config)}.{hint}"
            )
    if checkpoint.step > config.train.steps:
        raise UserError(
            f"train.steps={config.train.steps}, but {checkpoint.path} is already at step {checkpoint.step}. "
            f"Raise it, roll back with checkpoint.resume_from, or choose {_anew(config)}."
        )


def _anew(config: Config) -> str:
    return "a new run_dir" if config.checkpoint.dir is None else "a new run_dir and checkpoint.dir"


def _word(value: Any) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
