"""One rank's place in the layout: its device and its groups. Library code is handed this object."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

import torch

from megaloom.core.comm.group import Group, GroupFactory, Lane
from megaloom.core.rank_grid import Layout


@dataclass(frozen=True, eq=False)
class ParallelState:
    layout: Layout
    device: torch.device
    world: Group
    host: Group
    """The world again, on the CPU, for Python objects and barriers."""
    alone: Group
    """This rank by itself."""
    tp: Group
    pp: Group
    cp: Group
    dp: Group
    dp_cp: Group
    """The ranks that hold the same dense weights and see different tokens."""
    tp_pp: Group
    tp_dp: Group
    tp_dp_cp: Group
    embedding: Group
    """The ranks of the first and the last stage. Any other is alone in it."""
    ep: Group
    expert_tp: Group
    expert_dp: Group
    expert_tp_ep: Group
    """The ranks that hold one whole copy of a layer's experts between them."""
    dense_buckets: Group
    expert_buckets: Group
    """`dp_cp` and `expert_dp` again, in the buckets' lane."""
    _factory: GroupFactory = field(repr=False)

    @classmethod
    def create(cls, layout: Layout, device: torch.device, timeout: timedelta) -> "ParallelState":
        factory = GroupFactory(device, timeout)
        dense, expert = layout.dense, layout.expert
        dense_axes = ("tp", "pp", "cp", "dp", "dp-cp", "tp-pp", "tp-dp", "tp-dp-cp")
        rank_sets = {
            "alone": [],
            "world": [list(range(layout.world_size))],
            **{axes.replace("-", "_"): dense.groups(axes) for axes in dense_axes},
            "embedding": [sorted({ranks[0], ranks[layout.last_pp_rank]}) for ranks in dense.groups("pp")],
            "ep": expert.groups("ep"),
            "expert_tp": expert.groups("tp"),
            "expert_tp_ep": expert.groups("tp-ep"),
            "expert_dp": expert.groups("dp-cp"),
        }
        groups = {name: factory.make(name, sets) for name, sets in rank_sets.items()}
        return cls(
            layout,
            device,
            host=factory.make("host", rank_sets["world"], "host"),
            dense_buckets=factory.make("dp_cp", rank_sets["dp_cp"], "buckets"),
            expert_buckets=factory.make("expert_dp", rank_sets["expert_dp"], "buckets"),
            _factory=factory,
            **groups,
        )

    def tensor_group(self, of_experts: bool) -> Group:
        return self.expert_tp if of_experts else self.tp

    def data_group(self, of_experts: bool) -> Group:
        """The ranks that hold the same weights and see different tokens, for their buckets."""
        return self.expert_buckets if of_experts else self.dense_buckets

    def subgroup(
        self, axis: str, parts: Iterable[Sequence[int]], lane: Lane = "model", of_experts: bool = False
    ) -> Group:
        """Cut each group along `axis` into `parts`, given as positions in it. All ranks must call this."""
        parts, grid = list(parts), self.layout.expert if of_experts else self.layout.dense
        sets = [[ranks[i] for i in part] for ranks in grid.groups(axis) for part in parts]
        return self._factory.make(f"part of {axis}", sets, lane)

    def destroy(self) -> None:
        self._factory.destroy()
