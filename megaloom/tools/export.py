"""A run as a Hugging Face folder."""

from functools import reduce
from typing import Any

import torch

from megaloom.core.checkpoint.source import TensorSource, some_of
from megaloom.core.errors import UserError
from megaloom.core.stores.path import Place
from megaloom.data.tokenizers.load import load_tokenizer
from megaloom.models.auto.provider import TransformersProvider
from megaloom.models.building import built_in_base, parameter_shapes
from megaloom.models.huggingface import Family
from megaloom.models.huggingface.adapter import write_adapter
from megaloom.models.huggingface.folder import CONFIG, GENERATION_CONFIG
from megaloom.models.huggingface.usage import Usage
from megaloom.models.huggingface.writer import write_json, write_weights
from megaloom.models.layers.lora import adapted_layers
from megaloom.models.provider import ModelProvider
from megaloom.tools.export_tokenizer import write_tokenizer
from megaloom.tools.export_transformers import adapted_pieces, config_of, copy_other_files
from megaloom.tools.new_folder import new_folder
from megaloom.training.run.usage import end_tokens, usage_of
from megaloom.training.saved_models import SavedModel, is_run
from megaloom.training.saved_models.exported import checked_weights, exported, merged
from megaloom.training.saved_models.expressible import family_that_expresses, family_to_export

SHARD_BYTES = 5 * 10**9
_CONFIGS = (CONFIG, "adapter_config.json")


def export(
    saved: SavedModel, folder: Place, dtype: torch.dtype | None = None, shard_bytes: int = SHARD_BYTES
) -> str:
    """Write `folder`, whole or not at all, and say what it holds. By default the weights keep their dtype."""
    provider = saved.provider
    family = family_to_export(provider)
    with new_folder(folder, _CONFIGS) as draft:
        weights = merged(checked_weights(saved), provider)
        dtype = dtype or _stored_dtype(weights)
        source, pieces = exported(provider, family, weights, saved.router_biases(), dtype)
        size = write_weights(draft, source, pieces, dtype, shard_bytes)
        if isinstance(provider, TransformersProvider):
            model = config_of(provider)
        else:
            assert family is not None
            model = saved.huggingface_config(family)

        tokenizer = None if (spec := saved.tokenizer()) is None else load_tokenizer(spec)
        usage = usage_of(saved)
        named = {} if tokenizer is None else write_tokenizer(draft, tokenizer, saved, usage)
        config, generation = _with_usage(model, usage, named, end_tokens(saved, usage, tokenizer))
        dtype_name = str(dtype).removeprefix("torch.")
        dtypes = {"dtype": dtype_name, "torch_dtype": dtype_name}  # Before version 5, it was the second.
        write_json(draft / CONFIG, config | dtypes)
        write_json(draft / GENERATION_CONFIG, generation)
        note = "" if tokenizer is not None else f" {saved.name} has no tokenizer, so none was written."
        if isinstance(provider, TransformersProvider):
            templates = (
                tokenizer.chat_templates if tokenizer is not None and saved.has_own_chat_template else {}
            )
            note += copy_other_files(provider, draft, tokenizer is not None, templates.get("default"))
    note += "" if family is None else _unwritten_fields(provider, family)
    return f"Wrote {folder}: {config['architectures'][0]}, {size / 1e6:,.1f} MB in {dtype_name}.{note}"


def export_adapter(saved: SavedModel, folder: Place, dtype: torch.dtype | None = None) -> str:
    """Write a run's LoRA adapters alone, for peft to put on the model that the run started from."""
    provider, lora = saved.provider, saved.provider.lora
    if lora is None:
        raise UserError(
            f"{saved.name} was not trained with model.lora, so it has no adapters. Drop --adapter."
        )
    shapes = parameter_shapes(provider)
    adapted = {layer: shapes[f"{layer}.weight"] for layer in adapted_layers(shapes)}
    if isinstance(provider, TransformersProvider):
        layers = {layer: adapted_pieces(provider, layer, shape) for layer, shape in adapted.items()}
    else:
        family = family_that_expresses(provider)
        layers = {
            layer: family.pieces(f"{layer}.weight", shape, provider) for layer, shape in adapted.items()
        }
    base = None if saved.started_from is None or is_run(saved.started_from) else saved.started_from
    with new_folder(folder, _CONFIGS) as draft:
        weights = checked_weights(saved)
        dtype = dtype or _stored_dtype(weights)
        size = write_adapter(draft, weights, layers, lora, dtype, provider.objective()["name"], base)
        if (spec := saved.tokenizer()) is not None:
            write_tokenizer(draft, load_tokenizer(spec), saved, usage_of(saved))
    owner = base or "the weights that the run started from, which are no Hugging Face model"
    return f"Wrote {folder}: {size / 1e6:,.1f} MB of adapters for {owner}."


def _with_usage(
    model: dict[str, Any], usage: Usage, named: dict[str, int], ends: list[int]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """config.json and generation_config.json. `named` has the ids of the tokenizer's bos_token and its kind."""
    end = ends[0] if len(ends) == 1 else ends or None
    # Written even as null, or transformers would assume the ids of the family's first model.
    ids = {"bos_token_id": named.get("bos_token"), "eos_token_id": end}
    if model["model_type"] == "bert":  # Its default, 0, is a row that transformers never trains.
        ids["pad_token_id"] = named.get("pad_token")
    own = {key: value for key, value in model.items() if key.endswith("_token_id")}
    if ends != usage.end_tokens:
        own["eos_token_id"] = end
    if usage.begin and usage.config.get("bos_token_id", usage.begin[0]) != usage.begin[0]:
        own["bos_token_id"] = usage.begin[0]
    generation = (usage.generation if usage.generation.keys() - {"eos_token_id"} else ids) | own
    return ids | usage.config | model | own, generation


def _unwritten_fields(provider: ModelProvider, family: Family) -> str:
    """A user's field that no key carries reads back as its default, though transformers may assume another."""
    own = {name for name in provider.shape_fields() if name not in built_in_base(type(provider)).model_fields}
    names = sorted(own - family.read_config(family.write_config(provider)).keys())
    return f"\nwarning: No key of the family holds {some_of(names)}. Compare the losses." if names else ""


def _stored_dtype(weights: TensorSource) -> torch.dtype:
    """The narrowest dtype that loses nothing."""
    corners = (weights.read(name, (slice(0, 1),) * len(shape)) for name, shape in weights.shapes.items())
    return reduce(torch.promote_types, (corner.dtype for corner in corners))
