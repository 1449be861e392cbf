"""What a checkpoint would hold now, read from the ranks' memory. Unlike a save, it writes to no master."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from megaloom.core import comm
from megaloom.core.checkpoint import boxes
from megaloom.core.checkpoint.boxes import Box, Region
from megaloom.core.checkpoint.buffers import BuffersToSave
from megaloom.core.checkpoint.index import BUFFERS
from megaloom.core.checkpoint.reader import as_bytes
from megaloom.core.checkpoint.share import Share
from megaloom.core.data_parallel.bucket import cut, shift
from megaloom.core.data_parallel.sharded_bucket import stored_part
from megaloom.core.local_model import LocalModel
from megaloom.core.optimizer import DistributedOptimizer
from megaloom.core.state import ParallelState


class LiveWeights:
    """A `TensorSource` on the device. All ranks must build it, and read the same boxes in the same order.

    `dtype_of` gives the dtype to read a parameter in. One that is wider than its own gets the masters' bits.
    """

    def __init__(
        self,
        model: LocalModel[Any],
        optimizer: DistributedOptimizer,
        state: ParallelState,
        dtype_of: Callable[[str], torch.dtype],
    ) -> None:
        self._model, self._optimizer, self._state, self._dtype_of = model, optimizer, state, dtype_of
        self.shapes = {name: spec.shape for name, spec in model.specs.items()}
        # A gather that is under way writes to the values, and shares the links with ours.
        optimizer.await_parameters()
        self._share = Share(model, optimizer, state.host)

    def read(self, name: str, box: Box) -> Tensor:
        out = torch.zeros(boxes.shape_of(box), dtype=self._dtype_of(name), device=self._state.device)
        for region in self._share.regions_of(name):
            if boxes.volume(common := boxes.intersect(box, region.box)):
                out[boxes.relative(common, box)] = self._values(name, region, common, out.dtype)
        # One rank has each value, and the others zero. As bytes, the sum changes no bit.
        comm.all_reduce(as_bytes(out), self._state.world).wait()
        return out

    def _values(self, name: str, region: Region, box: Box, dtype: torch.dtype) -> Tensor:
        parameter, part = self._model.parameters[name], boxes.relative(box, region.box)
        span, stored = stored_part(parameter)
        if (shard := self._optimizer.shards.get(parameter)) is None:
            return region.view(stored)[part]
        values = region.view(cut(stored, shift(shard.span, -span.start)))[part]
        if dtype == values.dtype:
            return values
        self._optimizer.settle()
        masters = region.view(shard.master)[part].to(values.device)
        # What was written to the parameter since the last step is newer than its master.
        return torch.where(masters.to(values.dtype) == values, masters, values)


def live_buffers(model: LocalModel[Any], state: ParallelState, names: Collection[str]) -> dict[str, Tensor]:
    """Copies of these buffers, on the device. All ranks must call this."""
    if not names:
        return {}
    items = BuffersToSave(model, state).items(state.host)
    mine = {
        each.name: each.values.clone() for each in items if each.section == BUFFERS and each.name in names
    }
    found = comm.merge_objects(mine, state.host)
    return {name: found[name].to(state.device) for name in names}
