"""The layouts that are worth a prediction. Whether each is legal is for the trainer's own checks to say."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from megaloom.core.pipeline.schedules import FIXED_CHUNKS
from megaloom.models.auto.provider import TransformersProvider
from megaloom.training.config.schema import Config

Choice = dict[str, Any]

_SWITCHES = ("overlap_tp", "overlap_ep", "keep_gathered")
_MAX_PP, _MAX_VPP = 64, 8
_MAX_INTRICATE_PP = 32  # Beyond it only plain 1F1B is tried, since simulating the others gets slow.
_MIN_CONTEXT_TOKENS = 2048  # Of a sequence on one rank, for a cp above 2.


class Candidates:
    """Whole `parallel` sections. Keys that are `pinned`, or that the planner doesn't choose, stay the config's."""

    def __init__(self, config: Config, gpus: int, gpus_per_node: int, pinned: Collection[str]) -> None:
        self._config, self._gpus, self._node, self._pinned = config, gpus, gpus_per_node, pinned
        self._own = config.parallel.model_dump()

    def __iter__(self) -> Iterator[Choice]:
        # These two only make sense for the sizes that they were written for.
        reset = [key for key in ("layers_per_stage", "shard_size") if key not in self._pinned]
        kept = self._own | dict.fromkeys(reset) | {key: False for key in _SWITCHES if key not in self._pinned}
        for tp, cp, pp in self._sizes():
            choices = (self._tensor(tp, cp), self._context(cp), self._pipeline(pp), self._experts(tp, pp))
            for parts in itertools.product(*choices, self._data(tp, pp)):
                yield kept | {key: value for part in parts for key, value in part.items()}

    def faster(self, section: Choice) -> Iterator[Choice]:
        """The same layout with each combination of the switches that hide or save its communication."""
        sends_tokens = (
            self._config.model.sparse_passes and section["ep"] * (section["expert_tp"] or section["tp"]) > 1
        )
        suits = {
            "overlap_tp": section["sequence_parallel"],
            "overlap_ep": sends_tokens and section["schedule"] in ("1f1b", "interleaved"),
            "keep_gathered": section["data_parallel"] == "zero3",
        }
        options = (self._options(key, [False, True] if suits[key] else [False]) for key in _SWITCHES)
        for values in itertools.product(*options):
            yield section | dict(zip(_SWITCHES, values, strict=True))

    def _sizes(self) -> Iterator[tuple[int, int, int]]:
        longest = max(self._config.data.seq_length // _MIN_CONTEXT_TOKENS, 2)
        deepest = min(self._config.model.num_layers, _MAX_PP)
        for tp in self._options("tp", _divisors(self._gpus, self._node)):
            for cp in self._options("cp", _divisors(self._gpus // tp, longest)):
                for pp in self._options("pp", _divisors(self._gpus // (tp * cp), deepest)):
                    yield tp, cp, pp

    def _tensor(self, tp: int, cp: int) -> list[Choice]:
        can_split = tp > 1 and self._config.data.seq_length % (cp * tp) == 0
        # Sequence parallelism costs one more all-gather. With a cp above 1, the memory it saves matters more.
        can_split &= not isinstance(self._config.model, TransformersProvider)
        splits = self._options("sequence_parallel", [True, False] if can_split and cp == 1 else [can_split])
        return [{"tp": tp, "sequence_parallel": split} for split in splits]

    def _context(self, cp: int) -> list[Choice]:
        methods = self._options("context_parallel", ["ring", "all_to_all"] if cp > 1 else ["ring"])
        return [{"cp": cp, "context_parallel": method} for method in methods]

    def _pipeline(self, pp: int) -> list[Choice]:
        # The embedding and the head may each take a layer's place.
        chunks = min(_MAX_VPP, (self._config.model.num_layers + 2) // pp)
        is_intricate = 1 < pp <= _MAX_INTRICATE_PP
        vpps = range(1, max(chunks, 1) + 1) if is_intricate else range(1, 2)
        fixed = {name: [vpp] for name, vpp in FIXED_CHUNKS.items()}
        schedules = ["1f1b", *(name for name, vpp in FIXED_CHUNKS.items() if is_intricate and vpp in vpps)]
        if "dualpipe_v" in schedules and not self._config.model.sparse_passes:
            schedules.remove("dualpipe_v")  # With no all-to-all to hide, ZB-V idles less.
        return [
            {"pp": pp, "vpp": vpp, "schedule": schedule}
            for schedule in self._options("schedule", schedules)
            for vpp in self._options("vpp", fixed.get(schedule, vpps))
        ]

    def _experts(self, tp: int, pp: int) -> list[Choice]:
        model, in_stage = self._config.model, self._gpus // pp
        if not model.sparse_passes:
            return [{}]
        return [
            {"ep": ep, "expert_tp": expert_tp}
            for expert_tp in self._options("expert_tp", [None, 1] if tp > 1 else [None])
            for ep in self._options("ep", _divisors(model.num_experts, in_stage // (expert_tp or tp)))
        ]

    def _data(self, tp: int, pp: int) -> list[Choice]:
        # ZeRO-1 beats DDP on both counts. ZeRO-3 (FSDP) all-gathers for every micro-batch, and a pipeline has many.
        strategies = ["zero1", "zero3"] if pp == 1 and tp < self._gpus else ["zero1"]
        return [{"data_parallel": strategy} for strategy in self._options("data_parallel", strategies)]

    def _options(self, key: str, values: Sequence[Any]) -> Sequence[Any]:
        return [self._own[key]] if key in self._pinned else values


def _divisors(number: int, limit: int) -> list[int]:
    return [1, *(size for size in range(2, min(number, limit) + 1) if number % size == 0)]
