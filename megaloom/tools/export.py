"""A run as a Hugging Face folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import torch

from megaloom.core.checkpoint.source import TensorSource, some_of
from megaloom.core.errors import UserError
from megaloom.core.files import atomically, writing
from megaloom.core.stores.path import Place, StorePath
from megaloom.core.stores.staging import uploaded
from megaloom.data.tokenizers.load import load_tokenizer
from megaloom.models.auto.provider import TransformersProvider
from megaloom.models.building import built_in_base, parameter_shapes, router_biases
from megaloom.models.huggingface import Family
from megaloom.models.huggingface.adapter import write_adapter
from megaloom.models.huggingface.folder import CONFIG, GENERATION_CONFIG
from megaloom.models.huggingface.names import Counterpart
from megaloom.models.huggingface.usage import Usage
from megaloom.models.huggingface.writer import write_json, write_weights
from megaloom.models.layer_config import at_inference
from megaloom.models.layers.lora import Merged, adapted_layers, is_adapter
from megaloom.models.provider import ModelProvider, family_owner
from megaloom.tools.export_tokenizer import write_tokenizer
from megaloom.tools.export_transformers import InFiles, adapted_pieces, config_of, copy_other_files
from megaloom.training.config.config_file import validate
from megaloom.training.run.usage import end_tokens, usage_of
from megaloom.training.saved_models import SavedModel, Shapes, is_run

SHARD_BYTES = 5 * 10**9


def export(
    saved: SavedModel, folder: Place, dtype: torch.dtype | None = None, shard_bytes: int = SHARD_BYTES
) -> str:
    """Write `folder`, whole or not at all, and say what it holds. By default the weights keep their dtype."""
    provider = saved.provider
    family = None if isinstance(provider, TransformersProvider) else _family_that_expresses(provider)
    with _new_folder(folder) as draft:
        weights = _checked_weights(saved)
        if provider.lora is not None:
            weights = Merged(weights, provider.lora)
        dtype, buffers = dtype or _stored_dtype(weights), saved.router_biases()
        if isinstance(provider, TransformersProvider):
            _refuse_own_builders(provider, family_owner(type(provider)), "transformers' model can't express")
            in_files, model = InFiles(provider, weights, buffers, dtype), config_of(provider)
            size = write_weights(draft, in_files, in_files.pieces, dtype, shard_bytes)
        else:
            assert family is not None
            size = write_weights(
                draft, _WithBuffers(weights, buffers), _pieces(provider, family), dtype, shard_bytes
            )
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
        family = _family_that_expresses(provider)
        layers = {
            layer: family.pieces(f"{layer}.weight", shape, provider) for layer, shape in adapted.items()
        }
    base = None if saved.started_from is None or is_run(saved.started_from) else saved.started_from
    with _new_folder(folder) as draft:
        weights = _checked_weights(saved)
        dtype = dtype or _stored_dtype(weights)
        size = write_adapter(draft, weights, layers, lora, dtype, provider.objective()["name"], base)
        if (spec := saved.tokenizer()) is not None:
            write_tokenizer(draft, load_tokenizer(spec), saved, usage_of(saved))
    owner = base or "the weights that the run started from, which are no Hugging Face model"
    return f"Wrote {folder}: {size / 1e6:,.1f} MB of adapters for {owner}."


class _WithBuffers:
    def __init__(self, weights: TensorSource, buffers: dict[str, torch.Tensor]) -> None:
        self._weights, self._buffers, self.shapes = weights, buffers, weights.shapes

    def read(self, name: str, box: tuple[slice, ...]) -> torch.Tensor:
        return self._buffers[name][box] if name in self._buffers else self._weights.read(name, box)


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


def _without_adapters(shapes: Shapes) -> Shapes:
    return {name: shape for name, shape in shapes.items() if not is_adapter(name)}


def _checked_weights(saved: SavedModel) -> TensorSource:
    shapes = parameter_shapes(saved.provider)
    weights = saved.weights(shapes)
    if odd := sorted({name for name, _ in weights.shapes.items() ^ shapes.items()}):
        raise UserError(f"{saved.name} and its provider disagree about the parameters {some_of(odd)}.")
    return weights


def _pieces(provider: ModelProvider, family: Family) -> list[Counterpart]:
    shapes = _without_adapters(parameter_shapes(provider))
    pieces = [piece for name, shape in shapes.items() for piece in family.pieces(name, shape, provider)]
    for name, shape in router_biases(provider).items():
        pieces += family.buffer_pieces(name, shape, provider)
    return pieces + family.repeated_pieces(shapes, provider)


def _refuse_own_builders(provider: ModelProvider, owner: type[ModelProvider], refusal: str) -> None:
    kind = type(provider)
    for method in ("build_model", "build_block", "build_attention", "build_mlp"):
        if getattr(kind, method) is not getattr(owner, method):
            raise UserError(
                f"{refusal} {kind.__name__}.{method}(). If it computes the same, say so in the class: "
                f"huggingface = {owner.__name__}.huggingface"
            )


def _family_that_expresses(provider: ModelProvider) -> Family:
    """The provider's family, if transformers' model would compute just what ours does."""
    kind, family = type(provider), provider.huggingface
    if family is None:
        raise UserError(f"{kind.__name__} names no Hugging Face family. Set its `huggingface` attribute.")
    refusal = f"Hugging Face's {family.architecture} can't express"
    owner, shapes = family_owner(kind), _without_adapters(parameter_shapes(provider))
    if homeless := [name for name, shape in shapes.items() if not family.pieces(name, shape, provider)]:
        raise UserError(f"{refusal} the parameters {some_of(homeless)}.")
    biases = router_biases(provider).items()
    if homeless := [name for name, shape in biases if not family.buffer_pieces(name, shape, provider)]:
        raise UserError(f"{refusal} the router's bias, {some_of(homeless)}, from model.router_bias_rate.")
    _refuse_own_builders(provider, owner, refusal)
    if family.heads_divide_hidden and provider.hidden_size % provider.num_heads:
        raise UserError(
            f"{refusal} model.num_heads={provider.num_heads}, which does not divide "
            f"model.hidden_size={provider.hidden_size}."
        )

    # Whatever the config has no key for comes back as the family's preset.
    try:
        read_back = validate(owner, family.read_config(family.write_config(provider)), "model")
    except (UserError, ValueError) as error:
        raise UserError(f"{refusal} this model. In that family: {error}") from None
    is_idle = {
        "max_positions": provider.positions not in ("rope", "learned"),
        "ffn_size": all(layer.experts for layer in provider.layer_configs),
    }
    for name in owner.shape_fields():
        ours, theirs = getattr(provider, name), getattr(read_back, name)
        if ours != theirs and not is_idle.get(name):
            raise UserError(f"{refusal} model.{name}={ours}. It would run with {name}={theirs}.")
    for index in range(provider.num_layers + provider.mtp_blocks):
        ours, theirs = (at_inference(model.layer_config(index)) for model in (provider, read_back))
        for name in (name for name in ours | theirs if ours.get(name) != theirs.get(name)):
            raise UserError(
                f"{refusal} {name}={ours.get(name)} in layer {index}, from {kind.__name__}.layer_config(). It would "
                f"run with {theirs.get(name)}."
            )
    return family


def _unwritten_fields(provider: ModelProvider, family: Family) -> str:
    """A user's field that no key carries reads back as its default, though transformers may assume another."""
    own = {name for name in provider.shape_fields() if name not in built_in_base(type(provider)).model_fields}
    names = sorted(own - family.read_config(family.write_config(provider)).keys())
    return f"\nwarning: No key of the family holds {some_of(names)}. Compare the losses." if names else ""


def _stored_dtype(weights: TensorSource) -> torch.dtype:
    """The narrowest dtype that loses nothing."""
    corners = (weights.read(name, (slice(0, 1),) * len(shape)) for name, shape in weights.shapes.items())
    return reduce(torch.promote_types, (corner.dtype for corner in corners))


@contextmanager
def _new_folder(folder: Place) -> Iterator[Path]:
    """A draft that becomes `folder` once it is whole. Renaming replaces no folder but an empty one."""
    if isinstance(folder, StorePath):
        with uploaded(folder, last=(CONFIG, "adapter_config.json")) as draft:
            yield draft
        return
    with writing(folder):
        target = Path(os.path.realpath(folder))
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{folder} exists and is not an empty folder. Choose another name, or remove it.")
        if target == Path.cwd():
            raise UserError(
                f"{folder} is the working directory, which can't be replaced. Name a folder in it."
            )
        with atomically(target) as draft:
            draft.mkdir(parents=True)
            yield draft
