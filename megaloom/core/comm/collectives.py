"""All-reduce, all-gather, reduce-scatter and the rest, over a `Group`. Each starts at once and returns a `Work`."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch.distributed as dist
from torch import Tensor

from megaloom.core import settings
from megaloom.core.comm import checked, gloo
from megaloom.core.comm.group import Group, Work
from megaloom.core.comm.timeouts import GlooTransfer

_REDUCTIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}
# torch 2.13 renamed these two, and warns about the old names.
_torch_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_torch_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Transfer(NamedTuple):
    tensor: Tensor
    peer: int
    """The other rank's position in the group."""


def all_reduce(tensor: Tensor, group: Group, op: Literal["sum", "max"] = "sum") -> Work:
    """Reduce `tensor` in place."""

    def start(output: Tensor, _: Tensor) -> Work:
        return Work([dist.all_reduce(output, _REDUCTIONS[op], group.handle, async_op=True)])

    return _collective(f"all_reduce[{op}]", start, tensor, tensor, group)


def broadcast(tensor: Tensor, group: Group, source: int = 0) -> Work:
    """Give every rank the values of the one at position `source`."""

    def start(output: Tensor, _: Tensor) -> Work:
        return Work([dist.broadcast(output, group.ranks[source], group.handle, async_op=True)])

    return _collective(f"broadcast[{source}]", start, tensor, tensor, group)


def all_gather(whole: Tensor, shard: Tensor, group: Group) -> Work:
    """Fill `whole` with every rank's `shard`, in rank order. `shard` may be this rank's part of it."""

    def start(whole: Tensor, shard: Tensor) -> Work:
        if _on_gloo(whole, group):
            return gloo.all_gather(whole, shard, group)
        return Work([_torch_all_gather(whole, shard, group.handle, async_op=True)])

    _check_parts(whole, shard, group)
    return _collective("all_gather", start, whole, shard, group)


def reduce_scatter(shard: Tensor, whole: Tensor, group: Group) -> Work:
    """Sum `whole` over the ranks and leave each its part, in `shard`, which may be that part of it."""

    def start(shard: Tensor, whole: Tensor) -> Work:
        if _on_gloo(whole, group):
            return gloo.reduce_scatter(shard, whole, group)
        return Work([_torch_reduce_scatter(shard, whole, group=group.handle, async_op=True)])

    _check_parts(whole, shard, group)
    return _collective("reduce_scatter", start, shard, whole, group)


def all_to_all(
    received: Tensor,
    sent: Tensor,
    group: Group,
    received_rows: Sequence[int] | None = None,
    sent_rows: Sequence[int] | None = None,
) -> Work:
    """Give each rank its run of `sent`'s rows. Without the numbers of rows, the runs are equal."""
    width = math.prod(sent.shape[1:])
    sizes = [None if rows is None else [n * width for n in rows] for rows in (received_rows, sent_rows)]

    def start(received: Tensor, sent: Tensor) -> Work:
        if _on_gloo(sent, group):
            return gloo.all_to_all(received, sent, sizes, group)
        return Work([dist.all_to_all_single(received, sent, sizes[0], sizes[1], group.handle, async_op=True)])

    if group.size > 1 and group.recorder is None and settings.current().checked_comm:
        _check_contiguous("all_to_all", received, sent)
        guarded = gloo.unrecorded("all_to_all", start) if sent.is_cpu else start
        return checked.all_to_all(guarded, received.detach().view(-1), sent.detach().view(-1), sizes, group)
    return _collective("all_to_all", start, received, sent, group)


def exchange(sends: Sequence[Transfer], receives: Sequence[Transfer], group: Group) -> Work:
    """Start point-to-point transfers as one batch, so that crossing ones can't block each other.

    Messages have no tags: those from one rank to another are matched in order.
    """

    def start(sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]]) -> Work:
        batch = [
            dist.P2POp(operation, tensor, group.ranks[peer], group.handle)
            for operation, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for tensor, peer in transfers
        ]
        works = dist.batch_isend_irecv(batch) if batch else []
        return Work(map(GlooTransfer, works) if batch and _on_gloo(batch[0].tensor, group) else works)

    tensors = [transfer.tensor for transfer in (*sends, *receives)]
    _check_contiguous("exchange", *tensors)
    if group.recorder is not None:
        return group.recorder("send", sum(transfer.tensor.nbytes for transfer in sends))
    guarded = gloo.unrecorded("exchange", start) if tensors and tensors[0].is_cpu else start
    if settings.current().checked_comm:
        return checked.exchange(guarded, sends, receives, group)
    return guarded(sends, receives)


def barrier(group: Group) -> None:
    """Block the host until every rank has arrived. Pass the state's `host` group."""
    if group.size > 1:
        if settings.current().checked_comm:
            checked.agree("barrier", group)
        Work.waits += 1
        dist.barrier(group.handle)


def _collective(name: str, start: checked.Start, output: Tensor, source: Tensor, group: Group) -> Work:
    _check_contiguous(name, output, source)
    if group.size == 1:
        if output.data_ptr() != source.data_ptr():
            output.view(-1).copy_(source.view(-1))
        return Work()
    if group.recorder is not None:
        return group.recorder(name.partition("[")[0], max(output.nbytes, source.nbytes))
    output, source = output.detach().view(-1), source.detach().view(-1)
    if output.is_cpu:
        start = gloo.unrecorded(name, start)
    if settings.current().checked_comm:
        return checked.collective(name, start, output, source, group)
    return start(output, source)


def _on_gloo(tensor: Tensor, group: Group) -> bool:
    return tensor.is_cpu and "gloo" in dist.get_backend(group.handle)


def _check_contiguous(name: str, *tensors: Tensor) -> None:
    # NCCL refuses strided collectives, and gloo silently changes the wrong elements.
    for tensor in tensors:
        if not tensor.is_contiguous():
            raise checked.CommError(f"{name} needs contiguous tensors, but got strides {tensor.stride()}.")


def _check_parts(whole: Tensor, shard: Tensor, group: Group) -> None:
    if whole.numel() != shard.numel() * group.size or whole.dtype != shard.dtype:
        raise checked.CommError(
            f"{checked.describe(whole)} is not {group.size} parts like {checked.describe(shard)}."
        )
