"""Forward passes that end in something other than a loss."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megaloom.core import comm
from megaloom.core.batch import slice_batch
from megaloom.core.device.transfers import to_device
from megaloom.core.errors import UserError
from megaloom.core.kernels.kv_cache import KVCache
from megaloom.core.microbatch import Microbatch
from megaloom.core.pipeline import Stage
from megaloom.core.state import ParallelState
from megaloom.models.auto.limits import turns_by_length, why_only_whole_texts
from megaloom.models.auto.provider import TransformersProvider
from megaloom.models.auto.stage import TransformersStage
from megaloom.models.families.registry import BUILT_IN
from megaloom.models.provider import ModelProvider
from megaloom.models.token_batch import TokenBatch
from megaloom.models.transformer import Transformer

Reading = Callable[[Tensor, Any, TokenBatch], Any]
"""Takes what a provider's `loss` takes, and returns what is wanted of the microbatch."""

_SHORTEST_PASS = 32  # Code that was written for training may count on more than a few tokens.


def check_decoder(provider: ModelProvider, stages: Iterable[Stage], wanted: str) -> None:
    """Refuse a model whose last stage can't be told to end otherwise. `wanted` completes "it can't"."""
    if provider.objective()["name"] != "next_token":
        raise UserError(f"{type(provider).__name__} is no decoder-only model, so it can't {wanted}.")
    for stage in stages:
        if type(stage).forward not in (Transformer.forward, TransformersStage.forward):
            raise UserError(
                f"{type(stage).__name__} has a forward() of its own, so there is no telling how to get logits "
                f"from it. To {wanted}, subclass Transformer and override embed() or run_layers()."
            )


@contextmanager
def evaluating(stages: Iterable[nn.Module]) -> Iterator[None]:
    stages = list(stages)
    # A provider may keep a part, such as a frozen one, in evaluation mode throughout.
    modes = {module: module.training for stage in stages for module in stage.modules()}
    for stage in stages:
        stage.eval()
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for stage in stages:
            stage.train(modes[stage])
        for module, was_training in modes.items():
            module.training = was_training


@dataclass
class Passes:
    """All ranks must make the same calls, inside `evaluating`. Each data-parallel rank brings its own tokens."""

    provider: ModelProvider
    stages: Mapping[int, Any]
    state: ParallelState
    execute: Callable[[Sequence[Microbatch]], object]
    """Takes microbatches through all stages."""

    @property
    def max_length(self) -> int | None:
        return self.provider.max_positions if self.provider.positions == "learned" else None

    @property
    def depends_on_length(self) -> bool:
        """Whether a longer text in the same microbatch would change a text's result."""
        return isinstance(self.provider, TransformersProvider) and turns_by_length(self.provider.blueprint)

    def padded_length(self, length: int) -> int:
        """The next that the layout can split."""
        unit = self.state.tp.size * (2 * self.state.cp.size if self.state.cp.size > 1 else 1)
        return math.ceil(max(length, min(_SHORTEST_PASS, self.max_length or _SHORTEST_PASS)) / unit) * unit

    def run(
        self,
        samples: Sequence[dict[str, Tensor]],
        readings: Sequence[Reading],
        caches: Sequence[KVCache] = (),
    ) -> list[Any]:
        """What each reading made of its sample. Ranks without the last stage get none."""
        device, found = self.state.device, list[Any]()
        scales = dict.fromkeys(self.provider.loss_weights().keys() - {"mtp"}, torch.zeros((), device=device))

        def end(reading: Reading, *given: Any) -> None:
            found.append(reading(*given))

        microbatches = []
        for index, (sample, reading) in enumerate(zip(samples, readings, strict=True)):
            batch, cache = self.provider.data_step(iter([sample]), device), caches[index] if caches else None
            if cache is None:
                batch = slice_batch(batch, self.provider.sequence_fields(), self.state.cp)
            microbatches.append(Microbatch(batch, (0,), scales, ending=partial(end, reading), cache=cache))
        self.execute(microbatches)
        return found

    def sample(self, tokens: Tensor, positions: range, labels: Tensor | None = None) -> dict[str, Tensor]:
        """Further tokens are padding. They repeat the last position, since frequencies may follow the largest."""
        last = min(positions.stop, self.max_length or positions.stop) - 1
        ids = torch.arange(positions.start, positions.start + tokens.shape[1]).clamp(max=max(last, 0))
        return {
            "tokens": tokens,
            "labels": tokens.roll(-1, 1) if labels is None else labels,
            "loss_mask": torch.ones(tokens.shape),
            "position_ids": ids.expand_as(tokens).contiguous(),
        }

    def next_logits(self, texts: Sequence[Tensor], caches: Sequence[KVCache] = ()) -> list[Tensor]:
        """For each batch of texts, [sequences, length], the last stage's logits of what follows.

        The `caches` are empty, or are those of the call for all tokens but the last. With none, all are run again.
        """
        samples, readings = [], []
        for index, tokens in enumerate(texts):
            start = caches[index].length if caches else 0
            # The model is causal, so what follows the tokens changes nothing.
            padding = 0 if caches else self.padded_length(tokens.shape[1]) - tokens.shape[1]
            new = nn.functional.pad(tokens[:, start:], (0, padding))
            samples.append(self.sample(new, range(start, tokens.shape[1])))
            readings.append(partial(_logits_at, tokens.shape[1] - start - 1))
        logits = self.run(samples, readings, caches)
        for cache, tokens in zip(caches, texts, strict=False):
            cache.end_pass(tokens.shape[1] - cache.length)
        return logits

    def from_last_stage(self, mine: Tensor | None, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """On every rank's host: the results of each data-parallel rank, [dp, *shape]. It waits for the device."""
        state = self.state
        everyone = torch.zeros(state.dp.size, *shape, dtype=dtype, device=state.device)
        if mine is not None and state.tp.rank == state.cp.rank == 0:
            everyone[state.dp.rank] = mine
        comm.all_reduce(everyone, state.world).wait()
        return everyone.cpu()

    def can_use_cache(self) -> bool:
        """Ask anew for new weights. With those of a fresh model, what a cache misses may pass for rounding."""
        if isinstance(self.provider, TransformersProvider) and why_only_whole_texts(self.provider.blueprint):
            return False
        return type(self.provider) in BUILT_IN.values() or self._cache_is_faithful()

    def _cache_is_faithful(self) -> bool:
        """Try it. A user's layers may mix tokens outside `Attention.attend`, where the cache can't see."""
        assert self.provider.vocab_size is not None
        shape = self.state.tp.size, min(8, self.max_length or 8)
        tokens = torch.randint(self.provider.vocab_size, shape, generator=torch.Generator())
        expected, caches = self.next_logits([tokens]), [KVCache()]
        failures: list[Exception] = []
        with _despite_failures(self.stages.values(), failures, self.state.device):
            for length in range(1, shape[1] + 1):
                found = self.next_logits([tokens[:, :length]], caches)
        differs = to_device(torch.tensor([bool(failures)]), self.state.device).int()
        for ours, right in zip(found, expected, strict=False):
            rounding = max(4 * torch.finfo(next(iter(self.stages.values())).stage.dtype).eps, 1e-4)
            differs += ~((ours.double() - right.double()).norm() <= rounding * right.double().norm())
        comm.all_reduce(differs, self.state.world).wait()
        return not differs.item()


def _logits_at(column: int, hidden: Tensor, head: Any, microbatch: TokenBatch) -> Tensor:
    return head(microbatch.tp.to_residual(microbatch.whole(hidden)[:, column].contiguous()))


@contextmanager
def _despite_failures(
    stages: Iterable[Stage], failures: list[Exception], device: torch.device
) -> Iterator[None]:
    """A stage that can't take a single token passes zeros on, since the next one is waiting for it."""

    def forward(stage: Stage, inputs: tuple[Tensor, ...], microbatch: Microbatch) -> tuple[Tensor, ...]:
        try:
            return type(stage).forward(stage, inputs, microbatch)
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            failures.append(error)
            specs = stage.output_specs(microbatch)
            return tuple(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in specs)

    stages = list(stages)
    for stage in stages:
        stage.forward = partial(forward, stage)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for stage in stages:
            del stage.forward
