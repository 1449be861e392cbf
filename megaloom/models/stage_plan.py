"""What a provider's builders are told about the piece that they build."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch

from megaloom.core.context_parallel import ContextParallel, Method
from megaloom.core.state import ParallelState
from megaloom.core.tensor_parallel import TensorParallel
from megaloom.models.architecture import Architecture
from megaloom.models.layer_config import LayerConfig

Recompute = Literal["none", "selective", "full"] | int


@dataclass(frozen=True)
class StagePlan:
    index: int
    """The stage's position in the whole pipeline."""
    count: int
    layers: range
    """Its layers, numbered along the whole model."""
    state: ParallelState
    tp: TensorParallel
    dtype: torch.dtype
    seed: int
    recompute: Recompute = "none"
    compile: bool = False
    context_parallel: Method = "ring"

    @cached_property
    def cp(self) -> ContextParallel:
        return ContextParallel(self.state.cp, self.context_parallel)

    def recomputes(self, layer: int) -> bool:
        """Whether the backward pass runs that whole block again."""
        is_counted = isinstance(self.recompute, int) and layer in self.layers[: self.recompute]
        return is_counted or self.recompute == "full"

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1


@dataclass(frozen=True)
class Layer:
    index: int
    """The layer's number in the whole model, from 0."""
    config: Architecture
    """The provider, for the fields that a subclass adds."""
    stage: StagePlan

    @cached_property
    def description(self) -> LayerConfig:
        return self.config.layer_config(self.index)

    @property
    def tp(self) -> TensorParallel:
        return self.stage.tp
