"""The files of a Hugging Face model, in a local folder or fetched from the hub as they are needed."""

import json
import os
import re
from pathlib import Path
from typing import Any

from megaloom.core import hub
from megaloom.core.errors import UserError
from megaloom.core.paths import is_there, place_of
from megaloom.core.stores.path import Place, StorePath
from megaloom.models.huggingface.stored import tensors_in

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
_TOKENIZER_SUFFIXES = (".json", ".txt", ".model", ".jinja")
_WEIGHT_FILE = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|gguf|onnx\w*|tflite|nemo|npz|pkl|tar|zip)(\.index\.json)?"
)


class Folder:
    def __init__(self, name: str) -> None:
        self.name, self.path = name, place_of(name)
        is_folder = isinstance(self.path, StorePath) or (name and os.path.isdir(self.path))
        self._repository = None if is_folder else _open_repository(name)
        if self._repository is not None:
            self.path = self._repository.folder
        if self.find(CONFIG) is None:
            raise UserError(f"{name} has no {CONFIG}, so it is not a Hugging Face model.")
        self.config = self.read_json(CONFIG)

    def find(self, file: str, required: bool = True) -> Place | None:
        """A file directly in the folder. Neither its name nor a link may lead anywhere else.

        One that isn't `required` may be missing from an offline cache.
        """
        if not re.fullmatch(r"\w[^/\\:\x00]*", file):
            raise UserError(f"{self.name} names {file!r}, which is not a file in its own folder.")
        if self._repository is not None:
            return self._repository.find(file, required)
        if isinstance(self.path, StorePath):
            return self.path / file if (self.path / file).is_file() else None
        path, home = self.path / file, self.path.resolve()
        if home.parent.name == "snapshots" and home.parent.parent.name.startswith("models--"):
            home = home.parents[2]  # In the hub's cache, every file is a link to a blob.
        if not Path(os.path.realpath(path)).is_relative_to(home):
            raise UserError(f"{path} is a link that leads out of its folder. Copy the file there instead.")
        return path if is_there(path) and path.is_file() else None

    def read_json(self, file: str) -> dict[str, Any]:
        """The object in a file, or an empty one if there is no such file."""
        path = self.find(file, required=file != GENERATION_CONFIG)
        if path is None:
            return {}
        try:
            content = json.loads(path.read_bytes())  # Given bytes, it knows UTF-16 and byte-order marks.
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from None
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno}: broken JSON ({error.msg}).") from None
        except (ValueError, RecursionError):
            raise UserError(f"{path} is not JSON in UTF-8.") from None
        if not isinstance(content, dict):
            raise UserError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
        return content

    def has_tokenizer(self) -> bool:
        if self._repository is None:
            # The tokenizer's loader opens its files itself, and an export carries some of them along.
            for path in self.path.glob("[a-z]*"):
                if path.suffix in _TOKENIZER_SUFFIXES:
                    self.find(path.name)
        return any(map(self.find, _VOCABULARIES))

    def other_files(self) -> list[Place]:
        """All but the weights, in any of their formats."""
        if self._repository is not None and self._repository.files is not None:
            names = self._repository.files
        else:
            names = sorted(path.name for path in self.path.iterdir())
        wanted = (
            name for name in names if re.fullmatch(r"\w[^/\\:]*", name) and not _WEIGHT_FILE.fullmatch(name)
        )
        return [path for name in wanted if (path := self.find(name, required=False))]

    def weight_files(self) -> list[Place]:
        offline = ", or the hub can't be reached" if self._repository and not self._repository.files else ""
        if single := self.find(WEIGHTS):
            return [single]
        if self.find(INDEX) is None:
            raise UserError(
                f"{self.name} has neither {WEIGHTS} nor {INDEX}{offline}. Pickled weights (.bin, .pt) are not "
                "read, since that can run code: load them with transformers and call save_pretrained()."
            )
        paths = []
        for file in dict.fromkeys(self._index().values()):
            if (path := self.find(file)) is None:
                raise UserError(f"{self.name} lacks {file!r}, which its index lists{offline}.")
            paths.append(path)
        return paths

    def tensor_names(self) -> list[str]:
        """From the index where there is one, so that no weights are fetched."""
        if self.find(WEIGHTS) is None and self.find(INDEX) is not None:
            return list(self._index())
        return [name for path in self.weight_files() for name, _ in tensors_in(path)]

    def _index(self) -> dict[str, str]:
        files = self.read_json(INDEX).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
            raise UserError(f"{self.path / INDEX} has no weight_map from tensor names to file names.")
        return files


def _open_repository(name: str) -> hub.Repository:
    if os.path.isfile(name):
        raise UserError(f"{name} is a file. Give the folder that holds the model.")
    if not hub.is_name(name):
        raise UserError(f"There is no folder {name!r}. Give a run, or a Hugging Face name or folder.")
    return hub.open_repository(name)
