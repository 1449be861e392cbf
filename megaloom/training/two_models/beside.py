"""Runs a frozen model's stages in the trained one's forward passes, so that both share one schedule and one bubble."""

from collections.abc import Callable

import torch
from torch import Tensor

from megaloom.core.data_parallel.sharded import unit_scope
from megaloom.core.microbatch import Microbatch, Output
from megaloom.core.pipeline import Stage, TensorSpec


class Beside(Stage):
    """The frozen model's stream travels as bytes, so that the pipeline sends no gradient back for it."""

    def __init__(self, trained: Stage, frozen: Stage, before_frozen_pass: Callable[[], None]) -> None:
        super().__init__()
        self.trained, self.frozen, self._before_frozen_pass = trained, frozen, before_frozen_pass

    def input_specs(self, microbatch: Microbatch) -> tuple[TensorSpec, ...]:
        return *map(_as_bytes, self.frozen.input_specs(microbatch)), *self.trained.input_specs(microbatch)

    def output_specs(self, microbatch: Microbatch) -> tuple[TensorSpec, ...]:
        return *map(_as_bytes, self.frozen.output_specs(microbatch)), *self.trained.output_specs(microbatch)

    def forward(self, inputs: tuple[Tensor, ...], microbatch: Microbatch) -> tuple[Tensor, ...]:
        specs, own, theirs = self.frozen.input_specs(microbatch), microbatch.blank(), microbatch.blank()
        received = tuple(tensor.view(spec.dtype) for tensor, spec in zip(inputs, specs, strict=False))

        def keep(hidden: Tensor, head: object, _: Microbatch) -> None:
            own.frozen = Output(hidden, head)

        theirs.ending, theirs.scales, theirs.is_steady = keep, {}, torch.is_grad_enabled()
        self._before_frozen_pass()
        # The loss needs both heads, so under zero3 both stay gathered.
        with unit_scope(self.trained) as mark, unit_scope(self.frozen):
            with torch.no_grad():
                sent = [tensor.contiguous().view(torch.uint8) for tensor in self.frozen(received, theirs)]
            outputs, added = mark((tuple(self.trained(inputs[len(specs) :], own)), own.added))
        microbatch.extend(added)
        return *sent, *outputs


def _as_bytes(spec: TensorSpec) -> TensorSpec:
    return TensorSpec((*spec.shape[:-1], spec.shape[-1] * spec.dtype.itemsize), torch.uint8)
