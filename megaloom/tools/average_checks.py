"""Whether checkpoints are of one model, so that the mean of their weights is one too."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

from megaloom.core.checkpoint.index import BUFFERS
from megaloom.core.checkpoint.source import some_of
from megaloom.core.errors import UserError
from megaloom.data.text_encoding import printable
from megaloom.data.tokenizers.load import load_tokenizer
from megaloom.data.tokenizers.tokenizer import Tokenizer
from megaloom.models.auto.provider import TransformersProvider
from megaloom.models.huggingface.idle_keys import BOOKKEEPING, GENERATION
from megaloom.models.huggingface.names import matches
from megaloom.models.provider import SOURCES
from megaloom.training.console import warn
from megaloom.training.run.tokenizer import id_rules
from megaloom.training.saved_models import SavedRun

# Keys of a model that transformers builds, which don't change what given weights compute.
_IDLE_KEYS = (*(key for key in BOOKKEEPING if key != "model_type"), "*dropout*", "*pdrop")
# These three may be a router's.
_IDLE_KEYS += tuple(key for key in GENERATION if key not in ("top_k", "top_p", "temperature"))


def check_same_model(runs: Sequence[SavedRun]) -> None:
    *others, last = runs
    for run in others:
        for key, ours, theirs in _differences("model", _meaning(run), _meaning(last)):
            raise UserError(
                f"{run.name} has {printable(f'{key}={ours}')}, but {last.name} has {printable(theirs)}, so their "
                "weights mean different things. Average checkpoints of one model."
            )


def check_distinct(runs: Sequence[SavedRun]) -> None:
    for first, second in combinations(runs, 2):
        one, other = first.checkpoint, second.checkpoint
        is_copy = bool(one.index.files) and one.index == other.index  # An index has its tensors' checksums.
        if is_copy or one.path.resolve() == other.path.resolve():
            raise UserError(
                f"{first.name} and {second.name} are the same checkpoint, of step {one.step}. Name it once, and "
                "give it a larger share with --weights if you want that."
            )


def check_buffers(run: SavedRun) -> None:
    """Those that differ only between data-parallel ranks are the first one's, as after a change of layout."""
    for section, entries in run.checkpoint.index.tensors.items():
        if section.startswith(f"{BUFFERS}/") and section.endswith(".0"):
            raise UserError(
                f"{printable(some_of(list(entries)))} in {run.loaded_from} differs between tensor-parallel ranks "
                "or stages, so there is no one buffer to average. Register it with persistent=False if the model "
                "computes it."
            )


def common_tokenizer(runs: Sequence[SavedRun]) -> Tokenizer | None:
    """That of the last run which has one."""
    found = {run.name: load_tokenizer(spec) for run in runs if (spec := run.tokenizer()) is not None}
    if not found:
        return None
    *others, (owner, tokenizer) = found.items()
    for name, other in others:
        if id_rules(other) != id_rules(tokenizer):
            raise UserError(
                f"{name} and {owner} have different tokenizers, so an id need not mean the same to both. Average "
                "checkpoints that share one."
            )
    if names := [name for name, other in others if other.chat_templates != tokenizer.chat_templates]:
        warn(f"The chat template of {some_of(names)} differs. The average has that of {owner}.")
    if names := [run.name for run in runs if run.name not in found]:
        warn(f"There is no tokenizer in {some_of(names)} to compare. The average has that of {owner}.")
    return tokenizer


def _meaning(run: SavedRun) -> dict[str, Any]:
    """The fields that decide what the weights compute once adapters are merged."""
    provider = run.provider
    idle = {*provider.training_fields, *SOURCES, "lora"}
    if isinstance(provider, TransformersProvider):
        idle |= {"files_from", "shrunken_config"}
    elif provider.positions != "learned":
        idle.add("max_positions")
    # A user's class may lie elsewhere on each machine.
    name = str(run.checkpoint.config["model"].get("provider")).rpartition(":")[2]
    return {"provider": name} | provider.model_dump(mode="json", exclude=idle)


def _differences(key: str, ours: Any, theirs: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for name in ours | theirs:
            if not (f"{key}.".startswith("model.config.") and matches(name, _IDLE_KEYS)):
                yield from _differences(f"{key}.{name}", ours.get(name), theirs.get(name))
    elif ours != theirs:
        yield key, ours, theirs
