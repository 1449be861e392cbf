"""MoE dispatch and combine: one all-to-all sends each token to its experts, and another brings the results back.

Rows only ever move by gathers, in the backward pass too. A compiler fuses those with their neighbours, and unlike
a scatter that adds they give the same bits every time.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from megaloom.core import comm
from megaloom.core.device.transfers import remember_offsets
from megaloom.core.expert_parallel.all_to_all import AllToAll
from megaloom.core.tensor_parallel.mappings import find_group
from megaloom.core.torch_private import EffectType


class ExpertRanks(NamedTuple):
    """The ranks over which a layer's experts lie."""

    key: str
    """Their group's."""
    size: int
    splits: int
    """How many of them share each expert."""


class Dispatch:
    """The routes of one microbatch through one layer. Any count may be zero: all ranks still take part.

    An expert that is split over several ranks gets the token on each, and their outputs are added here.
    """

    def __init__(
        self,
        choices: Tensor,
        num_experts: int,
        ranks: ExpertRanks,
        capacity: int | None = None,
        is_real: Tensor | None = None,
        alignment: int = 1,
        turns: Tensor | None = None,
    ) -> None:
        """`choices` is [tokens, k]. An expert takes at most `capacity` of them: lower `turns`, then earlier tokens.

        Under a capacity, tokens that are not `is_real` are dropped and take up none of it. Each expert's rows
        are filled up to a multiple of `alignment`.
        """
        self._ranks, self._copies = ranks, choices.shape[1] * ranks.splits
        per_rank = num_experts * ranks.splits // ranks.size
        # A slot is one expert on one rank. They are numbered in the order of the ranks.
        first_owners = choices // per_rank * ranks.splits
        owners = first_owners[..., None] + torch.arange(ranks.splits, device=choices.device)
        slots, slot_count = owners * per_rank + (choices % per_rank)[..., None], ranks.size * per_rank
        self._is_dropped = None
        if capacity is not None:
            self._is_dropped = _dropped(choices, num_experts, capacity, is_real, turns)
        # On one rank a dropped route only loses its weight. So no size depends on the data, and the host never waits.
        if self._is_dropped is not None and ranks.size > 1:
            slots = slots.masked_fill(self._is_dropped[..., None], slot_count)
        self._by_slot = _sorting(slots.flatten())
        sent = count_each(slots.flatten(), slot_count + 1)[:-1]
        if ranks.size == 1:
            self.ends, self._by_expert = sent.cumsum(0).int(), self._by_slot
            """Where each local expert's rows end."""
        else:
            received, self._sizes, self.ends = _exchange_counts(sent, slots.numel(), ranks.key)
            # Filling needs a row to repeat, even if none arrives.
            self._by_expert = _sort_arrivals(received, self._sizes, alignment > 1)
        self._is_filling = None
        if alignment > 1:
            self._by_expert, self.ends, self._is_filling = _filled(*self._by_expert, self.ends, alignment)

    def to_experts(self, tokens: Tensor) -> Callable[[], Tensor]:
        """Starts the dispatch. What it returns waits for this rank's rows, which are grouped by expert."""
        routes, places = self._by_slot if self._ranks.size > 1 else self._by_expert
        rows = _Gather.apply(tokens, routes // self._copies, places, self._copies)
        if self._ranks.size == 1:
            return lambda: rows
        travelling = AllToAll(rows, self._sizes, self._by_expert[1].shape[0], False, self._ranks.key)
        return lambda: _Gather.apply(travelling.finish(), *self._by_expert, 1)

    def from_experts(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Each token's outputs, mixed by `weights`, which are shaped like the choices."""
        if self._is_filling is not None:
            rows = rows.masked_fill(self._is_filling[:, None], 0)  # For the sake of its gradient.
        rows = _Gather.apply(rows, self._by_expert[1], self._by_expert[0], 1)
        if self._ranks.size > 1:
            routes, places = self._by_slot
            returned = AllToAll(rows, self._sizes, routes.shape[0], True, self._ranks.key).finish()
            rows = _Gather.apply(returned, places, routes, 1)
        if self._is_dropped is not None:
            weights = weights.masked_fill(self._is_dropped, 0)
        by_route = rows.view(*weights.shape, -1, rows.shape[1])
        return (by_route * weights.to(rows.dtype)[:, :, None, None]).sum((1, 2))


@torch.library.custom_op("megaloom::exchange_counts", mutates_args=())
def _exchange_counts(sent: Tensor, routes: int, key: str) -> tuple[Tensor, Tensor, Tensor]:
    """The rows from each rank for each local expert, the all-to-all's sizes, and where the experts' rows end."""
    group = find_group(key)
    sent = sent.contiguous().view(group.size, -1)
    comm.all_to_all(received := torch.empty_like(sent), sent, group).wait()
    ends = received.sum(0).cumsum(0).int()
    return received, torch.tensor(read_counts(sent.sum(1), received.sum(1), ends, routes), device="cpu"), ends


@_exchange_counts.register_fake
def _(sent: Tensor, routes: int, key: str) -> tuple[Tensor, Tensor, Tensor]:
    ranks = find_group(key).size
    received = sent.new_empty(ranks, sent.shape[0] // ranks)
    return received, sent.new_empty(2, ranks, device="cpu"), torch.empty_like(received[0], dtype=torch.int32)


_exchange_counts.register_effect(EffectType.ORDERED)


# Apart from the exchange, since inductor has no operation with both an effect and a size that depends on data.
@torch.library.custom_op("megaloom::sort_arrivals", mutates_args=())
def _sort_arrivals(received: Tensor, sizes: Tensor, with_spare: bool) -> tuple[Tensor, Tensor]:
    """Rows arrive grouped by sender, and the grouped GEMM wants them by expert."""
    experts = torch.arange(received.shape[1], device=received.device).repeat(len(received))
    of_rows = experts.repeat_interleave(received.flatten(), output_size=sum(sizes.tolist()[1]))
    return _sorting(torch.cat([of_rows, experts[-1:]]) if with_spare else of_rows)


@_sort_arrivals.register_fake
def _(received: Tensor, sizes: Tensor, with_spare: bool) -> tuple[Tensor, Tensor]:
    rows = torch.library.get_ctx().new_dynamic_size()
    return received.new_empty(rows), received.new_empty(rows)


def read_counts(sent: Tensor, received: Tensor, ends: Tensor, routes: int) -> tuple[list[int], list[int]]:
    """The rows to and from each rank, out of `routes`. It is a layer's one wait, so `ends` is read with them."""
    if sent.is_meta:  # A dry run has no values, and assumes balanced routing.
        balanced = [(routes + rank) // len(sent) for rank in range(len(sent))]
        return balanced, balanced
    numbers, ranks = torch.cat([sent, received, ends]).tolist(), len(sent)
    sent_rows, received_rows = numbers[:ranks], numbers[ranks : 2 * ranks]
    remember_offsets(ends, numbers[2 * ranks :])
    assert sum(sent_rows) <= routes
    return sent_rows, received_rows


def count_each(values: Tensor, size: int) -> Tensor:
    """torch.bincount, which would wait for the device to learn its size."""
    return values.new_zeros(size).index_add_(0, values, torch.ones_like(values))


def _sorting(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Which entry comes at each place of the sorted order, and the place of each entry."""
    entries = keys.argsort(stable=True)
    return entries, torch.empty_like(entries).scatter_(
        0, entries, torch.arange(keys.shape[0], device=keys.device)
    )


def _filled(
    entries: Tensor, places: Tensor, ends: Tensor, alignment: int
) -> tuple[tuple[Tensor, Tensor], Tensor, Tensor]:
    """A sorting with gaps that align each run, the runs' new ends, and where the gaps are. They repeat entry 0.

    The last run takes all that is left over, so that the length depends on no count.
    """
    length = (entries.shape[0] // alignment + ends.shape[0] + 1) * alignment
    gaps = -ends.diff(prepend=ends.new_zeros(1))[:-1] % alignment
    shifts = torch.cat([gaps.new_zeros(1), gaps]).cumsum(0)
    places = places + shifts[torch.bucketize(places, ends[:-1].long(), right=True)]
    numbers = torch.arange(places.shape[0], device=places.device)
    entries = places.new_full((length,), -1).scatter_(0, places, numbers)
    ends = torch.cat([ends[:-1] + shifts[1:], shifts.new_full((1,), length)]).int()
    return (entries.clamp(min=0), places), ends, entries < 0


def _dropped(
    choices: Tensor, num_experts: int, capacity: int, is_real: Tensor | None, turns: Tensor | None
) -> Tensor:
    queues = choices if is_real is None else choices.masked_fill(~is_real[:, None], num_experts)
    counts = count_each(queues.flatten(), num_experts + 1)
    if turns is None:
        places = _sorting(queues.flatten())[1]
    else:
        in_turn, arrivals = _sorting(turns.flatten())
        places = _sorting(queues.flatten()[in_turn])[1][arrivals]
    ahead = places.view_as(queues) - (counts.cumsum(0) - counts)[queues]
    return (ahead >= capacity) | (queues == num_experts)


class _Gather(torch.autograd.Function):
    """`rows[sources]`, which holds each row `copies` times. `places` says where, for one row after another."""

    @staticmethod
    def forward(ctx, rows: Tensor, sources: Tensor, places: Tensor, copies: int) -> Tensor:  # type: ignore[no-untyped-def]
        ctx.save_for_backward(places)
        ctx.copies = copies
        return rows.index_select(0, sources)

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[no-untyped-def]
        by_row = grad.index_select(0, ctx.saved_tensors[0])
        return by_row.unflatten(0, (-1, ctx.copies)).sum(1) if ctx.copies > 1 else by_row, None, None, None
