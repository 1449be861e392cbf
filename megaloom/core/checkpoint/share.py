"""Deals the writing of parameters out among the ranks, so that each value is written once."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from megaloom.core import comm
from megaloom.core.checkpoint.boxes import Region, regions, volume
from megaloom.core.checkpoint.index import WEIGHTS
from megaloom.core.checkpoint.optimizer_state import loss_scale_items, state_items
from megaloom.core.checkpoint.snapshot import Item
from megaloom.core.checkpoint.source import holdings
from megaloom.core.local_model import LocalModel
from megaloom.core.optimizer import DistributedOptimizer
from megaloom.core.randomness import derive_seed


class Share:
    """The regions that this rank writes. All ranks must build it together.

    Ranks only compare what they hold, so replicas along any axis, and tied copies, need no rule of their own.
    """

    def __init__(
        self, model: LocalModel[Any], optimizer: DistributedOptimizer | None, host: comm.Group
    ) -> None:
        self._model, self._optimizer, self._is_first = model, optimizer, host.rank == 0
        held = {
            derive_seed(name, region.box): (name, region)
            for name, spec, span, _ in holdings(model, optimizer)
            for region in regions(spec, span)
        }
        sizes = {key: volume(region.box) for key, (_, region) in held.items()}
        mine = _own_regions(sizes, host)
        self._regions: dict[str, list[Region]] = defaultdict(list)
        for key, (name, region) in held.items():
            if key in mine:
                self._regions[name].append(region)

    def regions_of(self, name: str) -> list[Region]:
        return self._regions[name]

    def items(self) -> Iterator[Item]:
        """Views of the live values."""
        for name, spec, _, values in holdings(self._model, self._optimizer):
            for region in self._regions[name]:
                weights = Item(WEIGHTS, name, spec.shape, region.box, region.view(values))
                yield weights
                if self._optimizer is not None:
                    yield from state_items(self._optimizer, values, region, weights)
        if self._optimizer is not None and self._is_first:
            yield from loss_scale_items(self._optimizer)


class _Seat(NamedTuple):
    """A rank's place among those that hold a region."""

    team: int
    """The same for all regions with the same holders."""
    position: int
    holders: int


def _own_regions(sizes: dict[int, int], host: comm.Group) -> set[int]:
    """The holders of a region meet at the rank that its key names, so nobody hears of all regions."""
    claims: dict[int, list[int]] = defaultdict(list)
    for key in sizes:
        claims[key % host.size].append(key)
    holders: dict[int, list[int]] = defaultdict(list)
    for rank, keys in comm.all_to_all_objects(claims, host).items():
        for key in keys:
            holders[key].append(rank)

    seats: dict[int, dict[int, _Seat]] = defaultdict(dict)
    for key, ranks in holders.items():
        team = derive_seed(*ranks)
        for position, rank in enumerate(ranks):
            seats[rank][key] = _Seat(team, position, len(ranks))
    shared: dict[_Seat, dict[int, int]] = defaultdict(dict)
    for answers in comm.all_to_all_objects(seats, host).values():
        for key, seat in answers.items():
            shared[seat][key] = sizes[key]
    return {key for seat, held in shared.items() for key in deal(held, seat.holders)[seat.position]}


def deal(sizes: dict[int, int], writers: int) -> list[list[int]]:
    """Each writer's regions. The largest go first, each to the least loaded."""
    hands: list[list[int]] = [[] for _ in range(writers)]
    loads = [(0, writer) for writer in range(writers)]
    for key in sorted(sizes, key=lambda key: (-sizes[key], key)):
        load, writer = loads[0]
        heapq.heapreplace(loads, (load + sizes[key], writer))
        hands[writer].append(key)
    return hands
