"""What a model is asked to predict. A provider's `objective()` names one of these, and gives its options."""

import inspect
from collections.abc import Mapping
from typing import Any

from megaloom.core.errors import UserError
from megaloom.data.config import DataConfig, chat_key, eod_options
from megaloom.data.objectives.corrupted_spans import CorruptedSpans
from megaloom.data.objectives.masked_words import MaskedWords
from megaloom.data.objectives.next_token import NextToken
from megaloom.data.sampling.samples import SampleFormat
from megaloom.data.tokenizers.vocabulary import Vocabulary

_OBJECTIVES: dict[str, type[SampleFormat]] = {
    "next_token": NextToken,
    "masked_words": MaskedWords,
    "corrupted_spans": CorruptedSpans,
}


def check_objective(objective: Mapping[str, Any], config: DataConfig) -> None:
    """Refuse an unknown objective, and the parts of the `data` section that it has no use for."""
    name = objective.get("name")
    if name not in _OBJECTIVES:
        raise UserError(f"The provider's objective() is named {name!r}. Use one of {', '.join(_OBJECTIVES)}.")
    unusable = [*filter(None, [chat_key(config)]), *eod_options(config)]
    if name != "next_token" and unusable:
        raise UserError(
            f"data.{unusable[0]} is for models that predict the next token, and this one learns from {name}. "
            "Remove it, or use a decoder-only provider."
        )


def sample_format_for(
    objective: Mapping[str, Any], config: DataConfig, vocabulary: Vocabulary
) -> SampleFormat:
    options = dict(objective)
    kind = _OBJECTIVES[name := options.pop("name")]
    try:
        inspect.signature(kind).bind(config, vocabulary, **options)
    except TypeError as error:
        raise UserError(f"The provider's objective() has the wrong options for {name}: {error}.") from None
    return kind(config, vocabulary, **options)
