"""Turns a run's config into one that a laptop checks in seconds, and keeps a list of what that changed."""

import glob
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from megaloom.core.errors import UserError
from megaloom.data.config import NO_SOURCES, chat_key
from megaloom.data.corpus.mock import MOCK
from megaloom.data.corpus.writer import write_corpus
from megaloom.data.objectives import check_objective
from megaloom.models.auto.provider import TransformersProvider
from megaloom.models.provider import SOURCES
from megaloom.tools.verify.layouts import fewest_ranks, fit_layout
from megaloom.tools.verify.shrink import VOCABULARY, Changes, has_own_data, smaller_run
from megaloom.training import agreement
from megaloom.training.config.checks import check_run, with_model_sizes
from megaloom.training.config.schema import Config
from megaloom.training.criterion import check_criterion, criterion_of

STEPS = 3

_PLAIN_NUMBERS = {"precision": "fp64", "fp8_scaling": "tensor", "kernels": "torch", "compile": False}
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
    shrunk = smaller_run(config, parallel, ranks)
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
    if not has_own_data(config.model):
        check_objective(config.model.objective(), config.data)


def _has_window(config: Config) -> bool:
    length = config.data.seq_length
    return any((layer.attention.window or length) < length for layer in config.model.layer_configs)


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


def _why_not_own_data(config: Config, small: Config) -> str | None:
    paths = config.data.conversations or config.data.preferences or [*config.data.paths, *config.data.texts]
    if not paths:
        return None if has_own_data(config.model) else "data.paths is empty"
    if small.model.vocab_size != config.model.vocab_size:
        return "the vocabulary was shrunk"
    if has_own_data(config.model):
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
    vocabulary = max((model.vocab_size or VOCABULARY) - len(model.special_tokens()), 1)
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
