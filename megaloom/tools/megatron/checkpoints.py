"""What `--save`, `--load` and their kin mean for where a job starts and what it keeps."""

import os
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from megaloom.core.checkpoint import Checkpoint, store
from megaloom.core.checkpoint.foreign import TRACKER, beside, is_megatron
from megaloom.core.checkpoint.index import INDEX, INDEX_CHECKSUM
from megaloom.core.errors import UserError, either
from megaloom.core.files import reading
from megaloom.core.paths import local_path
from megaloom.core.stores.path import Place
from megaloom.data.text_encoding import printable, read_text
from megaloom.models.huggingface.folder import CONFIG
from megaloom.tools.megatron.flags import FLAGS
from megaloom.training.config import config_file
from megaloom.training.config.checkpoint import TakenOver
from megaloom.training.megatron.checkpoint import MegatronCheckpoint, find_iteration
from megaloom.training.megatron.model_flags import Keys
from megaloom.training.run.folder import RunFolder
from megaloom.training.run.lock import LOCK

_LOGS = ("*.log", "*.out", "*.err", "events.out.tfevents.*", "progress.txt", LOCK)
_LOG_FOLDERS = ("wandb", "profiles", "lost+found")


@dataclass(frozen=True)
class Origin:
    """Where a job's first weights come from."""

    name: str | None = None
    """None for random ones."""
    resumes: bool = False
    """Whether the step, the data position and the optimizer come along."""
    checkpoint: Checkpoint | None = None
    """Unless it is a Hugging Face model."""
    taken_over: TakenOver | None = None
    """If Megatron trained them, in this checkpoint or before it."""
    is_own: bool = False
    """Whether it is the run's own folder."""

    @property
    def is_megatron(self) -> bool:
        return isinstance(self.checkpoint, MegatronCheckpoint)

    @property
    def goes_on(self) -> TakenOver | None:
        """The record of a run that Megatron began, and not only its weights."""
        return self.taken_over if self.taken_over and self.taken_over.step is not None else None


def run_folder(args: Namespace) -> str:
    """Megatron's folder is never changed, so a run that is told to save there does so beside it."""
    if not args.save:
        return _unsaved_folder()
    save = local_path(args.save, "--save")
    return str(beside(save)) if is_megatron(save) or _has_moved(save) else args.save


def find_origin(args: Namespace) -> Origin:
    # A name that can't be a folder here must not pass for one that is still empty.
    load = local_path(args.load, "--load") if args.load else None
    is_own = (
        load is not None and bool(args.save) and load.resolve() == local_path(args.save, "--save").resolve()
    )
    if load is not None and is_megatron(load):
        if not (is_own and _has_gone_on(load, args.ckpt_step)):
            return _of_megatron(find_iteration(load, args.ckpt_step), args, not args.finetune, is_own)
        load = beside(load)
    elif load is not None and _has_moved(load):
        load = beside(load)
    if load is not None and _holds_checkpoint(load):
        return _of_run(
            load if args.ckpt_step is None else _at_step(load, args.ckpt_step), not args.finetune, is_own
        )
    if load is not None and os.path.lexists(load / CONFIG):
        return Origin(args.load)
    if load is not None:
        _refuse_unknown_contents(load, args)
    if weights := args.pretrained_checkpoint:
        if is_megatron(folder := Path(os.path.expanduser(weights))):
            return _of_megatron(folder, args, False, is_own)
        is_ours = os.path.isdir(folder) and _holds_checkpoint(folder)
        return _of_run(folder, False, is_own) if is_ours else Origin(weights, is_own=is_own)
    if args.exit_on_missing_checkpoint:
        raise UserError(f"--load {args.load} holds no checkpoint, and --exit-on-missing-checkpoint is given.")
    return Origin(is_own=is_own)


def checkpoint_keys(args: Namespace, origin: Origin) -> Keys:
    # An empty folder counts too, so that the printed config goes on from what its first job saves.
    resumes_own = origin.is_own and not args.finetune and args.ckpt_step is None
    keys: Keys = {
        "run_dir": run_folder(args),
        "checkpoint.save": bool(args.save),
        "checkpoint.resume": resumes_own,
        "checkpoint.load_optimizer": not args.no_load_optim,
        "checkpoint.minutes": None,
        "checkpoint.keep": None,
        "checkpoint.taken_over": origin.taken_over and origin.taken_over.model_dump(),
    }
    if args.save:
        keys |= {"checkpoint.interval": args.save_interval}
    if args.save and args.save_retain_interval:
        keys |= {"checkpoint.keep": 1, "checkpoint.keep_every": args.save_retain_interval}
    if every := args.exit_interval:
        done = origin.checkpoint.step if origin.checkpoint and origin.resumes else 0
        keys["train.stop_at_step"] = (done // every + 1) * every
    if not origin.resumes:
        return keys | {"model.init_from": origin.name}
    # As a Path, or a folder named by a number would be read as a step.
    source = {"checkpoint.resume_from": Path(str(origin.name)).absolute()}
    return keys if resumes_own and not origin.is_megatron else keys | source


def _of_megatron(folder: Path, args: Namespace, resumes: bool, is_own: bool) -> Origin:
    checkpoint = MegatronCheckpoint(folder)
    record, resumes = checkpoint.record, resumes and not checkpoint.is_released
    if resumes and args.no_load_optim:  # Megatron then starts its schedule again.
        record = record.model_copy(update={"uncounted_samples": record.samples})
    return Origin(
        str(checkpoint.path), resumes, checkpoint, record if resumes else _for_weights(record), is_own
    )


def _of_run(folder: Place, resumes: bool, is_own: bool) -> Origin:
    checkpoint = _newest(folder)
    record = _record_in(checkpoint)
    return Origin(
        str(folder), resumes, checkpoint, record if resumes else record and _for_weights(record), is_own
    )


def _record_in(checkpoint: Checkpoint) -> TakenOver | None:
    stored = checkpoint.config.get("checkpoint", {}).get("taken_over")
    return None if stored is None else config_file.validate(TakenOver, stored, "checkpoint.taken_over")


def _for_weights(record: TakenOver) -> TakenOver:
    """A new run does what its flags say, but its model is the one that was trained."""
    of_model = [flag for flag in record.idle_flags if flag in FLAGS and FLAGS[flag].key.startswith("model.")]
    return TakenOver(release=record.release, idle_flags=of_model)


def _has_moved(folder: Path) -> bool:
    """Whether Megatron's checkpoints were deleted from it, after a run went on beside them."""
    if not _holds_checkpoint(beside(folder)):
        return False
    return not (RunFolder(folder).has_begun or os.path.lexists(folder / CONFIG) or _holds_checkpoint(folder))


def _has_gone_on(load: Path, step: int | None) -> bool:
    """Whether the job's checkpoint is in the folder beside Megatron's."""
    own = beside(load)
    if step is not None:
        return step in store.saved_steps(own / store.CHECKPOINTS)
    if not _holds_checkpoint(own):
        return False
    ours, tracker = _newest(own), load / TRACKER
    record = _record_in(ours)
    latest = read_text(tracker).strip() if tracker.exists() else ""
    if latest.isdecimal() and record and record.step is not None and int(latest) > ours.step:
        raise UserError(
            f"{own} went on from step {record.step} to {ours.step}, but Megatron has reached {latest} in "
            f"{load}. Choose one: --ckpt-step {latest}, or --load {own} --save {own}."
        )
    return True


def _refuse_unknown_contents(load: Path, args: Namespace) -> None:
    """Whatever it is, the user meant it to be loaded. Only a run's own files and logs are no sign of that."""
    if os.path.lexists(load) and not load.is_dir():
        raise UserError(f"--load {load} is not a folder. Name the folder that holds the checkpoints.")
    if not load.is_dir() or RunFolder(load).has_begun:
        return
    named, root = (args.tensorboard_dir, args.data_cache_path, args.wandb_save_dir), load.resolve()
    logs = [Path(os.path.expanduser(name)).resolve() for name in named if name]
    for path in _files_in(root, logs + [root / name for name in _LOG_FOLDERS]):
        if not any(map(path.match, _LOGS)):
            raise UserError(
                f"--load {load} holds {printable(path.relative_to(root))}, but no checkpoint of "
                "Megatron's, megaloom's or Hugging Face's. To start from random weights, name an empty folder."
            )


def _files_in(folder: Path, skipped: list[Path]) -> Iterator[Path]:
    """Unlike `rglob`, it doesn't take a folder that it can't list for an empty one."""
    with reading(folder), os.scandir(folder) as listing:
        entries = [entry for entry in listing if Path(entry) not in skipped]
    for entry in entries:
        yield from _files_in(Path(entry), skipped) if entry.is_dir(follow_symlinks=False) else [Path(entry)]


def _holds_checkpoint(folder: Path) -> bool:
    if store.saved_steps(folder / store.CHECKPOINTS) or store.saved_steps(folder):
        return True
    if set_aside := store.set_aside_steps(folder / store.CHECKPOINTS):
        raise UserError(
            f"--load {folder} holds only checkpoints that were set aside, and the run won't start over by "
            f"itself. Name one, such as {set_aside[max(set_aside)]}, or remove --load."
        )
    return any(os.path.lexists(folder / name) for name in (INDEX, INDEX_CHECKSUM))


def _newest(folder: Place) -> Checkpoint:
    return store.first_sound(store.candidates(folder), Checkpoint.check_files, None)


def _at_step(folder: Path, step: int) -> Place:
    steps = store.saved_steps(folder / store.CHECKPOINTS) or store.saved_steps(folder)
    if step not in steps:
        hint = f"Use {either(sorted(steps))}." if steps else "It is one checkpoint, so remove the flag."
        raise UserError(f"--ckpt-step {step}, but --load {folder} has no such step. {hint}")
    return steps[step]


def _unsaved_folder() -> str:
    """The metrics still need a place, and two jobs can't share one."""
    job = os.environ.get("SLURM_JOB_ID")
    return "runs/unsaved" if job is None else f"runs/unsaved_{job}"
