"""`train.rollback`: which steps a divergence costs, and which checkpoint the run goes back to.

The steps follow from the losses alone, and never from where the run happened to save. An earlier checkpoint only
means more steps to train again, so the result is that of a run with those steps in `train.skip_data`.
"""

from dataclasses import dataclass
from itertools import islice
from typing import Any

from megaloom.core.checkpoint import store
from megaloom.core.checkpoint.together import on_first_rank
from megaloom.core.errors import UserError
from megaloom.core.files import DamagedCheckpoint
from megaloom.training.config.lengths import step_ranges
from megaloom.training.console import warn
from megaloom.training.monitor.divergence import Divergence, LossWatch
from megaloom.training.run import resume
from megaloom.training.run.config_changes import changed_training, fingerprint
from megaloom.training.run.folder import RunFolder
from megaloom.training.run.mirror import ROLLBACKS
from megaloom.training.run.resume import Start
from megaloom.training.run.rollback_record import RollbackRecord, read_records
from megaloom.training.step import Trainer

_STEPS_BETWEEN_PLACES = 20
_DECIDES_LOSS: tuple[str, ...] = ("model.", "data.", "train.global_batch_size", "train.batch_ramp")
_DECIDES_LOSS += ("train.preference", "train.distill")


@dataclass(frozen=True)
class _Floor:
    """The checkpoint from which the present config took over. Steps before it can't be trained again as they were."""

    step: int
    loads_optimizer: bool = True
    keeps_loss: bool = False
    """Whether the loss after it can be compared with that before."""


class Rollback:
    """All ranks must make the same calls. Without `train.rollback`, it only keeps to earlier decisions."""

    def __init__(self, trainer: Trainer, folder: RunFolder, start: Start, position: dict[str, Any]) -> None:
        """`position` is the loader's state as the job begins. This changes nothing on disk."""
        self._trainer, self._folder, config = trainer, folder, trainer.config
        self._train, self._settings = config.train, fingerprint(config)
        self._told = step_ranges(config.train.skip_data)
        self.records = on_first_rank(lambda: self._records_at(start), trainer.state.host)
        if record := next((each for each in self.records if config.train.steps in each.skipped), None):
            raise UserError(
                f"The run ends at step {config.train.steps}, but a rollback passes over steps {record.skip_data}. "
                "End it before or after those."
            )
        self.watch = None if config.train.rollback is None else LossWatch(config)
        self._floor = self._floor_at(start, position)
        self._restore_watch(start)

    def skips(self, step: int) -> bool:
        return any(step in steps for steps in (*self._told, *(each.skipped for each in self.records)))

    def extras(self) -> dict[str, Any]:
        """For a checkpoint."""
        state: dict[str, Any] = {"records": [record.model_dump() for record in self.records]}
        if self.watch is not None:
            state |= {"watch": self.watch.state_dict(), "floor": vars(self._floor)}
        return {resume.ROLLBACK: state} if self.records or self.watch else {}

    def last_sound(self, step: int) -> int | None:
        """With `step` done: the last step that no rollback will pass over."""
        if self.watch is None or (section := self._train.rollback) is None:
            return None
        return self._before(step, self.watch.doubtful + section.limit * section.skip_steps)

    def decide(self, divergence: Divergence) -> RollbackRecord:
        """With the latest step that the run could go back to."""
        section, step = self._train.rollback, divergence.step
        assert section is not None
        last_good = self._before(step, divergence.length)
        last = self.records[-1] if self.records else None
        settled = last.settled if last is not None and last.settled <= last_good else 0
        settled = max(settled, self._before(last_good, section.limit * section.skip_steps))
        kept = max(settled, self._before(last_good, section.skip_steps))
        attempt = 1
        if last is not None and last.settings == self._settings:
            between = (each for each in range(last.skip_last + 1, kept + 1) if not self.skips(each))
            if len(list(islice(between, _STEPS_BETWEEN_PLACES))) < _STEPS_BETWEEN_PLACES:
                attempt = last.attempt + 1
        return RollbackRecord(
            step=step,
            first_bad=next(each for each in range(last_good + 1, step + 1) if not self.skips(each)),
            reason=divergence.reason,
            attempt=attempt,
            to_step=kept,
            skip_first=kept + 1,
            # The last step has the run's last row and evaluation.
            skip_last=min(step, self._train.steps - 1),
            settled=settled,
            settings=self._settings,
        )

    def reason_to_give_up(self, record: RollbackRecord) -> str | None:
        section = self._train.rollback
        assert section is not None
        if record.attempt <= section.limit:
            return None
        return (
            f"{_describe(record)}, after train.rollback.limit={section.limit} rollbacks at this place. Lower "
            "optimizer.lr, raise that limit, or leave more steps out with train.skip_data. If the rise is meant, "
            "raise train.spike_threshold."
        )

    def reload(self, record: RollbackRecord) -> Start:
        """Load the newest checkpoint before the steps to pass over, and keep to `record` from now on."""
        folder, floor = self._folder, self._floor
        saved = on_first_rank(lambda: store.saved_steps(folder.checkpoints), self._trainer.state.host)
        usable = {step: path for step, path in saved.items() if floor.step <= step < record.first_bad}
        # Only if those were lost: a later one, from before the first bad step.
        steps = [step for step in usable if step <= record.to_step]
        steps += sorted(usable.keys() - steps)
        for step in steps:
            try:
                start = resume.reload(self._trainer, usable[step], floor.loads_optimizer or step > floor.step)
            except DamagedCheckpoint as damage:
                if self._trainer.state.world.rank == 0:
                    warn(str(damage))
                continue
            self._restore_watch(start)
            changes = {"to_step": step, "skip_first": max(record.skip_first, step + 1)}
            self.records.append(record.model_copy(update=changes))
            return start
        raise UserError(
            f"{_describe(record)}, and {folder.checkpoints} has no sound checkpoint from step {floor.step} on to go "
            "back to. Restore one, and name it in checkpoint.resume_from."
        )

    @property
    def news(self) -> str:
        """Of the last rollback."""
        record = self.records[-1]
        return (
            f"{_describe(record)}. Rolled back to step {record.to_step}, and steps {record.skip_data} pass over "
            f"their data (attempt {record.attempt} at this place)."
        )

    def note_end(self, step: int) -> None:
        is_last = step == self._train.steps and self._trainer.state.world.rank == 0
        if is_last and self.watch is not None and self.watch.is_bad:
            warn(
                f"Step {step} had a high loss or was not finite, and no later step shows whether that was a spike. "
                "Evaluate the last checkpoint before you use it."
            )

    def write_records(self) -> None:
        """For the first rank."""
        if self.records or (self._folder.path / ROLLBACKS).exists():
            self._folder.replace_rows(ROLLBACKS, [each.model_dump_json() for each in self.records], False)

    def _before(self, step: int, count: int) -> int:
        """The trained step that comes before the last `count` of those up to `step`, or else the floor."""
        trained = (each for each in range(step, self._floor.step, -1) if not self.skips(each))
        return next(islice(trained, count, None), self._floor.step)

    def _records_at(self, start: Start) -> list[RollbackRecord]:
        """A checkpoint knows the decisions that led to it, and the run's file also those that came since."""
        known = start.rollbacks
        if start.checkpoint is None or start.is_foreign:
            return known
        filed = read_records(self._folder.read_lines(path := self._folder.record(ROLLBACKS)), path)
        if len(filed) <= len(known) or filed[: len(known)] != known:
            return known
        # Going back by hand undoes the later ones, unless this job only repeats the command that made them.
        is_requeued = self._trainer.config.checkpoint.resume and filed[-1].settings == self._settings
        return filed if is_requeued or not start.is_chosen else known

    def _floor_at(self, start: Start, position: dict[str, Any]) -> _Floor:
        config = self._trainer.config
        if start.checkpoint is None:
            return _Floor(0)
        changed = changed_training(start.checkpoint, config) - {"checkpoint.resume_from"}
        if position.get("blend") != (start.data_position or {}).get("blend"):
            changed.add("data.paths")  # Other files under the same names.
        saved = start.checkpoint.extras.get(resume.ROLLBACK, {}).get("floor")
        if saved and not changed and not start.is_chosen and config.checkpoint.load_optimizer:
            return _Floor(saved["step"], saved["loads_optimizer"], saved["keeps_loss"])
        # A foreign checkpoint is saved again as the run's own, with the optimizer that the job has.
        loads_optimizer = config.checkpoint.load_optimizer or start.is_foreign
        return _Floor(start.step, loads_optimizer, not any(key.startswith(_DECIDES_LOSS) for key in changed))

    def _restore_watch(self, start: Start) -> None:
        extras = {} if start.checkpoint is None else start.checkpoint.extras
        saved = extras.get(resume.ROLLBACK, {}).get("watch", {})
        if start.step == self._floor.step:  # Bad steps before it are beyond reach.
            saved = {"usual": saved["usual"]} if saved and self._floor.keeps_loss else {}
        if self.watch is not None:
            self.watch.restore(saved)


def _describe(record: RollbackRecord) -> str:
    return f"In steps {record.first_bad}-{record.step} {record.reason}"
