"""How long collectives take, given where a group's ranks sit."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from megaloom.core.rank_grid import Grid, Layout
from megaloom.tools.plan.hardware import Hardware, Link
from megaloom.training.footprint.traces import BLOCK_GROUPS


@dataclass(frozen=True)
class Route:
    """Methods take the bytes of the whole tensor, and give seconds."""

    hardware: Hardware
    size: int
    neighbours: int
    """How many of the ranks share a node."""

    def first(self, size: int) -> "Route":
        """The route of a run of neighbours in this group."""
        return Route(self.hardware, size, min(self.neighbours, size))

    def across(self, size: int) -> "Route":
        """The route between such runs."""
        return Route(self.hardware, self.size // size, max(self.neighbours // size, 1))

    def time(self, operation: str, size: float) -> float:
        kinds = {"all_reduce": self.all_reduce, "all_to_all": self.all_to_all, "send": self.send}
        return kinds.get(operation, self.gather)(size)

    def gather(self, size: float, calls: float = 1) -> float:
        """An all-gather or a reduce-scatter. Rings leave a node through the ports of all its members."""
        if self.size == 1:
            return 0
        rate = min(self.hardware.node_link.gb_per_s, self._link.gb_per_s * self.neighbours)
        return self._transfer(size * (1 - 1 / self.size), rate, calls * math.log2(self.size))

    def all_reduce(self, size: float, calls: float = 1) -> float:
        return 2 * self.gather(size, calls)

    def all_to_all(self, size: float) -> float:
        """`size` is what one rank has to give away, its own part included."""
        if self.size == 1:
            return 0
        near, far = size * (self.neighbours - 1) / self.size, size * (1 - self.neighbours / self.size)
        return max(self._transfer(near, self.hardware.node_link.gb_per_s, 1), self.send(far))

    def send(self, size: float) -> float:
        return 0 if self.size == 1 else self._transfer(size, self._link.gb_per_s, 1)

    @property
    def _link(self) -> Link:
        link = self.hardware.node_link if self.neighbours == self.size else self.hardware.network
        assert link is not None
        return link

    def _transfer(self, size: float, gb_per_s: float, hops: float) -> float:
        return size / (gb_per_s * 1e9 * self.hardware.efficiency.links) + hops * self._link.latency_us * 1e-6


@lru_cache(maxsize=4096)
def _placement(axes: str, grid: Grid, node: int) -> tuple[int, int]:
    """A group's size, and its fewest ranks on the first node."""
    inner = [grid.axes.index(axis) for axis in axes.split("-")]
    places = np.array(np.unravel_index(np.arange(min(node, math.prod(grid.sizes))), grid.sizes, order="F"))
    _, counts = np.unique(np.delete(places, inner, axis=0), axis=1, return_counts=True)
    return math.prod(grid.sizes[axis] for axis in inner), int(counts.min())


class Network:
    """The routes of a layout."""

    def __init__(self, layout: Layout, hardware: Hardware) -> None:
        def along(axes: str, of_experts: bool = False) -> Route:
            grid = layout.expert if of_experts else layout.dense
            return Route(hardware, *_placement(axes, grid, hardware.gpus_per_node))

        self.hardware = hardware
        self.pp, self.dp, self.expert_dp = along("pp"), along("dp-cp"), along("dp-cp", of_experts=True)
        self.in_blocks = {name: along(*group) for name, group in BLOCK_GROUPS.items()}

    def exposed(self, communication: float, beside: float) -> float:
        """What communication costs if it overlaps so many seconds of computation."""
        return communication - self.hardware.efficiency.overlap * min(communication, beside)
