"""All ranks serve the harness's requests, which the first passes on."""

from collections.abc import Callable
from typing import Any

from megaloom.core import comm, settings
from megaloom.core.errors import UserError
from megaloom.training.callbacks import Row
from megaloom.training.console import warn
from megaloom.training.inference.generation import LOGITS_NOT_FINITE
from megaloom.training.inference.live import LiveModel
from megaloom.training.inference.passes import check_decoder
from megaloom.training.tasks.messages import Continuing, Failure, Ready, Results, Scoring, Setup, TaskScores
from megaloom.training.tasks.process import HarnessProcess


class Benchmarks:
    """The tasks of `train.eval_tasks`. All ranks must make the same calls, and all get the same errors."""

    def __init__(self, live: LiveModel, standard_errors: bool = False) -> None:
        trainer, config = live.trainer, live.trainer.config
        check_decoder(trainer.provider, trainer.model.stages.values(), "take the harness's tasks")
        if live.tokenizer is None:
            raise UserError("Tasks are text, and the model has no tokenizer. Set data.tokenizer.")
        if config.train.eval_chat and not live.tokenizer.chat_templates:
            raise UserError(
                f"--chat, or train.eval_chat, needs a chat template, and {config.data.tokenizer} has none. Leave it "
                "out, or name a tokenizer that has one in data.tokenizer."
            )
        self._live, self._tokenizer, self._host = live, live.tokenizer, trainer.state.host
        # The ranks meet this often while the harness works alone, so that no watchdog or timeout sees a hang.
        self._seconds = min(1.0, 60 * config.parallel.timeout_minutes / 10)
        length = live.trainer.passes.max_length or max(
            config.model.max_positions or 0, config.data.seq_length
        )
        tokens = live.tokenizer, live.begin_tokens, live.end_tokens
        setup = Setup(config.train, *tokens, length, trainer.state.dp.size, standard_errors)
        patience = settings.current().slow_work_minutes
        self._process = HarnessProcess(setup, patience) if self._host.rank == 0 else None

    def prepare(self, rehearse: bool = False) -> None:
        """Load the tasks and build their requests. A rehearsal shows now whether the longest fit in memory."""
        ready: Ready = self._serve_until(Ready)
        for text in ready.warnings if self._host.rank == 0 else ():
            warn(text)
        for work in ready.rehearsal if rehearse else ():
            self._do(work)

    def evaluate(self, on_progress: Callable[[float], object]) -> list[TaskScores]:
        return self._serve_until(Results, on_progress=on_progress).tasks

    def metrics(self, step: int, must_stop: Callable[[], object]) -> Row:
        """For a run's row. The step is not saved yet, so neither a failure nor a preemption may wait on this."""
        if self._process is not None:
            self._process.forget_if_dead()
        try:
            tasks = self._serve_until(Results, must_stop).tasks
        except UserError as error:
            if self._host.rank == 0:
                warn(f"Step {step} gets no scores on train.eval_tasks. {error}")
            return {}
        return {
            f"{'subtask' if task.is_part else 'task'}/{task.name}/{metric}": value
            for task in tasks
            for metric, value in task.metrics.items()
        }

    def close(self) -> None:
        if self._process is not None:
            self._process.close()

    def _serve_until(
        self,
        kind: type,
        must_stop: Callable[[], object] = bool,
        on_progress: Callable[[float], object] = bool,
    ) -> Any:
        try:
            while not isinstance(message := self._next_message(must_stop), kind):
                if isinstance(message, Failure):
                    raise UserError(message.cause)
                if isinstance(message, Scoring | Continuing):
                    on_progress(message.share_done)
                    answers = self._do(message)
                    if self._process is not None:
                        self._process.answer(answers)
        except UserError:
            self.close()  # The next evaluation starts another process.
            raise
        return message

    def _next_message(self, must_stop: Callable[[], object]) -> object:
        mine: dict[str, object] = {"stop": Failure("The run was told to stop.")} if must_stop() else {}
        if self._process is not None:
            mine["message"] = self._process.listen(self._seconds)
        heard = comm.merge_objects(mine, self._host)
        return (
            heard["message"] if isinstance(heard["message"], Results) else heard.get("stop", heard["message"])
        )

    def _do(self, work: Scoring | Continuing) -> list[Any]:
        return self._score(work) if isinstance(work, Scoring) else self._continue(work)

    def _score(self, work: Scoring) -> list[tuple[float, bool]]:
        scores = self._live.score([tokens.tolist() for tokens in work.sequences])
        if any(each.log_probs.isnan().any() for each in scores):  # The first choice would win every time.
            raise UserError(LOGITS_NOT_FINITE)
        return [
            (float(log_probs[-count:].sum()), bool(is_likeliest[-count:].all()))
            for (log_probs, is_likeliest), count in zip(scores, work.endings, strict=True)
        ]

    def _continue(self, work: Continuing) -> list[list[int]]:
        tokenizer = self._tokenizer
        # The model may spell a stop with a few more tokens than the tokenizer would.
        reach = {stop: len(tokenizer.encode(stop)) + 2 for stop in work.stop_texts}

        def is_done(_: int, new: list[int]) -> bool:
            return new[-1] in work.stop_tokens or any(
                stop in tokenizer.decode(new[-count:]) for stop, count in reach.items()
            )

        return self._live.continue_tokens(
            [tokens.tolist() for tokens in work.prompts], work.sampling, is_done
        )
