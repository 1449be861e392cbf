"""A whole model on one device, which gives the logits of each next token through a KV cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megaloom.core.errors import UserError
from megaloom.core.kernels.kv_cache import KVCache
from megaloom.core.local_model import build_local_model
from megaloom.core.microbatch import Microbatch
from megaloom.core.sharding import describe, is_declared, spec_of
from megaloom.models.auto.limits import turns_by_length
from megaloom.models.auto.provider import TransformersProvider
from megaloom.models.auto.stage import TransformersStage
from megaloom.models.building import build_stage, whole_model_plan
from megaloom.models.families.registry import BUILT_IN
from megaloom.models.token_batch import TokenBatch
from megaloom.models.transformer import Transformer
from megaloom.training.saved_models import SavedModel

_SHORTEST_PASS = 32  # Code that was written for training may count on more than a few tokens.


class Predictor:
    def __init__(self, saved: SavedModel, device: torch.device, dtype: torch.dtype) -> None:
        self.provider, self._device = saved.provider, device
        if self.provider.objective()["name"] != "next_token":
            raise UserError(
                f"{saved.name} is no decoder-only model, so it can't continue a text. Export it instead."
            )
        plan = whole_model_plan(self.provider, device, dtype)
        stage = build_stage(self.provider, plan)
        if type(stage).forward not in (Transformer.forward, TransformersStage.forward):
            raise UserError(
                f"{type(stage).__name__} has a forward() of its own, so there is no telling how to get logits "
                "from it. To generate, subclass Transformer and override embed() or run_layers()."
            )
        for parameter in filter(is_declared, stage.parameters()):
            describe(parameter, replace(spec_of(parameter), init=0.0))  # Random values take long to draw.
        saved.load_into(build_local_model(lambda _: stage, [0], plan.state, dtype=dtype), None, plan.state)
        self._model: Any = stage.eval()

        self.max_length = self.provider.max_positions if self.provider.positions == "learned" else None
        self.uses_cache = type(self.provider) in BUILT_IN.values() or self._cache_is_faithful()
        if isinstance(self.provider, TransformersProvider) and turns_by_length(self.provider.blueprint):
            self.uses_cache = False

    def next_logits(self, tokens: Sequence[int], cache: KVCache) -> Tensor:
        """`cache` is empty, or is that of the call for all of `tokens` but the last."""
        return self._from_cache(tokens, cache) if self.uses_cache else self._from_scratch(tokens)

    def _from_cache(self, tokens: Sequence[int], cache: KVCache) -> Tensor:
        new = tokens[cache.length :]
        logits = self._logits(new, len(new) - 1, cache)
        cache.end_pass(len(new))
        return logits

    def _from_scratch(self, tokens: Sequence[int]) -> Tensor:
        # The model is causal, so what follows the tokens changes nothing.
        padding = min(_SHORTEST_PASS, self.max_length or _SHORTEST_PASS) - len(tokens)
        return self._logits([*tokens, *[0] * padding], len(tokens) - 1, None)

    @torch.no_grad()
    def _logits(self, tokens: Sequence[int], row: int, cache: KVCache | None) -> Tensor:
        model, provider, start = self._model, self.provider, cache.length if cache else 0
        ids = torch.tensor([tokens])
        sample = {"tokens": ids, "labels": ids.roll(-1), "loss_mask": torch.ones(ids.shape)}
        sample["position_ids"] = torch.arange(start, start + len(tokens))[None]
        scales = dict.fromkeys(provider.loss_weights(), torch.zeros((), device=self._device))
        microbatch = Microbatch(provider.data_step(iter([sample]), self._device), (0,), scales)
        batch = TokenBatch.of(microbatch, provider, model.stage)
        batch.cache = cache
        if isinstance(model, TransformersStage):
            return model.head(model.run((), batch)[row : row + 1])[0].cpu().double()
        hidden = model.run_layers(model.embed(batch), batch)
        return model.head(model.final_norm(hidden[row : row + 1]))[0].cpu().double()

    def _cache_is_faithful(self) -> bool:
        """Try it. A user's layers may mix tokens outside `Attention.attend`, where the cache can't see."""
        assert self.provider.vocab_size is not None
        count = min(8, self.max_length or 8)
        tokens = torch.randint(self.provider.vocab_size, (count,), generator=torch.Generator()).tolist()
        expected, cache = self._from_scratch(tokens), KVCache()
        try:
            found = [self._from_cache(tokens[:length], cache) for length in range(1, count + 1)][-1]
        except (RuntimeError, IndexError, ValueError, AssertionError):  # It can't take a single token.
            return False
        rounding = max(4 * torch.finfo(self._model.stage.dtype).eps, 1e-4)
        return bool((found - expected).norm() <= rounding * expected.norm())
