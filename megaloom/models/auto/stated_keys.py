"""Refuses a key of `model.config` that would do nothing. transformers itself takes any key."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any
from unittest import mock

import torch

from megaloom.core.errors import UserError
from megaloom.models.auto import examples
from megaloom.models.auto.attention import Pattern
from megaloom.models.auto.blueprint import Blueprint, Failure, library
from megaloom.models.auto.calls import Reading, logits_of
from megaloom.models.auto.shrinking import shrunk
from megaloom.models.auto.survey import apart_from_the_run
from megaloom.models.huggingface import idle_keys
from megaloom.models.huggingface.names import matches

_ONLY_STORED = (
    *idle_keys.BOOKKEEPING,
    *idle_keys.GENERATION,
    "*_token_id",
    "model_type",
    "architectures",
    "auto_map",
)
_OF_THEIR_LOSS = ("router_aux_loss_coef", "output_router_logits", "router_z_loss_coef", "z_loss_coefficient")
_OLD_ROTARY = ("rope_scaling", "rope_theta")

Path = tuple[str, ...]


def check_keys(blueprint: Blueprint, before: Mapping[str, Any]) -> None:
    """`before` is the config of the source, or empty."""
    keys = json.loads(blueprint.text)
    for path in _changed(keys, before):
        *section, name = path
        own, setting = _at(keys, section), f"model.config.{'.'.join(path)}"
        if matches(name, _ONLY_STORED):
            continue
        if name in _OLD_ROTARY and own.get("rope_parameters"):
            raise UserError(
                f"{setting} clashes with the model's rope_parameters. Set the keys of that instead."
            )
        if name == "rope_parameters":
            _check_rotary(setting, own[name] or {}, _at(before, path))
        changes = _effects(blueprint, path, before)
        if name in _OF_THEIR_LOSS and own[name] and (changes or name == "output_router_logits"):
            raise UserError(
                f"{setting} is for transformers' own loss, which is not used. See model.balance_loss_weight."
            )
        # With no source, a key may well repeat what the class has anyway.
        is_default = not changes and (
            not before or _at(blueprint.config().to_dict(), section).get(name) == own[name]
        )
        if changes is not None and not is_default and not changes & _read(blueprint):
            hint = " The text model's keys are in text_config." * ("text_config" in own)
            raise UserError(f"{setting} has no effect, since {blueprint.name} never reads it.{hint}")


def _check_rotary(setting: str, now: Mapping[str, Any], before: Mapping[str, Any]) -> None:
    if any(isinstance(each, dict) for each in before.values()) and now.keys() - before.keys():
        raise UserError(
            f"{setting} has a section for each kind of layer. Set the keys within {', '.join(before)}."
        )
    if now.get("type") not in (now.get("rope_type", now.get("type")), None):
        raise UserError(f"{setting}.type has no effect beside rope_type. Set that.")


def _changed(keys: Mapping[str, Any], before: Mapping[str, Any]) -> Iterator[Path]:
    for name, value in keys.items():
        if isinstance(value, dict) and name.endswith("_config") and name != "per_layer_config":
            yield from ((name, *path) for path in _changed(value, before.get(name) or {}))
        elif value != before.get(name, ...):
            yield (name,)


def _effects(blueprint: Blueprint, path: Path, before: Mapping[str, Any]) -> set[Path] | None:
    """The attributes of transformers' config that differ without the key. None if it can't do without."""
    keys = json.loads(blueprint.text)
    _at(keys, path[:-1]).pop(path[-1])
    _at(keys, path[:-1]).update(
        {name: old for name, old in _at(before, path[:-1]).items() if name == path[-1]}
    )
    try:
        without = replace(blueprint, text=json.dumps(keys)).config().to_dict()
    except Failure:
        return None
    now = blueprint.config().to_dict()
    return {*_changed(now, without), *_changed(without, now)}


@lru_cache(maxsize=4)
def _read(blueprint: Blueprint) -> set[Path]:
    """What a shrunken copy asks of its config, while it is built, takes a step and is evaluated."""
    base, asked = library().PreTrainedConfig, list[tuple[Any, str]]()
    usual = base.__getattribute__

    def noting(config: Any, name: str) -> Any:
        asked.append((config, name))
        return usual(config, name)

    with apart_from_the_run(blueprint):
        config = (small := shrunk(blueprint)).config()
        with mock.patch.object(base, "__getattribute__", noting):
            model = small.build(torch.float32, config=config)
            for is_training in (True, False):
                logits_of(model.train(is_training), examples.document(16, 0), Reading(), Pattern())
    places = {id(model.config): (), **{id(getattr(model.config, key)): (key,) for key in config.sub_configs}}
    return {
        (*places[id(each)], each.attribute_map.get(name, name)) for each, name in asked if id(each) in places
    }


def _at(keys: Mapping[str, Any], path: Any) -> Any:
    for name in path:
        keys = keys.get(name) or {}
    return keys
