"""The census's tiny models, and what plain transformers makes of them."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from megaloom.models.auto.blueprint import Blueprint, as_json
from megaloom.models.auto.shrinking import shrunk

STEPS, SEQUENCES, LENGTH, RATE = 3, 2, 40, 0.02

# Some classes' defaults are no model: they leave to the published files what their code can't do without.
_WHERE_NULL = {
    "head_dim": 64,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 64,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
}
_DEPTH = re.compile(r"num_hidden_layers|n_layers?|num_layers|decoder_layers|num_blocks|depth")


def tiny_configs(kind: str) -> list[dict[str, Any]]:
    """To try in turn: with few layers, and then with all."""
    keys = transformers.CONFIG_MAPPING[kind]().to_dict() | {"is_encoder_decoder": False}
    keys |= {"is_decoder": True} if "is_decoder" in keys else {}
    keys |= {"causal": True} if "causal" in keys else {}
    filled = keys | {name: value for name, value in _WHERE_NULL.items() if keys.get(name, 0) is None}
    return [_with_few_layers(keys), _with_few_layers(filled), keys]


def _with_few_layers(keys: dict[str, Any]) -> dict[str, Any]:
    keys = {
        name: _with_few_layers(value) if isinstance(value, dict) else value for name, value in keys.items()
    }
    depths = {
        name: value for name, value in keys.items() if _DEPTH.fullmatch(str(name)) and type(value) is int
    }
    depth = max(depths.values(), default=0)
    by_layer = {
        name: value for name, value in keys.items() if isinstance(value, list) and len(value) == depth
    }
    kinds = [value for value in by_layer.values() if value and isinstance(value[0], str)]
    few = min(max([4, *(each.index(kind) + 1 for each in kinds for kind in each)]), depth)
    few = max(few, (keys.get("attn_layer_offset") or 0) + 1)
    keys |= dict.fromkeys(depths, few) | {name: value[:few] for name, value in by_layer.items()}
    for name, value in keys.items() if depths else ():
        if name == "per_layer_config" and value:
            keys[name] = {layer: own for layer, own in value.items() if int(layer) < few}
        elif name not in by_layer and isinstance(value, list) and re.search("layers|layer_id|idxs", name):
            keys[name] = [each for each in value if type(each) is not int or each < few]
        elif name == "num_kv_shared_layers":
            keys[name] = 0
    return keys


def batches(step: int) -> torch.Tensor:
    return torch.randint(32, 200, (SEQUENCES, LENGTH + 1), generator=torch.Generator().manual_seed(step))


class Plain(NamedTuple):
    """Three steps of SGD. The gradients are the first step's."""

    start: dict[str, Tensor]
    gradients: dict[str, Tensor]
    end: dict[str, Tensor]
    losses: list[float]
    has_plan: bool


def train_plainly(keys: dict[str, Any], folder: Path) -> Plain:
    """It also saves the model as it starts."""
    torch.manual_seed(0)
    blueprint = shrunk(Blueprint(json.dumps(as_json(keys))))
    with torch.device("meta"):
        assert sum(each.numel() for each in blueprint.build(torch.float32).parameters()) < 2e7, (
            "It stays large."
        )
    model = blueprint.build(torch.float32, "eager").train()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    model.save_pretrained(folder)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    start = {name: each.detach().clone() for name, each in parameters.items()}
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    for step in range(STEPS):
        losses.append(_backward(model, step))
        if step == 0:
            gradients = _gradients(model)
        optimizer.step()
        optimizer.zero_grad()
    assert torch.tensor(losses).isfinite().all(), "Its loss is not finite."
    has_plan = any(
        ".*." in name for name in model._tp_plan or {} if "vis" not in name and "audio" not in name
    )
    return Plain(
        start, gradients, {name: each.detach() for name, each in parameters.items()}, losses, has_plan
    )


def gradients_when_rounded(kind: Any, folder: str, names: Collection[str]) -> dict[str, Tensor]:
    """The first step's, in bf16, with those weights and the inputs of their modules rounded to 8 bits."""
    model = kind.from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="eager").train()
    for name in names:
        weight, (path, _, attribute) = model.get_parameter(name), name.rpartition(".")
        weight.data = _in_8_bits(weight.data)
        if attribute == "weight":
            model.get_submodule(path).register_forward_pre_hook(lambda _, args: _in_8_bits(args[0]))
    _backward(model, 0)
    return _gradients(model)


def _in_8_bits(tensor: Tensor) -> Tensor:
    """The gradient passes through."""
    values = tensor.detach().float()
    scale = values.abs().amax().clamp(min=1e-30) / torch.finfo(torch.float8_e4m3fn).max
    rounded = (values / scale).to(torch.float8_e4m3fn).float() * scale
    return rounded.to(tensor.dtype) + (tensor - tensor.detach())


def _backward(model: Any, step: int) -> float:
    tokens = batches(step)
    logits = model(input_ids=tokens[:, :-1], use_cache=False).logits
    loss = F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
    loss.backward()
    return loss.item()


def _gradients(model: Any) -> dict[str, Tensor]:
    parameters = model.named_parameters(remove_duplicate=False)
    return {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in parameters}
