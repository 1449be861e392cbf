"""The peak memory of the fullest rank."""

from collections.abc import Iterable

from megaloom.core.optimizer.whole_matrices import ROUND_SIZE
from megaloom.core.pipeline.schedules import FIXED_CHUNKS
from megaloom.core.rank_grid import Layout
from megaloom.training.config.checks import keeps_fp8_weights
from megaloom.training.config.schema import Config
from megaloom.training.footprint.frozen import frozen_elements
from megaloom.training.footprint.kinds import Footprint
from megaloom.training.footprint.parameters import Holdings, optimizer_shards, replicas
from megaloom.training.footprint.pipeline import RankLoad, takes_turns, total
from megaloom.training.footprint.traces import Traced

_BATCH_BYTES_PER_TOKEN = 20  # A token, a label and a mask. A step holds all its micro-batches.
# Two rounds' arrivals, the stack, the iterate before and after, and two Gram matrices.
_COPIES_IN_MUON = 7


def state_bytes(config: Config, traced: Traced) -> int:
    """Of the moments and the master weight of one parameter."""
    optimizer = config.optimizer
    moments = int(optimizer.momentum > 0) if optimizer.name == "sgd" else 2
    moment = 2 if optimizer.state_precision == "bf16" else traced.wide
    master = traced.wide if traced.width < traced.wide else 0
    return moments * moment + master


def peak_footprint(
    config: Config, layout: Layout, traced: Traced, loads: Iterable[RankLoad], microbatches: int
) -> Footprint:
    parallel, optimizer = config.parallel, config.optimizer
    costs, width, wide = traced.costs, traced.width, traced.wide
    shards, is_zero3 = optimizer_shards(parallel, layout), parallel.data_parallel == "zero3"
    kept, queued = [cost.kept for cost in costs], [cost.queued for cost in costs]
    per_stage = max(cost.kept_outside for cost in costs)

    sent_width = 2 if parallel.reduce_in_bf16 else wide
    tokens = microbatches * config.train.micro_batch * config.data.seq_length / layout.cp
    messages = 3 * max(cost.sent for cost in costs) * (layout.pp > 1)  # On their way in and out.

    def footprint(load: RankLoad) -> Footprint:
        held = traced.holdings(load.counts)
        trained, owned = sum(held.trained), held.trained.shared_by(shards)
        waiting = max(
            total(live, kept) + total(late, queued) + n * per_stage for live, late, n in load.moments
        )
        *inner, in_head = (
            cost.temporaries * float(n > 0) for cost, n in zip(costs, load.counts, strict=True)
        )
        if parallel.vpp == 1 and parallel.schedule not in FIXED_CHUNKS:
            # Backward has freed a stage's later layers by the time that it recomputes the first.
            later = (kind for kind in range(1, len(inner)) if kind not in traced.recomputed)
            freed = sum(load.counts[kind] * kept[kind] for kind in later)
            inner = [size - freed * (kind in traced.recomputed) for kind, size in enumerate(inner)]
        in_block = max(inner) - load.is_last * kept[-1]
        if takes_turns(parallel) and microbatches > 1:
            in_block += max(kept[1:-1]) / 2 + max(inner[1:]) / 2  # Two passes are inside a block at once.
        # While gradients are reduced there may be a bf16 copy of them, and gloo needs room for what arrives.
        arriving = (config.train.device == "cpu") * (1 - owned / max(trained, 1))
        summing = sent_width * (parallel.reduce_in_bf16 + arriving)

        if is_zero3:
            # The ends stay all-gathered for the step. One block runs while the next is prefetched and the one
            # before is freed, whose gradients then take a while to reduce-scatter.
            blocks = total(load.counts, [cost.blocks for cost in costs])
            block, block_trained = held.largest_block
            keeps = parallel.keep_gathered and microbatches > 1
            whole, whole_trained = (sum(held.all), trained) if keeps else held.ends
            if not keeps:
                in_block += block * min(blocks, 3) * width + block_trained * (min(blocks, 2) * wide + summing)
                in_head += block * min(blocks, 1) * width
            working = (
                waiting
                + max(in_block, in_head)
                + whole * width
                + whole_trained * wide
                + held.ends[1] * summing
            )
        else:
            working = max(waiting + max(in_block, in_head), trained * summing)
        working += 2 * (sum(held.all) - held.ends[0]) * keeps_fp8_weights(config)
        working += messages + tokens * _BATCH_BYTES_PER_TOKEN
        # Muon has only one moment.
        state = owned * state_bytes(config, traced) - held.for_muon.shared_by(shards) * wide
        return Footprint(
            (held.all.shared_by(shards) if is_zero3 else sum(held.all)) * width,
            (owned if is_zero3 else trained) * wide,
            0 if optimizer.offload and config.train.device != "cpu" else state,
            max(working, _muon_workspace(held, replicas(layout).dense, shards.dense) * width),
        )

    peak = max(map(footprint, set(loads)), key=sum)
    frozen, passing = (elements * width for elements in frozen_elements(config, layout))
    return peak._replace(weights=peak.weights + frozen, activations=peak.activations + passing)


def _muon_workspace(held: Holdings, ranks: int, shards: int) -> float:
    """Elements, during the update."""
    elements, copies = sum(held.for_muon), ranks // shards
    mine = max(held.largest_matrix, min(ROUND_SIZE / copies, elements / ranks))
    return (_COPIES_IN_MUON + copies) * mine + min(elements, copies * mine)
