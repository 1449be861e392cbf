"""How the next token is chosen."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import torch
from torch import Tensor

from megaloom.core.errors import UserError
from megaloom.core.randomness import derive_seed


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 100
    temperature: float = 0.0
    """0 is greedy decoding, which always takes the likeliest token."""
    top_p: float = 1.0
    """Nucleus sampling: draw from the fewest tokens that together have this much probability."""
    seed: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.max_new_tokens, Integral) or self.max_new_tokens < 0:
            raise UserError(
                f"max_new_tokens={self.max_new_tokens!r}: it should be a whole number, 0 or more."
            )
        if not isinstance(self.temperature, Real) or not 0 <= self.temperature < math.inf:
            raise UserError(
                f"temperature={self.temperature!r}: it should be 0, for greedy decoding, or more."
            )
        if not isinstance(self.top_p, Real) or not 0 < self.top_p <= 1:
            raise UserError(f"top_p={self.top_p!r}: it should be above 0, and at most 1.")
        if not isinstance(self.seed, Integral | None):
            raise UserError(f"seed={self.seed!r}: it should be a whole number.")

    def generator(self, prompt: int) -> torch.Generator:
        """Each prompt has its own, on the host, so its tokens depend on neither its batch nor its rank."""
        generator = torch.Generator()
        return generator.manual_seed(
            generator.seed() if self.seed is None else derive_seed(int(self.seed), prompt)
        )

    def choose(self, logits: Tensor, uniform: Tensor) -> Tensor:
        """A token for each row of logits, given a draw from [0, 1). It is -1 where they are no numbers."""
        largest, likeliest = logits.max(1)
        is_sound = largest.isfinite()
        if self.temperature == 0:
            return torch.where(is_sound, likeliest, -1)
        chances = ((logits.double() - largest[:, None]) / self.temperature).softmax(1)
        if self.top_p < 1:
            falling, tokens = chances.sort(descending=True, stable=True)
            before = falling.cumsum(1) - falling
            chances = torch.zeros_like(chances).scatter_(1, tokens, falling * (before < self.top_p))
        ends = chances.cumsum(1)
        drawn = ((ends > uniform[:, None] * ends[:, -1:]) & (chances > 0)).byte().argmax(1)
        return torch.where(is_sound, drawn, -1)
