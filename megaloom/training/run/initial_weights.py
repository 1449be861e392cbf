"""How a fresh run takes its weights from `model.init_from`."""

from megaloom.core.checkpoint.source import some_of
from megaloom.core.errors import UserError
from megaloom.data.text_encoding import printable
from megaloom.models.huggingface.folder import CONFIG
from megaloom.training.saved_models import ROTARY_CONTEXT, HuggingFaceModel, TransformersModel, open_source
from megaloom.training.step import Trainer


def load_initial_weights(trainer: Trainer) -> None:
    """Load `model.init_from`, if it is set. For a fresh start only, and all ranks must call it."""
    provider = trainer.provider
    if provider.init_from is None:
        return
    saved = open_source(provider)
    saved.check_fields(provider.model_dump())
    new = saved.load_into(trainer.model, trainer.optimizer, trainer.state, True, provider.vocab_size)
    if new and provider.lora is not None:
        raise UserError(
            f"{saved.name} lacks {some_of(new)}, which model.lora would freeze at their initial values. "
            "Train them without model.lora first, or start from a model that has them."
        )
    if trainer.state.world.rank == 0:
        lines = [f"Loaded the weights of {saved.loaded_from}"]
        if new:
            lines.append(f"  It lacks {some_of(new)}, which keep their initial values.")
        if provider.vocab_size != saved.provider.vocab_size:
            lines.append(
                f"  model.vocab_size changed: {saved.provider.vocab_size} -> {provider.vocab_size}. "
                "Each new row starts as the mean of the old ones."
            )
        if isinstance(saved, HuggingFaceModel) and (unknown := saved.unknown_keys):
            keys = printable(some_of(unknown))
            lines.append(f"  Like transformers, megaloom passes over {keys} in its {CONFIG}.")
        if isinstance(saved, HuggingFaceModel) and saved.is_multimodal:
            lines.append("  Only its text model is read. An export will have no vision tower.")
        if isinstance(saved, TransformersModel) and saved.unused:
            lines.append(
                f"  Like transformers, megaloom passes over {printable(some_of(saved.unused))} in its files."
            )
        if saved.provider.mtp_depth and not provider.mtp_depth:
            lines.append("  Its blocks for multi-token prediction are left out.")
        for name in ROTARY_CONTEXT:
            old, now = getattr(saved.provider, name), getattr(provider, name)
            if old != now and provider.positions == "rope":
                lines.append(f"  model.{name} changed: {old} -> {now}")
        print(*lines, sep="\n", flush=True)
