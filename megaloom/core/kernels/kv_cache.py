"""Generation a token at a time, with a KV cache."""

import torch
from torch import Tensor

from megaloom.core.kernels.attention import Scoring, attend
from megaloom.core.kernels.numerics import wide


class KVCache:
    """What layers keep of earlier tokens, so that generation computes only the new ones."""

    def __init__(self) -> None:
        self.length = 0
        """Tokens in the passes that have ended."""
        self._past: list[tuple[Tensor, ...]] = []
        self._current: list[tuple[Tensor, ...]] = []

    def recall(self) -> tuple[Tensor, ...]:
        """What the same call kept in the pass before, if there was one.

        Calls are told apart by their order in the pass, so a module may attend twice, or serve two layers.
        """
        return self._past.pop(0) if self.length else ()

    def keep(self, *tensors: Tensor) -> None:
        self._current.append(tensors)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, sinks: Tensor | None = None
    ) -> Tensor:
        """Causal attention for a prompt, and after that for one token a pass."""
        if not (past := self.recall()):
            self.keep(key, value)
            return attend(query, key, value, scoring, sinks=sinks)
        assert query.shape[1] == 1
        key, value = torch.cat([past[0], key], dim=1), torch.cat([past[1], value], dim=1)
        if scoring.window is not None:
            key, value = key[:, -scoring.window :], value[:, -scoring.window :]
        self.keep(key, value)
        # The token sees everything, so a group's heads can stand in as rows, with no mask and no repeating.
        rows = query.reshape(len(query), key.shape[2], -1, query.shape[3]).to(wide(query.dtype))
        scores = rows @ key.permute(0, 2, 3, 1).to(rows.dtype) * (scoring.scale or query.shape[3] ** -0.5)
        if scoring.soft_cap is not None:
            scores = (scores / scoring.soft_cap).tanh() * scoring.soft_cap
        weights = scores.softmax(-1)
        if sinks is not None:
            weights *= (scores.logsumexp(-1) - sinks.view(rows.shape[1:3])).sigmoid()[..., None]
        return (weights.to(value.dtype) @ value.transpose(1, 2)).reshape(*query.shape[:3], -1)

    def end_pass(self, tokens: int) -> None:
        self.length, self._past, self._current = self.length + tokens, self._current, []
