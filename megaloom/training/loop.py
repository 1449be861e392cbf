"""A training run, from joining the job to the last step."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress

from megaloom.core import settings
from megaloom.core.device.stand_in import DEVICE_NAME, is_stand_in
from megaloom.core.errors import RankFailed, UserError
from megaloom.core.pipeline.executor import Timed
from megaloom.core.state import ParallelState
from megaloom.data.datasets import Datasets
from megaloom.data.iterables import is_iterable
from megaloom.data.loader import TrainLoader
from megaloom.models.provider import ModelProvider
from megaloom.training.callbacks import Callback, Row, Run
from megaloom.training.config.schema import Config, with_provider
from megaloom.training.datasets import open_datasets
from megaloom.training.evaluation import evaluate
from megaloom.training.inference.live import LiveModel
from megaloom.training.job import joined
from megaloom.training.monitor.divergence import Divergence
from megaloom.training.monitor.drift import DriftCheck
from megaloom.training.monitor.garbage import GarbageCollection
from megaloom.training.monitor.history import History, logged_part
from megaloom.training.monitor.loggers import open_loggers
from megaloom.training.monitor.meter import Meter, Stopwatch, source_metrics
from megaloom.training.monitor.profiling import with_phase_names
from megaloom.training.monitor.slow_ranks import SlowRanks
from megaloom.training.monitor.watchdog import watching
from megaloom.training.run.callback_states import CallbackStates
from megaloom.training.run.checkpointing import Checkpointing, is_regular_save
from megaloom.training.run.data_history import Stretch
from megaloom.training.run.folder import RunFolder
from megaloom.training.run.inputs import check_same_sources, settle
from megaloom.training.run.resume import Start, load_start
from megaloom.training.run.rollback import Rollback
from megaloom.training.run.start_checks import check_can_read_again, check_outputs, check_start
from megaloom.training.run.stopping import StopRequests, catching_signals
from megaloom.training.step import StepResult, Trainer
from megaloom.training.tasks.benchmarks import Benchmarks


def pretrain(
    config: Config,
    provider: ModelProvider | None = None,
    *,
    callbacks: Sequence[Callback] = (),
    loggers: Sequence[Callback] | None = None,
) -> Row:
    """Train on this process, and on the others that its launcher started. Returns the last row of metrics.

    A run that has a checkpoint goes on from it. `provider` takes the place of `model.provider`. `loggers` are
    callbacks whose failures never end the run. If given, they take the place of the console's lines and TensorBoard.
    """
    config = config if provider is None else with_provider(config, provider)
    with joined(config) as (config, state), watching(config, state):
        with ExitStack() as stack:
            loop = _Loop(config, state, callbacks, loggers, stack)
            loop.train()
        is_left_behind = not loop.is_finished and loop.stop.is_left_behind(state.host)
    if is_left_behind:
        # torchrun takes an exit status of 0 for the end of the job.
        raise RankFailed(
            "Another node was told to end. This rank exits so that torchrun starts the rest again."
        )
    return loop.row


class _Loop:
    def train(self) -> None:
        run, checkpointing = self._run, self._checkpointing
        decision = checkpointing.decide(run.step)
        while not decision.ends:
            checkpointing.open_vote()  # The ranks settle beside the step whether to save or stop after it.
            step = run._next_step()
            if not self._skips_data(step):
                timed, batch_size = self._before_step(step)
                result = self._trainer.train_step(step, self._loader, timed, batch_size)
                self._after_step(result)
                if run.logs_step and not self._history.divergence():
                    row = self._measure(step, result, batch_size) | self._score_tasks(step)
                    self._log(row, self._evaluate(step))
            if self._would_save_failing_weights(step):
                continue
            decision = checkpointing.decide(step)
            # Only where the host waits anyway. The verdict is the same however late it is read.
            if (run.logs_step or decision.saves) and (divergence := self._history.divergence()):
                self._roll_back(divergence)
                decision = checkpointing.decide(run.step)
            elif decision.saves:
                checkpointing.save(step, self.row | self._history.carried())
        checkpointing.finish(run.step, decision)
        self._rollback.note_end(run.step)
        self._trainer.optimizer.await_parameters()
        for callback in self._callbacks:
            callback.on_end(run)

    def __init__(
        self,
        config: Config,
        state: ParallelState,
        callbacks: Sequence[Callback],
        loggers: Sequence[Callback] | None,
        stack: ExitStack,
    ) -> None:
        """Builds the model, takes over the run's folder, and resumes. `stack` lets go of all that."""
        train, folder = config.train, RunFolder(config.run_dir, config.checkpoint.dir)
        stop_file = folder.stop_file if state.world.rank == 0 else None
        self.stop = StopRequests(stop_file, train.time_limit_minutes)
        check_outputs(config, state.world.size)
        self._train, self._folder, self._datasets = train, folder, open_datasets(config)
        trainer = self._trainer = Trainer(config, state)
        stack.enter_context(folder.locked(state.host, config.checkpoint.resume_from))
        start = load_start(trainer, folder)
        check_start(config, start, state.dp.size)
        inputs = settle(config, start.checkpoint, state.host, trainer.frozen_model)
        if inputs.config is not config:
            self._datasets = open_datasets(inputs.config)
        check_can_read_again(inputs.config, self._datasets.train)
        self._loader, self._data_config = _open_loader(trainer, self._datasets, start), inputs.config
        stack.callback(lambda: self._loader.close())  # A rollback opens another.
        check_same_sources(self._loader.state_dict(), state.host)
        self._rollback = Rollback(trainer, folder, start, self._loader.state_dict())
        self._states = CallbackStates(callbacks, loggers or (), state)
        self._states.load(start.checkpoint)
        live, self._tasks = LiveModel(trainer, inputs.config.data, inputs.usage), None
        if train.eval_tasks and start.step < train.steps:
            self._tasks = stack.enter_context(closing(Benchmarks(live)))
            self._tasks.prepare(rehearse=True)
        stack.enter_context(catching_signals(self.stop.note_signal))
        self._checkpointing = Checkpointing(trainer, folder, self.stop, inputs, self._rollback, self._states)
        stack.enter_context(closing(self._checkpointing)).begin(start, self._loader)

        place = state.world.rank, state.world.size
        run = self._run = Run(config, *place, trainer.model.stages, start.step, live)
        run.announce(_heading(trainer))
        self._callbacks = [*_upkeep(trainer), *callbacks, *open_loggers(run, loggers)]
        for callback in self._callbacks:
            callback.on_start(run)
            stack.callback(callback.close)
        if config.checkpoint.save:
            self._states.check(may_go_back=train.rollback is not None and start.checkpoint is not None)
        if train.rollback is not None and start.checkpoint is None:
            self._checkpointing.save(0, {})  # A divergence may come before any other save.
        self._batches = train.batches
        self._measure_from(start)

    @property
    def is_finished(self) -> bool:
        return self._run.step >= self._train.steps

    def _measure_from(self, start: Start) -> None:
        trainer = self._trainer
        self._meter, self._stopwatch = Meter(trainer, self._loader), Stopwatch(trainer.state)
        self._history = History(trainer, self._run, start.row, self._rollback.watch)
        self.row = logged_part(start.row)

    def _skips_data(self, step: int) -> bool:
        if skips := self._rollback.skips(step):
            with self._meter.paused():
                self._loader.skip(len(self._batches.samples_of(step)))
        return skips

    def _before_step(self, step: int) -> tuple[Timed, int]:
        run, is_last = self._run, step == self._train.steps
        run.logs_step = is_last or self._validates(step) or step % self._train.log_interval == 0
        for callback in self._callbacks:
            callback.before_step(run)
        timed = with_phase_names(self._stopwatch.for_step(run.logs_step, is_last))
        return timed, len(self._batches.samples_of(step))

    def _after_step(self, result: StepResult) -> None:
        self._history.note(result)
        self._meter.count_step()
        for callback in self._callbacks:
            callback.after_step(self._run)

    def _measure(self, step: int, result: StepResult, batch_size: int) -> Row:
        row = self._meter.row(step, result) | {"samples": self._loader.consumed, "batch_size": batch_size}
        row |= self._history.metrics()
        row |= source_metrics(self._loader, is_milestone=self._validates(step) or step == self._train.steps)
        with self._meter.paused():
            if (timeline := self._stopwatch.timeline(step)) and self._run.rank == 0:
                with suppress(UserError):  # Only the report reads it.
                    self._folder.write("timeline.json", json.dumps(timeline))
        return row

    def _validates(self, step: int) -> bool:
        interval = self._train.eval_interval
        return interval is not None and (step == self._train.steps or step % interval == 0)

    def _evaluate(self, step: int) -> dict[str, Row]:
        splits = (["valid", "test"] if step == self._train.steps else ["valid"]) * self._validates(step)
        with self._meter.paused():
            return {split: evaluate(self._trainer, getattr(self._datasets, split), split) for split in splits}

    def _score_tasks(self, step: int) -> Row:
        if self._tasks is None or not (self._validates(step) or step == self._train.steps):
            return {}
        with self._meter.paused():
            return self._tasks.metrics(step, self.stop.reasons)

    def _log(self, row: Row, evaluations: dict[str, Row]) -> None:
        self.row = row | {key: value for metrics in evaluations.values() for key, value in metrics.items()}
        for callback in self._callbacks:
            callback.on_log(self._run, self.row)
        for split, metrics in evaluations.items():
            for callback in self._callbacks if metrics else ():
                callback.on_evaluation(self._run, split, metrics)
        self._history.check()

    def _would_save_failing_weights(self, step: int) -> bool:
        """They must not push sound checkpoints out. The check waits for the device, as a save would anyway."""
        ends = step in (self._train.steps, self._train.stop_at_step)
        if not (ends or is_regular_save(self._run.config, step)) or self._history.check() < 2 or ends:
            return False
        if self._history.divergence():  # The rollback takes the save's place.
            return False
        self._run.announce(f"step {step}: not saved, since the last gradients were not finite")
        return True

    def _roll_back(self, divergence: Divergence) -> None:
        """What a new job would do to resume, in these processes."""
        run, checkpointing, rollback = self._run, self._checkpointing, self._rollback
        checkpointing.settle()
        record = rollback.decide(divergence)
        if (reason := rollback.reason_to_give_up(record)) is not None:
            checkpointing.give_up(record.to_step, reason)
        start = rollback.reload(record)
        self._loader.close()
        if is_iterable(self._datasets.train):
            self._datasets = open_datasets(self._data_config)
        self._loader = _open_loader(self._trainer, self._datasets, start)
        checkpointing.go_back(start, self._loader)
        run._go_back(start.step)
        run.announce(rollback.news)
        self._states.load(start.checkpoint)
        for callback in self._callbacks:
            callback.on_rollback(run)
        self._measure_from(start)


def _upkeep(trainer: Trainer) -> Iterator[Callback]:
    train, state = trainer.config.train, trainer.state
    # A checked collective waits where it starts, which would look like work.
    is_timed = not settings.current().checked_comm and not is_stand_in(state.device)
    if train.slow_rank_ratio and state.world.size > state.pp.size and is_timed:
        yield SlowRanks(state, train.slow_rank_ratio)
    if train.checksum_interval:
        yield DriftCheck(trainer, train.checksum_interval)
    if train.gc_interval:
        yield GarbageCollection(train.gc_interval)


def _open_loader(trainer: Trainer, datasets: Datasets, start: Start) -> TrainLoader:
    config, state = trainer.config, trainer.state
    return TrainLoader(
        datasets.train,
        dp_rank=state.dp.rank,
        dp_size=state.dp.size,
        micro_batch_size=config.train.micro_batch,
        global_batch_size=config.train.global_batch_size,
        pin_memory=state.device.type == "cuda",
        state=Stretch(config, start.step, start.data_position).loader_state,
        seed=config.seed,
        workers=config.data.workers,
        lanes=config.train.global_batch_size if config.data.texts else 1,
    )


def _heading(trainer: Trainer) -> str:
    config = trainer.config
    parameters = sum(math.prod(spec.shape) for spec in trainer.model.specs.values())
    device = f"the {DEVICE_NAME}" if is_stand_in(trainer.state.device) else config.train.device
    return (
        f"{parameters:,} parameters in {config.train.precision} on {device}, "
        f"{trainer.state.layout}. Writing to {config.run_dir}"
    )
