"""What gloo needs: direct transfers, which are faster than its own collectives, and guards against its faults."""

import sys
from collections.abc import Callable, Sequence
from typing import ParamSpec

import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from megaloom.core.comm.group import Group, Work
from megaloom.core.comm.timeouts import GlooTransfer
from megaloom.core.torch_private import enable_record_function, profiler_enabled

P = ParamSpec("P")

_TAG = 1  # Keeps these apart from the group's other point-to-point messages.
# gloo abandons a transfer whose handle is collected, and the peer then waits for ever. That would happen to
# a model that is dropped while its last step's weights arrive, so handles stay here until they are waited on.
_in_flight: set[Work] = set()


def all_gather(whole: Tensor, shard: Tensor, group: Group) -> Work:
    parts = whole.view(group.size, -1)
    pending = [work for peer in _peers(group) for work in _swap(shard, parts[peer], peer, group)]
    if parts[group.rank].data_ptr() != shard.data_ptr():
        parts[group.rank].copy_(shard)
    return _kept(Work(pending))


def reduce_scatter(shard: Tensor, whole: Tensor, group: Group) -> Work:
    parts = whole.view(group.size, -1)
    received = {peer: shard.new_empty(shard.shape) for peer in _peers(group)}
    pending = [work for peer in received for work in _swap(parts[peer], received[peer], peer, group)]

    def add_up() -> None:
        if parts[group.rank].data_ptr() != shard.data_ptr():
            shard.copy_(parts[group.rank])
        for part in received.values():
            shard.add_(part)

    return _kept(Work(pending, add_up))


def all_to_all(received: Tensor, sent: Tensor, sizes: Sequence[Sequence[int] | None], group: Group) -> Work:
    """`sizes` are those of the two tensors' parts, or None for equal ones.

    gloo's own sends before it receives. Its notice that it is ready to receive then queues behind its data, and the
    two directions of a link take turns.
    """
    incoming, outgoing = (
        flat.split(list(parts or [len(flat) // group.size] * group.size))
        for flat, parts in zip((received, sent), sizes, strict=True)
    )
    pending = [work for peer in _peers(group) for work in _swap(outgoing[peer], incoming[peer], peer, group)]
    incoming[group.rank].copy_(outgoing[group.rank])
    return _kept(Work(pending))


def unrecorded(name: str, start: Callable[P, Work]) -> Callable[P, Work]:
    """`start`, of which a profiler sees only the launch, as `name`.

    gloo writes an operation's end time into the profiler's memory, even if the profiler has since freed it.
    """

    def guarded(*args: P.args, **kwargs: P.kwargs) -> Work:
        if not profiler_enabled():
            return start(*args, **kwargs)
        with record_function(name):
            enable_record_function(False)
            try:
                return start(*args, **kwargs)
            finally:
                enable_record_function(True)

    return guarded


def finish_transfers() -> None:
    """For the end of a process: a slower peer still needs this rank's part. A rank that failed leaves at once."""
    if not hasattr(sys, "last_value"):
        for work in list(_in_flight):
            work.wait()


def _kept(work: Work) -> Work:
    _in_flight.add(work)
    return Work([work], lambda: _in_flight.remove(work))


def _peers(group: Group) -> list[int]:
    return [peer for peer in range(group.size) if peer != group.rank]


def _swap(outgoing: Tensor, incoming: Tensor, peer: int, group: Group) -> list[GlooTransfer]:
    rank = group.ranks[peer]
    works = dist.irecv(incoming, rank, group.handle, _TAG), dist.isend(outgoing, rank, group.handle, _TAG)
    return [GlooTransfer(work) for work in works]
