"""Mistral (Jiang et al. 2023, arXiv:2310.06825): Llama with sliding-window attention."""

from dataclasses import replace
from typing import Any

from pydantic import PositiveInt

from megaloom.models.families.llama import LLAMA, LlamaProvider, llama_keys
from megaloom.models.huggingface import Keys, RotaryKeys
from megaloom.models.huggingface.keys import SLIDING, layers_of, nullable, read_full_layers, write_layer_types

_WINDOW = 4096


def _read_layers(unread: dict[str, Any]) -> dict[str, Any]:
    if unread.get("sliding_window", _WINDOW) is None:
        return {}
    return {
        "full_attention_layers": read_full_layers(unread, layers_of(unread, 32), SLIDING, lambda _: False)
    }


def _write_layers(model: Any) -> dict[str, Any]:
    """In transformers, only Ministral's class lets layers differ."""
    names = {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}
    return names | write_layer_types(model, SLIDING) if model.full_attention_layers else {}


_MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    architecture="MistralForCausalLM",
    other_types={"ministral": "MinistralForCausalLM"},
    keys=[
        Keys(_read_layers, _write_layers),
        *llama_keys("bias", num_kv_heads=8, ffn_size=14336, max_positions=131072),
        nullable("sliding_window", "sliding_window", _WINDOW),
        RotaryKeys(),
    ],
    ignored_keys=[*LLAMA.ignored_keys, "attention_bias"],
    heads_divide_hidden=False,
)


class MistralProvider(LlamaProvider):
    huggingface = _MISTRAL

    sliding_window: PositiveInt | None = _WINDOW
