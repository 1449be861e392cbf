"""Joins a job's ranks under a config's layout."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from megaloom.core import comm, parallel_state, settings
from megaloom.core.comm.ask_once import about_to_join
from megaloom.core.comm.group import join_world
from megaloom.core.device.hardware import usable_memory
from megaloom.core.device.stand_in import is_stand_in
from megaloom.core.device.tuning import limit_cached_kernels, tune_process
from megaloom.core.errors import UserError
from megaloom.core.kernels.flash_versions import use_newest
from megaloom.core.kernels.recurrence_libraries import Kind, use_installed
from megaloom.core.state import ParallelState
from megaloom.data.text_encoding import printable
from megaloom.models.auto.provider import TransformersProvider
from megaloom.models.layer_config import LayerConfig
from megaloom.training import launch
from megaloom.training.agreement import check_agreement
from megaloom.training.config.checks import DTYPES, with_device_choices, with_model_sizes
from megaloom.training.config.schema import Config, keep_hub_commits
from megaloom.training.console import warn
from megaloom.training.criterion import warn_of_noise
from megaloom.training.footprint.micro_batch import with_micro_batch_size
from megaloom.training.job_checks import check_job
from megaloom.training.two_models.source import FrozenSource, blaming


@contextmanager
def joined(config: Config) -> Iterator[tuple[Config, ParallelState]]:
    """Join the job under the config's layout. Gives the config with every derived value filled in."""
    parallel, train = config.parallel, config.train
    with launch.one_report():
        keep_hub_commits(dict(config))
        with about_to_join():
            config = with_model_sizes(config)
            frozen = check_job(config, launch.world_size())
        has_side_work = parallel.data_parallel == "zero3" or parallel.overlap_ep or config.optimizer.offload
        if parallel.tp * parallel.cp > 1 and not has_side_work and parallel.schedule != "dualpipe_v":
            # A GPU then starts kernels in their order, so a collective gets ahead of the GEMM beside it.
            os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        wanted = None if train.device == "auto" else train.device
        device = join_world(timedelta(minutes=parallel.timeout_minutes), wanted)
        if wanted not in (None, device.type):
            raise UserError(
                f"train.device={wanted}, but torch.distributed is already set up for {device.type}."
            )
        tune_process(device, train.deterministic)
        limit_cached_kernels()
        state = parallel.initialize()
        try:
            config = with_device_choices(config, device)
            layers = [*config.model.layer_configs, *(frozen.config.model.layer_configs if frozen else ())]
            _choose_flash_attention(config, layers, state)
            _choose_recurrent_kernels(config, layers, state)
            config = _with_micro_batch(config, state)
            if isinstance(config.model, TransformersProvider):
                _try_shrunken_copy(config, state)
            if frozen and frozen.saved and not frozen.is_start:
                _try_frozen_copy(config, frozen, state)
            if state.world.rank == 0:
                warn_of_noise(config)
            yield config, state
        except BaseException:
            # Other ranks may be inside a collective, and tearing a group down would then hang or fail them.
            if state.world.size == 1:
                parallel_state.destroy_model_parallel()
            raise
        parallel_state.destroy_model_parallel()


def _try_shrunken_copy(config: Config, state: ParallelState) -> None:
    error, kind = check_agreement(config, state), config.model.config["model_type"]  # type: ignore[attr-defined]
    if state.world.rank == 0:
        print(
            f"note: transformers builds this model ({printable(kind)}), with model.provider=transformers. Under this "
            f"layout a shrunken copy agrees with the plain one within {error:.0e}.",
            file=sys.stderr,
            flush=True,
        )


def _try_frozen_copy(config: Config, frozen: FrozenSource, state: ParallelState) -> None:
    if isinstance(frozen.config.model, TransformersProvider):
        with blaming(config):
            check_agreement(frozen.config, state)


def _choose_flash_attention(config: Config, every: list[LayerConfig], state: ParallelState) -> None:
    if state.device.type != "cuda" or is_stand_in(state.device) or not settings.current().newest_flash:
        return
    layers = [layer.attention for layer in every if layer.attends]
    if config.train.deterministic or any(layer.dropout for layer in layers):
        return
    sizes = (layer.head_size for layer in layers)
    if (why_not := use_newest(state.device, DTYPES[config.train.precision], sizes)) and not state.world.rank:
        warn(why_not)


def _choose_recurrent_kernels(config: Config, every: list[LayerConfig], state: ParallelState) -> None:
    layers = [layer.recurrence for layer in every if layer.recurrence]
    is_allowed = settings.current().recurrent_kernels and not config.train.deterministic
    if state.device.type != "cuda" or is_stand_in(state.device) or not is_allowed:
        layers = []
    kinds = (Kind(layer.kind == "gated_delta_net", layer.key_size, layer.value_size) for layer in layers)
    for why_not in use_installed(state.device, DTYPES[config.train.precision], kinds):
        if not state.world.rank:
            warn(why_not)


def _with_micro_batch(config: Config, state: ParallelState) -> Config:
    if config.train.micro_batch_size != "auto":
        return config
    usable = min(comm.all_gather_objects(usable_memory(state.device), state.host))
    return with_micro_batch_size(config, state.layout, usable)
