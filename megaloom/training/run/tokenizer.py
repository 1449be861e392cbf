"""A run's own tokenizer, which its checkpoints hold, when its name has come to stand for another or for none."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from megaloom.core.checkpoint import store
from megaloom.core.checkpoint.reader import Checkpoint
from megaloom.core.errors import UserError
from megaloom.core.files import DamagedCheckpoint
from megaloom.core.stores.path import Place
from megaloom.core.stores.patience import Unreachable
from megaloom.data.tokenizers.files import TOKENIZER_JSON
from megaloom.data.tokenizers.load import load_tokenizer
from megaloom.data.tokenizers.tokenizer import Tokenizer
from megaloom.training.config.schema import Config
from megaloom.training.run.folder import RunFolder

T = TypeVar("T")

_DECIDES_IDS = ("added_tokens", "normalizer", "pre_tokenizer", "model")


def kept_keys(config: Config, checkpoint: Checkpoint) -> dict[str, Any]:
    """The data keys that name the checkpoint's tokenizer, unless its old name still gives the same one."""
    data, before = config.data, checkpoint.config.get("data", {})
    folder = checkpoint.tokenizer_folder
    if folder is None or data.tokenizer is None or data.tokenizer != before.get("tokenizer"):
        return {}
    saved = load_tokenizer(folder)
    with suppress(UserError):  # It may be gone, or be of a kind that only an earlier release read.
        present = load_tokenizer(data.tokenizer, chat_template=data.chat_template)
        is_own_template = data.chat_template is None and before.get("chat_template") is None
        has_new_template = is_own_template and saved.chat_templates != present.chat_templates
        if id_rules(saved) == id_rules(present) and not has_new_template:
            return {}
    is_saved = data.chat_template == before.get("chat_template")  # Then the saved tokenizer has it built in.
    return {"tokenizer": str(folder), "chat_template": None if is_saved else data.chat_template}


def with_own_tokenizer(config: Config, run: Place | None = None) -> Config:
    """With the keys that `run`, or else the config's own run, keeps. It may also be one checkpoint."""
    own = RunFolder.to_read(config.run_dir, config.checkpoint.dir).checkpoints
    paths = store.candidates(run) if run else store.saved_steps(own).values()
    for path in paths:
        with suppress(DamagedCheckpoint):
            keys = kept_keys(config, Checkpoint(path))
            return config.updated(data=keys) if keys else config
    return config


def or_with_own_tokenizer(use: Callable[[Config], T], config: Config) -> T:
    """For what comes before a checkpoint is chosen: a tokenizer that the run won't take must not refuse it."""
    try:
        return use(config)
    except Unreachable:
        raise
    except UserError:
        resumes = config.checkpoint.resume and config.checkpoint.resume_from is None
        if not resumes or (own := with_own_tokenizer(config)) is config:
            raise
    return use(own)


def check_ids(config: Config, checkpoint: Checkpoint, present: Tokenizer) -> None:
    """One of another name may gain tokens, but the weights have learned what the old ids stand for."""
    folder, name = checkpoint.tokenizer_folder, checkpoint.config.get("data", {}).get("tokenizer")
    if folder is None or config.data.tokenizer == name:
        return
    saved = load_tokenizer(folder)
    old, new = saved._spellings()[0], present._spellings()[0]
    for number in range(saved.vocab_size):
        if number in old and old[number] == new.get(number):
            continue
        was, now = saved.decode([number]), present.decode([number])
        if was and (was != now or (number in old and number in new)):
            raise UserError(
                f"data.tokenizer={config.data.tokenizer} has {now!r} as id {number}, where the run's tokenizer "
                f"has {was!r}. Set data.tokenizer={folder}, or start a new run with model.init_from."
            )


def id_rules(tokenizer: Tokenizer) -> tuple[object, ...]:
    """All that decides a text's ids, however the files spell it."""
    if TOKENIZER_JSON not in (files := tokenizer._model_files()[0]):
        return tokenizer.eod, tokenizer.vocab_size, *files.values()
    parts = json.loads(files[TOKENIZER_JSON])
    return tokenizer.eod, *(parts.get(key) for key in _DECIDES_IDS)
