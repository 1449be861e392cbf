"""What a run minimises: its provider's losses, or a built-in one in their place."""

import re
from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from megaloom.core.errors import UserError
from megaloom.models.auto.provider import TransformersProvider
from megaloom.models.provider import ModelProvider
from megaloom.models.token_batch import TokenBatch
from megaloom.training.config.schema import Config
from megaloom.training.console import warn
from megaloom.training.two_models.distillation import Distillation
from megaloom.training.two_models.preference import Preference

_NOISE = re.compile("dropout|pdrop|jitter")

Weights = Mapping[str, float | None]
"""Of the named losses. What has None is no loss but a metric, which is summed and counted like one."""


class Criterion(Protocol):
    """These methods of a provider."""

    def frozen_model(self) -> str | None: ...

    def loss_weights(self) -> Weights: ...

    def loss_counts(self, batch: Any) -> dict[str, Tensor | float]: ...

    def loss(self, hidden: Tensor, head: Any, microbatch: TokenBatch) -> None: ...


def criterion_of(config: Config) -> Criterion:
    if config.train.preference is not None:
        return Preference(config.model, config.train.preference)
    if config.train.distill is not None:
        return Distillation(config.model, config.train.distill)
    return config.model


def check_criterion(config: Config) -> None:
    """Refuse, before any rank starts, whatever a built-in loss would pass over."""
    model, preference, distill = config.model, config.train.preference, config.train.distill
    has_own_loss, name = type(model).loss is not ModelProvider.loss, type(model).__name__
    if config.data.preferences and preference is None and not has_own_loss:
        raise UserError(
            "data.preferences needs train.preference, or the run would learn the rejected answers too. Set "
            "train.preference.loss to dpo, ipo or simpo."
        )
    if preference is None and distill is None:
        return
    if preference is not None and distill is not None:
        raise UserError(
            "train.preference and train.distill are both set, and a run has one loss. Remove one."
        )
    key = "train.distill" if preference is None else "train.preference"
    if model.objective()["name"] != "next_token":
        raise UserError(f"{key} is for decoder-only models, and {name} is none.")
    if has_own_loss or model.frozen_model() is not None:
        raise UserError(
            f"{key} takes the place of the loss() and the frozen_model() that {name} has of its own. Remove the key, "
            "and compute that loss in the provider, as docs/providers.md shows."
        )
    if model.label_smoothing and (distill is None or distill.weight == 1):
        raise UserError(
            f"model.label_smoothing has no effect, since {key} leaves no cross-entropy. Remove it."
        )
    if preference is None:
        return
    if not config.data.preferences and type(model).build_datasets is ModelProvider.build_datasets:
        raise UserError("train.preference needs pairs of answers. Name their files in data.preferences.")
    if model.mtp_depth:
        raise UserError(
            "With train.preference, multi-token prediction would learn rejected answers. Set model.mtp_depth=0."
        )
    if preference.loss != "simpo" and criterion_of(config).frozen_model() is None:
        raise UserError(
            f"train.preference.loss={preference.loss} needs a reference model. Set model.init_from or "
            "train.preference.reference, or use simpo."
        )


def warn_of_noise(config: Config) -> None:
    """What acts only in training makes a model differ from its reference before it has learned anything."""
    model, preference = config.model, config.train.preference
    if preference is None or preference.loss == "simpo":
        return
    if isinstance(model, TransformersProvider):
        keys = model.skeleton.text_config.to_dict()
        noisy = [
            f"config.{key}"
            for key, value in keys.items()
            if _NOISE.search(key) and isinstance(value, float) and value
        ]
    else:
        noisy = [
            key
            for key in ("attention_dropout", "hidden_dropout", "capacity_factor", "sinkhorn")
            if getattr(model, key)
        ]
    if noisy:
        warn(
            f"The reference runs without model.{', model.'.join(noisy)}, so margins are noisy and don't start from 0. "
            "Turn that off for train.preference."
        )
