"""What a teacher or a reference adds to a rank's memory. It keeps no activations, so that is mostly its weights."""

import math
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from megaloom.core.rank_grid import Layout
from megaloom.core.sharding import is_declared, spec_of
from megaloom.models.building import build_stage, whole_model_plan
from megaloom.training.config.schema import Config
from megaloom.training.criterion import criterion_of
from megaloom.training.footprint.parameters import ByGroup, optimizer_shards
from megaloom.training.two_models.source import FrozenSource


class _Sizes(NamedTuple):
    """In elements."""

    layers: ByGroup
    ends: int
    count: int
    """Of layers."""
    hidden: int


_known = WeakIdKeyDictionary()


def frozen_elements(config: Config, layout: Layout) -> tuple[float, float]:
    """Of its weights on the fullest rank, and of what is gathered and passed on while it runs."""
    if (name := criterion_of(config).frozen_model()) is None:
        return 0, 0
    if name not in (known := _known.setdefault(config.model, {})):
        known[name] = _measure(config)
    sizes, parallel = known[name], config.parallel
    splits = ByGroup(layout.tp, parallel.ep * (parallel.expert_tp or layout.tp))
    layer = ByGroup(*(size // sizes.count // parts for size, parts in zip(sizes.layers, splits, strict=True)))
    layers, ends = math.ceil(sizes.count / layout.pp), sizes.ends / layout.tp
    streams = 3 * sizes.hidden * config.train.micro_batch * config.data.seq_length / layout.cp
    if parallel.data_parallel != "zero3" or parallel.keep_gathered:
        return layers * sum(layer) + ends, streams
    shards = optimizer_shards(parallel, layout)
    return layers * layer.shared_by(shards) + ends / shards.dense, streams + ends + 2 * sum(layer)


def _measure(config: Config) -> _Sizes:
    source = FrozenSource.of(config)
    assert source is not None
    provider = source.config.model
    if source.is_base:
        return _Sizes(ByGroup(0, 0), 0, 1, provider.hidden_size)
    model = build_stage(provider, whole_model_plan(provider, torch.device("cpu"), torch.float32))
    in_layers = {parameter for unit in model.units() for parameter in unit.parameters()}
    experts = sum(each.numel() for each in in_layers if is_declared(each) and spec_of(each).of_experts)
    layers, everything = (sum(each.numel() for each in some) for some in (in_layers, model.parameters()))
    return _Sizes(
        ByGroup(layers - experts, experts), everything - layers, provider.num_layers, provider.hidden_size
    )
