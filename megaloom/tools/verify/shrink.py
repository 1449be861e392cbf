"""Smaller sizes for a run, which keep each kind of layer and of parallelism that it has."""

import itertools
import math
from typing import Any

from megaloom.core.rank_grid import Layout
from megaloom.models.auto.provider import TransformersProvider
from megaloom.models.provider import ModelProvider
from megaloom.training.config.schema import Config

_MAX_PARAMETERS = 1_000_000
_MAX_LENGTH = 64
VOCABULARY = 251  # A prime, so that every tensor-parallel size has to pad it.

Changes = dict[str, dict[str, Any]]


def smaller_run(config: Config, parallel: dict[str, Any], ranks: int) -> Changes:
    """`parallel` has the changes that make the layout fit `ranks`."""
    model, train, data = config.model, config.train, config.data
    layout = config.parallel.model_copy(update=parallel).layout(ranks)
    changes: Changes = {"parallel": dict(parallel), "model": {}, "data": {}, "train": {}}

    length, unit = data.seq_length, 2 * layout.cp * layout.tp
    if length > _MAX_LENGTH or (length % unit and parallel.keys() & {"tp", "cp"}):
        length = changes["data"]["seq_length"] = _multiple(_MAX_LENGTH // 2, unit)

    micro = 2 if train.micro_batch_size == "auto" else min(train.micro_batch, 2)
    # Enough gradient accumulation to reach a pipeline's steady state.
    rounds = min(max(train.global_batch_size // (micro * layout.dp), 1), 2 * layout.pp)
    changes["train"] = {"micro_batch_size": micro, "global_batch_size": micro * layout.dp * rounds}

    # A size that became 2 may not divide what the old size did.
    axes = parallel.keys() - {"shard_size"}
    misfits = any(getattr(config.parallel, axis) % parallel[axis] for axis in axes)
    if not isinstance(model, TransformersProvider) and (_rough_size(model) > _MAX_PARAMETERS or misfits):
        vpp = changes["parallel"]["vpp"] = min(layout.vpp, 2)
        small = changes["model"] = _smaller_model(config, layout.tp, layout.cp, layout.pp * vpp)
        if model.num_experts:
            small |= _fewer_experts(model, small["num_layers"], layout)
        changes["parallel"]["bucket_size"] = 4 * small["hidden_size"] ** 2  # So that there still are several.
    if changes["model"] or "pp" in parallel:
        changes["parallel"]["layers_per_stage"] = None
    if changes["model"] or changes["data"]:
        changes["model"]["max_positions"] = length  # A provider scales its own lengths by this.
    # A sliding window that no sequence outgrew would no longer be tested.
    if changes["data"] and model.sliding_window is not None and model.sliding_window < data.seq_length:
        changes["model"]["sliding_window"] = min(model.sliding_window, length // 4)
    return changes


def _rough_size(model: ModelProvider) -> int:
    """Parameters, without calling the provider's builders, whose own sizes may not fit."""
    heads = 2 * (model.num_heads + model.num_kv_heads) * model.head_size
    mlp = 3 * max(model.ffn_size, model.num_experts * model.expert_ffn_size + model.shared_ffn_size)
    return model.hidden_size * (len(model.layer_configs) * (heads + mlp) + (model.vocab_size or 0))


def _smaller_model(config: Config, tp: int, cp: int, stages: int) -> dict[str, Any]:
    model, heads = config.model, 2 * tp * cp
    if model.num_heads < heads and model.num_heads % (tp * cp) == 0:
        heads = model.num_heads
    # Keep the kind of attention: a KV head for each head (MHA), for each group (GQA), or just one (MQA).
    kv_heads = heads if model.num_kv_heads == model.num_heads else tp * cp
    if model.num_kv_heads < max(config.parallel.tp, 2):
        kv_heads = 1
    rotates_pairs = (n for n in itertools.count(8, 2) if (m := int(n * model.rotary_fraction)) and m % 2 == 0)
    head_size = min(next(rotates_pairs), model.head_size)
    # Every kind of layer must stay. Dense ones in a sparse model are placed anew.
    layers = model.layer_configs[: model.num_layers]
    kinds = [layer.updated(experts=None) if model.dense_layers else layer for layer in layers]
    sizes = {
        "num_layers": min(model.num_layers, max(stages + 1, 4, *(kinds.index(kind) + 1 for kind in kinds))),
        "hidden_size": heads * head_size,
        "num_heads": heads,
        "num_kv_heads": kv_heads,
        "head_size": head_size,
        "ffn_size": _multiple(44, 4 * tp),
    }
    if sizes["num_layers"] < model.num_layers:
        kept = model.first_layers(sizes["num_layers"])
        sizes |= {name: value for name, value in kept.items() if value != getattr(model, name)}
    if not model.num_experts and "expert_ffn_size" in model.model_fields_set:  # As in a run's own config.
        sizes["expert_ffn_size"] = sizes["ffn_size"]
    # A provider's own data sets may hold any token.
    if not has_own_data(model):
        sizes["vocab_size"] = min(model.vocab_size or VOCABULARY, VOCABULARY)
    return sizes


def _fewer_experts(model: ModelProvider, layers: int, layout: Layout) -> dict[str, Any]:
    dense = [layer for layer in model.dense_layers if layer < layers - 1] or [0]
    return {
        "num_experts": _multiple(min(model.num_experts, max(2 * layout.ep, 4)), layout.ep),
        "top_k": min(model.top_k, 2),
        "expert_ffn_size": _multiple(20, 4 * (layout.expert_tp or layout.tp)),
        "shared_ffn_size": _multiple(12, 4 * layout.tp) if model.shared_ffn_size else 0,
        "dense_layers": dense if model.dense_layers and layers < model.num_layers else model.dense_layers,
    }


def has_own_data(model: ModelProvider) -> bool:
    return type(model).build_datasets is not ModelProvider.build_datasets


def _multiple(at_least: int, unit: int) -> int:
    return math.ceil(at_least / unit) * unit
