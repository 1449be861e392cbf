"""Layers that mix tokens through a state of fixed size, in attention's place: Gated DeltaNet and Mamba-2.

Both project, convolve, run a recurrence and gate its output. Under context parallelism a rank does the middle two for
whole sequences and a share of the heads.
"""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megaloom.core.kernels import recurrence, recurrence_libraries
from megaloom.core.kernels.numerics import wide
from megaloom.core.kernels.recurrence import Sequences
from megaloom.core.tensor_parallel import ColumnParallelLinear, Part, RowParallelLinear
from megaloom.models.layers.norm import Norm
from megaloom.models.stage_plan import Layer
from megaloom.models.token_batch import TokenBatch

_L2_EPS = 1e-6


def _initial_log_rate(values: Tensor) -> None:
    values.uniform_(1, 16).log_()


def _initial_step_bias(values: Tensor) -> None:
    """So that its softplus lies between 0.001 and 0.1, evenly on a log scale."""
    values.uniform_(math.log(0.001), math.log(0.1)).exp_().expm1_().log_()


class _Recurrent(nn.Module):
    """`projected` names the parts of the input projection, in the order of its rows."""

    def __init__(self, layer: Layer, projected: tuple[str, ...]) -> None:
        super().__init__()
        config, mixer, tp = layer.description, layer.description.recurrence, layer.tp
        assert mixer is not None
        keys, values = (mixer.num_key_heads, mixer.key_size), (mixer.num_heads, mixer.value_size)
        whole = {"query": keys, "key": keys, "value": values, "gate": values}
        whole |= dict.fromkeys(("beta", "step"), (mixer.num_heads, 1))
        parts = {name: Part(math.prod(whole[name])) for name in projected}
        self._shapes = {name: (whole[name][0] // tp.size, whole[name][1]) for name in projected}
        self._convolved = [name for name in projected if name in ("query", "key", "value")]

        self.input = ColumnParallelLinear(
            tp, config.hidden_size, list(parts.values()), init=config.init, bias=mixer.bias
        )
        mixed, bound = [parts[name] for name in self._convolved], mixer.conv_size**-0.5
        features, uniform = sum(part.size for part in mixed), partial(nn.init.uniform_, a=-bound, b=bound)
        self.taps = tp.parameter((features, 1, mixer.conv_size), init=uniform, split=0, parts=mixed)
        self.conv_bias = (
            tp.parameter((features,), init=0.0, split=0, parts=mixed) if mixer.conv_bias else None
        )
        self.log_rate = tp.parameter((mixer.num_heads,), init=_initial_log_rate, split=0)
        self.step_bias = tp.parameter((mixer.num_heads,), init=_initial_step_bias, split=0)
        self.output = RowParallelLinear(
            tp, math.prod(values), config.hidden_size, init=config.output_init, bias=mixer.bias
        )

    def forward(self, hidden: Tensor, microbatch: TokenBatch) -> Tensor:
        parts = self._split(self.input(hidden).view(*microbatch.shape, -1), list(self._shapes))
        gate = parts.pop("gate")
        parts = {name: microbatch.cp.to_heads(part) for name, part in parts.items()}
        if microbatch.recomputes_attention and torch.is_grad_enabled():
            mixed = checkpoint(self._mix, parts, microbatch, use_reentrant=False)
        else:
            mixed = self._mix(parts, microbatch)
        gated = self._gated(microbatch.cp.to_tokens(mixed), F.silu(gate.to(wide(gate.dtype))))
        return self.output(gated.to(hidden.dtype).flatten(2).flatten(0, 1))

    def _mix(self, parts: dict[str, Tensor], microbatch: TokenBatch) -> Tensor:
        raise NotImplementedError

    def _gated(self, mixed: Tensor, gate: Tensor) -> Tensor:
        raise NotImplementedError

    def _split(self, fused: Tensor, names: list[str]) -> dict[str, Tensor]:
        """The last dimension becomes each part's heads and their features."""
        parts = fused.split([math.prod(self._shapes[name]) for name in names], -1)
        return {name: part.unflatten(-1, self._shapes[name]) for name, part in zip(names, parts, strict=True)}

    def _convolve(self, name: str, parts: dict[str, Tensor], microbatch: TokenBatch) -> Tensor:
        inputs, starts, cache, earlier = parts[name], microbatch.document_starts, microbatch.cache, None
        taps = microbatch.cp.own_heads(self._split(self.taps[:, 0].T, self._convolved)[name].permute(1, 2, 0))
        if cache is not None:
            [earlier] = cache.recall() or [
                inputs.new_zeros(len(inputs), taps.shape[-1] - 1, *inputs.shape[2:])
            ]
            cache.keep(torch.cat([earlier, inputs], 1)[:, inputs.shape[1] :])
        documents = None if starts is None else recurrence.documents_of(inputs, starts)
        total = recurrence.convolve(inputs, taps, documents, earlier)
        if self.conv_bias is not None:
            total = total + microbatch.cp.own_heads(self._split(self.conv_bias, self._convolved)[name])
        return F.silu(total)

    def _step_and_rate(self, parts: dict[str, Tensor], microbatch: TokenBatch) -> tuple[Tensor, Tensor]:
        dtype, own = wide(self.log_rate.dtype), microbatch.cp.own_heads
        step = F.softplus(parts["step"][..., 0].to(dtype) + own(self.step_bias))
        return step, -own(self.log_rate).to(dtype).exp()

    def _scan(self, given: Sequences, microbatch: TokenBatch) -> Tensor:
        starts, cache = microbatch.document_starts, microbatch.cache
        if cache is not None:
            output, state = recurrence.scan(given, None, *cache.recall())
            cache.keep(state)
            return output
        if recurrence_libraries.takes(given):
            return recurrence_libraries.scan(given, starts)
        documents = None if starts is None else recurrence.documents_of(given.value, starts)
        return recurrence.scan(given, documents)[0]


class GatedDeltaNet(_Recurrent):
    def __init__(self, layer: Layer) -> None:
        super().__init__(layer, ("query", "key", "value", "gate", "beta", "step"))
        plain = layer.description.updated(norm={"kind": "rmsnorm", "zero_centered": False})
        self.norm = Norm(plain, layer.tp, per_head=True, size=self._shapes["value"][1])

    def _mix(self, parts: dict[str, Tensor], microbatch: TokenBatch) -> Tensor:
        query, key, value = (self._convolve(name, parts, microbatch) for name in self._convolved)
        query, key = (each * (each.square().sum(-1, keepdim=True) + _L2_EPS).rsqrt() for each in (query, key))
        heads = (each.to(parts["value"].dtype) for each in (query * query.shape[-1] ** -0.5, key, value))
        step, rate = self._step_and_rate(parts, microbatch)
        beta = parts["beta"][..., 0].to(step.dtype).sigmoid()
        return self._scan(Sequences(*heads, step, rate, beta), microbatch)  # type: ignore[call-arg]

    def _gated(self, mixed: Tensor, gate: Tensor) -> Tensor:
        return self.norm(mixed) * gate


class Mamba2(_Recurrent):
    """In the paper's letters, the gate is z, the value x, the key B, the query C, the step Δ and `skip` D."""

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer, ("gate", "value", "key", "query", "step"))
        mixer, tp = layer.description.recurrence, layer.tp
        assert mixer is not None
        self._eps, self._step_limits = layer.description.norm.eps, (mixer.min_step, mixer.max_step)
        self.skip = tp.parameter((mixer.num_heads,), init=1.0, split=0)
        self.gain = tp.parameter((mixer.num_heads * mixer.value_size,), init=1.0, split=0)

    def _mix(self, parts: dict[str, Tensor], microbatch: TokenBatch) -> Tensor:
        dtype = parts["value"].dtype
        value, key, query = (self._convolve(name, parts, microbatch).to(dtype) for name in self._convolved)
        step, rate = self._step_and_rate(parts, microbatch)
        if self._step_limits != (None, None):
            step = step.clamp(*self._step_limits)
        output = self._scan(Sequences(query, key, value, step, rate), microbatch)
        return output + value * microbatch.cp.own_heads(self.skip)[:, None]

    def _gated(self, mixed: Tensor, gate: Tensor) -> Tensor:
        """The heads that share a key are normalised together."""
        groups = (mixed * gate).reshape(*gate.shape[:2], self._shapes["key"][0], -1)
        return F.rms_norm(groups, groups.shape[-1:], eps=self._eps).flatten(2) * self.gain


RECURRENT = {"gated_delta_net": GatedDeltaNet, "mamba2": Mamba2}
