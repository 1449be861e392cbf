"""A run's checkpoint, ours or Megatron's."""

from pathlib import Path
from typing import Any

from torch import Tensor

from megaloom.core import comm
from megaloom.core.checkpoint import Checkpoint, open_checkpoint
from megaloom.core.checkpoint.buffers import read_buffers
from megaloom.core.checkpoint.index import BUFFERS
from megaloom.core.checkpoint.source import TensorSource, some_of
from megaloom.core.checkpoint.store import candidates, first_sound
from megaloom.core.checkpoint.together import on_every_rank
from megaloom.core.errors import UserError
from megaloom.core.local_model import LocalModel
from megaloom.core.paths import place_of
from megaloom.core.state import ParallelState
from megaloom.data.text_encoding import printable
from megaloom.data.tokenizers.load import load_tokenizer
from megaloom.models.building import router_biases
from megaloom.models.families.registry import NAMED
from megaloom.models.huggingface import Family
from megaloom.models.provider import ModelProvider
from megaloom.training.megatron.checkpoint import MegatronCheckpoint
from megaloom.training.saved_models.base import SavedModel, Shapes
from megaloom.training.saved_models.provider import saved_provider


class SavedRun(SavedModel):
    def __init__(self, name: str, kind: type[ModelProvider] | None, trusts_code: bool = False) -> None:
        self.name, self._path = name, place_of(name)
        self.checkpoint = self._newest()
        fields, self._data = (dict(self.checkpoint.config.get(key) or {}) for key in ("model", "data"))
        saved_as, self.started_from = str(fields.pop("provider", None)), fields.get("init_from")
        self.has_own_chat_template = bool(self._data.get("chat_template"))
        if fields.get("trust_remote_code") and not trusts_code:
            raise UserError(
                f"{name} was trained with code from {printable(fields.get('files_from'))}, which is not run unasked. "
                "If you trust it, pass --trust-remote-code, or set model.trust_remote_code=true."
            )
        if kind is None and saved_as not in NAMED:
            raise UserError(
                f"{name} was trained with the provider {printable(saved_as)}, and code that a checkpoint names is "
                "not run unasked. If you trust it, name it with --provider, or in a config as model.provider."
            )
        if fields.get("positions") == "rope":
            fields["max_positions"] = max(fields.get("max_positions") or 1, self._data.get("seq_length", 1))
        self.provider = saved_provider(name, saved_as, fields, kind or NAMED[saved_as])

    def _newest(self) -> Checkpoint:
        """A run's checkpoints all have one shape. Which has sound weights takes a pass over them, so it waits."""
        return first_sound(candidates(self._path), Checkpoint.check_files, None)

    @property
    def loaded_from(self) -> str:
        return str(self.checkpoint.path)

    def tokenizer(self) -> str | None:
        folder = self.checkpoint.tokenizer_folder
        return None if folder is None else str(folder)

    def huggingface_config(self, family: Family) -> dict[str, Any]:
        fields = self.checkpoint.config.get("model") or {}
        own = {name: fields[name] for name in self.provider.training_fields if name in fields}
        return family.write_config(self.provider.model_copy(update=own))

    def _check_growth(self, size: int, lora: object) -> None:
        super()._check_growth(size, lora)
        if names := self.provider.special_tokens():
            tokenizer = None if (spec := self.tokenizer()) is None else load_tokenizer(spec)
            if lacking := [name for name in names if tokenizer is None or tokenizer.token_id(name) is None]:
                raise UserError(
                    f"model.vocab_size={size} would move {some_of(lacking)}, which have the last ids of {self.name}. "
                    "Export the run, add your tokens to the export's tokenizer, and start from that folder."
                )

    def weights(self, shapes: Shapes, group: comm.Group | None = None) -> TensorSource:
        self.checkpoint = open_checkpoint(self._path, group)
        return self.checkpoint.weights

    def router_biases(self) -> dict[str, Tensor]:
        return {name: self.checkpoint.section(BUFFERS).read(name) for name in router_biases(self.provider)}

    def _load_buffers(self, model: LocalModel[Any], state: ParallelState) -> None:
        read_buffers(self.checkpoint, model, state)


class MegatronModel(SavedRun):
    checkpoint: MegatronCheckpoint

    def _newest(self) -> Checkpoint:
        return MegatronCheckpoint(Path(str(self._path)))

    def tokenizer(self) -> str | None:
        return self.checkpoint.tokenizer()

    def weights(self, shapes: Shapes, group: comm.Group | None = None) -> TensorSource:
        share = slice(None) if group is None else slice(group.rank, None, group.size)
        on_every_rank(lambda: self.checkpoint.check_files(share), group)
        return self.checkpoint.weights
