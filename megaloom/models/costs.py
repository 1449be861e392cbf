"""A model's costs, from a trace of each of its pieces: the input, each distinct block, and the output."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from megaloom.core.batch import default_data_step, slice_batch
from megaloom.core.costs.meta_kernels import kernels_of
from megaloom.core.costs.observer import describe_failure
from megaloom.core.costs.stage_cost import StageCost, trace_stage
from megaloom.core.costs.tracer import Tracer
from megaloom.core.errors import UserError
from megaloom.core.kernels import backend
from megaloom.core.kernels.numerics import wide
from megaloom.core.microbatch import Microbatch, Output
from megaloom.core.pipeline import Stage
from megaloom.core.randomness import all_seeded
from megaloom.core.tensor_parallel import TensorParallel
from megaloom.core.torch_private import disable_current_modes
from megaloom.models.building import build_stage, built_in_base
from megaloom.models.stage_plan import StagePlan

META = torch.device("meta")
_FLOPS = WeakIdKeyDictionary()


class Setting(NamedTuple):
    """All of a run that changes what a piece costs, but for its microbatch."""

    groups: tuple[tuple[str, int], ...] = ()
    """Names in `ParallelState`, and sizes."""
    sequence_parallel: bool = False
    context_parallel: Any = "ring"
    recompute: Any = "none"
    dtype: torch.dtype = torch.float32
    precision: str = "fp32"
    device_type: str = "cuda"
    pads_vocabulary: bool = True
    overlap_tp: bool = False


class Pieces:
    """Each is a stage by itself: number 0 has only the input, 1 the first layer, and the last only the output."""

    def __init__(self, provider: Any, adjust: Callable[[Stage], object] = lambda _: None) -> None:
        self._provider, self._adjust = provider, adjust
        self._ours = built_in_base(type(provider))
        self.failures: dict[int | None, str] = {}
        """For those that can't be traced, why. Standard modules stand in for them."""
        self.is_whole = False
        """The provider's stage ignores which layers it is given, so the last piece stands for all."""

    def example(self, length: int) -> Any:
        """One sample. A provider's own data step is left alone, since it may take a sample from the run."""
        return default_data_step(iter([self._provider._example_batch(length)]), META)

    def all(self, setting: Setting, batch: Any) -> list[StageCost]:
        """Call it first. It also finds out which pieces can be traced."""
        costs = self.trace(range(self._provider.num_layers + 2), setting, batch, may_fail=True)
        if type(self._provider).build_model is not self._ours.build_model:
            [whole] = self.trace([None], setting, batch, may_fail=True)
            adds_up = math.isclose(whole.flops, sum(cost.flops for cost in costs), rel_tol=0.01)
            if None not in self.failures and (self.failures or not adds_up):
                self.is_whole, self.failures = True, {}
                return [*(StageCost() for _ in costs[1:]), whole]
        return costs

    def trace(
        self, pieces: Iterable[int | None], setting: Setting, batch: Any, may_fail: bool = False
    ) -> list[StageCost]:
        """None is the whole model."""
        # A provider may keep what it has built, so its builders are called on a copy.
        fields = {name: getattr(self._provider, name) for name in type(self._provider).model_fields}
        own, standard = (kind.model_construct(**fields) for kind in (type(self._provider), self._ours))
        tracing = _Tracing(setting, batch, self._adjust)

        def cost(piece: int | None) -> StageCost:
            if self.is_whole and piece != own.num_layers + 1:
                return StageCost()
            try:
                provider = standard if piece in self.failures else own
                return tracing.cost(provider, None if self.is_whole else piece)
            except Exception as error:
                reason = str(error) if isinstance(error, UserError) else describe_failure(error)
                if not may_fail or piece in self.failures or type(own) is self._ours:
                    raise UserError(reason) from error
                self.failures[piece] = reason
            return cost(piece)

        kernels = backend.traced_in(setting.precision), kernels_of(setting.device_type)
        with disable_current_modes(), all_seeded("trace"), kernels[0], kernels[1]:
            return [cost(piece) for piece in pieces]

    def warning(self) -> str | None:
        stand_in = f"Standard modules stand in for {len(self.failures)} of the model's pieces"
        return next((f"{stand_in}, which can't be traced. {why}" for why in self.failures.values()), None)


class _Tracing:
    def __init__(self, setting: Setting, batch: Any, adjust: Callable[[Stage], object]) -> None:
        self._tracer, self._batch, self._adjust = Tracer(), batch, adjust
        state = self._tracer.state(dict(setting.groups))
        tp = TensorParallel(state.tp, setting.sequence_parallel, setting.overlap_tp)
        tp.row_multiple = tp.row_multiple if setting.pads_vocabulary else 1
        how = setting.recompute, False, setting.context_parallel
        self._plan = StagePlan(0, 1, range(0), state, tp, setting.dtype, 0, *how)
        self._known: dict[object, StageCost] = {}

    def cost(self, provider: Any, piece: int | None) -> StageCost:
        layers = range(provider.num_layers)
        plan = replace(self._plan, layers=layers)
        if piece is not None:
            plan = replace(plan, index=piece, count=len(layers) + 2, layers=layers[max(piece - 1, 0) : piece])
        stage = build_stage(provider, plan)
        self._adjust(stage)
        # Our own blocks differ only in these. Of others', only a trace can tell.
        held = [(getattr(each, "shard_spec", None), each.requires_grad) for each in stage.parameters()]
        is_ours = type(provider).__module__.startswith("megaloom.")
        described = (plan.is_first, plan.is_last, *(provider.layer_configs[index] for index in plan.layers))
        kind = (*described, *held) if is_ours else stage
        if kind not in self._known:
            scale = torch.empty((), dtype=wide(plan.dtype), device=META)
            scales = dict.fromkeys(provider.loss_weights(), scale)
            batch = slice_batch(self._batch, provider.sequence_fields(), plan.state.cp)
            ending = partial(_as_its_own_frozen_model, provider) if provider.frozen_model() else None
            microbatch = Microbatch(batch, (0,), scales, ending=ending)
            self._known[kind] = trace_stage(stage, microbatch, plan.dtype, self._tracer)
        return self._known[kind]


def _as_its_own_frozen_model(provider: Any, hidden: Tensor, head: Any, microbatch: Microbatch) -> None:
    microbatch.frozen = Output(hidden.detach(), head)
    provider.loss(hidden, head, microbatch)


class ModelFlops(NamedTuple):
    by_piece: list[float]
    """For one sample, without recompute or padding."""
    warning: str | None


def model_flops(provider: Any, seq_length: int) -> ModelFlops:
    known = _FLOPS.setdefault(provider, {})
    if seq_length not in known:
        vocab_size, length = provider.vocab_size or 1, provider.max_positions or seq_length
        pieces = Pieces(provider.model_copy(update={"vocab_size": vocab_size, "max_positions": length}))
        try:
            costs = pieces.all(Setting(pads_vocabulary=False), pieces.example(seq_length))
            known[seq_length] = ModelFlops([cost.flops for cost in costs], pieces.warning())
        except UserError as error:  # A run can do without.
            nothing = [0.0] * (provider.num_layers + 2)
            known[seq_length] = ModelFlops(nothing, f"The model can't be traced. {error}")
    return known[seq_length]
