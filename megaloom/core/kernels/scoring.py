"""The options that every attention kernel takes."""

from typing import NamedTuple


class Scoring(NamedTuple):
    """Which keys a query sees, and how it weighs them."""

    causal: bool = True
    window: int | None = None
    """For causal attention: the most keys that a query sees, its own included."""
    scale: float | None = None
    """Default: 1 / √size."""
    dropout: float = 0.0
    soft_cap: float | None = None
    """The scores become cap × tanh(score / cap)."""
