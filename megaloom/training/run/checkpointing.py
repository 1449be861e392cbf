"""Decides after each step whether the run saves, and whether it ends."""

import json
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from megaloom.core import hub
from megaloom.core.checkpoint import store
from megaloom.core.checkpoint.saver import Saver
from megaloom.core.checkpoint.together import on_first_rank
from megaloom.core.comm import timeouts
from megaloom.core.errors import UserError
from megaloom.core.files import writing
from megaloom.data.loader import TrainLoader
from megaloom.training.callbacks import Row
from megaloom.training.config.schema import Config
from megaloom.training.monitor import activity
from megaloom.training.monitor.loggers import finite_or_null
from megaloom.training.run import data_history, resume
from megaloom.training.run.callback_states import CallbackStates
from megaloom.training.run.folder import RunFolder
from megaloom.training.run.inputs import RunInputs, check_conversations
from megaloom.training.run.mirror import STATUS
from megaloom.training.run.rewind import rewind_folder
from megaloom.training.run.rollback import Rollback
from megaloom.training.run.stopping import STOP_FILE, STOP_REASONS, StopRequests, Vote
from megaloom.training.step import Trainer

_SAVE_DUE, _SAVE_DELAYED, _SAVE_FAILED = _MOTIONS = "a save is due", "a save is delayed", "a save has failed"


def is_regular_save(config: Config, step: int) -> bool:
    section = config.checkpoint
    return any(step % every == 0 for every in (section.interval, section.keep_every) if every)


class Decision(NamedTuple):
    saves: bool
    ends: bool
    reasons: list[str]
    """To pause."""


class Checkpointing:
    """All ranks must make the same calls. Clocks, files and signals count only once they have been voted on."""

    def __init__(
        self,
        trainer: Trainer,
        folder: RunFolder,
        stop: StopRequests,
        inputs: RunInputs,
        rollback: Rollback,
        callbacks: CallbackStates,
    ) -> None:
        self._trainer, self._folder, self._stop = trainer, folder, stop
        self._rollback, self._callbacks = rollback, callbacks
        self._config, self._host = trainer.config, trainer.state.host
        self._saver = Saver(
            folder.checkpoints,
            trainer.model,
            trainer.optimizer,
            trainer.state,
            keep=self._config.checkpoint.keep,
            keep_every=self._config.checkpoint.keep_every,
            before_commit=self._before_commit,
            after_commit=self._note_commit,
        )
        self._inputs = inputs
        self._attachments: Mapping[str, bytes] = {}
        self._saved_at = time.monotonic()
        self._vote: Vote | None = None

    def begin(self, start: resume.Start, loader: TrainLoader) -> None:
        """Take over the folder. Whatever might refuse the resume must have come before this."""
        self._loader = loader
        on_first_rank(lambda: self._prepare_folder(start), self._host)
        if start.is_foreign and start.checkpoint is not None:
            # From now on the run must not depend on a folder that is not its own. No callback has started yet.
            self._save(start.step, start.row, self._callbacks.carried(start.checkpoint))
            self._saver.wait()

    def settle(self) -> None:
        """Before a rollback: the save in flight must land, and what follows may be as slow as a start."""
        timeouts.set_steady(False)
        activity.note_restart()
        self._saver.wait()

    def go_back(self, start: resume.Start, loader: TrainLoader) -> None:
        """Make the folder that of a run which has just reached `start`, after the last of the rollbacks."""
        self._loader, self._saved_at = loader, time.monotonic()

        def rewind() -> None:
            self._retreat_to(start.step)
            self._rewind(start)
            self._folder.mirror()

        on_first_rank(rewind, self._host)

    def give_up(self, sound: int, reason: str) -> NoReturn:
        """Neither a resume nor an export should take a checkpoint from after the step that was `sound`."""

        def set_aside() -> int:
            saved = store.saved_steps(self._folder.checkpoints)
            newest = max((step for step in saved if step <= sound), default=min(saved, default=0))
            if later := [path for step, path in saved.items() if step > newest]:
                self._retreat_to(newest)
                with writing(self._folder.checkpoints):
                    self._folder.copy_records(store.set_aside(later, "rolled_back"))
            return newest

        raise UserError(f"{reason} The next job goes on from step {on_first_rank(set_aside, self._host)}.")

    def open_vote(self) -> None:
        if self._vote is None:
            activity.note_step()
            self._vote = Vote((*STOP_REASONS, *_MOTIONS), self._my_motions(), self._host)

    def decide(self, step: int) -> Decision:
        """Ask before the first step and after each, with the last step done."""
        vote, self._vote, train = self._vote, None, self._config.train
        agreed = [] if vote is None else vote.result()
        if _SAVE_FAILED in agreed:
            self._saver.wait()
        reasons = [motion for motion in agreed if motion in STOP_REASONS]
        if train.stop_at_step is not None and step >= train.stop_at_step:
            reasons.append(f"train.stop_at_step={train.stop_at_step}")
        ends, has_trained = step == train.steps or bool(reasons), vote is not None
        is_due = _SAVE_DUE in agreed and _SAVE_DELAYED not in agreed  # Training goes on through an outage.
        saves = has_trained and (ends or is_regular_save(self._config, step) or is_due)
        # The first step compiles, and a rank that is slow to save keeps the others waiting in the next.
        timeouts.set_steady(has_trained and not saves)
        return Decision(saves, ends, reasons)

    def save(self, step: int, row: Row) -> None:
        states, problem = self._callbacks.gather() if self._config.checkpoint.save else ({}, None)
        self._save(step, row, states)
        if problem is not None:
            self._saver.wait()
            raise UserError(f"{problem} Step {step} is saved without that callback's state.")

    def finish(self, step: int, decision: Decision) -> None:
        self._saver.wait()
        on_first_rank(lambda: self._record_end(step, decision), self._host)

    def close(self) -> None:
        self._saver.close()

    def _note_commit(self, step: int) -> None:
        """Then even a job that crashes leaves word that there are checkpoints to go on from."""
        with suppress(UserError):  # The next save reports what is wrong with the folder.
            self._folder.write_status("running", step)
            self._folder.mirror(STATUS)

    def _my_motions(self) -> set[str]:
        motions, minutes = self._stop.reasons(), self._config.checkpoint.minutes or math.inf
        if time.monotonic() - self._saved_at >= 60 * minutes:
            motions.add(_SAVE_DUE)
        if self._saver.is_delayed:
            motions.add(_SAVE_DELAYED)
        if self._saver.has_failed:
            motions.add(_SAVE_FAILED)
        return motions

    def _save(self, step: int, row: Row, states: dict[str, Any]) -> None:
        if not self._config.checkpoint.save:
            return
        extras = {"data": self._loader.state_dict(), "metrics": finite_or_null(row)} | self._inputs.extras
        self._saver.save(
            step,
            config=self._config.model_dump(mode="json"),
            extras=extras | self._rollback.extras() | states,
            attachments=self._attachments,
            sound=self._rollback.last_sound(step),
        )
        self._saved_at = time.monotonic()

    def _before_commit(self) -> None:
        self._folder.check_still_ours()
        self._folder.sync_metrics()
        self._folder.mirror()

    def _prepare_folder(self, start: resume.Start) -> None:
        folder, inputs = self._folder, self._inputs
        for line in resume.describe(start, self._trainer):
            print(line, flush=True)
        for record in (record for record in self._rollback.records if record.skip_last > start.step):
            print(f"  Steps {record.skip_data} pass over their data, as a rollback decided", flush=True)
        check_conversations(start.data_position, self._loader.state_dict())
        folder.restore()
        self._rewind(start)
        if start.step < self._config.train.steps or start.is_chosen:  # Else it would describe no training.
            notes = "".join(f"# {name} is at commit {commit}\n" for name, commit in inputs.commits.items())
            folder.write_config(self._config.to_yaml() + notes)
        if inputs.commits:
            folder.write(hub.RECORD, json.dumps(inputs.commits) + "\n")
        if inputs.tokenizer is not None:
            self._attachments = folder.write_tokenizer(inputs.tokenizer)
        folder.write_status("running", 0 if start.is_foreign else start.step)  # That step is yet to be saved.
        if folder.has_home:
            folder.mirror()
            print(f"Checkpoints and a copy of the metrics go to {folder.checkpoints}", flush=True)

    def _retreat_to(self, step: int) -> None:
        """Before later checkpoints are set aside, or a job that is killed then would report them as lost."""
        self._folder.check_still_ours()
        self._folder.write_status("running", step)
        self._folder.mirror(STATUS)

    def _rewind(self, start: resume.Start) -> None:
        trained = (*self._config.data.paths, *self._config.data.texts)
        corpora = {path: name for path, name in self._inputs.corpora.items() if path in trained}
        packings = list(self._loader.state_dict().get("packings", ()))
        stretch = data_history.Stretch(self._config, start.step, start.data_position, corpora, packings)
        rewind_folder(self._folder, start, stretch)
        # Last, so that no checkpoint from before a decision passes for one that kept to it. A job that is killed
        # before this meets the divergence again, and decides the same.
        self._rollback.write_records()

    def _record_end(self, step: int, decision: Decision) -> None:
        folder, steps, reasons = self._folder, self._config.train.steps, decision.reasons
        if STOP_FILE in reasons:
            folder.stop_file.remove()  # Or it would stop the next job too.
        if step < steps:
            folder.write_status("paused", step, reasons[0])
            way_on = "Run the same command to go on."
            if not self._config.checkpoint.save:
                way_on = "Nothing was saved, since checkpoint.save=false."
            elif reasons[-1].startswith("train.stop_at_step"):
                way_on = "Raise or remove train.stop_at_step to go on."
            print(f"Paused after step {step} of {steps} by {reasons[0]}. {way_on}", flush=True)
            return
        folder.write_status("finished", step)
        if not decision.saves:  # This job has trained no step.
            print(f"The run has finished its {steps} steps. Raise train.steps to go on.", flush=True)
