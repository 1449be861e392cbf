"""From the name in `model.provider` to a class, and back."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from megaloom.core.errors import UserError, suggest
from megaloom.core.randomness import derive_seed
from megaloom.models.auto.provider import TransformersProvider
from megaloom.models.families.bert import BertProvider
from megaloom.models.families.deepseek import DeepseekV3Provider
from megaloom.models.families.gemma import Gemma3Provider
from megaloom.models.families.glm import Glm4MoEProvider
from megaloom.models.families.gpt import GPTProvider
from megaloom.models.families.gpt_oss import GptOssProvider
from megaloom.models.families.llama import LlamaProvider
from megaloom.models.families.mistral import MistralProvider
from megaloom.models.families.mixtral import MixtralProvider
from megaloom.models.families.nemotron import NemotronHProvider
from megaloom.models.families.qwen import Qwen2Provider, Qwen3MoEProvider, Qwen3Provider
from megaloom.models.families.qwen_hybrid import Qwen3NextProvider, Qwen35MoEProvider, Qwen35Provider
from megaloom.models.families.t5 import T5Provider
from megaloom.models.provider import ModelProvider

BUILT_IN: dict[str, type[ModelProvider]] = {
    "gpt": GPTProvider,
    "llama": LlamaProvider,
    "mistral": MistralProvider,
    "mixtral": MixtralProvider,
    "qwen2": Qwen2Provider,
    "qwen3": Qwen3Provider,
    "qwen3_moe": Qwen3MoEProvider,
    "qwen3_next": Qwen3NextProvider,
    "qwen3_5": Qwen35Provider,
    "qwen3_5_moe": Qwen35MoEProvider,
    "deepseek_v3": DeepseekV3Provider,
    "glm4_moe": Glm4MoEProvider,
    "gemma3": Gemma3Provider,
    "gpt_oss": GptOssProvider,
    "nemotron_h": NemotronHProvider,
    "bert": BertProvider,
    "t5": T5Provider,
}
"""Our own families."""

NAMED = BUILT_IN | {"transformers": TransformersProvider}

_FILE_MODULE = "_megaloom_provider_"


def find_provider(name: str) -> type[ModelProvider]:
    """`name` is a built-in one, `package.module:Class` or `path/to/file.py:Class`."""
    if name in NAMED:
        return NAMED[name]
    location, _, attribute = name.rpartition(":")
    if not location:
        raise UserError(
            f"model.provider={name} is not a built-in provider. {suggest(name, NAMED)} "
            "For your own, write package.module:Class or file.py:Class."
        )
    module = _import_file(Path(location)) if location.endswith(".py") else _import_module(location)
    provider = getattr(module, attribute, None)
    if not (isinstance(provider, type) and issubclass(provider, ModelProvider)):
        raise UserError(
            f"model.provider={name}: {location} has no subclass of ModelProvider named {attribute}."
        )
    return provider


def provider_name(provider: type[ModelProvider]) -> str:
    for name, built_in in NAMED.items():
        if provider is built_in:
            return name
    location = provider.__module__
    if location in ("__main__", "__mp_main__") or location.startswith(_FILE_MODULE):
        location = getattr(sys.modules[location], "__file__", location)
    return f"{location}:{provider.__qualname__}"


def _import_module(name: str) -> ModuleType:
    # `python -m` looks in the working directory, but an installed command doesn't.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UserError(
            f"model.provider: there is no module {name}. Install it, start in its folder, or write file.py:Class."
        ) from None


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UserError(f"model.provider: there is no file {path}.")
    path = path.resolve()
    name = f"{_FILE_MODULE}{derive_seed(str(path)):x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.path.append(str(path.parent))  # Like a script, it may import its neighbours.
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
