"""One training step, on one rank of each pipeline stage in turn."""

import gc
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from megaloom.core import parallel_state, settings
from megaloom.core.comm.group import DRY_RUN_BACKEND
from megaloom.core.costs.memory import storage_bytes
from megaloom.core.costs.meta_kernels import kernels_of
from megaloom.core.costs.observer import describe_failure
from megaloom.core.data_parallel.bucket import Bucket
from megaloom.core.errors import UserError
from megaloom.core.rank_grid import Layout
from megaloom.core.torch_private import FakeStore, create_fake_pg
from megaloom.tools.dry_run.sampling import RankReport, extrapolated, sampled_counts
from megaloom.tools.dry_run.traffic import Traffic, TrafficObserver
from megaloom.training.build import stage_layers
from megaloom.training.config.checks import with_model_sizes
from megaloom.training.config.schema import Config
from megaloom.training.footprint.batches import sample_microbatch
from megaloom.training.footprint.kinds import Footprint
from megaloom.training.job_checks import check_job
from megaloom.training.step import Trainer


@dataclass(frozen=True)
class DryRun:
    config: Config
    layout: Layout
    parameters: int
    ranks: list[RankReport]
    """One for each pipeline rank."""


def dry_run(config: Config, world_size: int, progress: Callable[[str], object] = lambda _: None) -> DryRun:
    """Raises a UserError for whatever would stop the first step on GPUs."""
    if dist.is_initialized():
        raise UserError("A dry run needs torch.distributed to itself. Run it in a process of its own.")
    config = _as_on_a_gpu(with_model_sizes(config))
    check_job(config, world_size)
    if config.train.micro_batch_size == "auto":
        raise UserError(
            "A dry run knows no GPU's memory to resolve train.micro_batch_size=auto. Give a number."
        )
    layout = config.parallel.layout(world_size)
    config.train.check_batches(layout.dp, first_step=1)
    microbatches = config.train.global_batch_size // (config.train.micro_batch * layout.dp)
    batch, reports = sample_microbatch(config), []
    layers = stage_layers(config)  # Its trace can't run inside the step's.
    with settings.override(checked_comm=False, check_shards=False), kernels_of("cuda"):
        for index, rank in enumerate(layout.dense.groups("pp")[0]):
            progress(f"Running pipeline rank {index + 1} of {layout.pp}")
            sampled = {}
            for count in sampled_counts(
                config.parallel.pass_order, layout.pp, index, layout.vpp, microbatches
            ):
                with _fake_job(rank, world_size):
                    try:
                        sampled[count], parameters = _step(config, batch, layers, count)
                    except (RuntimeError, IndexError, ValueError) as error:  # torch's complaints about shapes
                        failure = describe_failure(error)
                        raise UserError(f"The step fails on pipeline rank {index}: {failure}") from error
            reports.append(extrapolated(sampled, microbatches))
    _check_messages([report.traffic for report in reports])
    return DryRun(config, layout, parameters, reports)


@contextmanager
def _fake_job(rank: int, world_size: int) -> Iterator[None]:
    excepthook = sys.excepthook
    if DRY_RUN_BACKEND not in dist.Backend.backend_list:
        dist.Backend.register_backend(DRY_RUN_BACKEND, create_fake_pg, True, devices=["cpu", "meta"])
    dist.init_process_group(DRY_RUN_BACKEND, store=FakeStore(), rank=rank, world_size=world_size)
    sys.excepthook = excepthook  # torch's would put this rank's number before every later traceback.
    try:
        yield
    finally:
        dist.destroy_process_group()


def _as_on_a_gpu(config: Config) -> Config:
    precision = "bf16" if config.train.precision == "auto" else config.train.precision
    train = {"device": "auto", "compile": False, "kernels": "torch", "precision": precision}
    bucket_size = config.parallel.data_parallel_options().bucket_elements(torch.device("cuda"))
    return config.updated(train=train, parallel={"bucket_size": bucket_size})


def _step(config: Config, batch: Any, stages: list[range], microbatches: int) -> tuple[RankReport, int]:
    state = config.parallel.initialize()
    try:
        with TrafficObserver(Traffic(state)) as observer:
            trainer = Trainer(config, state)
            observer.memory.watch_resizing(bucket.values for bucket in _all_buckets(trainer))
            # The optimizer makes its state on first use, and every later step has to live with that.
            trainer.optimizer.step()
            gc.collect()  # Other ranks' stages were built with no storage, but here they would count.
            observer.memory.reset_peak()
            observer.traffic = Traffic(state)
            batch_size = microbatches * config.train.micro_batch * state.dp.size
            trainer.train_step(1, itertools.repeat(batch), batch_size=batch_size)
    finally:
        parallel_state.destroy_model_parallel()

    layers = sum(len(stages[stage]) for stage in trainer.model.stages)
    report = RankReport(state.world.rank, layers, _footprint(trainer, observer.memory.peak), observer.traffic)
    return report, sum(math.prod(spec.shape) for spec in trainer.model.specs.values())


def _all_buckets(trainer: Trainer) -> list[Bucket]:
    owners = trainer.optimizer.buckets, trainer.frozen_model and trainer.frozen_model.buckets
    return [bucket for owner in owners if owner for bucket in owner.all_buckets]


def _footprint(trainer: Trainer, peak: int) -> Footprint:
    buckets, moments = trainer.optimizer.buckets, trainer.optimizer.optimizer.state.values()
    in_buckets = {parameter for bucket in _all_buckets(trainer) for parameter in bucket.spans}
    models = [trainer.model, *([trainer.frozen_model.model] if trainer.frozen_model else [])]
    frozen = [each for model in models for each in model.parameters.values() if each not in in_buckets]
    weights = storage_bytes([*frozen, *(bucket.owned_values for bucket in _all_buckets(trainer))])
    gradients = storage_bytes(bucket.owned_gradients for bucket in buckets.buckets)
    masters = [bucket.masters for bucket in buckets.buckets if bucket.masters is not bucket.owned_values]
    optimizer = storage_bytes([*masters, *(tensor for state in moments for tensor in state.values())])
    return Footprint(weights, gradients, optimizer, peak - weights - gradients - optimizer)


def _check_messages(ranks: Sequence[Traffic]) -> None:
    """Each rank ran alone, so nothing has yet compared what one sends with what the next expects."""
    for (source, sender), (target, receiver) in itertools.permutations(enumerate(ranks), 2):
        for sent, expected in itertools.zip_longest(sender.sent[target], receiver.received[source]):
            if sent != expected:
                raise UserError(
                    f"Pipeline rank {source} sends {sent or 'nothing'} where rank {target} expects "
                    f"{expected or 'nothing'}. Make each stage's input_specs() match the output_specs() before it."
                )
