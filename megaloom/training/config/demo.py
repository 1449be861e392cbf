"""The run that `megaloom train` does when it is given no config."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megaloom.data.ingest.demo import prepare_demo_corpus
from megaloom.models.provider import SOURCES
from megaloom.training.config import config_file
from megaloom.training.config.schema import Config

_DEMO: dict[str, Any] = {
    "run_dir": "runs/demo",
    "model": {
        "provider": "llama",
        "num_layers": 3,
        "hidden_size": 128,
        "num_heads": 4,
        "tie_embeddings": True,
    },
    "data": {"seq_length": 128},
    "train": {
        "steps": 500,
        "global_batch_size": 16,
        "micro_batch_size": 8,
        "log_interval": 5,
        "eval_interval": 100,
    },
    "optimizer": {"lr": 4e-3, "warmup_steps": 20},
}


def demo_config(overrides: Sequence[str] = ()) -> Config:
    """A small Llama on Python's own library and manual, unless the flags name other data or a saved model."""
    flags = config_file.parse_flags(overrides)
    if isinstance(flags.get("model"), dict) and any(flags["model"].get(name) is not None for name in SOURCES):
        return Config.from_dict(flags)  # The demo's shape, tokens and learning rate suit no other model.
    has_own_shape = isinstance(flags.get("model"), dict) and "config" in flags["model"]
    config = Config.from_dict(config_file.merge(_DEMO | ({"model": {}} if has_own_shape else {}), flags))
    if config.data.paths or config.data.texts or config.data.conversations or config.data.preferences:
        return config
    prefix, tokenizer = prepare_demo_corpus(Path(f"{config.run_dir}-data"))
    return config.updated(data={"paths": [prefix], "tokenizer": config.data.tokenizer or tokenizer})
