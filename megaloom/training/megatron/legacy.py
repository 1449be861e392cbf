"""Megatron's older `torch` format: a file for each model-parallel rank, with its slices under local names."""

import itertools
import re
from argparse import Namespace
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from megaloom.core.files import DamagedCheckpoint
from megaloom.models.architecture import EMBEDDING, HEAD
from megaloom.training.megatron.files import MASTER, MOMENTS, Files
from megaloom.training.megatron.parameters import Parameter, Parameters, Place, first_of
from megaloom.training.megatron.pickles import Archive, ArchivedTensor, understanding
from megaloom.training.megatron.views import Stored

_STATE, _FLAT_STATE = "model_optim_rng.pt", "distrib_optim.pt"


class Legacy(Files):
    def __init__(self, folder: Path) -> None:
        self._folder, self._load = folder, cache(Archive.load)
        self.index = min(folder.glob("mp_rank_*")) / _STATE
        self.common = self._load(Archive(self.index))

    def bind(self, model: Parameters, args: Namespace) -> None:
        super().bind(model, args)
        self._slots = cache(self._find_slots)
        self._is_flat = args.use_distributed_optimizer and "optimizer" in self.common
        for archive in self.archives():
            if not archive.path.is_file():
                raise DamagedCheckpoint(f"{archive.path} is missing.")

    def archives(self) -> list[Archive]:
        model = self._model
        ranks = list(itertools.product(range(model.tp), range(model.pp), range(model.ep)))
        flat = (self._archive(*rank, _FLAT_STATE) for rank in ranks)
        # A job that loads only the weights can do without these.
        return [*(self._archive(*rank) for rank in ranks), *(each for each in flat if each.path.is_file())]

    def surplus(self) -> list[str]:
        names = []
        for place in self._model.by_place:
            held = self._held(0, place, 0)
            mine = [each for each in self._model.by_place[place] if not self._model.expert_rank(each)]
            with understanding(self._archive(0, place.stage, 0).path):
                used = {self._name(each, held) for each in mine}
            weights = (name for name, value in held.items() if isinstance(value, ArchivedTensor))
            names += [name for name in weights if name not in used and "_extra_state" not in name]
        return names

    def weight(self, place: Place, parameter: Parameter) -> Stored:
        def slice_of(rank: int) -> Stored:
            held = self._held(rank, place, self._model.expert_rank(parameter))
            return held[self._name(parameter, held)]

        return parameter.from_slices(self._model.ranks_of(parameter), slice_of)

    def state_keys(self, place: Place, parameter: Parameter) -> Iterable[str]:
        if self._is_flat:
            return MASTER, *MOMENTS
        keys = ("momentum_buffer",) if self._args.optimizer == "sgd" else MOMENTS
        return *keys, *[MASTER] * bool(self._args.bf16 or self._args.fp16)

    def state(self, key: str, place: Place, parameter: Parameter) -> Stored:
        apart, expert_rank = self._is_apart(parameter), self._model.expert_rank(parameter)
        if self._is_flat:

            def flat_state(rank: int) -> Any:
                state = self._load(self._archive(rank, place.stage, expert_rank, _FLAT_STATE))
                return state[apart] if isinstance(state, list) else state

            return self._gathered(key, place, parameter, flat_state)

        def slice_of(rank: int) -> Stored:
            outer = self._optimizer(rank, place.stage, expert_rank, apart)
            group, number = self._slots(place.stage, apart, expert_rank)[place, parameter]
            if key == MASTER:
                return outer["fp32_from_fp16_params"][group][number]
            inner = outer.get("optimizer", outer)
            return inner["state"][inner["param_groups"][group]["params"][number]][key]

        return parameter.from_slices(self._model.ranks_of(parameter), slice_of)

    def optimizer_header(self) -> Any:
        return self.common["optimizer"]

    def _members(self, place: Place, apart: bool, expert_rank: int) -> list[Parameter]:
        """The file lists them in their order, whichever library's modules they were."""
        order = {name: number for number, name in enumerate(self._held(0, place, expert_rank))}
        return sorted(
            super()._members(place, apart, expert_rank), key=lambda each: order[self._name(each, order)]
        )

    def _find_slots(
        self, stage: int, apart: bool, expert_rank: int
    ) -> dict[tuple[Place, Parameter], tuple[int, int]]:
        """Each parameter's group, and its number in that."""
        outer = self._optimizer(0, stage, expert_rank, apart)
        slots: dict[tuple[Place, Parameter], tuple[int, int]] = {}
        places = [Place(stage, chunk) for chunk in range(self._model.vpp)]
        members = [(place, each) for place in places for each in self._members(place, apart, expert_rank)]
        for index, group in enumerate(outer.get("optimizer", outer)["param_groups"]):
            kind = not group["wd_mult"], group.get("is_decoupled_lr") or not group.get("default_config", True)
            mine = [member for member in members if self._kind_of(member[1]) == kind]
            if group["params"] and len(mine) != len(group["params"]):
                raise ValueError(
                    f"an optimizer's group has {len(group['params'])} parameters, not {len(mine)}"
                )
            slots |= {member: (index, number) for number, member in enumerate(mine) if group["params"]}
        return slots

    def _kind_of(self, parameter: Parameter) -> tuple[bool, bool]:
        """Whether it is spared the weight decay, and whether it has a rate of its own."""
        decays_anyway = self._args.apply_wd_to_qk_layernorm and re.search(
            r"\.[qk]_layernorm\.", parameter.names[0]
        )
        is_table = parameter.ours in (EMBEDDING, HEAD)
        is_spared = len(parameter.shape) == 1 and not decays_anyway
        return is_spared, is_table and self._args.decoupled_lr is not None

    def _name(self, parameter: Parameter, held: dict[str, Any]) -> str:
        names = list(parameter.names)
        if parameter.expert is not None:
            number = self._model.local_expert(parameter)
            each = [
                name.replace("mlp.linear", f"mlp.experts.local_experts.{number}.linear") for name in names
            ]
            names = [
                *each,
                *(f"{name.replace('mlp.linear', 'mlp.experts.linear')}{number}" for name in names),
            ]
        prefix = "" if parameter.stack is None else f"{parameter.stack}.layers.{parameter.local_layer}."
        return first_of([prefix + name for name in names], held)

    def _held(self, rank: int, place: Place, expert_rank: int) -> dict[str, Any]:
        with understanding((archive := self._archive(rank, place.stage, expert_rank)).path):
            return self._load(archive)[f"model{place.chunk}" if self._model.vpp > 1 else "model"]

    def _optimizer(self, rank: int, stage: int, expert_rank: int, apart: bool) -> Any:
        optimizer = self._load(self._archive(rank, stage, expert_rank))["optimizer"]
        return optimizer[apart] if isinstance(optimizer, list) else optimizer

    def _archive(self, rank: int, stage: int, expert_rank: int, name: str = _STATE) -> Archive:
        others = ((stage, self._model.pp), (expert_rank, self._model.ep))
        suffix = "".join(f"_{number:03d}" for number, size in others if size > 1)
        return Archive(self._folder / f"mp_rank_{rank:02d}{suffix}" / name)
