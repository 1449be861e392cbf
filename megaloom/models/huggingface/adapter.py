"""Writes LoRA adapters as a folder that the peft library loads."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from megaloom.core.checkpoint.source import TensorSource
from megaloom.models.huggingface.names import Counterpart
from megaloom.models.huggingface.writer import write_json, write_shard
from megaloom.models.layers.lora import A, B, LoRA

_TASKS = {"next_token": "CAUSAL_LM", "corrupted_spans": "SEQ_2_SEQ_LM"}


def write_adapter(
    folder: Path,
    source: TensorSource,
    layers: Mapping[str, Sequence[Counterpart]],
    lora: LoRA,
    dtype: torch.dtype,
    objective: str,
    base: str | None,
) -> int:
    """`layers` has the pieces of each adapted layer's weight. Returns the number of bytes in the tensors."""
    inner, factors, modules = slice(0, lora.rank), [], []
    for layer, pieces in layers.items():
        # Each of their layers in a fused one gets its own rows of B, and a copy of A.
        for piece in pieces:
            modules.append(piece.theirs.removesuffix(".weight"))
            prefix, (rows, columns) = f"base_model.model.{modules[-1]}", piece.box
            factors.append(Counterpart(f"{prefix}.lora_A.weight", layer + A, (inner, columns)))
            factors.append(
                Counterpart(f"{prefix}.lora_B.weight", layer + B, (rows, inner), order=piece.order)
            )
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": _TASKS.get(objective),
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "target_modules": modules,
        "fan_in_fan_out": any(piece.is_transposed for pieces in layers.values() for piece in pieces),
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", config)
    return write_shard(folder / "adapter_model.safetensors", source, factors, dtype)
