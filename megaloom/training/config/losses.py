"""The sections of the losses over two models."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    ValidationInfo,
    model_validator,
)

from megaloom.core.section import Section
from megaloom.core.urls import refuse_secrets


def _read_name(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, str | os.PathLike):
        refuse_secrets(value := os.fspath(value), f"The {info.field_name}")
    return value


_SavedModel = Annotated[str, Field(min_length=1), BeforeValidator(_read_name)]


class PreferenceConfig(Section):
    loss: Literal["dpo", "ipo", "simpo"] = "dpo"
    """Setting any of these keys turns it on."""
    beta: PositiveFloat = Field(default_factory=lambda fields: 2.0 if fields.get("loss") == "simpo" else 0.1)
    """What turns log-probabilities into rewards. Default: 0.1, and 2 for `simpo`."""
    gamma: NonNegativeFloat | None = None
    """For `simpo`: the margin by which the chosen answer's reward should lead. Default: 0.5."""
    reference: _SavedModel | None = None
    """For `dpo` and `ipo`: the frozen model to stay near, named as in `model.init_from`. Default: that one."""

    @model_validator(mode="after")
    def _check_effect(self) -> Self:
        idle = "reference" if self.loss == "simpo" else "gamma"
        if getattr(self, idle) is not None:
            raise ValueError(
                f"train.preference.{idle} has no effect with train.preference.loss={self.loss}. Remove it."
            )
        return self


class DistillConfig(Section):
    teacher: _SavedModel
    """A Hugging Face name or folder, or a run, with the same vocabulary."""
    weight: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The loss is (1 − weight) × cross-entropy + weight × temperature² × KL(teacher ‖ student)."""
    temperature: PositiveFloat = 1.0
    """Both models' logits are divided by it in the divergence."""
