"""Which saved model a run's frozen one is, and whether it suits the run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from megaloom.core.checkpoint import Checkpoint
from megaloom.core.checkpoint.foreign import is_megatron
from megaloom.core.checkpoint.store import candidates, first_sound
from megaloom.core.errors import UserError
from megaloom.core.paths import place_of
from megaloom.core.stores.patience import Unreachable
from megaloom.data.corpus.mock import MOCK
from megaloom.data.text_encoding import printable
from megaloom.data.tokenizers.load import load_tokenizer
from megaloom.models.auto.provider import TransformersProvider
from megaloom.models.families.registry import NAMED
from megaloom.models.provider import ModelProvider
from megaloom.training.config import config_file
from megaloom.training.config.checks import check_run
from megaloom.training.config.schema import Config
from megaloom.training.criterion import criterion_of
from megaloom.training.saved_models import SavedModel, is_run, open_saved_model, open_source


@dataclass(frozen=True)
class FrozenSource:
    name: str
    saved: SavedModel | None
    """None where there is nothing to read. `MOCK` is the trained model's shape with weights from another seed."""
    config: Config
    """The run's, with this model in the place of the trained one."""
    is_start: bool
    """Whether it is the trained model as the run began, with the run's changes to its config."""
    is_base: bool
    """Whether that is the trained model without its adapters, and so needs no weights of its own."""

    @classmethod
    def of(cls, config: Config, may_share: bool = True) -> "FrozenSource | None":
        """Takes a config whose model has its sizes."""
        if (name := criterion_of(config).frozen_model()) is None:
            return None
        model, is_start = config.model, is_the_start(config)
        may_share &= is_start and model.lora is not None and _keeps_buffers(model)
        with blaming(config):
            saved = _open_start(model, may_share) if is_start else _open(name, model)
            provider = model if saved is None or is_start else _fitted(saved, model)
            # Saved adapters are merged, unless the trained model has them too and would round differently.
            lora = saved.provider.lora if saved and is_start and model.lora else None
            provider = _with(provider, lora=lora, freeze=[])
        # Copied and not validated anew, since some keys go with the other model.
        sections = {
            "model": provider,
            "seed": config.seed + (name == MOCK),
            "parallel": config.parallel.model_copy(update={} if is_start else {"layers_per_stage": None}),
            "train": config.train.model_copy(
                update={"preference": None, "distill": None, "recompute": "none"}
            ),
            "optimizer": type(config.optimizer)(name="sgd"),
        }
        return cls(name, saved, config.model_copy(update=sections), is_start, may_share and lora is None)

    def check(self, run: Config, world_size: int) -> None:
        """Refuse a layout that can't split it, and a vocabulary that is not the run's."""
        provider, data = self.config.model, run.data
        with blaming(run):
            check_run(self.config, world_size, others=[run.model])
            if provider.objective()["name"] != "next_token":
                raise UserError("It is no decoder-only model.")
            if provider.positions == "learned" and data.seq_length > (provider.max_positions or 0):
                raise UserError(
                    f"It has {provider.max_positions} positions, and data.seq_length={data.seq_length}."
                )
            if not self.is_start and self.saved and data.tokenizer and (own := self.saved.tokenizer()):
                _check_tokenizers(own, data.tokenizer)


def is_the_start(config: Config) -> bool:
    """A teacher or a reference that the config names is the saved model as it is, even if `init_from` names it too."""
    train = config.train
    is_named = train.distill is not None or (
        train.preference is not None and train.preference.reference is not None
    )
    return not is_named and criterion_of(config).frozen_model() == config.model.init_from


@contextmanager
def blaming(config: Config) -> Iterator[None]:
    """Errors speak of `model`, so they must say which one is meant."""
    role = "teacher" if config.train.distill else "reference" if config.train.preference else "frozen model"
    try:
        yield
    except UserError as error:
        error.args = (f"The {role}, {printable(criterion_of(config).frozen_model())}: {error}",)
        raise


def _keeps_buffers(provider: ModelProvider) -> bool:
    moves_biases = any(experts.bias_rate for experts in provider.sparse_passes)
    return type(provider).after_step is ModelProvider.after_step and not moves_biases


def _open_start(model: ModelProvider, may_be_gone: bool) -> SavedModel | None:
    try:
        return open_source(model)
    except UserError as error:
        if isinstance(error, Unreachable) or not may_be_gone:
            raise
        return None  # A checkpoint holds the model under its adapters. A fresh start reports what is wrong.


def _open(name: str, trained: ModelProvider) -> SavedModel | None:
    if name == MOCK:
        return None
    trusts_code, kind = isinstance(trained, TransformersProvider) and trained.trust_remote_code, None
    if is_run(name) and not is_megatron(place_of(name)):
        checkpoint = first_sound(candidates(place_of(name)), Checkpoint.check_files, None)
        if (saved_as := str((checkpoint.config.get("model") or {}).get("provider"))) not in NAMED:
            # Only the run's own classes are known to be trusted. Their file may have moved.
            classes = {
                each.__qualname__: each for each in type(trained).__mro__ if issubclass(each, ModelProvider)
            }
            if (kind := classes.get(saved_as.rpartition(":")[2])) is None:
                raise UserError(
                    f"It was trained with the provider {printable(saved_as)}, and code that a checkpoint names is not "
                    "run unasked. Train with that provider or a subclass of it, or name an export of it."
                )
    return open_saved_model(name, kind, trusts_code=trusts_code)


def _fitted(saved: SavedModel, trained: ModelProvider) -> ModelProvider:
    """Its tables are cut to the trained model's. Families pad theirs differently from size to size."""
    own, wanted = saved.provider.vocab_size or 0, trained.vocab_size or 0
    if own < wanted:
        raise UserError(
            f"It has {own} tokens, and the trained model has model.vocab_size={wanted}. "
            "They must share one vocabulary."
        )
    fields: dict[str, object] = {"vocab_size": wanted, "init_from": saved.name}
    if saved.provider.mtp_depth:
        fields["mtp_depth"] = 0
    if isinstance(saved.provider, TransformersProvider):
        fields["images"] = getattr(trained, "images", False)
    elif getattr(trained, "images", False):
        raise UserError("megaloom reads only its text model, and the trained one has model.images=true.")
    return _with(saved.provider, **fields)


def _with(provider: ModelProvider, **fields: object) -> ModelProvider:
    return config_file.validate(type(provider), provider.model_dump(exclude_unset=True) | fields, "model")


def _check_tokenizers(own: str, runs: str) -> None:
    """A model and its fine-tunes may name spare special tokens differently, so only the others count."""
    (theirs, their_special), (ours, our_special) = (load_tokenizer(each)._spellings() for each in (own, runs))
    for token in sorted(ours.keys() - {*their_special, *our_special}):
        if token in theirs and theirs[token] != ours[token]:
            one, other = (printable(repr(each[token].decode(errors="replace"))) for each in (theirs, ours))
            raise UserError(
                f"Its token {token} is {one}, but that of data.tokenizer={runs} is {other}. "
                "They must share one vocabulary."
            )
