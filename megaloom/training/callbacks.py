"""How other code follows a run."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any

from torch import Tensor, nn

from megaloom.core.errors import UserError
from megaloom.training.config.schema import Config
from megaloom.training.inference.live import LiveModel
from megaloom.training.inference.sampling import Sampling
from megaloom.training.inference.weights import huggingface_weights

Row = dict[str, float]


class Run:
    """What a callback sees of the run on its rank. Only `pretrain` makes one."""

    def __init__(
        self,
        config: Config,
        rank: int,
        world_size: int,
        stages: Mapping[int, nn.Module],
        step: int,
        _model: LiveModel | None = None,
    ) -> None:
        self._config, self._rank, self._world_size, self._model = config, rank, world_size, _model
        self._stages, self._step, self._logs_step = MappingProxyType(stages), step, False

    @property
    def config(self) -> Config:
        """With every derived value filled in."""
        return self._config

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def world_size(self) -> int:
        return self._world_size

    @property
    def stages(self) -> Mapping[int, nn.Module]:
        """This rank's parts of the model, by pipeline stage."""
        return self._stages

    @property
    def step(self) -> int:
        """The step at hand. In `on_start` it is the last one that is done: 0 unless the run resumes."""
        return self._step

    @property
    def logs_step(self) -> bool:
        """Whether this step gets a row. `before_step` or `after_step` may turn it on, but only on all ranks."""
        return self._logs_step

    @logs_step.setter
    def logs_step(self, wanted: bool) -> None:
        if self._logs_step and not wanted:  # The step's evaluation would go with its row.
            raise UserError(
                f"Step {self._step} needs its row, so run.logs_step can't be turned off. Set it with |=."
            )
        self._logs_step = bool(wanted)

    def log_probs(self, tokens: Any) -> Tensor:
        """Each next token's log-probability, [sequences, length - 1]. Call it on every rank, with the same tokens.

        The sequences of a list may differ in length. Past the end of each there are zeros.
        """
        assert self._model is not None
        return self._model.log_probs(tokens)

    def generate(
        self,
        prompts: Any,
        max_new_tokens: int = 100,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_at: Collection[int] | None = None,
        batch_size: int = 16,
    ) -> list[Any]:
        """What follows each prompt: a text for a text, and ids for ids. Call it on every rank, with the same prompts.

        An answer ends with a token of `stop_at`, by default the model's end tokens. Ids include it, and texts don't.
        """
        assert self._model is not None
        sampling = Sampling(max_new_tokens, temperature, top_p, seed)
        return self._model.generate(prompts, sampling, stop_at, batch_size, self.step)

    def huggingface_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors of an export, whole and one at a time, for an inference engine. Every rank must iterate."""
        assert self._model is not None
        return huggingface_weights(self._model.trainer)

    def announce(self, text: str) -> None:
        """Print a line once, however many ranks call this."""
        if self.rank == 0:
            with suppress(OSError):
                print(text, flush=True)

    def _next_step(self) -> int:
        self._step, self._logs_step = self._step + 1, False
        return self._step

    def _go_back(self, step: int) -> None:
        self._step, self._logs_step = step, False


class Callback:
    """Override what you need. Every method is called on every rank, and an exception ends the run."""

    def on_start(self, run: Run) -> None:
        """The weights are loaded and the run folder is ready."""

    def before_step(self, run: Run) -> None:
        """The step is about to read its data."""

    def after_step(self, run: Run) -> None:
        """The device may still be working on the step. Reading a tensor here makes the host wait for it."""

    def on_log(self, run: Run, row: Row) -> None:
        """`row` holds the step's metrics, with those of its evaluations. Loggers see what a callback adds."""

    def on_evaluation(self, run: Run, split: str, metrics: Row) -> None:
        """Follows `on_log`, once for each `split`, which is `valid` or `test`."""

    def on_rollback(self, run: Run) -> None:
        """`train.rollback` has gone back to the checkpoint of `run.step`, and loaded the callbacks' states from it."""

    def on_end(self, run: Run) -> None:
        """The run has finished or paused, and its checkpoint is on disk."""

    def close(self) -> None:
        """Release what `on_start` opened. This is also called after an error, so it must not wait for ranks."""

    def state_dict(self) -> dict[str, Any]:
        """What each checkpoint keeps of this callback: values that fit JSON, tuples, sets, arrays and tensors."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take that back, with its tensors on the CPU. It comes before `on_start`, and before `on_rollback`."""
