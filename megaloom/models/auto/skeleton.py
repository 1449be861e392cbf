"""A model without storage, and which of its modules are the layers, the head and the experts."""

import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import nn

from megaloom.core.errors import UserError
from megaloom.core.sharding import Init
from megaloom.core.torch_private import disable_current_modes
from megaloom.models.auto.blueprint import Blueprint, explained, library
from megaloom.models.auto.initial_values import initialize


class Anatomy:
    """It serves a model with storage as well."""

    path: str
    layers: nn.ModuleList
    """The largest list of modules outside the towers."""

    def __init__(self, model: Any) -> None:
        self.model, self.text_config = model, model.config.get_text_config(decoder=True)
        self.names: dict[nn.Parameter, str] = {}
        """The logical names. A tied parameter has the one under which transformers stores it."""
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if parameter not in self.names or self.names[parameter] in model.all_tied_weights_keys:
                self.names[parameter] = name
        self.towers = dict(self._towers("", model))
        """The models within it that are not for text."""
        lists = (
            (path, module)
            for path, module in model.named_modules()
            if isinstance(module, nn.ModuleList) and len(module) and not self.is_in_tower(path)
        )
        self.path, self.layers = max(lists, key=lambda each: _size(each[1]), default=("", nn.ModuleList()))
        if not self.layers:
            raise UserError(f"{type(model).__name__} has no list of layers.")

    def is_in_tower(self, path: str) -> bool:
        return any(f"{path}.".startswith(f"{tower}.") for tower in self.towers)

    def in_layers(self) -> Iterator[tuple[str, Any]]:
        return self.layers.named_modules(prefix=self.path)

    @property
    def head(self) -> nn.Linear | None:
        head = self.model.get_output_embeddings()
        return head if type(head) is nn.Linear else None

    def style(self, path: str, plan: str = "_tp_plan") -> str | None:
        """What the model's own plan says of a module or a parameter."""
        styles = getattr(self.model, plan, None) or {}
        return styles.get(path) or styles.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", path))

    @cached_property
    def experts(self) -> dict[str, Any]:
        """Those that the model's plan spreads over ranks, and that are two stacks of matrices and nothing else."""
        usual = re.compile(r"(gate_up|up|down)_proj(_bias)?")
        return {
            path: module
            for path, module in self.in_layers()
            if self.style(path, "_ep_plan") == "ep_dispatch_experts" and hasattr(module, "is_transposed")
            if all(usual.fullmatch(name) for name in module.state_dict())
        }

    @cached_property
    def transposed(self) -> set[str]:
        """The matrices that the model keeps as [in, out]. Their logical shape is [out, in], like all of ours."""
        found = [
            module.weight for _, module in self.in_layers() if type(module) is library("pytorch_utils").Conv1D
        ]
        for stacked in (each for each in self.experts.values() if each.is_transposed):
            found += [each for each in stacked.parameters() if each.ndim == 3]
        return {self.names[each] for each in found}

    @cached_property
    def routers(self) -> dict[str, int]:
        """The modules from which transformers records `router_logits`, and where in their output."""
        found = {}
        for owner in (module for module in self.model.modules() if hasattr(module, "_can_record_outputs")):
            wanted = (owner._can_record_outputs or {}).get("router_logits") or []
            for recorder in wanted if isinstance(wanted, list) else [wanted]:
                kind, within = (
                    getattr(recorder, "target_class", recorder),
                    getattr(recorder, "layer_name", ""),
                )
                for path, module in self.in_layers():
                    if kind in type(module).__mro__ and f".{(within or '').strip('.')}" in path:
                        found[path] = getattr(recorder, "index", 0)
        return found

    def _towers(self, path: str, module: nn.Module) -> Iterator[tuple[str, Any]]:
        config = self.model.config
        kinds = tuple(
            type(own)
            for key in config.sub_configs
            if re.search("vis|image|audio|vq", key) and (own := getattr(config, key)) is not None
        )
        for name, child in module.named_children():
            if isinstance(child, library().PreTrainedModel) and isinstance(child.config, kinds):
                yield path + name, child
            else:
                yield from self._towers(f"{path}{name}.", child)


class Skeleton(Anatomy):
    """Stages are copied from it, and it is never run."""

    def __init__(self, blueprint: Blueprint, dtype: torch.dtype, seed: int) -> None:
        with disable_current_modes(), torch.device("meta"):
            super().__init__(blueprint.build(dtype))
        self.blueprint, self.dtype, self._seed = blueprint, dtype, seed

    @cached_property
    def starts(self) -> dict[nn.Parameter, Init | None]:
        """Asking for them also gives the buffers their values."""
        with disable_current_modes(), explained(f"transformers can't initialise {self.blueprint.name}"):
            return initialize(self.model, self._seed)


@lru_cache(maxsize=8)
def _skeleton(blueprint: Blueprint, dtype: torch.dtype, seed: int) -> Skeleton:
    return Skeleton(blueprint, dtype, seed)


def skeleton_of(blueprint: Blueprint, dtype: torch.dtype = torch.float32, seed: int = 0) -> Skeleton:
    return _skeleton(blueprint, dtype, seed)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
