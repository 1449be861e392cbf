"""Turns a run's config into one that a laptop checks in seconds, and keeps a list of what that changed."""

import glob
import itertools
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from megaloom.core.errors import UserError
from megaloom.core.rank_grid import Layout
from megaloom.data.config import NO_SOURCES, chat_key
from megaloom.data.corpus.mock import MOCK
from megaloom.data.corpus.writer import write_corpus
from megaloom.data.objectives import check_objective
from megaloom.models.auto.provider import TransformersProvider
from megaloom.models.provider import SOURCES, ModelProvider
from megaloom.tools.verify.layouts import fewest_ranks, fit_layout
from megaloom.training import agreement
from megaloom.training.config.checks import check_run, with_model_sizes
from megaloom.training.config.schema import Config
from megaloom.training.criterion import check_criterion, criterion_of

STEPS = 3

_MAX_PARAMETERS = 1_000_000
_MAX_LENGTH = 64
_PLAIN_NUMBERS = {"precision": "fp64", "fp8_scaling": "tensor", "kernels": "torch", "compile": False}
_VOCABULARY = 251  # A prime, so that every tensor-parallel size has to pad it.

Changes = dict[str, dict[str, Any]]

_NO_DROPOUT = dict.fromkeys(("dropout", "attention_dropout", "hidden_dropout"), 0.0)
_LAYOUT_DEPENDENT: Changes = {
    "model": {**_NO_DROPOUT, "capacity_factor": None, "drop_policy": "sequence", "sinkhorn": False}
    | {"balance_loss_scope": "sequence"},
    "parallel": {"reduce_in_bf16": False},
}


@dataclass(frozen=True)
class Trial:
    config: Config
    ranks: int
    changes: tuple[str, ...]
    tolerance: float = 1e-10


def make_trial(config: Config, ranks: int | None, scratch: Path, on_cpu: bool) -> Trial:
    """`ranks` defaults to the fewest that keep each kind of parallelism. Made-up data is written to `scratch`."""
    if config.model.vocab_size is None or config.model.init_from is not None:
        config = with_model_sizes(config)
    _check_as_given(config)
    if (frozen := criterion_of(config).frozen_model()) not in (None, MOCK):
        trial = make_trial(_with_mock_frozen(config, str(frozen)), ranks, scratch, on_cpu)
        note = f"A copy of the trained model with other weights stands in for {frozen}."
        return replace(trial, changes=(*trial.changes, note))
    parallel, ranks = fit_layout(config.parallel, ranks)
    shrunk = _smaller_run(config, parallel, ranks)
    if isinstance(config.model, TransformersProvider):
        return _trial_of_transformers(config, shrunk, ranks, scratch, on_cpu)
    turned_off = dict(_LAYOUT_DEPENDENT)

    proposal = shrunk["model"] | turned_off["model"]
    chosen = config.model.shrink(proposal)
    if not isinstance(chosen, dict):
        raise UserError(
            f"shrink() returned a {type(chosen).__name__}. Return a dict of the fields to change."
        )
    turned_off["model"] = {key: chosen[key] for key in turned_off["model"] if key in chosen}
    shrunk["model"] = {key: value for key, value in chosen.items() if key not in turned_off["model"]}
    notes = [
        _listed("Shrunk", config, shrunk),
        _listed("Turned off, since their results depend on the layout", config, turned_off),
    ]
    if config.model.init_from is not None:
        notes.append(f"The weights are random, not those of {config.model.init_from}.")

    try:
        small = config.updated(
            model=chosen | dict.fromkeys(SOURCES),
            parallel=shrunk["parallel"] | turned_off["parallel"],
            data=shrunk["data"],
            train=shrunk["train"],
        )
    except UserError as error:
        raise UserError(
            f"The shrunk model is not valid: {error} Override shrink() in the provider."
        ) from None
    if _has_window(config) and not _has_window(small):
        notes.append("No sequence outgrows a sliding window, so that is not checked. Shrink it in shrink().")
    if reason := _why_not_own_data(config, small):
        notes.append(f"The tokens are made up, since {reason}.")
        small = small.updated(data=_made_up_data(small, scratch))
    small = with_model_sizes(_for_comparing(small, scratch, on_cpu))
    check_run(small, ranks)
    return Trial(small, ranks, tuple(note for note in notes if note))


def _with_mock_frozen(config: Config, name: str) -> Config:
    if config.train.distill is not None:
        return config.updated(train={"distill": {"teacher": MOCK}})
    if config.train.preference is not None:
        return config.updated(train={"preference": {"reference": MOCK}})
    own = (field for field, value in config.model if field not in SOURCES and str(value) == name)
    if (mocked := config.updated(model=dict.fromkeys(own, MOCK))).model.frozen_model() != MOCK:
        raise UserError(
            f"verify can't put a small model in the place of {name}. Have frozen_model() return a field of the "
            "provider's own, and set that."
        )
    return mocked


def _trial_of_transformers(config: Config, shrunk: Changes, ranks: int, scratch: Path, on_cpu: bool) -> Trial:
    """Its models compute parts in fp32 whatever their dtype, so fp64 would show no more."""
    assert isinstance(config.model, TransformersProvider)
    changes = {name: shrunk[name] for name in ("parallel", "data", "train")}
    changes["parallel"] |= _LAYOUT_DEPENDENT["parallel"]
    small = config.updated(**changes)
    small = small.updated(model=config.model.shrunken(small.parallel, config.data.seq_length))
    small = _for_comparing(small.updated(data=_made_up_data(small, scratch)), scratch, on_cpu)
    small = with_model_sizes(small.updated(train={"precision": "fp32"}))
    check_run(small, ranks)
    notes = (
        _listed("Shrunk", config, changes),
        "The model is narrow and has no dropout, and the tokens are made up.",
    )
    return Trial(small, ranks, tuple(filter(None, notes)), agreement.TOLERANCE)


def _check_as_given(config: Config) -> None:
    """What training would refuse on any cluster must not pass just because it was shrunk away."""
    check_criterion(config)
    ranks = fewest_ranks(config.parallel) * (config.parallel.shard_size or 1)
    train = {"global_batch_size": config.train.micro_batch * ranks, "device": "cpu"}
    check_run(config.updated(train=train | _PLAIN_NUMBERS), ranks)
    if not _has_own_data(config.model):
        check_objective(config.model.objective(), config.data)


def _smaller_run(config: Config, parallel: dict[str, Any], ranks: int) -> Changes:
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


def _has_window(config: Config) -> bool:
    length = config.data.seq_length
    return any((layer.attention.window or length) < length for layer in config.model.layer_configs)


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
    if not _has_own_data(model):
        sizes["vocab_size"] = min(model.vocab_size or _VOCABULARY, _VOCABULARY)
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


def with_layout_dependent(small: Config, config: Config) -> Config:
    """Turns back on what a comparison with one process can't have."""
    own = {
        section: {key: getattr(getattr(config, section), key) for key in keys}
        for section, keys in _LAYOUT_DEPENDENT.items()
    }
    return small.updated(**own)


def _for_comparing(config: Config, scratch: Path, on_cpu: bool) -> Config:
    """Steps that are large enough to see, and in which rounding stays small."""
    optimizer = {"lr": 0.01, "min_lr": 0.0, "warmup_steps": 0, "warmup_from_zero": False}
    if config.optimizer.name in ("adamw", "muon"):
        optimizer["eps"] = 1e-3  # The usual 1e-8 magnifies the rounding in a small gradient.
    train = {"steps": STEPS, "batch_ramp": [], "eval_interval": None, **_PLAIN_NUMBERS}
    return config.updated(
        run_dir=scratch,
        checkpoint={"dir": None},
        optimizer=optimizer,
        train=train | ({"device": "cpu"} if on_cpu else {}),
        parallel={"timeout_minutes": min(config.parallel.timeout_minutes, 3)},
    )


def _has_own_data(model: ModelProvider) -> bool:
    return type(model).build_datasets is not ModelProvider.build_datasets


def _why_not_own_data(config: Config, small: Config) -> str | None:
    paths = config.data.conversations or config.data.preferences or [*config.data.paths, *config.data.texts]
    if not paths:
        return None if _has_own_data(config.model) else "data.paths is empty"
    if small.model.vocab_size != config.model.vocab_size:
        return "the vocabulary was shrunk"
    if _has_own_data(config.model):
        return None  # Only the provider knows what its paths mean.
    if (key := chat_key(config.data)) and small.data.seq_length < config.data.seq_length:
        return f"the {key} may not fit the shorter samples"
    for path in paths:
        names = (path, glob.escape(path), glob.escape(path) + ".idx")
        if path != MOCK and not any(glob.glob(os.path.expanduser(name), recursive=True) for name in names):
            return f"{path} is not on this machine"
    return None


def _made_up_data(config: Config, scratch: Path) -> dict[str, Any]:
    """Writes a corpus of short documents, so that samples hold several. Returns the `data` keys that name it."""
    if config.data.preferences:
        return NO_SOURCES | {"preferences": [MOCK], "tokenizer": None, "eod_token": 0, "split": "100,0,0"}
    random, prefix = np.random.default_rng(0), scratch / "corpus"
    length, model = config.data.seq_length, config.model
    # With no tokenizer, the special tokens take the last ids.
    vocabulary = max((model.vocab_size or _VOCABULARY) - len(model.special_tokens()), 1)
    with write_corpus(prefix, np.dtype(np.int32)) as writer:
        for _ in range(4 * STEPS * config.train.global_batch_size):
            tokens = random.integers(min(1, vocabulary - 1), vocabulary, random.integers(1, length + 1))
            writer.add_document(np.append(tokens, 0))
    data = NO_SOURCES | {"paths": [str(prefix)], "tokenizer": None, "eod_token": 0, "split": "100,0,0"}
    if config.data.conversations:  # Packed, kept apart, and with gaps in the loss.
        data |= dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), True)
    return data


def _listed(title: str, config: Config, changes: Changes) -> str:
    items = [
        f"{section}.{key}={_word(old)}→{_word(new)}"
        for section, values in changes.items()
        for key, new in values.items()
        if (old := getattr(getattr(config, section), key, None)) != new
    ]
    return f"{title}: {', '.join(items)}." if items else ""


def _word(value: object) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _multiple(at_least: int, unit: int) -> int:
    return math.ceil(at_least / unit) * unit
