"""Which saved model a run's frozen one is, and whether it suits the run."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from megaloom.core.checkpoint.source import TensorSource
from megaloom.core.errors import UserError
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
from megaloom.training.saved_models import SavedModel, SavedRun, is_run, open_saved_model, open_source

_CORNER = 8


@dataclass(frozen=True)
class FrozenSource:
    saved: SavedModel | None
    """None for `MOCK`, which is the trained model's shape with weights from another seed."""
    config: Config
    """The run's, with this model in the place of the trained one."""
    is_base: bool
    """Whether it is the trained model without its adapters, and so needs no weights of its own."""

    @classmethod
    def of(cls, config: Config) -> "FrozenSource | None":
        """Takes a config whose model has its sizes."""
        if (name := criterion_of(config).frozen_model()) is None:
            return None
        model, is_start = config.model, name == config.model.init_from
        with blaming(config):
            saved = None if name == MOCK else open_source(model) if is_start else _open(name, model)
            # The run's own changes to the config of `init_from`, such as a longer context, hold for both.
            provider = model if saved is None or is_start else _fitted(saved, model)
            # Saved adapters are merged, unless the trained model has them too and would round differently.
            lora = saved.provider.lora if saved and is_start and model.lora else None
            provider = _with(provider, lora=lora, freeze=[])
        is_base = is_start and model.lora is not None and lora is None and _keeps_buffers(model)
        # Copied and not validated anew, since some keys go with the other model.
        sections = {
            "model": provider,
            "seed": config.seed + (saved is None),
            "parallel": config.parallel.model_copy(update={} if is_start else {"layers_per_stage": None}),
            "train": config.train.model_copy(
                update={"preference": None, "distill": None, "recompute": "none"}
            ),
            "optimizer": type(config.optimizer)(name="sgd"),
        }
        return cls(saved, config.model_copy(update=sections), is_base)

    def is_foreign(self, run: Config) -> bool:
        """Whether it is a saved model other than the one that the run began from."""
        return self.saved is not None and self.saved.name != run.model.init_from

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
            if self.is_foreign(run) and self.saved and data.tokenizer and (own := self.saved.tokenizer()):
                _check_tokenizers(own, data.tokenizer)


@contextmanager
def blaming(config: Config) -> Iterator[None]:
    """Errors speak of `model`, so they must say which one is meant."""
    role = "teacher" if config.train.distill else "reference" if config.train.preference else "frozen model"
    try:
        yield
    except UserError as error:
        error.args = (f"The {role}, {printable(criterion_of(config).frozen_model())}: {error}",)
        raise


def fingerprint(weights: TensorSource) -> str:
    """Of a corner of each tensor, which any training changes."""
    digest = hashlib.blake2b(digest_size=8)
    for name, shape in sorted(weights.shapes.items()):
        corner = weights.read(name, tuple(slice(0, min(size, _CORNER)) for size in shape))
        digest.update(corner.to("cpu", torch.float64).contiguous().numpy().tobytes())
    return digest.hexdigest()


def _keeps_buffers(provider: ModelProvider) -> bool:
    moves_biases = any(experts.bias_rate for experts in provider.sparse_passes)
    return type(provider).after_step is ModelProvider.after_step and not moves_biases


def _open(name: str, trained: ModelProvider) -> SavedModel:
    trusts_code = isinstance(trained, TransformersProvider) and trained.trust_remote_code
    if type(trained) not in NAMED.values() and is_run(name):
        # The user's own class is running already, so a run that was trained with it needs no asking.
        saved = open_saved_model(name, type(trained), trusts_code=trusts_code)
        assert isinstance(saved, SavedRun)
        if (saved.checkpoint.config.get("model") or {}).get("provider") not in NAMED:
            return saved
    return open_saved_model(name, trusts_code=trusts_code)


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
