"""What each rank does: take a few real training steps, and write down everything that they compute."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from megaloom.core import settings
from megaloom.core.batch import map_tensors
from megaloom.core.checkpoint.load import load_checkpoint
from megaloom.core.checkpoint.saver import Saver
from megaloom.core.randomness import derive_seed
from megaloom.core.sharding import spec_of
from megaloom.core.state import ParallelState
from megaloom.data.loader import TrainLoader
from megaloom.models.provider import ModelProvider
from megaloom.tools.cuda_watch.races import recording_races
from megaloom.tools.verify import watch
from megaloom.tools.verify.logical import Fragments, each_parameter, local_weights, owned_gradients
from megaloom.training.config.schema import Config
from megaloom.training.datasets import open_datasets
from megaloom.training.job import joined
from megaloom.training.step import Trainer

_NOISE = 0.05


@dataclass
class RankStep:
    number: int
    samples: list[str] = field(default_factory=list)
    """A digest of each micro-batch as the data set gave it."""
    batches: list[str] = field(default_factory=list)
    """The same after the provider's data step."""
    losses: dict[str, float] = field(default_factory=dict)
    gradients: Fragments = field(default_factory=dict)
    norm: float = 0.0
    weights: Fragments = field(default_factory=dict)
    """After the step."""


@dataclass
class RankRecord:
    dp_rank: int
    initial: Fragments
    steps: list[RankStep]
    findings: watch.Findings


@dataclass(frozen=True)
class Job:
    config: dict[str, Any]
    """As plain values, since a provider from a file can't be unpickled in another process."""
    save_to: Path | None = None
    """Where to save before the last step."""
    resume_from: Path | None = None
    is_watched: bool = False
    """For CUDA: name the line of a crash, of each wait and, in eager steps, of each race."""


def job_of(config: Config, save_to: Path | None = None, resume_from: Path | None = None) -> Job:
    return Job(config.model_dump(mode="json", exclude_unset=True), save_to, resume_from)


def record_rank(job: Job) -> RankRecord:
    checked = settings.override(checked_comm=True, check_shards=True)
    with checked, joined(Config.from_dict(job.config)) as (config, state), ExitStack() as stack:
        findings = watch.Findings()
        if job.is_watched:
            stack.enter_context(watch.naming_the_line(state.device))
            if not config.train.compile:
                findings.races = stack.enter_context(recording_races())
        return _record(job, config, state, findings)


def _record(job: Job, config: Config, state: ParallelState, findings: watch.Findings) -> RankRecord:
    trainer = Trainer(config, state)
    record = RankRecord(state.dp.rank, local_weights(trainer), [], findings)
    done, position = 0, None
    if job.resume_from is None:
        _add_noise(trainer)
    else:
        checkpoint = load_checkpoint(job.resume_from, trainer.model, trainer.optimizer, state)
        done, position = checkpoint.step, checkpoint.extras["data"]

    loader = TrainLoader(
        open_datasets(config).train,
        dp_rank=state.dp.rank,
        dp_size=state.dp.size,
        micro_batch_size=config.train.micro_batch,
        global_batch_size=config.train.global_batch_size,
        pin_memory=state.device.type == "cuda",
        state=position,
        seed=config.seed,
        workers=config.data.workers,
    )
    seen: list[Any] = []
    with closing(loader), _watching(trainer, record.steps):
        for number in range(done + 1, config.train.steps + 1):
            if job.save_to is not None and number == config.train.steps:
                with closing(Saver(job.save_to, trainer.model, trainer.optimizer, state)) as saver:
                    saver.save(number - 1, extras={"data": loader.state_dict()})
                    saver.wait()
            record.steps.append(step := RankStep(number))
            batches = _noting(loader, step.samples, seen)
            is_steady = job.is_watched and number == config.train.steps
            with watch.watching_a_steady_step(findings, state.device) if is_steady else nullcontext():
                result = trainer.train_step(number, batches)
            step.losses, step.norm = result.losses.means(), result.grad_norm.item()
    record.steps[-1].weights = local_weights(trainer)
    if job.is_watched:
        trainer.evaluate((batch, True) for batch in seen[: trainer.microbatches]).means()
    trainer.optimizer.await_parameters()
    return record


@torch.no_grad()
def _add_noise(trainer: Trainer) -> None:
    """Biases of 0 and gains of 1 hide faults, such as a bias that every rank adds to a sum."""
    for name, parameter in each_parameter(trainer):
        if parameter.requires_grad:
            spec, generator = spec_of(parameter), torch.Generator().manual_seed(derive_seed("noise", name))
            noise = _NOISE * torch.randn(spec.shape, generator=generator, dtype=torch.float64)
            for mine, logical in spec.pairs(parameter, noise):
                mine.add_(logical.to(mine))


@contextmanager
def _watching(trainer: Trainer, steps: list[RankStep]) -> Iterator[None]:
    """Look inside the trainer's own step, so that what is checked is what trains."""
    provider, update = _WatchedProvider(trainer.provider, steps), trainer.optimizer.step

    def look_and_step() -> Tensor:
        trainer.optimizer.buckets.finish()
        steps[-1].gradients = owned_gradients(trainer)
        if len(steps) > 1:
            # Only now, so that the forward pass has met weights whose all-gather was still in flight.
            steps[-2].weights = local_weights(trainer)
        return update()

    with patch.object(trainer, "provider", provider), patch.object(trainer.optimizer, "step", look_and_step):
        yield


class _WatchedProvider:
    def __init__(self, provider: ModelProvider, steps: list[RankStep]) -> None:
        self._provider, self._steps = provider, steps

    def __getattr__(self, name: str) -> Any:
        return getattr(self._provider, name)

    def data_step(self, iterator: Iterator[Any], device: torch.device) -> Any:
        batch = self._provider.data_step(iterator, device)
        self._steps[-1].batches.append(_digest(batch))
        return batch


def _noting(batches: Iterator[Any], digests: list[str], seen: list[Any]) -> Iterator[Any]:
    for batch in batches:
        digests.append(_digest(batch))
        seen.append(map_tensors(batch, Tensor.clone))
        yield batch


def _digest(batch: Any) -> str:
    digest = hashlib.blake2b(digest_size=8)

    def add(tensor: Tensor) -> Tensor:
        digest.update(repr(tensor.detach().to_dense().tolist()).encode())
        return tensor

    map_tensors(batch, add)
    return digest.hexdigest()
