"""What a run reads from outside its folder: it records them, and a resume keeps them, names the change, or refuses."""

from dataclasses import asdict, dataclass, field
from functools import cache, partial
from typing import Any

from megaloom.core import comm, hub
from megaloom.core.checkpoint.reader import Checkpoint
from megaloom.core.checkpoint.together import on_every_rank, on_first_rank
from megaloom.core.errors import UserError
from megaloom.core.stores.patience import despite_bad_input
from megaloom.data.config import DataConfig, chat_key, split_shares
from megaloom.data.corpus.reader import Corpus
from megaloom.data.texts.encoder import Encoder
from megaloom.data.texts.source import is_text, open_text, text_files
from megaloom.data.tokenizers.load import load_tokenizer
from megaloom.data.tokenizers.tokenizer import Tokenizer
from megaloom.models.huggingface.usage import Usage
from megaloom.training.config.schema import Config
from megaloom.training.console import warn
from megaloom.training.criterion import criterion_of
from megaloom.training.run.tokenizer import check_ids, kept_keys
from megaloom.training.run.usage import usage_for_job
from megaloom.training.two_models.frozen import FrozenModel
from megaloom.training.two_models.identity import Identity


@dataclass(frozen=True)
class RunInputs:
    config: Config
    """The one to open the data with. It names the checkpoint's tokenizer, where the run keeps that."""
    commits: dict[str, str]
    """By name on the hub."""
    corpora: dict[str, str] = field(default_factory=dict)
    """Fingerprints by path. Only the first rank has them, and the tokenizer."""
    tokenizer: Tokenizer | None = None
    usage: Usage = field(default_factory=Usage)
    frozen: Identity | None = None
    """Of a teacher or a reference."""

    @property
    def extras(self) -> dict[str, Any]:
        inputs = {"hub": self.commits, "corpora": self.corpora}
        if self.frozen:
            inputs["frozen"] = self.frozen._asdict()
        return {"inputs": inputs, "usage": asdict(self.usage)}


def settle(
    config: Config, checkpoint: Checkpoint | None, host: comm.Group, frozen: FrozenModel | None = None
) -> RunInputs:
    """Compare the job's inputs with those of the checkpoint that it goes on from. All ranks must call this."""
    mine = hub.commits_of(
        [config.model.init_from, config.data.tokenizer, criterion_of(config).frozen_model()]
    )
    commits = on_first_rank(lambda: mine, host)
    on_every_rank(lambda: _check_commits(mine, commits, host.rank), host)
    corpora: dict[str, str] = {}
    tokenizers: list[Tokenizer] = []

    def compare() -> dict[str, Any]:
        kept = {} if checkpoint is None else kept_keys(config, checkpoint)
        corpora.update(fingerprints(config.updated(data=kept) if kept else config))
        if checkpoint is not None:
            _check_corpora(config, checkpoint, corpora)
            if frozen is not None:
                frozen.identity.check_against(Identity.recorded_in(checkpoint), frozen.is_start)
            check_held_out_conversations(checkpoint.config.get("data", {}), config.data)
        if config.data.tokenizer is None:
            # The weights still know the ids of the one that the run had.
            if checkpoint is not None and (own := checkpoint.tokenizer_folder) is not None:
                tokenizers.append(load_tokenizer(own))
            return {}
        if kept:
            warn(
                f"data.tokenizer={config.data.tokenizer} no longer gives the tokenizer that the run began with, or its "
                "chat template, so the run keeps its checkpoint's. To change on purpose, name the new one by "
                "another path or revision."
            )
        data = config.data.model_copy(update=kept)
        tokenizers.append(load_tokenizer(str(data.tokenizer), chat_template=data.chat_template))
        if checkpoint is not None:
            check_ids(config, checkpoint, tokenizers[0])
        return kept

    changes = on_first_rank(compare, host)
    config = config.updated(data=changes) if changes else config
    tokenizer = tokenizers[0] if tokenizers else None
    usage = on_first_rank(lambda: usage_for_job(config.model, config.data, tokenizer, checkpoint), host)
    return RunInputs(config, commits, corpora, tokenizer, usage, frozen.identity if frozen else None)


def check_conversations(before: dict[str, Any] | None, now: dict[str, Any]) -> None:
    """Given the loader's state in the checkpoint, and as the job begins."""
    if before is not None and set(now.get("packings", ())) - set(before.get("packings", ())):
        warn(
            "The conversations no longer pack into the same samples, so a whole epoch of the new ones begins."
        )


def check_held_out_conversations(before: dict[str, Any], data: DataConfig) -> None:
    """Given the checkpoint's `data` section. The split counts through all entries, but in a blend through each."""

    def places(section: dict[str, Any]) -> dict[str, int]:
        is_blend = section.get("weights") or section.get("phases")
        entries = section.get("conversations") or section.get("preferences") or ()
        return {entry: 0 if is_blend else i for i, entry in enumerate(entries)}

    old, new = places(before), places(data.model_dump(mode="json"))
    has_shifted = any(old.get(entry, place) != place for entry, place in new.items())
    # The files may have moved at the same time.
    is_regrouped = min(len(old), len(new)) > 1 and any(old.values()) != any(new.values())
    if (has_shifted or is_regrouped) and any(split_shares(data.split)[1:]):
        warn(
            f"data.split={data.split} now holds out other {chat_key(data)}, since weights or phases came or went, or "
            "the entries' order changed. The run has trained on some of them, so their loss will be too low. Undo "
            "that change, or hold out new files in data.valid_paths."
        )


def check_same_sources(position: dict[str, Any], host: comm.Group) -> None:
    """Given the loader's state. Each rank has listed and probed the files for itself."""
    if len(ranks := comm.merge_objects({position.get("blend"): host.rank}, host)) > 1:
        one, other, *_ = sorted(ranks.values())
        raise UserError(
            f"Ranks {one} and {other} found different training data under the same names. Give every host the "
            "same files, and start when none is being added."
        )


def fingerprints(config: Config) -> dict[str, str]:
    data, found = config.data, {}
    held_out, encoder = (*data.valid_paths, *data.test_paths), cache(partial(Encoder, data))
    texts = {*data.texts, *filter(is_text, () if chat_key(data) else held_out)}
    for path in (*data.paths, *data.texts, *held_out):
        with despite_bad_input():  # A provider may read other formats. Opening the data reports the rest.
            source = open_text(path, text_files(path), data, encoder()) if path in texts else Corpus(path)
            found[path] = source.fingerprint
    return found


def changed_corpora(before: dict[str, str], now: dict[str, str]) -> list[str]:
    return [path for path, fingerprint in now.items() if before.get(path, fingerprint) != fingerprint]


def _check_commits(mine: dict[str, str], first: dict[str, str], rank: int) -> None:
    for name, commit in mine.items():
        if first.get(name, commit) != commit:
            raise UserError(
                f"{name} is at commit {first[name]} for rank 0, and at {commit} for rank {rank}. Start again, or "
                f"name one, as in {hub.split(name)[0]}@{first[name]}."
            )


def _check_corpora(config: Config, checkpoint: Checkpoint, corpora: dict[str, str]) -> None:
    for path in changed_corpora(checkpoint.extras.get("inputs", {}).get("corpora", {}), corpora):
        change = f"The corpus {path} has changed since step {checkpoint.step}"
        if path not in (*config.data.paths, *config.data.texts):
            warn(f"{change}, so its losses can't be compared with the earlier ones.")
            continue
        if config.data.order == "megatron":
            raise UserError(
                f"{change}, and data.order=megatron would repeat and skip its samples. Put the old one back, or "
                "give the new one another name to go on all the same."
            )
        warn(f"{change}. It counts as another source, which a run reads from its start.")
