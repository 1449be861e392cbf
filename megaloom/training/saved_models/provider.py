"""The provider that a saved model's fields describe."""

from collections.abc import Mapping
from typing import Any

from megaloom.core.errors import UserError
from megaloom.data.text_encoding import printable
from megaloom.models.families.registry import NAMED, provider_name
from megaloom.models.provider import SOURCES, ModelProvider
from megaloom.training.config import config_file


def saved_provider(
    name: str, saved_as: str, fields: Mapping[str, Any], kind: type[ModelProvider]
) -> ModelProvider:
    if kind in NAMED.values() and provider_name(kind) != saved_as:
        raise UserError(
            f"The provider {provider_name(kind)} contradicts {name}, whose weights are for {printable(saved_as)}. "
            "Name that provider."
        )
    if kind in NAMED.values() and (unknown := [key for key in fields if key not in kind.model_fields]):
        raise UserError(
            f"{name} sets model.{printable(unknown[0])}, which this release lacks. Upgrade megaloom."
        )
    kept = kind.model_fields.keys() - kind.training_fields - set(SOURCES)
    return config_file.validate(kind, {key: value for key, value in fields.items() if key in kept}, "model")
