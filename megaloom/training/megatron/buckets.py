"""Where each parameter lies in the flat buckets of Megatron's distributed optimizer, which keep no names."""

import math
from argparse import Namespace
from collections.abc import Sequence
from typing import NamedTuple

from megaloom.models.architecture import EMBEDDING
from megaloom.training.megatron.parameters import Parameter, Parameters, Place

_ALIGNMENT = 64


class Spot(NamedTuple):
    bucket: int
    start: int


def spots_in(
    lengths: Sequence[int], members: Sequence[Parameter], model: Parameters
) -> dict[Parameter, Spot]:
    """For buckets whose lengths were stored. `members` are in the order of registration."""
    spots, bucket, end = {}, 0, 0
    for member in reversed(members):
        if end <= lengths[bucket] <= _aligned(end) and bucket + 1 < len(lengths):
            bucket, end = bucket + 1, 0
        spots[member] = Spot(bucket, _aligned(end))
        end = _aligned(end) + _size(member, model)
    if bucket + 1 != len(lengths) or not end <= lengths[bucket] <= _aligned(end):
        raise ValueError(
            f"the model's parameters don't fill the optimizer's buckets of {list(lengths)} elements"
        )
    return spots


def starts_in(
    length: int, members: Sequence[Parameter], model: Parameters, place: Place, args: Namespace
) -> dict[Parameter, int]:
    """For buckets that were stored end to end, and so have to be closed by Megatron's rule."""
    limit: float = args.ddp_bucket_size or max(40_000_000, 1_000_000 * args.data_parallel_size)
    if args.ddp_num_buckets:
        chunks = (model.trained_at(each, 0) for each in model.by_place if each.stage == place.stage)
        limit = sum(_size(member, model) for chunk in chunks for member in chunk) // args.ddp_num_buckets
    if not args.overlap_grad_reduce or place != Place(0, 0):
        limit = math.inf
    is_shared = any(each.is_copy for part in model.by_place.values() for each in part)
    starts, closed, end = {}, 0, 0
    for member in reversed(members):
        if is_alone := is_shared and member.ours == EMBEDDING:
            closed, end = closed + _aligned(end), 0
        starts[member] = closed + _aligned(end)
        end = _aligned(end) + _size(member, model)
        if end >= limit or is_alone:
            closed, end = closed + end, 0
    if closed + end != length:
        raise ValueError(
            f"the model's parameters take {closed + end:,} of the optimizer's {length:,} elements"
        )
    return starts


def _size(member: Parameter, model: Parameters) -> int:
    return math.prod(member.local_shape(model.ranks_of(member)))


def _aligned(position: int) -> int:
    return -(-position // _ALIGNMENT) * _ALIGNMENT
