"""Ways to stretch rotary positions over longer sequences than a model was first trained on."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from megaloom.core.section import Section

OPTIONS = {
    "linear": (),
    "llama3": ("original_max_positions", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        "original_max_positions",
        "beta_fast",
        "beta_slow",
        "truncate",
        "attention_factor",
        "mscale",
        "mscale_all_dim",
    ),
}


class RopeScaling(Section):
    """Slows the rotation down, to stretch a model over longer sequences than it was first trained on."""

    type: Literal["linear", "llama3", "yarn"]
    """`linear` slows every frequency. `llama3` and `yarn` leave the fast ones, which tell neighbours apart."""
    factor: Annotated[float, Field(ge=1)]
    original_max_positions: PositiveInt = 8192
    """The length before stretching. For `yarn` the default is the saved model's, or else `max_positions / factor`."""
    low_freq_factor: PositiveFloat = 1.0
    """For `llama3`: a frequency with fewer turns than this over the original length is slowed in full."""
    high_freq_factor: PositiveFloat = 4.0
    """For `llama3`: one with more turns than this is left alone."""
    beta_slow: PositiveFloat = 1.0
    """For `yarn` (Peng et al. 2023, arXiv:2309.00071): like `low_freq_factor`."""
    beta_fast: PositiveFloat = 32.0
    """For `yarn`: like `high_freq_factor`."""
    truncate: bool = True
    """For `yarn`: round the band between those two outwards, to whole pairs of features."""
    attention_factor: PositiveFloat | None = None
    """For `yarn`: multiplies the turned features. Default: 1 + 0.1 × ln(`factor`), or what the next two give."""
    mscale: NonNegativeFloat = 0.0
    """With both set, the default is this one's 1 + 0.1 × mscale × ln(`factor`) over the next one's."""
    mscale_all_dim: NonNegativeFloat = 0.0
    """`deepseek_v3` also multiplies its scores by the square of this one's."""

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError(
                f"model.rope_scaling.low_freq_factor={self.low_freq_factor} must be below "
                f"high_freq_factor={self.high_freq_factor}."
            )
        if self.beta_slow > self.beta_fast:
            raise ValueError(
                f"model.rope_scaling.beta_slow={self.beta_slow} must not be above beta_fast={self.beta_fast}."
            )
        taken = OPTIONS[self.type]
        for name in self.model_dump(exclude_defaults=True, exclude={"type", "factor", *taken}):
            options = f"a factor, {', '.join(taken)}" if taken else "a factor"
            raise ValueError(f"model.rope_scaling.type={self.type} takes only {options}. Remove {name}.")
        return self

    def growth(self, mscale: float = 1.0) -> float:
        return 1 + 0.1 * mscale * math.log(self.factor)

    @property
    def magnitude(self) -> float:
        """What the turned features are multiplied by, which keeps attention as sharp as it was."""
        if self.type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.growth(self.mscale) / self.growth(self.mscale_all_dim)
        return self.growth()
