"""Nemotron-H (arXiv:2504.03624) and Nemotron 3: each layer is one of Mamba-2, attention, an MLP and experts."""

import math
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from megaloom.models.architecture import Positions
from megaloom.models.families.grouped_routing import GroupedRoutingProvider, router_keys
from megaloom.models.families.llama import LLAMA, llama_keys, qkv_rows
from megaloom.models.families.qwen import is_dense, is_sparse
from megaloom.models.families.recurrent import RecurrentFields
from megaloom.models.huggingface import Key, Keys, Tensors
from megaloom.models.huggingface.keys import PLAIN_ACTIVATIONS, unsupported
from megaloom.models.huggingface.multi_token import depth_keys, mixing_rows, with_mtp
from megaloom.models.layer_config import Activation, ExpertsConfig, LayerConfig

_OURS, _THEIRS = "layers.{layer}.", "backbone.layers.{layer}."
_MIXER = _THEIRS + "mixer."
_LETTERS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}
_OLD_KEYS = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_dt_limit": "time_step_limit"}
_OLD_KEYS |= {"mamba_conv_bias": "use_conv_bias", "attention_head_dim": "head_dim"}
_EXPERT_KEYS = [
    Key("n_routed_experts", "num_experts", 8),
    Key("moe_intermediate_size", "expert_ffn_size", 7688),
    Key("moe_shared_expert_intermediate_size", "shared_ffn_size", 7688),
    Key("moe_latent_size", "expert_latent_size"),
    *router_keys(groups=1, top_groups=1, scale=1.0, top_k=2),
]


def _read_pattern(unread: dict[str, Any], listed: str, spelled: str, default: str) -> str:
    kinds, pattern = unread.pop(listed, None), unread.pop(spelled, default)
    if kinds is None and isinstance(pattern, str):
        return pattern
    if not isinstance(kinds, list) or any(str(kind) not in _LETTERS for kind in kinds):
        raise unsupported(*((spelled, pattern) if kinds is None else (listed, kinds)))
    return "".join(_LETTERS[kind] for kind in kinds)


def _read_layers(unread: dict[str, Any]) -> dict[str, Any]:
    unread |= {new: unread.pop(old) for old, new in _OLD_KEYS.items() if old in unread}
    pattern = _read_pattern(unread, "layers_block_type", "hybrid_override_pattern", "ME*-")
    in_mtp = _read_pattern(unread, "mtp_layers_block_type", "mtp_hybrid_override_pattern", "*E")
    if unread.get("num_nextn_predict_layers") and in_mtp != ("*E" if "E" in pattern else "*-"):
        raise unsupported(
            "mtp_hybrid_override_pattern", in_mtp, "It has attention, then the model's kind of MLP."
        )
    if "E" in pattern and unread.get("mlp_bias"):
        raise unsupported("mlp_bias", True, "With experts it has none.")
    experts = {name: value for key in _EXPERT_KEYS for name, value in key.read(unread).items()}
    return {"layer_pattern": pattern, "num_layers": len(pattern)} | (experts if "E" in pattern else {})


def _write_layers(model: Any) -> dict[str, Any]:
    keys = {"hybrid_override_pattern": model.layer_pattern, "num_hidden_layers": model.num_layers}
    keys |= {"mtp_hybrid_override_pattern": "*E" if model.num_experts else "*-"} if model.mtp_depth else {}
    return keys | {
        name: value for key in _EXPERT_KEYS if model.num_experts for name, value in key.write(model).items()
    }


def _read_steps(unread: dict[str, Any]) -> dict[str, Any]:
    match limits := unread.pop("time_step_limit", None) or [0, math.inf]:
        case [int() | float() as least, most]:
            is_open = most in (math.inf, {"__float__": "Infinity"}) or (
                isinstance(most, float) and most > 1e38
            )
            return {"min_step": least or None, "max_step": None if is_open else most}
    raise unsupported("time_step_limit", limits)


def _write_steps(model: Any) -> dict[str, Any]:
    is_limited = model.min_step or model.max_step
    return {"time_step_limit": [model.min_step or 0.0, model.max_step or 3e38]} if is_limited else {}


def _rows(ours: str, names: dict[str, str], **options: Any) -> list[Tensors]:
    return [Tensors(f"{_OURS}{ours}.{name}", _MIXER + theirs, **options) for name, theirs in names.items()]


def _is_mamba(model: Any, layer: int) -> bool:
    return model.layer_pattern[layer : layer + 1] == "M"


_MAMBA = {"input": "in_proj", "output": "out_proj", "taps": "conv1d.weight", "conv_bias": "conv1d.bias"}
_MAMBA |= {"log_rate": "A_log", "step_bias": "dt_bias", "skip": "D", "gain": "norm.weight"}
_ATTENTION = [
    Tensors(_OURS + "attention_norm", _THEIRS + "norm"),
    Tensors(_OURS + "attention.qkv", *(f"{_MIXER}{part}_proj" for part in "qkv"), rows=qkv_rows),
    *_rows("attention", {"output": "o_proj"}, when=lambda model, layer: not _is_mamba(model, layer)),
    *_rows("attention", _MAMBA, when=_is_mamba),
]
_MLP = [
    Tensors(_OURS + "mlp_norm", _THEIRS + "norm"),
    *_rows("mlp", {"up": "up_proj", "down": "down_proj"}, when=is_dense),
    *_rows("mlp", {"up": "experts.{expert}.up_proj", "down": "experts.{expert}.down_proj"}, when=is_sparse),
    *_rows("mlp", {"router": "gate", "to_latent": "fc1_latent_proj", "from_latent": "fc2_latent_proj"}),
    *_rows("mlp.shared", {"up": "shared_experts.up_proj", "down": "shared_experts.down_proj"}),
]

_NEMOTRON_H = replace(
    LLAMA,
    model_type="nemotron_h",
    architecture="NemotronHForCausalLM",
    keys=[
        Keys(_read_layers, _write_layers),
        Keys(_read_steps, _write_steps),
        *llama_keys(
            "bias",
            "num_layers",
            "activation",
            "norm_eps",
            num_kv_heads=8,
            head_size=128,
            ffn_size=21504,
            vocab_size=131072,
            max_positions=4096,
        ),
        Key("mlp_hidden_act", "activation", "relu2", values=PLAIN_ACTIVATIONS),
        Key("layer_norm_epsilon", "norm_eps", 1e-5),
        Key("mlp_bias", "bias", False),
        Key("use_bias", "recurrent_bias", False),
        Key("use_conv_bias", "conv_bias", True),
        Key("mamba_num_heads", "recurrent_heads", 128),
        Key("mamba_head_dim", "recurrent_value_size", 64),
        Key("n_groups", "recurrent_key_heads", 8),
        Key("ssm_state_size", "recurrent_key_size", 128),
        Key("conv_kernel", "conv_size", 4),
        depth_keys("num_nextn_predict_layers", most=1),
    ],
    fixed_keys={"mamba_hidden_act": "silu", "attention_bias": False, "residual_in_fp32": False},
    # Its attention has no positions, whatever the keys for RoPE say.
    ignored_keys="""auto_map num_hidden_layers *chunk_size *expand time_step_* mamba_dt_* mamba_proj_bias *_cache_dtype
        use_mamba_kernels num_logits_to_keep rescale_prenorm_residual hidden_dropout rope_theta partial_rotary_factor
        norm_eps rms_norm_eps n_shared_experts moe_shared_expert_overlap""".split(),  # noqa: SIM905
    tensors=[
        Tensors("embedding", "backbone.embeddings"),
        *with_mtp(_ATTENTION, "mtp.layers.0.", _THEIRS),
        *with_mtp(_MLP, "mtp.layers.1.", _THEIRS),
        *mixing_rows(
            *(f"mtp.layers.{name}" for name in ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm"))
        ),
        Tensors("final_norm", "backbone.norm_f"),
        Tensors("head", "lm_head"),
    ],
    other_tensors=with_mtp(
        _rows("mlp", {"up.weight": "experts.up_proj", "down.weight": "experts.down_proj"}),
        "mtp.layers.1.",
        _THEIRS,
    ),
    buffers=with_mtp(_rows("mlp", {"router.bias": "gate.e_score_correction_bias"}), "mtp.layers.1.", _THEIRS),
    other_prefixes={"model.": "backbone."},
    base_prefix="backbone.",
    heads_divide_hidden=False,
)


def _default_pattern(fields: dict[str, Any]) -> str:
    period = "MEM*E" if fields["num_experts"] else "M-M*-"
    return (period * fields["num_layers"])[: fields["num_layers"]]


class NemotronHProvider(GroupedRoutingProvider, RecurrentFields):
    huggingface = _NEMOTRON_H

    activation: Activation = "squared_relu"
    positions: Positions = "none"
    qkv_bias: bool = False
    recurrent_value_size: PositiveInt = 64
    recurrent_key_heads: PositiveInt = 8

    layer_pattern: Annotated[str, Field(pattern=r"^[M*E-]+$")] = Field(default_factory=_default_pattern)
    """A letter for each layer: `M` for Mamba-2, `*` for attention, `-` for an MLP and `E` for experts."""
    conv_bias: bool = True
    recurrent_bias: bool = False
    """Whether Mamba-2's two linear layers have biases."""
    min_step: PositiveFloat | None = None
    """With `max_step`, limits on Mamba-2's step Δ."""
    max_step: PositiveFloat | None = None
    expert_latent_size: PositiveInt | None = None
    """Routed experts work on a projection of this width."""

    @model_validator(mode="before")
    @classmethod
    def _count_the_pattern(cls, fields: Any) -> Any:
        has_pattern = isinstance(fields, dict) and isinstance(fields.get("layer_pattern"), str)
        return {"num_layers": len(fields["layer_pattern"])} | fields if has_pattern else fields

    @model_validator(mode="after")
    def _check_pattern(self) -> Self:
        pattern = f"model.layer_pattern={self.layer_pattern}"
        if len(self.layer_pattern) != self.num_layers:
            raise ValueError(f"{pattern} must have a letter for each of model.num_layers={self.num_layers}.")
        if ("E" in self.layer_pattern) != bool(self.num_experts):
            raise ValueError(f"{pattern} must have an E if, and only if, model.num_experts is above 0.")
        if self.dense_layers or (self.expert_latent_size and not self.num_experts):
            name = "dense_layers" if self.dense_layers else "expert_latent_size"
            raise ValueError(f"model.{name} has no effect with {pattern}. Remove it.")
        return self

    def is_sparse(self, layer: int) -> bool:
        return self.layer_pattern[layer] == "E" if layer < self.num_layers else self.num_experts > 0

    def first_layers(self, count: int) -> dict[str, Any]:
        return super().first_layers(count) | {"layer_pattern": self.layer_pattern[:count]}

    @property
    def experts_config(self) -> ExpertsConfig:
        return super().experts_config.updated(latent_size=self.expert_latent_size)

    def layer_config(self, index: int) -> LayerConfig:
        layer = super().layer_config(index).updated(attention={"bias": self.qkv_bias})
        if index >= self.num_layers:  # A block of multi-token prediction has both branches.
            return layer
        if (letter := self.layer_pattern[index]) != "M":
            return layer.updated(branches="attention" if letter == "*" else "mlp")
        options = {
            "conv_bias": self.conv_bias,
            "bias": self.recurrent_bias,
            "min_step": self.min_step,
            "max_step": self.max_step,
        }
        return layer.updated(branches="attention", recurrence=self.recurrence("mamba2", **options))

    def shrink(self, changes: dict[str, Any]) -> dict[str, Any]:
        narrow = {"expert_latent_size": 16} if self.expert_latent_size and "hidden_size" in changes else {}
        return super().shrink(changes | narrow)
