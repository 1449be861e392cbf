"""Megatron's parameters for one of our models: their names, their order, and how its ranks divide them."""

import itertools
import math
import re
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from megaloom.models.architecture import EMBEDDING, HEAD
from megaloom.models.building import parameter_shapes, router_biases
from megaloom.models.layer_config import GATED, AttentionConfig
from megaloom.models.provider import ModelProvider
from megaloom.training.megatron import views
from megaloom.training.megatron.views import Stored

_ROWS, _COLUMNS = 0, 1
_QKV, _FC1 = "self_attention.linear_qkv", "mlp.linear_fc1"
_LONGEST_LAYOUT = 10_000


class _Module(NamedTuple):
    ours: str
    theirs: str
    split: int | None = None
    """The dimension of the weight that tensor parallelism cuts."""
    host: str | None = None
    """For a norm: the linear layer that Transformer Engine fuses it into, whose name torch_dist may use anyway."""


# In the order of registration, which is that of the optimizer's nameless state.
_LAYER = (
    _Module("attention_norm", "input_layernorm", host=_QKV),
    _Module("attention.output", "self_attention.linear_proj", _COLUMNS),
    _Module("attention.qkv", _QKV, _ROWS),
    _Module("attention.query_down", "self_attention.linear_q_down_proj", _ROWS),
    _Module("attention.query", "self_attention.linear_q_up_proj", _ROWS),
    _Module("attention.kv_down", "self_attention.linear_kv_down_proj", _ROWS),
    _Module("attention.kv", "self_attention.linear_kv_up_proj", _ROWS),
    _Module("attention.query_norm", "self_attention.q_layernorm", host="self_attention.linear_q_up_proj"),
    _Module("attention.key_norm", "self_attention.k_layernorm"),
    _Module("attention.kv_norm", "self_attention.kv_layernorm", host="self_attention.linear_kv_up_proj"),
    _Module("mlp_norm", "pre_mlp_layernorm", host=_FC1),
    _Module("mlp.router", "mlp.router"),
    _Module("mlp.up", _FC1, _ROWS),
    _Module("mlp.down", "mlp.linear_fc2", _COLUMNS),
    _Module("mlp.shared_gate", "mlp.shared_experts.gate_weight"),
    _Module("mlp.shared.up", "mlp.shared_experts.linear_fc1", _ROWS),
    _Module("mlp.shared.down", "mlp.shared_experts.linear_fc2", _COLUMNS),
)
_INPUT = (
    _Module("embedding", "embedding.word_embeddings", _ROWS),
    _Module("positions", "embedding.position_embeddings"),
)
_BEFORE_MTP = (
    _Module("token_norm", "enorm"),
    _Module("hidden_norm", "hnorm"),
    _Module("mix", "eh_proj.weight", _ROWS),
)


@dataclass(frozen=True)
class Parameter:
    """One of Megatron's. Each expert has its own."""

    ours: str
    shape: tuple[int, ...]
    names: tuple[str, ...]
    """What it may be called within its layer."""
    split: int | None = None
    is_gated: bool = False
    """Whether each tensor-parallel rank has rows of both halves."""
    stack: str | None = None
    """`decoder` or `mtp`, for one in a layer."""
    layer: int = 0
    local_layer: int = 0
    expert: int | None = None
    is_buffer: bool = False
    is_copy: bool = False
    """For the embedding on a later stage."""

    def local_shape(self, ranks: int) -> tuple[int, ...]:
        return tuple(size // ranks if dim == self.split else size for dim, size in enumerate(self.shape))

    def from_slices(self, ranks: int, slice_of: Callable[[int], Stored]) -> Stored:
        """The whole, given what each tensor-parallel rank holds."""
        shape = self.local_shape(ranks)
        slices = [views.later(shape, cache(partial(slice_of, rank))) for rank in range(ranks)]
        whole = slices[0] if self.split is None else views.joined(slices, self.split)
        if not self.is_gated:
            return whole
        return views.reordered(
            whole, lambda: np.arange(self.shape[0]).reshape(ranks, 2, -1).swapaxes(0, 1).ravel()
        )


class Place(NamedTuple):
    stage: int
    chunk: int
    """Its virtual stage."""


class Parameters:
    """Those of the job that wrote a checkpoint, whose arguments are `args`."""

    def __init__(self, provider: ModelProvider, args: Namespace, release: int) -> None:
        self._provider, self._args = provider, args
        self.tp, self.pp = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
        self.vpp, self.ep = args.virtual_pipeline_model_parallel_size or 1, args.expert_model_parallel_size
        self.expert_tp = args.expert_tensor_parallel_size or self.tp
        self.shapes, self.buffer_shapes = parameter_shapes(provider), router_biases(provider)
        self._is_fused = args.transformer_impl != "local"
        self._splits_latents = not self._is_fused or release < 14

        counts = _layers_by_part(args, provider.num_layers, self.pp, self.vpp)
        spans = itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)]))
        self.by_place = {
            Place(part % self.pp, part // self.pp): list(self._part(span, part == 0, part == len(counts) - 1))
            for part, span in enumerate(spans)
        }
        self.by_name: dict[str, list[tuple[Place, Parameter]]] = {}
        for place, parameters in self.by_place.items():
            for parameter in (each for each in parameters if not each.is_copy):
                self.by_name.setdefault(parameter.ours, []).append((place, parameter))

    def ranks_of(self, parameter: Parameter) -> int:
        return self.tp if parameter.expert is None else self.expert_tp

    def expert_rank(self, parameter: Parameter) -> int:
        return (parameter.expert or 0) * self.ep // max(self._provider.num_experts, 1)

    def local_expert(self, parameter: Parameter) -> int:
        return (parameter.expert or 0) % max(self._provider.num_experts // self.ep, 1)

    def trained_at(self, place: Place, expert_rank: int) -> list[Parameter]:
        mine = (
            each
            for each in self.by_place[place]
            if each.expert is None or self.expert_rank(each) == expert_rank
        )
        return [each for each in mine if not each.is_buffer]

    def as_ours(self, name: str, find: Callable[[Place, Parameter], Stored]) -> Stored:
        """Our tensor of that name, given where Megatron's are."""
        found = self.by_name[name]
        parts = [views.later(each.shape, cache(partial(find, place, each))) for place, each in found]
        if (first := found[0][1]).expert is not None:
            return views.stacked(parts)
        attention = self._provider.layer_config(first.layer).attention
        pairs_neighbours = self._args.rotary_interleaved
        if ".qkv." in name:
            return views.reordered(parts[0], lambda: _qkv_rows(attention, pairs_neighbours))
        if pairs_neighbours and (".query_norm." in name or ".key_norm." in name):
            return views.reordered(parts[0], lambda: _features(attention, pairs_neighbours))
        if name.endswith(".mix"):  # The token's half comes first there.
            return views.reordered(
                parts[0], lambda: np.roll(np.arange(first.shape[1]), first.shape[0]), _COLUMNS
            )
        return parts[0]

    def _part(self, layers: range, is_first: bool, is_last: bool) -> Iterator[Parameter]:
        provider = self._provider
        has_mtp = is_last and provider.mtp_depth > 0
        for module in _INPUT if is_first or has_mtp else ():
            yield from (replace(each, is_copy=not is_first) for each in self._leaves("", module))
        for layer in layers:
            for each in self._layer(f"layers.{layer}.", layer):
                yield replace(each, stack="decoder", layer=layer, local_layer=layer - layers.start)
        if not is_last:
            return
        yield from self._leaves("", _Module("final_norm", "decoder.final_layernorm"))
        for depth in range(provider.mtp_depth):
            yield from (
                replace(each, stack="mtp", layer=depth, local_layer=depth) for each in self._mtp(depth)
            )
        if HEAD in self.shapes:
            yield from self._leaves("", _Module("head", "output_layer", _ROWS))
        elif not is_first:
            yield Parameter(EMBEDDING, self.shapes[EMBEDDING], ("output_layer.weight",), _ROWS, is_copy=True)

    def _mtp(self, depth: int) -> Iterator[Parameter]:
        prefix = f"mtp.depths.{depth}."
        for module in _BEFORE_MTP:
            yield from self._leaves(prefix, module)
        for each in self._layer(f"{prefix}block.", self._provider.num_layers + depth):
            blocks = ("transformer_layer", "mtp_model_layer")
            yield replace(each, names=tuple(f"{block}.{name}" for block in blocks for name in each.names))
        yield from self._leaves(prefix, _Module("output_norm", "final_layernorm"))

    def _layer(self, prefix: str, index: int) -> Iterator[Parameter]:
        layer = self._provider.layer_config(index)
        modules = [self._variant(module, layer.attention) for module in _LAYER]
        routed = {
            module.theirs: module
            for module in modules
            if layer.experts and module.ours in ("mlp.up", "mlp.down")
        }
        present = [
            each.theirs for each in modules if each.theirs not in routed and any(self._leaves(prefix, each))
        ]
        places = {module.theirs: place for place, module in enumerate(modules)}
        if self._is_fused:
            modules.sort(
                key=lambda each: places[each.host] - 0.5 if each.host in present else places[each.theirs]
            )
        for module in modules:
            if module.theirs not in routed:
                yield from self._leaves(prefix, module)
            elif module.theirs == _FC1:
                yield from self._experts(
                    [each for pair in routed.values() for each in self._leaves(prefix, pair)]
                )
        bias = f"{prefix}mlp.router.bias"
        if bias in self.buffer_shapes and self._args.moe_router_enable_expert_bias:
            yield Parameter(bias, self.buffer_shapes[bias], ("mlp.router.expert_bias",), is_buffer=True)

    def _variant(self, module: _Module, attention: AttentionConfig) -> _Module:
        if module.ours == "attention.query" and attention.latent and attention.latent.query_rank is None:
            return module._replace(theirs="self_attention.linear_q_proj")
        if module.ours.endswith("_down") and not self._splits_latents:
            return module._replace(split=None)
        return module

    def _experts(self, stacks: list[Parameter]) -> Iterator[Parameter]:
        experts = [
            replace(each, shape=each.shape[1:], expert=expert)
            for expert in range(self._provider.num_experts)
            for each in stacks
        ]
        # Grouped experts are two modules, and the others two for each expert.
        is_grouped = self._args.moe_grouped_gemm
        return iter(sorted(experts, key=lambda each: ".down." in each.ours) if is_grouped else experts)

    def _leaves(self, prefix: str, module: _Module) -> Iterator[Parameter]:
        is_gated = module.ours.endswith(".up") and self._provider.activation in GATED
        for leaf in ("", ".weight", ".bias"):
            if (ours := prefix + module.ours + leaf) in self.shapes:
                names = (module.theirs + leaf, *[f"{module.host}.layer_norm_{leaf[1:]}"] * bool(module.host))
                split = None if leaf == ".bias" and module.split == _COLUMNS else module.split
                yield Parameter(ours, self.shapes[ours], names, split, is_gated)


def first_of(names: list[str], among: Mapping[str, object]) -> str:
    if (found := next((name for name in names if name in among), None)) is None:
        raise LookupError(f"it lacks {names[0]}")
    return found


def _features(attention: AttentionConfig, pairs_neighbours: bool) -> np.ndarray:
    """Moving RoPE's pairs apart in queries and keys alike changes no score."""
    features = np.arange(attention.head_size)
    if pairs_neighbours and attention.rope is not None:
        features[: attention.rope.size] = np.arange(attention.rope.size).reshape(-1, 2).T.ravel()
    return features


def _qkv_rows(attention: AttentionConfig, pairs_neighbours: bool) -> np.ndarray:
    """Megatron's go by group: its queries, their gates, its key and its value."""
    groups, size = attention.num_kv_heads, attention.head_size
    features = _features(attention, pairs_neighbours)
    heads, kinds = attention.num_heads // groups, 1 + attention.output_gate
    rows = np.arange(math.prod(shape := (groups, kinds * heads + 2, size))).reshape(shape)
    queries = np.concatenate(
        [rows[:, :heads, features], *[rows[:, heads:-2]] * attention.output_gate], axis=2
    )
    return np.concatenate([queries.ravel(), rows[:, -2, features].ravel(), rows[:, -1].ravel()])


def _layers_by_part(args: Namespace, layers: int, pp: int, vpp: int) -> list[int]:
    """Chunk v of stage p is part v × pp + p."""
    if isinstance(layout := args.pipeline_model_parallel_layout, str):
        for repeated in (r"\(([^)]+)\)\*(\d+)", r"(.)\*(\d+)"):
            layout = re.sub(repeated, lambda found: found[1] * min(int(found[2]), _LONGEST_LAYOUT), layout)
        counts = [part.count("t") for part in layout.split("|")]
    else:
        ends = {0: args.decoder_first_pipeline_num_layers, pp - 1: args.decoder_last_pipeline_num_layers}
        ends = {stage: count for stage, count in ends.items() if count is not None}
        first, last = args.account_for_embedding_in_pipeline_split, args.account_for_loss_in_pipeline_split
        even = (layers + bool(first) + bool(last) - sum(ends.values())) // max(pp - len(ends), 1)
        counts = [ends.get(stage, even) // vpp for stage in range(pp)] * vpp
        counts[0] -= bool(first)
        counts[-1] -= bool(last)
    if sum(counts) != layers or len(counts) != pp * vpp:
        raise ValueError(f"its arguments don't divide {layers} layers among {pp * vpp} stages")
    return counts
