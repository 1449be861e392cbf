"""Refuses to export a model that transformers would compute differently."""

from megaloom.core.checkpoint.source import some_of
from megaloom.core.errors import UserError
from megaloom.models.auto.provider import TransformersProvider
from megaloom.models.building import parameter_shapes, router_biases
from megaloom.models.huggingface import Family
from megaloom.models.layer_config import at_inference
from megaloom.models.layers.lora import is_adapter
from megaloom.models.provider import ModelProvider, family_owner
from megaloom.training.config.config_file import validate
from megaloom.training.saved_models.base import Shapes


def family_to_export(provider: ModelProvider) -> Family | None:
    """None for a model that transformers builds, which needs no table of ours."""
    if not isinstance(provider, TransformersProvider):
        return family_that_expresses(provider)
    _refuse_own_builders(provider, family_owner(type(provider)), "transformers' model can't express")
    return None


def _refuse_own_builders(provider: ModelProvider, owner: type[ModelProvider], refusal: str) -> None:
    kind = type(provider)
    for method in ("build_model", "build_block", "build_attention", "build_mlp"):
        if getattr(kind, method) is not getattr(owner, method):
            raise UserError(
                f"{refusal} {kind.__name__}.{method}(). If it computes the same, say so in the class: "
                f"huggingface = {owner.__name__}.huggingface"
            )


def family_that_expresses(provider: ModelProvider) -> Family:
    """The provider's family, if transformers' model would compute just what ours does."""
    kind, family = type(provider), provider.huggingface
    if family is None:
        raise UserError(f"{kind.__name__} names no Hugging Face family. Set its `huggingface` attribute.")
    refusal = f"Hugging Face's {family.architecture} can't express"
    owner, shapes = family_owner(kind), without_adapters(parameter_shapes(provider))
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


def without_adapters(shapes: Shapes) -> Shapes:
    return {name: shape for name, shape in shapes.items() if not is_adapter(name)}
