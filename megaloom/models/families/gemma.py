"""Gemma 3's text model (arXiv:2503.19786): five local layers to each global one, and norms around each branch."""

from dataclasses import replace
from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from megaloom.models.architecture import every, same_as
from megaloom.models.families.llama import LLAMA, LlamaProvider, llama_keys, llama_tensors
from megaloom.models.families.qwen import QK_NORMS
from megaloom.models.huggingface import Key, Keys, RotaryKeys, Tensors
from megaloom.models.huggingface.keys import (
    FULL,
    SLIDING,
    layers_of,
    nullable,
    read_full_layers,
    unsupported,
    whole_number,
    write_layer_types,
)
from megaloom.models.layer_config import Activation, LayerConfig, NormPlacement
from megaloom.models.stage_plan import StagePlan
from megaloom.models.token_batch import TokenBatch
from megaloom.models.transformer import Transformer

_OURS, _THEIRS = "layers.{layer}.", "model.layers.{layer}."
_GLOBAL, _LOCAL = RotaryKeys(default_theta=1e6), RotaryKeys()
_SIZES = {
    "num_layers": 26,
    "hidden_size": 2304,
    "num_heads": 8,
    "num_kv_heads": 4,
    "head_size": 256,
    "ffn_size": 9216,
}


def _read_layers(unread: dict[str, Any]) -> dict[str, Any]:
    period = whole_number(unread, "sliding_window_pattern", 6, 1)
    full = read_full_layers(unread, layers_of(unread, 26), SLIDING, lambda layer: (layer + 1) % period == 0)
    return {"full_attention_layers": full}


def _read_rotary(unread: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 has a section for each kind of layer."""
    sections = unread.pop("rope_parameters", None) or {}
    if not isinstance(sections, dict) or sections.keys() - {FULL, SLIDING}:
        raise unsupported("rope_parameters", sections)
    own = sections.get(FULL) or {}
    if isinstance(own, dict) and isinstance(scaling := unread.get("rope_scaling"), dict):
        unread["rope_scaling"] = own | scaling
    unread["rope_parameters"] = own
    local = _LOCAL.read(
        {"rope_parameters": sections.get(SLIDING), "rope_theta": unread.pop("rope_local_base_freq", None)}
    )
    fields = _GLOBAL.read(unread)
    if local["rope_scaling"] or not (fields["rope_scaling"] or {}).get("truncate", True):
        raise unsupported(
            "rope_parameters", sections, "Only global layers are scaled, and YaRN always truncates."
        )
    return fields | {"local_rope_theta": local["rope_theta"]}


_GEMMA3 = replace(
    LLAMA,
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    other_types={"gemma3": "Gemma3ForConditionalGeneration"},
    keys=[
        Keys(_read_layers, lambda model: write_layer_types(model, SLIDING)),
        Keys(
            _read_rotary,
            lambda model: _GLOBAL.write(model) | {"rope_local_base_freq": model.local_rope_theta},
        ),
        *llama_keys(
            "bias", "activation", vocab_size=262208, max_positions=131072, tie_embeddings=True, **_SIZES
        ),
        Key(
            "hidden_activation",
            "activation",
            "gelu_pytorch_tanh",
            values={"gelu_pytorch_tanh": "geglu_tanh", "gelu": "geglu", "silu": "swiglu"},
        ),
        Key("attention_bias", "qkv_bias", False),
        Key("query_pre_attn_scalar", "score_divisor", 256),
        Key("final_logit_softcapping", "logit_soft_cap"),
        nullable("sliding_window", "sliding_window", 4096),
    ],
    fixed_keys={"use_bidirectional_attention": False},
    ignored_keys=["cache_implementation", "sliding_window_pattern", "hidden_act"],
    unused_keys=["attn_logit_softcapping"],
    unused_text_keys=["final_logit_softcapping"],
    tensors=[
        *llama_tensors("mlp_norm"),
        *QK_NORMS,
        Tensors(_OURS + "attention_output_norm", _THEIRS + "post_attention_layernorm"),
        Tensors(_OURS + "mlp_norm", _THEIRS + "pre_feedforward_layernorm"),
        Tensors(_OURS + "mlp_output_norm", _THEIRS + "post_feedforward_layernorm"),
    ],
    other_prefixes={"model.language_model.": "model.", "language_model.": ""},
    ignored_tensors=["*vision_tower.*", "*multi_modal_projector.*"],
)


class _Gemma(Transformer):
    def __init__(self, provider: "Gemma3Provider", stage: StagePlan) -> None:
        super().__init__(provider, stage)
        # Rounded to the stream's dtype, as it was when the published weights were trained.
        self._scale = torch.tensor(provider.hidden_size**0.5, dtype=stage.dtype, device="cpu").item()
        if stage.is_last:
            self.head.cap_logits(provider.logit_soft_cap)

    def embed(self, microbatch: TokenBatch, site: str = "embedding") -> Tensor:
        return super().embed(microbatch, site) * self._scale


class Gemma3Provider(LlamaProvider):
    huggingface = _GEMMA3
    tokens_without_rows = 1  # The text-only sizes have none for an image.

    activation: Activation = "geglu_tanh"
    tie_embeddings: bool = True
    norm_placement: NormPlacement = "sandwich"
    norm_eps: PositiveFloat = 1e-6
    zero_centered_gain: bool = True
    rope_theta: PositiveFloat = 1e6
    qk_norm: bool = True
    sliding_window: PositiveInt | None = 1024
    full_attention_layers: list[NonNegativeInt] = every(6)

    local_rope_theta: PositiveFloat = 10000.0
    """For the other layers, which `rope_scaling` leaves alone."""
    score_divisor: PositiveInt = same_as("head_size")
    """Attention scores are divided by its square root. Default: `head_size`."""
    attention_soft_cap: PositiveFloat | None = None
    """Attention scores become cap × tanh(score / cap)."""
    logit_soft_cap: PositiveFloat | None = None
    """The same for the logits."""

    def layer_config(self, index: int) -> LayerConfig:
        scale = self.score_divisor**-0.5 if self.scale_scores else 1.0
        attention: dict[str, Any] = {
            "scale": scale,
            "soft_cap": self.attention_soft_cap,
            "bias": self.qkv_bias,
        }
        if not self.attends_fully(index):
            attention["rope"] = {"theta": self.local_rope_theta, "scaling": None}
        return super().layer_config(index).updated(attention=attention)

    def build_model(self, stage: StagePlan) -> Transformer:
        return _Gemma(self, stage)
