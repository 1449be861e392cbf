"""The files of an export, for a model that transformers builds."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megaloom.core.checkpoint import boxes
from megaloom.core.errors import UserError
from megaloom.models.auto.provider import TransformersProvider
from megaloom.models.huggingface.folder import Folder
from megaloom.models.huggingface.names import Counterpart

_OF_A_TOKENIZER = re.compile(
    r"tokenizer(_config)?\.json|vocab\.\w+|merges\.txt|(special_tokens_map|added_tokens)\.json|.*\.model"
)


def config_of(provider: TransformersProvider) -> dict[str, Any]:
    """Without the dtypes of its sections, which would overrule that of the weights."""

    def plain(keys: Mapping[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in keys.items() if name not in ("dtype", "torch_dtype")}
        return {name: plain(value) if isinstance(value, dict) else value for name, value in kept.items()}

    return plain(provider.config) | {"architectures": [type(provider.skeleton.model).__name__]}


def adapted_pieces(provider: TransformersProvider, layer: str, shape: tuple[int, ...]) -> list[Counterpart]:
    name = f"{layer}.weight"
    return [Counterpart(name, name, boxes.whole(shape), is_transposed=name in provider.skeleton.transposed)]


def copy_other_files(
    provider: TransformersProvider, folder: Path, has_tokenizer: bool, template: str | None
) -> str:
    """The source's processor, code and licence. Returns a warning if they are out of reach.

    `template` is the run's own chat template, which a processor must take too.
    """
    if template is not None:
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    if provider.files_from is None:
        return ""
    try:
        paths = Folder(provider.files_from).other_files()
    except UserError as error:
        return f"\nwarning: The export lacks the source's other files, such as a processor's. {error}"
    for path in (path for path in paths if template is None or path.name != "chat_template.json"):
        if not (folder / path.name).exists() and not (has_tokenizer and _OF_A_TOKENIZER.fullmatch(path.name)):
            (folder / path.name).write_bytes(path.read_bytes())
    return ""
