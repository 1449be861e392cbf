"""From the `model` section of a config to a provider."""

import os
from typing import Any

from megaloom.core.errors import UserError
from megaloom.core.urls import refuse_secrets
from megaloom.models.auto.provider import TransformersProvider
from megaloom.models.auto.stated_keys import check_keys
from megaloom.models.families.gpt import GPTProvider
from megaloom.models.families.registry import find_provider
from megaloom.models.provider import SOURCES, ModelProvider
from megaloom.training.config import config_file
from megaloom.training.saved_models import open_saved_model

# Only a section that a run wrote out has all of these, whichever release wrote it.
_RESOLVED = {"vocab_size", "head_size", "ffn_size", "norm_placement", "zero_centered_gain", "mtp_shared"}


def read_model_section(section: dict[str, Any], provider: ModelProvider | None = None) -> ModelProvider:
    """A `provider` gives the class, and the fields that were set on it unless the section has them too."""
    fields = dict(section)
    name = fields.pop("provider", None)
    kind: type[ModelProvider] | None
    if provider is None:
        kind = None if name is None else find_provider(str(name))
    else:
        kind, fields = type(provider), provider.model_dump(exclude_unset=True) | fields

    sources = [key for key in SOURCES if isinstance(fields.get(key), str | os.PathLike)]
    for key in sources:
        refuse_secrets(os.fspath(fields[key]), f"model.{key}")
    # A resolved section needs nothing from its source, so a run's config loads even once that is gone.
    is_resolved = kind is not None and fields.keys() >= _RESOLVED and fields["vocab_size"] is not None
    own_keys: dict[str, Any] = fields["config"] if isinstance(fields.get("config"), dict) else {}
    is_resolved |= kind is not None and "files_from" in fields and "model_type" in own_keys
    if len(sources) > 1 and not is_resolved:
        raise UserError(
            "model.init_from brings its own shape, so model.config_from has no effect. Remove one."
        )
    before: dict[str, Any] = {}
    if sources and not is_resolved:
        shape_only = sources == ["config_from"]
        trusts_code = str(fields.get("trust_remote_code")).lower() in ("true", "yes", "on", "1")
        saved = open_saved_model(os.fspath(fields[sources[0]]), kind, shape_only, trusts_code)
        if not shape_only:
            saved.check_fields(fields)
        stated, before = saved.stated(fields), getattr(saved.provider, "config", {})
        kind, fields = type(saved.provider), config_file.merge(_supplied(saved.provider, stated), stated)
    model = config_file.validate(kind or GPTProvider, fields, "model")
    if isinstance(model, TransformersProvider) and not is_resolved:
        check_keys(model.blueprint, before)
    return model


def _supplied(saved: ModelProvider, stated: dict[str, Any]) -> dict[str, Any]:
    """The saved model's fields, less what would clash with those that the user has changed."""
    if isinstance(saved, TransformersProvider):
        return saved.model_dump(exclude_unset=True)
    fields = saved.model_dump(include=saved.model_fields_set | set(saved.shape_fields()))
    count = int(text) if (text := str(stated.get("num_layers"))).isdecimal() else saved.num_layers
    if count < saved.num_layers:
        fields |= saved.first_layers(count)
    elif count > saved.num_layers:
        for name in sorted(_patterns(saved) - stated.keys()):
            raise UserError(
                f"model.num_layers={count} adds layers to {saved.num_layers} that are not all alike. "
                f"Give model.{name} for all {count}."
            )
    if not saved.num_experts and "ffn_size" in stated:
        del fields["expert_ffn_size"]
    scaling, old = stated.get("rope_scaling"), fields["rope_scaling"] or {}
    if isinstance(scaling, dict) and scaling.get("type") == "yarn" != old.get("type"):
        fields["rope_scaling"] = {"original_max_positions": saved.max_positions}
    elif isinstance(scaling, dict) and scaling.get("type", "yarn") != "yarn" == old.get("type"):
        fields["rope_scaling"] = None
    return fields


def _patterns(saved: ModelProvider) -> set[str]:
    """The lists of layers that don't tell what a further layer is. Dense layers at the start do."""
    is_mixed = {
        "full_attention_layers": bool(saved.full_attention_layers),
        "dense_layers": saved.dense_layers != list(range(len(saved.dense_layers))),
    }
    return {name for name, mixed in is_mixed.items() if mixed}
