"""From the content of a config.json to transformers' own config and model."""

import atexit
import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from megaloom.core.errors import UserError, suggest
from megaloom.core.stores.path import StorePath
from megaloom.models.huggingface.folder import Folder

_NOT_FINITE = "__float__"  # transformers' way to keep infinity in JSON
_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_TEXT_KEY = re.compile(r"id2label|.*(version|name|path|prefix)")


class Failure(UserError):
    """transformers has raised an error."""


def library(module: str | None = None) -> Any:
    """transformers, or one of its modules."""
    try:
        import transformers
    except ImportError:
        raise UserError(
            "model.provider=transformers needs the package transformers. Install megaloom with its extra "
            "[transformers]."
        ) from None
    return transformers if module is None else import_module(f"transformers.{module}")


def as_json(config: Mapping[str, Any]) -> dict[str, Any]:
    """As it would come back from a file."""
    return json.loads(json.dumps(config), parse_constant=lambda word: {_NOT_FINITE: word})


def typed(value: Any, key: str = "") -> Any:
    """YAML and flags leave each value as text for its field's type to read, and these keys have no field."""
    if _TEXT_KEY.fullmatch(key):
        return value
    if isinstance(value, Mapping):
        return {name: typed(each, str(name)) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [typed(each) for each in value]
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        return int(value) if value.lstrip("+-").replace("_", "").isdecimal() else float(value)
    return {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value


@dataclass(frozen=True)
class Blueprint:
    """All that decides a model's structure. It is the key of what is worked out once for a model."""

    text: str
    files: str | None = None
    """The Hugging Face name or folder that has its processor and code."""
    runs_code: bool = False
    with_images: bool = False
    when_shrunk: str = "{}"
    """Keys that the shrunken copy takes, in the place of those that would be chosen."""

    @property
    def keys(self) -> dict[str, Any]:
        return json.loads(
            self.text, object_hook=lambda one: float(one[_NOT_FINITE]) if _NOT_FINITE in one else one
        )

    @property
    def name(self) -> str:
        return str(self.keys.get("model_type"))

    def config(self) -> Any:
        """A new one, since a model writes to its config."""
        kind = _config_class(self)
        with explained(f"transformers refuses the config of {self.name}"):
            config = kind.from_dict(self.keys)
        if getattr(text := config.get_text_config(decoder=True), "output_router_logits", False):
            text.output_router_logits = False  # They are for transformers' own loss.
        if self.runs_code and self.files:
            config.name_or_path = local_files(self.files)
        return config

    def build(self, dtype: torch.dtype, attention: str | None = None, config: Any = None) -> Any:
        """The plain model, on the current default device. `attention` is for the text model alone."""
        config = config or self.config()
        auto = self._auto_class(config)
        with explained(f"transformers can't build {self.name}"):
            model = auto.from_config(config, dtype=dtype, trust_remote_code=self.runs_code)
        if attention is not None:
            set_attention(model, attention)
        return model

    def _auto_class(self, config: Any) -> Any:
        transformers = library()
        own = getattr(config, "auto_map", {}) if self.runs_code else {}
        sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if not config.is_encoder_decoder:
            if "AutoModelForImageTextToText" in own or (sees and not own):
                return transformers.AutoModelForImageTextToText
            if "AutoModelForCausalLM" in own or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                return transformers.AutoModelForCausalLM
        raise UserError(
            f"{self.name} is no decoder-only language model, which model.provider=transformers needs."
        )


def set_attention(model: Any, name: str) -> None:
    model.config.get_text_config(decoder=True)._attn_implementation = name


@lru_cache
def local_files(name: str) -> str:
    """A folder that has all the model's files but its weights."""
    folder = Folder(name)
    paths = folder.other_files()
    if not isinstance(folder.path, StorePath):
        return str(folder.path)
    atexit.register(shutil.rmtree, copy := tempfile.mkdtemp(prefix="megaloom-model-"), ignore_errors=True)
    for path in paths:
        Path(copy, path.name).write_bytes(path.read_bytes())
    return copy


@contextmanager
def explained(what: str) -> Iterator[None]:
    """transformers' own errors come as one line of ours, and its advice for other uses is kept back."""
    logging = library().logging
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # A model's code may raise anything.
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise Failure(f"{what} ({type(error).__name__}: {cause}).") from error
    finally:
        logging.set_verbosity(level)


@lru_cache
def _config_class(blueprint: Blueprint) -> Any:
    transformers, name = library(), blueprint.name
    has_code = "AutoConfig" in (blueprint.keys.get("auto_map") or {})
    if has_code and blueprint.runs_code and blueprint.files:
        with explained(f"The code in {blueprint.files} can't be loaded"):
            folder = local_files(blueprint.files)
            return type(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True))
    if name in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[name]
    if has_code:
        raise UserError(
            f"{name} is defined by code in {blueprint.files or 'its folder'}, which is not run unasked. If you "
            "trust it, set model.trust_remote_code=true, or pass --trust-remote-code."
        )
    known = transformers.CONFIG_MAPPING.keys()
    nearest = hint if (hint := suggest(name, known)).startswith("Did") else "Upgrade transformers."
    raise UserError(f"transformers {transformers.__version__} knows no model_type={name!r}. {nearest}")
