"""One rank's part of a frozen model. The run's layout splits it, and it has no gradients or optimizer state."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from megaloom.core.checkpoint.together import on_first_rank
from megaloom.core.data_parallel import DataParallel
from megaloom.core.data_parallel.sharded import share_unit
from megaloom.core.local_model import LocalModel
from megaloom.core.pipeline import Stage
from megaloom.core.pipeline.actions import Forward, Schedule, passes_in
from megaloom.core.randomness import seeded
from megaloom.core.state import ParallelState
from megaloom.models.building import build_stage, parameter_shapes
from megaloom.training.build import build_model, build_optimizer
from megaloom.training.config.schema import Config
from megaloom.training.inference.passes import check_decoder
from megaloom.training.two_models.beside import Beside
from megaloom.training.two_models.identity import UNDER_THE_ADAPTERS, Identity, fingerprint
from megaloom.training.two_models.source import FrozenSource, blaming


class FrozenModel:
    def __init__(
        self, source: FrozenSource, run: Config, trained: LocalModel[Any], state: ParallelState
    ) -> None:
        """All ranks must call this."""
        self._trained, self._pp_rank = trained.stages, state.pp.rank
        self.buckets: DataParallel | None = None
        self.is_start = source.is_start
        self.identity = Identity(source.name, UNDER_THE_ADAPTERS if source.is_base else source.name)
        config = source.config
        with blaming(run):
            if source.is_base:
                self.model = replace(trained, stages=_without_adapters(config, trained), parameters={})
            else:
                self.model = build_model(config, state, defer=config.parallel.data_parallel == "zero3")
                self._load(source, state)
            check_decoder(config.model, self.model.stages.values(), "be a frozen model")
        for stage in self.model.stages.values():
            stage.eval()

    def beside_the_trained(self, schedule: Schedule) -> Mapping[int, Stage]:
        """The stages for one run of the schedule."""
        passes = passes_in(*schedule.actions[self._pp_rank])
        following = [[(each.stage, False)] for each in passes if isinstance(each, Forward)][1:]
        look_ahead = partial(self._look_ahead, iter(following))
        return {i: Beside(stage, self.model.stages[i], look_ahead) for i, stage in self._trained.items()}

    def _look_ahead(self, following: Any) -> None:
        if self.buckets is not None:
            self.buckets.look_ahead(next(following, []))

    def _load(self, source: FrozenSource, state: ParallelState) -> None:
        for parameter in self.model.parameters.values():
            parameter.requires_grad_(False)
        optimizer = build_optimizer(source.config, self.model, state)
        self.buckets, saved = optimizer.buckets, source.saved
        if saved is not None and state.device.type != "meta":
            saved.load_into(self.model, optimizer, state, vocab_size=source.config.model.vocab_size)
            weights = saved.weights(parameter_shapes(saved.provider), state.host)
            self.identity = Identity(source.name, on_first_rank(lambda: fingerprint(weights), state.host))


def _without_adapters(config: Config, trained: LocalModel[Any]) -> dict[int, Stage]:
    """Modules of their own around the same tensors. A switch on the trained ones would also reach a recompute."""
    stages = {}
    for index, original in trained.stages.items():
        with seeded(config.seed, "build", index):
            stage = stages[index] = build_stage(config.model, replace(original.stage, recompute="none"))
        for path, module in stage.named_modules():
            _take_tensors(module, original.get_submodule(path))
        for unit, original_unit in zip(stage.units(), original.units(), strict=True):
            share_unit(original_unit, unit)
    return stages


def _take_tensors(module: nn.Module, original: nn.Module) -> None:
    for named in (module.named_parameters, module.named_buffers):
        for name, _ in list(named(recurse=False, remove_duplicate=False)):
            setattr(module, name, getattr(original, name))
