"""A run's present weights as Hugging Face's whole tensors, such as for an inference engine."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megaloom.core.checkpoint.live import LiveWeights, live_buffers
from megaloom.core.checkpoint.together import on_first_rank
from megaloom.core.errors import UserError
from megaloom.core.kernels.numerics import wide
from megaloom.core.randomness import all_seeded
from megaloom.models.auto.deferred import forget_last
from megaloom.models.building import router_biases
from megaloom.models.families.registry import provider_name
from megaloom.models.huggingface import Family
from megaloom.models.huggingface.writer import their_tensor
from megaloom.models.layers.lora import is_adapter
from megaloom.models.provider import ModelProvider
from megaloom.training.config.checks import DTYPES
from megaloom.training.saved_models.exported import check_parameters, exported, merged
from megaloom.training.saved_models.expressible import family_to_export
from megaloom.training.saved_models.provider import saved_provider
from megaloom.training.step import Trainer


def huggingface_weights(trainer: Trainer) -> Iterator[tuple[str, Tensor]]:
    """What `megaloom export` would write in the run's precision, a tensor at a time and each the caller's own.

    Every tensor takes a collective, so all ranks must take equally many, and before the next step.
    """
    kind = type(trainer.provider)
    with all_seeded("export"):  # The checks call the provider's builders, which may draw numbers.
        # As an export reads it from a checkpoint. A builder may also keep the run's modules on the run's provider.
        provider = saved_provider("the run", provider_name(kind), trainer.provider.model_dump(), kind)
        family = family_to_export(provider)
        check_parameters(
            "The run", provider, {name: spec.shape for name, spec in trainer.model.specs.items()}
        )
    return _within_step(trainer, trainer.tokens_seen, _tensors(trainer, provider, family))


def _tensors(
    trainer: Trainer, provider: ModelProvider, family: Family | None
) -> Iterator[tuple[str, Tensor]]:
    model, state, dtype = trainer.model, trainer.state, DTYPES[trainer.config.train.precision]

    def dtype_of(name: str) -> torch.dtype:
        """Adapters are merged before they are rounded."""
        return wide(dtype) if is_adapter(name) else dtype

    with all_seeded("export"):
        weights = merged(LiveWeights(model, trainer.optimizer, state, dtype_of), provider)
        buffers = live_buffers(model, state, router_biases(provider))
        source, pieces = exported(provider, family, weights, buffers, dtype)
    by_name = {piece.theirs: piece for piece in pieces}
    try:
        # transformers does not promise that its conversions come in the same order in every process.
        for name in on_first_rank(lambda: list(by_name), state.host):
            yield name, _alone(their_tensor(source, by_name[name], dtype))
    finally:
        forget_last()


def _alone(tensor: Tensor) -> Tensor:
    """A view would keep all of a larger tensor alive."""
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def _within_step(
    trainer: Trainer, tokens_seen: int, tensors: Iterator[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    while trainer.tokens_seen == tokens_seen:
        try:
            yield next(tensors)
        except StopIteration:
            return
    raise UserError(
        "The run has trained on since huggingface_weights() was called, so its tensors would come from different "
        "steps. Take them all before the next step, or call it again."
    )
