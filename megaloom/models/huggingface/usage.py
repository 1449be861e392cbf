"""How a model is prompted and decoded. This goes from its source, through a run, to the export."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from megaloom.models.huggingface import idle_keys
from megaloom.models.huggingface.folder import GENERATION_CONFIG, Folder
from megaloom.models.huggingface.names import matches

_TOKEN_KEYS = ("*_token_id", "*_ids", "*suppress_tokens", "sequence_bias")


@dataclass(frozen=True)
class Usage:
    generation: dict[str, Any] = field(default_factory=dict)
    """What generation_config.json says."""
    config: dict[str, Any] = field(default_factory=dict)
    """The keys of config.json that are about use, such as `pad_token_id`."""
    begin: list[int] | None = None
    """The ids before each document that a run trained on. None leaves that to the tokenizer."""
    end: int | None = None
    """The special token after each of those documents, if they had one."""

    @classmethod
    def of(cls, folder: Folder, text_config: Mapping[str, Any] | None = None) -> Self:
        stated = {key: value for key, value in (text_config or folder.config).items() if value is not None}
        config = {key: stated[key] for key in stated if matches(key, ("*_token_id", "task_specific_params"))}
        # As in transformers, config.json counts for generation only where the other file is missing.
        generation = folder.read_json(GENERATION_CONFIG) or {
            key: stated[key] for key in stated if matches(key, ("*_token_id", *idle_keys.GENERATION))
        }
        settings = {key: generation[key] for key in generation if not matches(key, ("_*", "*_version"))}
        return cls(settings, config)

    @property
    def end_tokens(self) -> list[int]:
        return list(_ids(self.generation.get("eos_token_id", self.config.get("eos_token_id"))))

    def keeping(self, is_valid: Callable[[int], bool]) -> Self:
        """Without the settings that name an id which no longer stands for the same token."""

        def kept(settings: Mapping[str, Any]) -> dict[str, Any]:
            return {
                key: value
                for key, value in settings.items()
                if not matches(key, _TOKEN_KEYS) or all(map(is_valid, _ids(value)))
            }

        return replace(self, generation=kept(self.generation), config=kept(self.config))


def _ids(value: Any) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _ids(item)
