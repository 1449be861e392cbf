"""One rank's model and optimizer, and the step that trains them, with gradient accumulation over micro-batches."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from megaloom.core.batch import batch_field, slice_batch
from megaloom.core.device.tuning import keep_freed_memory
from megaloom.core.kernels.fp8 import weights_cast_once
from megaloom.core.kernels.numerics import wide
from megaloom.core.microbatch import Microbatch
from megaloom.core.pipeline.actions import Schedule
from megaloom.core.pipeline.executor import Executor, Timed
from megaloom.core.pipeline.schedules import build_schedule
from megaloom.core.state import ParallelState
from megaloom.models.families.registry import BUILT_IN
from megaloom.models.mixing_checks import MIXERS
from megaloom.training import batch_checks
from megaloom.training.build import build_model, build_optimizer
from megaloom.training.config.checks import DTYPES, keeps_fp8_weights
from megaloom.training.config.schema import Config
from megaloom.training.criterion import criterion_of
from megaloom.training.inference.passes import Passes, check_decoder, evaluating
from megaloom.training.losses import Losses
from megaloom.training.tallies import sum_tallies
from megaloom.training.two_models.frozen import FrozenModel
from megaloom.training.two_models.source import FrozenSource


@dataclass(frozen=True)
class StepResult:
    """Its tensors are on the device, so making one costs no wait."""

    losses: Losses
    grad_norm: Tensor
    """Before clipping. If it is not finite, the step was skipped."""
    lr: float
    tallies: dict[str, Tensor]


class Trainer:
    """Takes a resolved config: see `checks`."""

    def __init__(self, config: Config, state: ParallelState, frozen: bool = False) -> None:
        """A `frozen` one only evaluates, and holds no gradients or master weights. It is given its `frozen_model`."""
        self.config, self.state, self.provider = config, state, config.model
        self.model = build_model(config, state, defer=config.parallel.data_parallel == "zero3")
        for parameter in self.model.parameters.values() if frozen else ():
            parameter.requires_grad_(False)
        self.optimizer = build_optimizer(config, self.model, state)
        self.criterion = criterion_of(config)
        if self.criterion is not self.provider:
            check_decoder(self.provider, self.model.stages.values(), "take a built-in loss")
        source = None if frozen else FrozenSource.of(config)
        self.frozen_model = None if source is None else FrozenModel(source, config, self.model, state)
        self._round_size = config.train.micro_batch * state.dp.size
        self.microbatches = config.train.global_batch_size // self._round_size
        modules = (module for stage in self.model.stages.values() for module in stage.modules())
        self._attends = any(type(module) in MIXERS for module in modules)
        self._may_differ = type(self.provider) not in BUILT_IN.values()
        self.tokens_seen = 0
        """By this data-parallel rank, in training."""

    def train_step(
        self, step: int, data: Iterator[Any], timed: Timed = nullcontext, batch_size: int | None = None
    ) -> StepResult:
        """`batch_size` is over all ranks. Default: `train.global_batch_size`."""
        losses, tallies = self.compute_gradients(step, data, timed, batch_size)
        with timed("gradient sync"):
            self.optimizer.buckets.finish()
        rate = partial(self.config.optimizer.rate, step, self.config.train)
        for group in self.optimizer.optimizer.param_groups:
            group["lr"] = rate(group["peak_lr"], group.get("min_lr"))
        with timed("optimizer"):
            norm = self.optimizer.step()
        applied = norm.isfinite()
        counted = {name: tally * applied for name, tally in tallies.items()}
        self.provider.after_step(self.model.stages.values(), counted)
        return StepResult(losses, norm, rate(self.config.optimizer.lr), tallies)

    def compute_gradients(
        self, step: int, data: Iterator[Any], timed: Timed = nullcontext, batch_size: int | None = None
    ) -> tuple[Losses, dict[str, Tensor]]:
        count = batch_size // self._round_size if batch_size else self.microbatches
        # Counts come from the data, so each loss's final scale is known before the first forward pass.
        with timed("data"):
            batches = [self._fetch(data) for _ in range(count)]
        self.tokens_seen += sum(map(self._tokens_in, batches))
        losses = Losses(self.criterion, self.state)
        losses.count(batches, apart=self.config.train.loss_mean == "microbatches")
        executor = self._executor(step, batches, losses, timed)
        with weights_cast_once(self.model.parameters.values() if keeps_fp8_weights(self.config) else ()):
            microbatches = executor.run()
        losses.add(microbatches)
        return losses, sum_tallies(self.provider.tally_sizes(), microbatches, self.state)

    def evaluate(self, batches: Iterator[tuple[Any, bool]]) -> Losses:
        """`batches` gives each microbatch and whether it counts, and equally many on every rank."""
        losses = Losses(self.criterion, self.state)
        with evaluating(self.model.stages.values()):
            while group := list(islice(batches, self.microbatches)):
                moved = [self._fetch(iter([batch])) for batch, _ in group]
                counted = [index for index, (_, counts) in enumerate(group) if counts]
                losses.count([moved[index] for index in counted])
                microbatches = self._executor(0, moved, losses).run()
                losses.add([microbatches[index] for index in counted])
        return losses

    @cached_property
    def passes(self) -> Passes:
        """For scoring and generation."""
        stages, buckets = self.model.stages, self.optimizer.buckets
        check_decoder(self.provider, stages.values(), "score or continue a text")

        def execute(microbatches: Sequence[Microbatch]) -> None:
            Executor(self._schedule(len(microbatches)), stages, microbatches, self.state, buckets).run()

        return Passes(self.provider, stages, self.state, execute)

    def _fetch(self, data: Iterator[Any]) -> Any:
        batch = self.provider.data_step(data, self.state.device)
        if self._attends:
            batch_checks.check_fields(batch, self.config.data)
        if self._may_differ:
            self._may_differ = False
            batch_checks.check_ranks_agree(batch, self.state)
        return slice_batch(batch, self.provider.sequence_fields(), self.state.cp)

    def _executor(
        self, step: int, batches: Sequence[Any], losses: Losses, timed: Timed = nullcontext
    ) -> Executor:
        keep_freed_memory(self.state.device)
        loss_scale = 1.0 if self.optimizer.loss_scale is None else self.optimizer.loss_scale.value
        dtype, forward_only = wide(DTYPES[self.config.train.precision]), not torch.is_grad_enabled()
        if self.config.train.loss_mean == "tokens" or forward_only:
            scales = [losses.scales(loss_scale, dtype)] * len(batches)
        else:
            scales = losses.scales_by_microbatch(loss_scale, dtype)
        dp, cp, schedule = self.state.dp, self.state.cp, self._schedule(len(batches))
        ending = None if self.criterion is self.provider else self.criterion.loss
        microbatches = [
            Microbatch(
                batch, (self.config.seed, step, n * dp.size + dp.rank, cp.rank), scales[n], ending=ending
            )
            for n, batch in enumerate(batches)
        ]
        stages = (
            self.model.stages if self.frozen_model is None else self.frozen_model.beside_the_trained(schedule)
        )
        return Executor(schedule, stages, microbatches, self.state, self.optimizer.buckets, timed)

    def _schedule(self, microbatches: int) -> Schedule:
        parallel, forward_only = self.config.parallel, not torch.is_grad_enabled()
        return build_schedule(parallel.pass_order, parallel.pp, parallel.vpp, microbatches, forward_only)

    def _tokens_in(self, batch: Any) -> int:
        tokens = batch_field(batch, "tokens")
        if isinstance(tokens, Tensor):
            return tokens.numel() * self.state.cp.size
        return self.config.train.micro_batch * self.config.data.seq_length
