"""What each family supports. test_support.py runs every cell, and docs/models.md shows them."""

from megaloom.training.config.config_file import merge

_SPARSE = {"num_experts": 8, "top_k": 3, "expert_ffn_size": 12}
_GROUPED = _SPARSE | {"expert_groups": 4, "top_groups": 2, "routed_scale": 1.5, "router_bias_rate": 0.05}
_YARN = {"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 1, "mscale_all_dim": 0.7}}
_RECURRENT = {
    "recurrent_heads": 4,
    "recurrent_key_heads": 2,
    "recurrent_key_size": 8,
    "recurrent_value_size": 4,
}
_HYBRID = _RECURRENT | {"num_kv_heads": 2, "head_size": 8, "full_attention_layers": [1]}
_WINDOWS = {"num_kv_heads": 2, "sliding_window": 5, "full_attention_layers": [1]}

FAMILIES = {
    "gpt": {"max_positions": 16},
    "llama": {"num_kv_heads": 2} | _YARN,
    "mistral": _WINDOWS,
    "mixtral": _SPARSE,
    "qwen2": _WINDOWS,
    "qwen3": {"num_kv_heads": 1, "head_size": 8},
    "qwen3_moe": _SPARSE | {"dense_layers": [1]},
    "qwen3_next": _HYBRID | _SPARSE | {"dense_layers": [1]},
    "qwen3_5": _HYBRID | {"mtp_depth": 1},
    "qwen3_5_moe": _HYBRID | _SPARSE,
    "deepseek_v3": _GROUPED
    | _YARN
    | {"head_size": 10, "rotary_head_size": 4, "value_size": 8, "kv_rank": 7}
    | {"query_rank": 9, "qkv_bias": True, "mtp_depth": 1},
    "glm4_moe": _GROUPED | {"num_kv_heads": 2, "head_size": 8, "qk_norm": True},
    "gemma3": _WINDOWS | {"attention_soft_cap": 1.5, "logit_soft_cap": 2.0, "label_smoothing": 0.1},
    "gpt_oss": _WINDOWS | _SPARSE | {"swiglu_limit": 0.8},
    "nemotron_h": _RECURRENT
    | _GROUPED
    | {"num_layers": 4, "layer_pattern": "ME*-", "expert_latent_size": 16}
    | {"shared_ffn_size": 8, "mtp_depth": 1},
    "bert": {},
    "t5": {"encoder_layers": 1, "decoder_length": 8, "head_size": 4},
}
ENCODERS = ("bert", "t5")

_SP = {"tp": 2, "sequence_parallel": True}
_PACKED = {"data": {"reset_attention_mask": True}}

# Each compares a layout with one process: the columns that it stands for, the ranks, and the config.
CASES = {
    "tp-ring": (
        ("tp", "cp", "packing", "recompute", "Muon"),
        4,
        {
            "parallel": {"tp": 2, "cp": 2},
            "train": {"recompute": "selective"},
            "optimizer": {"name": "muon"},
            **_PACKED,
        },
    ),
    "sp-zero_bubble": (
        ("tp", "sequence parallel", "pp", "ep"),
        4,
        {"parallel": {**_SP, "pp": 2, "schedule": "zero_bubble", "ep": 2, "expert_tp": 1}},
    ),
    "overlap_tp-1f1b": (
        ("tp", "sequence parallel", "pp"),
        4,
        {"parallel": {**_SP, "pp": 2, "overlap_tp": True}},
    ),
    "all_to_all-zero3": (
        ("cp", "zero3", "recompute", "ep"),
        4,
        {
            "parallel": {"cp": 4, "context_parallel": "all_to_all", "data_parallel": "zero3", "ep": 2},
            "data": {"seq_length": 16},
        }
        | {"train": {"recompute": "full"}},
    ),
    "interleaved-lora": (
        ("tp", "pp", "LoRA"),
        4,
        {"parallel": {"tp": 2, "pp": 2, "vpp": 2}, "model": {"lora": {"rank": 2}}},
    ),
    "gpipe-muon": (
        ("pp", "Muon", "ep"),
        4,
        {"parallel": {"pp": 2, "schedule": "gpipe", "ep": 2}, "optimizer": {"name": "muon"}},
    ),
    "zbv-zero3": (
        ("pp", "zero3", "recompute"),
        4,
        {"parallel": {"pp": 2, "schedule": "zbv", "data_parallel": "zero3"}, "train": {"recompute": 1}},
    ),
    "dualpipe_v": (
        ("pp", "ep"),
        4,
        {"parallel": {"pp": 2, "schedule": "dualpipe_v", "ep": 2}, "train": {"micro_batch_size": 1}},
    ),
    "compile": (("compile",), 2, {"parallel": _SP, "train": {"compile": True}}),
    "compile-cp": (
        ("compile", "cp", "packing"),
        2,
        {"parallel": {"cp": 2}, "train": {"compile": True, "recompute": "selective"}, **_PACKED},
    ),
}
COLUMNS = [
    "tp",
    "sequence parallel",
    "pp",
    "cp",
    "ep",
    "zero3",
    "packing",
    "recompute",
    "compile",
    "fp8",
    "LoRA",
    "Muon",
]


def supports(family, column):
    if column == "ep":
        return "num_experts" in FAMILIES[family]
    return family not in ENCODERS or column not in ("cp", "packing")


def runs(family, case):
    """Expert parallelism is only left out of a case, since the rest of it still applies."""
    return all(supports(family, column) for column in CASES[case][0] if column != "ep")


def sections_of(family, case=None):
    base = {
        "model": {"provider": family, "num_layers": 3} | FAMILIES[family],
        "train": {"global_batch_size": 8, "steps": 2},
    }
    sections = merge(base, CASES[case][2] if case else {})
    if case and not supports(family, "ep"):
        sections["parallel"] = {
            key: value for key, value in sections["parallel"].items() if key not in ("ep", "expert_tp")
        }
    if "lora" in sections["model"]:
        sections["model"].pop("router_bias_rate", None)
    return sections


def table():
    def mark(family, column):
        is_run = column == "fp8" or any(column in CASES[case][0] and runs(family, case) for case in CASES)
        return "✓" if is_run and supports(family, column) else "–"

    rows = [
        ["Provider", *COLUMNS],
        *([f"`{family}`", *(mark(family, column) for column in COLUMNS)] for family in FAMILIES),
    ]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])
