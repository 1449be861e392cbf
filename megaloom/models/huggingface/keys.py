"""Rows of a family's config table.

`read` takes a row's keys out of what is unread of config.json, and gives the provider's fields for them.
`write` gives the keys for a provider.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from megaloom.core.errors import UserError, either
from megaloom.models.architecture import Architecture

PLAIN_ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "relu": "relu",
    "relu2": "squared_relu",
    "silu": "silu",
    "swish": "silu",
}
FULL, SLIDING = "full_attention", "sliding_attention"
_MOST_LAYERS = 10_000


def unsupported(key: str, value: object, way_out: str = "") -> UserError:
    return UserError(f"megaloom does not implement {key}={json.dumps(value)}. {way_out}".rstrip())


@dataclass(frozen=True)
class Key:
    """A key of config.json that is one of the provider's fields."""

    theirs: str
    ours: str
    default: Any = None
    """What transformers assumes when the key is absent. None leaves the field to be derived."""
    values: Mapping[str, str] | None = field(default=None, kw_only=True)
    """Their words for ours. Of several that mean the same, the first is written."""

    def read(self, unread: dict[str, Any]) -> dict[str, Any]:
        value = unread.pop(self.theirs, None)
        value = self.default if value is None else value
        if value is None or self.ours in Architecture.training_fields:
            return {}
        if self.values is None:
            return {self.ours: value}
        if not isinstance(value, str) or value not in self.values:
            raise unsupported(self.theirs, value, f"For this family it has {either(self.values)}.")
        return {self.ours: self.values[value]}

    def write(self, model: Architecture) -> dict[str, Any]:
        value = getattr(model, self.ours)
        if self.values is not None:
            # With no word for it, the default is written, and reading that back shows the difference.
            value = next((theirs for theirs, ours in self.values.items() if ours == value), self.default)
        return {self.theirs: value}


@dataclass(frozen=True)
class BalanceKey(Key):
    """transformers' load-balancing auxiliary loss counts each choice of expert in full, so it is `top_k` times ours."""

    theirs: str = "router_aux_loss_coef"
    ours: str = "balance_loss_weight"

    def write(self, model: Architecture) -> dict[str, Any]:
        return {self.theirs: model.balance_loss_weight / model.top_k}


@dataclass(frozen=True)
class Keys:
    """A row for keys that don't map one to one, as its two functions."""

    read: Callable[[dict[str, Any]], dict[str, Any]]
    write: Callable[[Any], dict[str, Any]]


def nullable(theirs: str, ours: str, default: Any) -> Keys:
    """For a key whose null turns something off, where a missing one means `default`."""
    return Keys(
        lambda unread: {ours: unread.pop(theirs, default)}, lambda model: {theirs: getattr(model, ours)}
    )


def whole_number(unread: Mapping[str, Any], key: str, default: int, least: int = 0) -> int:
    """For a row that computes with a key. It stays unread."""
    value = default if unread.get(key) is None else unread[key]
    if type(value) is not int or value < least:
        raise UserError(f"{key}={json.dumps(value)} must be a whole number, and at least {least}.")
    return value


def layers_of(unread: Mapping[str, Any], default: int) -> range:
    """For a row that comes before that of `num_hidden_layers`."""
    if (count := whole_number(unread, "num_hidden_layers", default, 1)) > _MOST_LAYERS:
        raise unsupported("num_hidden_layers", count, f"The limit is {_MOST_LAYERS:,}.")
    return range(count)


def read_full_layers(
    unread: dict[str, Any], layers: range, other: str, is_full: Callable[[int], bool]
) -> list[int]:
    """Those that `layer_types` calls full_attention, where the rest are `other`. Without it, `is_full` decides."""
    if (kinds := unread.pop("layer_types", None)) is None:
        return list(filter(is_full, layers))
    if (
        not isinstance(kinds, list)
        or len(kinds) != len(layers)
        or any(kind not in (FULL, other) for kind in kinds)
    ):
        raise unsupported(
            "layer_types", kinds, f"It needs {FULL} or {other} for each of {len(layers)} layers."
        )
    return [layer for layer in layers if kinds[layer] == FULL]


def write_layer_types(model: Architecture, other: str) -> dict[str, Any]:
    return {
        "layer_types": [FULL if model.attends_fully(layer) else other for layer in range(model.num_layers)]
    }
