"""DDP and ZeRO-1 (Rajbhandari et al. 2019, arXiv:1910.02054): all-reduce or reduce-scatter beside backward."""

from collections import Counter
from typing import Any

from torch import Tensor

from megaloom.core import comm
from megaloom.core.data_parallel import passes
from megaloom.core.data_parallel.bucket import Bucket
from megaloom.core.data_parallel.strategy import DataParallel, Options, Sink, group_parameters
from megaloom.core.errors import UserError
from megaloom.core.local_model import LocalModel
from megaloom.core.sharding import spec_of
from megaloom.core.state import ParallelState


class OverlappedBuckets(DataParallel):
    """A bucket leaves once the last backward pass of every stage that holds its parameters is done with them.

    Autograd reports that once a pass, however often a parameter was used. For one that was not used, the
    end of the pass says so.
    """

    def __init__(self, model: LocalModel[Any], state: ParallelState, options: Options) -> None:
        super().__init__(model, state, options)
        self._positions = {bucket: index for index, bucket in enumerate(self.buckets)}
        self._gradients = {sink: sink.bucket.gradient(sink.parameter) for sink in self._sinks.values()}
        self._held_by = {
            index: [self._sinks[parameter] for parameter in stage.parameters() if parameter in self._sinks]
            for index, stage in model.stages.items()
        }
        for sink in self._sinks.values():
            sink.watch()
        self._closing: set[Sink] = set()
        self._begin_step()

    def accumulator(self, sink: Sink) -> Tensor:
        if self._positions[sink.bucket] < len(self._reductions):
            own_loop = self.options.own_loop
            switch = "pass overlap=False" if own_loop else "set parallel.overlap_grad_reduce=false"
            raise UserError(
                f"A gradient for {sink.name} arrived after its bucket had left. Register the parameter in "
                f"every stage that uses it, pass use_reentrant=False to checkpoints that share it, or {switch}."
            )
        return self._gradients[sink]

    def on_gradient(self, sink: Sink) -> None:
        self._note_outermost()  # If nothing has told of it, the first pass to get here counts.
        if sink in self._closing and passes.current() == self._outermost:
            self._close(sink)

    def _make_buckets(self, model: LocalModel[Any]) -> list[Bucket]:
        # Backward runs roughly against the order of declaration.
        trained = [parameter for parameter in model.parameters.values() if parameter.requires_grad][::-1]
        size = self.options.bucket_elements(self.state.device)
        buckets = []
        for parameters in group_parameters(trained, size):
            everyone, alone = self.state.data_group(spec_of(parameters[0]).of_experts), self.state.alone
            shards, replicas = (everyone, alone) if self.options.strategy == "zero1" else (alone, everyone)
            bucket = Bucket(parameters, shards, replicas)
            bucket.fill(model.take_value, self.options.offload)
            bucket.attach_gradients(bucket.new_gradients(bucket.size))
            buckets.append(bucket)
        return buckets

    def _begin_step(self) -> None:
        self._open_uses = Counter(sink.bucket for sinks in self._held_by.values() for sink in sinks)
        self._reductions: list[comm.Work] = []

    def _begin_pass(self, stage: int, is_last: bool) -> None:
        self._closing = set(self._held_by[stage]) if is_last and self.options.overlap else set()

    def _end_pass(self) -> None:
        for sink in list(self._closing):
            self._close(sink)

    def _close(self, sink: Sink) -> None:
        self._closing.remove(sink)
        self.backlog.add(lambda: self._end_use(sink.bucket))

    def _end_use(self, bucket: Bucket) -> None:
        self._open_uses[bucket] -= 1
        self._launch_ready()

    def _launch_ready(self) -> None:
        # Every rank must issue these in the same order, so a finished bucket waits for the ones before it.
        while len(self._reductions) < len(self.buckets):
            bucket = self.buckets[len(self._reductions)]
            if self._open_uses[bucket]:
                break
            self._reductions.append(self._start_sum(bucket.gradients, bucket, scatter=bucket.shards.size > 1))

    def _reduce(self) -> None:
        self._open_uses.clear()
        self._launch_ready()
        for work in self._reductions:
            work.wait()

    def _unreduce(self) -> None:
        if self._reductions:
            self._reduce()
            for bucket in self.buckets:
                # One rank keeps each sum as its term.
                bucket.gradients[: bucket.share.start] = bucket.gradients[bucket.share.stop :] = 0
            self._begin_step()

    def _clear(self) -> None:
        for work in self._reductions:
            work.wait()
        for bucket in self.buckets:
            bucket.gradients.zero_()
        self._begin_step()
