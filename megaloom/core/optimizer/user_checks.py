"""Whether a user's optimizer can work on buckets, and on shards of them."""

import copy
from collections import OrderedDict, defaultdict
from typing import Any

import torch
from torch import Tensor, optim

from megaloom.core.errors import UserError
from megaloom.core.randomness import seeded

ELEMENTWISE = {optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam}
ELEMENTWISE |= {optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop}


def check_optimizer(optimizer: optim.Optimizer, is_sharded: bool) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, optim.Optimizer):
        raise UserError(f"prepare_model takes a torch optimizer or None, not a {name}.")
    if isinstance(optimizer, optim.SparseAdam):
        raise UserError("SparseAdam needs sparse gradients, but those in buckets are dense. Use Adam.")
    for inner in inner_optimizers(optimizer):
        if list(map(id, inner.param_groups)) != list(map(id, optimizer.param_groups)):
            raise UserError(
                f"{name} steps a {type(inner).__name__} that has other parameter groups, which would miss the "
                "buckets. Pass one plain optimizer. To shard its state, use strategy='zero1'."
            )
    if not is_sharded:
        return
    if type(optimizer) not in ELEMENTWISE and not _acts_elementwise(optimizer):
        raise UserError(
            f"{name} can't be sharded: its update of one element depends on other elements, or on the "
            "parameter's shape. Use strategy='ddp', or an element-wise optimizer such as AdamW or SGD."
        )
    if any(map(has_stepped, optimizer.state.values())):
        raise UserError(
            f"This {name} has already stepped, so its state is for whole parameters. Build a new one, and "
            "restore its state after prepare_model(), with load_state_dict() or model.load_checkpoint()."
        )


def has_stepped(state: Any) -> bool:
    """Some optimizers, such as Adagrad, make a parameter's state when they are built."""
    return isinstance(state, dict) and bool(state) and float(state.get("step", 1)) > 0


def inner_optimizers(optimizer: optim.Optimizer) -> list[optim.Optimizer]:
    return [value for value in vars(optimizer).values() if isinstance(value, optim.Optimizer)]


def _acts_elementwise(optimizer: optim.Optimizer) -> bool:
    """Whether, with each group's settings, a matrix moves as its flattened halves do."""
    for group in optimizer.param_groups:
        device = group["params"][0].device if group["params"] else None
        with seeded("probe"):
            start, *gradients = (torch.randn(4, 8, 8) * torch.logspace(-1, 1, 8)[:, None]).to(device)
        gradients[-1] *= 1000  # Beyond any norm at which it may clip.
        try:
            whole = _probe(optimizer, group, start, gradients)
            # Each half has an optimizer of its own, as each rank has.
            parts = zip(*(each.flatten().chunk(2) for each in (start, *gradients)), strict=True)
            halves = torch.cat([_probe(optimizer, group, first, rest) for first, *rest in parts])
        except Exception:  # It needs a closure, a matrix or a sparse gradient.
            return False
        if not torch.allclose(whole, halves, rtol=1e-4, atol=1e-6):
            return False
    return True


def _probe(
    optimizer: optim.Optimizer, group: dict[str, Any], start: Tensor, gradients: list[Tensor]
) -> Tensor:
    parameter = start.clone().requires_grad_()
    twin = object.__new__(type(optimizer))
    for key, value in vars(optimizer).items():
        if key not in ("param_groups", "state", "step"):  # A scheduler wraps `step` around the original.
            setattr(twin, key, OrderedDict() if key.endswith("_hooks") else copy.copy(value))
    # A rate that a warm-up has set to 0 would make any optimizer pass.
    twin.param_groups, twin.state = [group | {"params": [parameter], "lr": 0.1}], defaultdict(dict)
    for gradient in gradients:
        parameter.grad = gradient.clone()
        twin.step()
    return parameter.detach().flatten()
