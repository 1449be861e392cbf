"""A micro-batch: what a stage is given on each forward pass, and where it leaves its losses."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from torch import Tensor

from megaloom.core.errors import UserError, suggest
from megaloom.core.kernels.kv_cache import KVCache


class Name:
    """A text that differs between layers. A string would be a constant of the graph, so each would compile anew."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


Added = tuple[list[tuple[str, Tensor]], list[Tensor], list[tuple[str | Name, Tensor]]]


class Output(NamedTuple):
    """What a model has made of a microbatch."""

    hidden: Tensor
    """The residual stream after the final norm."""
    head: Any


Ending = Callable[[Tensor, Any, Any], None]
"""Takes what a provider's `loss` takes."""


@dataclass
class Microbatch:
    batch: Any
    """What the data step returned."""
    seed: tuple[int, ...]
    """The key of this microbatch's random streams."""
    scales: Mapping[str, Tensor]
    """For each named loss, what its sum is multiplied by: loss scale × weight / count."""
    sums: list[tuple[str, Tensor]] = field(default_factory=list)
    scaled: list[Tensor] = field(default_factory=list)
    """Scalars to start the backward pass from that already include their scale."""
    tallies: list[tuple[str | Name, Tensor]] = field(default_factory=list)
    ending: Ending | None = None
    """What the last stage calls in the place of the provider's `loss`."""
    frozen: Output | None = None
    """On the last stage: the output of the provider's `frozen_model`."""
    cache: KVCache | None = None
    """In generation, the tokens before these."""
    is_steady: bool = False
    """Whether a pass without gradients comes again with these shapes in every step, and so repays a compilation."""

    def add_loss(self, name: str, total: Tensor) -> None:
        """Add a sum, not a mean, to a main or auxiliary loss. It must be the same on all tensor-parallel ranks."""
        self.sums.append((name, total))

    def add_tally(self, name: str | Name, counts: Tensor) -> None:
        """Add to counts that are summed over all ranks after a training step. Recompute and evaluation add none."""
        self.tallies.append((name, counts.detach()))

    def blank(self) -> Self:
        """A copy to which nothing has been added."""
        blank = copy.copy(self)
        blank.sums, blank.scaled, blank.tallies = [], [], []
        return blank

    def extend(self, added: "Added") -> None:
        """Take over what was added to a blank copy."""
        for all_so_far, new in zip(self.added, added, strict=True):
            all_so_far.extend(new)  # type: ignore[attr-defined]

    @property
    def added(self) -> "Added":
        return self.sums, self.scaled, self.tallies

    def scale(self, name: str) -> Tensor:
        if name not in self.scales:
            raise UserError(
                f"The model adds to the loss {name!r}, which the provider's loss_weights() does not list. "
                + suggest(name, self.scales)
            )
        return self.scales[name]
