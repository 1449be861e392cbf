"""Turns logged steps into rows of metrics, such as throughput and MFU."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch

from megaloom.core import comm
from megaloom.core.device.hardware import peak_flops, peak_memory
from megaloom.core.device.stand_in import is_stand_in
from megaloom.data.loader import TrainLoader
from megaloom.models.costs import model_flops
from megaloom.models.provider import ModelProvider
from megaloom.training.callbacks import Row
from megaloom.training.config.checks import DTYPES
from megaloom.training.losses import loss_metrics
from megaloom.training.step import StepResult, Trainer

_SOURCES_IN_EVERY_ROW = 32


class Meter:
    def __init__(self, trainer: Trainer, loader: TrainLoader) -> None:
        config, state = trainer.config, trainer.state
        self._trainer, self._loader = trainer, loader
        self._waited: float | None = None
        self._is_stand_in, dtype = is_stand_in(state.device), DTYPES[config.train.precision]
        each = math.nan if self._is_stand_in else peak_flops(state.device, dtype)
        self._peak_flops = state.world.size * each
        self._steps, self._tokens, self._clock = 0, trainer.tokens_seen, time.perf_counter()

    def count_step(self) -> None:
        self._steps += 1
        if self._waited is None:  # Nothing could be read ahead of a job's first step.
            self._waited = self._loader.waited

    def row(self, step: int, result: StepResult) -> Row:
        """The loss and norm of `step`, and the speed since the last row. All ranks must call this."""
        trainer, state = self._trainer, self._trainer.state
        row = {"step": step, **loss_metrics(result.losses.means(), result.losses.weights)}
        row |= {"grad_norm": result.grad_norm.item(), "lr": result.lr}
        row |= trainer.provider.tally_metrics(result.tallies)

        waited_us = round(1e6 * (self._loader.waited - (self._waited or 0)))
        worst = torch.tensor([peak_memory(state.device), waited_us], device=state.device)
        tokens = torch.tensor(trainer.tokens_seen - self._tokens, device=state.device)
        comm.all_reduce(worst, state.world, "max").wait()
        comm.all_reduce(tokens, state.dp).wait()
        token_count, now = tokens.item(), time.perf_counter()
        (memory, waited_us), self._waited = worst.tolist(), self._loader.waited
        rate = token_count / (now - self._clock)
        costs = {
            "tokens_per_s": rate,
            "step_time": (now - self._clock) / self._steps,
            "tflops": rate * self._flops_per_token / state.world.size / 1e12,
            "mfu": rate * self._flops_per_token / self._peak_flops,
            "memory_gib": memory / 2**30,
            "data_wait": waited_us / 1e6 / self._steps,
        }
        row |= dict.fromkeys(costs, math.nan) | {"stand_in": 1} if self._is_stand_in else costs
        if trainer.optimizer.loss_scale is not None:
            row["loss_scale"] = trainer.optimizer.loss_scale.value.item()
        self._steps, self._tokens, self._clock = 0, trainer.tokens_seen, time.perf_counter()
        return row

    @cached_property
    def _flops_per_token(self) -> float:
        """Traced after the first step, by when the model has filled any caches of its own."""
        provider, length = self._trainer.provider, self._trainer.config.data.seq_length
        is_traced = type(provider).flops_per_token is ModelProvider.flops_per_token
        warning = model_flops(provider, length).warning if is_traced else None
        if warning and self._trainer.state.world.rank == 0:
            print(f"note: MFU may be off. {warning} Or override flops_per_token().", flush=True)
        return provider.flops_per_token(length) or math.nan

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time of a `with` block out of the speed."""
        start, waited = time.perf_counter(), self._loader.waited
        yield
        self._clock += time.perf_counter() - start
        if self._waited is not None:
            self._waited += self._loader.waited - waited


def source_metrics(loader: TrainLoader, *, is_milestone: bool) -> Row:
    """How much each source has given so far. A blend of very many would swell every row, so it waits for one."""
    tokens: Counter[str] = Counter()
    sizes = {}
    for name, taken, size in loader.progress():
        tokens[name], sizes[name] = tokens[name] + taken, size  # A source may be named twice.
    if len(tokens) > _SOURCES_IN_EVERY_ROW and not is_milestone:
        return {}
    row: Row = {f"tokens_from/{name}": taken for name, taken in tokens.items()}
    return row | {f"epochs_of/{name}": taken / sizes[name] for name, taken in tokens.items()}
