"""Tiny runs on CUDA, and the same steps in fp64 on the CPU to compare them with."""

import pytest
import torch

from megaloom import Config, pretrain
from megaloom.core.device.stand_in import is_stand_in
from megaloom.training.config.config_file import merge
from tests.cuda.fake_libraries import calls, fake_libraries
from tests.support.commands import read_metrics
from tests.support.family_oracle import family_batch
from tests.support.ranks import on_ranks
from tests.support.runs import assemble, assert_same_tensors, train, train_rank
from tests.support.tiny import tiny_config

ON_STAND_IN = torch.cuda.is_available() and is_stand_in(torch.device("cuda"))
only_on_stand_in = pytest.mark.skipif(not ON_STAND_IN, reason="asks the stand-in's driver")

GRADIENT_TOLERANCE = {"fp32": 1e-4, "fp16": 0.02, "bf16": 0.06, "fp8": 0.35}
PACKED = {"data": {"reset_attention_mask": True}}
PACKED_CORPUS = {"data": {"reset_attention_mask": True, "eod_token": 0}}
LEAN = {"optimizer": {"state_precision": "bf16", "offload": True}}
# Rounding can't change the choice of all four.
SPARSE = {"num_experts": 4, "top_k": 4, "expert_ffn_size": 16}
RECURRENT = {
    "recurrent_heads": 2,
    "recurrent_key_heads": 1,
    "recurrent_key_size": 16,
    "recurrent_value_size": 16,
}
# Under the tests' weights, zero-centred gains and the norm of a nearly empty state would magnify rounding.
HYBRID = {
    "full_attention_layers": [1],
    "num_kv_heads": 2,
    "head_size": 16,
    "zero_centered_gain": False,
    "norm_eps": 0.1,
    **RECURRENT,
}
LATENT = {"head_size": 16, "rotary_head_size": 8, "value_size": 8, "kv_rank": 16, "query_rank": 16}
FAMILIES = {
    "gpt": {"provider": "gpt"},
    "llama": {"num_kv_heads": 2},
    "mistral": {"provider": "mistral", "num_kv_heads": 2, "sliding_window": 5},
    "mixtral": {"provider": "mixtral", **SPARSE},
    "qwen2": {"provider": "qwen2", "num_kv_heads": 1},
    "qwen3": {"provider": "qwen3", "num_kv_heads": 2, "head_size": 16},
    "qwen3_moe": {"provider": "qwen3_moe", "num_kv_heads": 2, "head_size": 8, **SPARSE},
    "qwen3_next": {"provider": "qwen3_next", **HYBRID, **SPARSE},
    "qwen3_5": {"provider": "qwen3_5", **HYBRID},
    "qwen3_5_moe": {"provider": "qwen3_5_moe", **HYBRID, **SPARSE},
    "deepseek_v3": {"provider": "deepseek_v3", "num_layers": 1, "dense_layers": [], **LATENT, **SPARSE},
    "glm4_moe": {"provider": "glm4_moe", "num_kv_heads": 2, "dense_layers": [], **SPARSE},
    "gemma3": {
        "provider": "gemma3",
        "num_kv_heads": 2,
        "head_size": 16,
        "sliding_window": 5,
        "zero_centered_gain": False,
    }
    | {"full_attention_layers": [1], "attention_soft_cap": 2.0, "logit_soft_cap": 5.0},
    "gpt_oss": {"provider": "gpt_oss", "num_kv_heads": 2, "sliding_window": 5, **SPARSE},
    "nemotron_h": {"provider": "nemotron_h", "num_layers": 3, "layer_pattern": "M*E", **RECURRENT, **SPARSE},
    "bert": {"provider": "bert"},
    "t5": {"provider": "t5", "encoder_layers": 1, "decoder_length": 8, "head_size": 8, "activation": "gelu"},
}


def small(precision, kernels="torch", **sections):
    """Its heads and experts have sizes that the GPU's fast kernels take. In fp64 it is for the CPU."""
    device = "cpu" if precision == "fp64" else "cuda"
    train = {"device": device, "precision": precision, "kernels": kernels, "compile": False}
    base = {
        "model": {"num_layers": 2, "hidden_size": 32, "ffn_size": 48},
        "train": {**train, "steps": 1, "global_batch_size": 4, "initial_loss_scale": 256},
    }
    return tiny_config(**merge(base, sections))


def _with_libraries(function, *args):
    with fake_libraries(ON_STAND_IN):
        return function(*args), dict(calls)


def in_a_rank(function, *args):
    """The result, and how often each part of a fake library was called."""
    return on_ranks(1, _with_libraries, function, *args)[0]


def train_each(*configs):
    runs = [train_rank(config, family_batch) for config in configs]
    for step in (step for steps in runs for step in steps):
        step.gradients, step.weights = assemble([step.gradients]), assemble([step.weights])
    return runs


def assert_near_fp64(steps, precision, **sections):
    (expected,) = train(small("fp64", **sections), 1, family_batch)
    assert_same_tensors(steps[0].gradients, expected.gradients, GRADIENT_TOLERANCE[precision], precision)


def pretrain_each(path, *changes):
    base = Config.load(path)
    for name, train_section in changes:
        pretrain(base.updated(train=train_section).model_copy(update={"run_dir": path.parent / name}))
    return {name: read_metrics(path.parent / name) for name, _ in changes}


def losses(rows):
    return [row["loss"] for row in rows]
