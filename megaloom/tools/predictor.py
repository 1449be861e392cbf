"""A saved model, whole on one device, ready for forward passes."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from megaloom.core.errors import UserError
from megaloom.core.local_model import build_local_model
from megaloom.core.microbatch import Microbatch
from megaloom.core.sharding import describe, is_declared, spec_of
from megaloom.models.building import build_stage, whole_model_plan
from megaloom.training.inference.passes import Passes, check_decoder
from megaloom.training.saved_models import SavedModel


def load_predictor(saved: SavedModel, device: torch.device, dtype: torch.dtype) -> Passes:
    provider = saved.provider
    if provider.objective()["name"] != "next_token":
        raise UserError(
            f"{saved.name} is no decoder-only model, so it can't continue a text. Export it instead."
        )
    plan = whole_model_plan(provider, device, dtype)
    stage = build_stage(provider, plan)
    check_decoder(provider, [stage], "generate")
    for parameter in filter(is_declared, stage.parameters()):
        describe(parameter, replace(spec_of(parameter), init=0.0))  # Random values take long to draw.
    saved.load_into(build_local_model(lambda _: stage, [0], plan.state, dtype=dtype), None, plan.state)

    @torch.no_grad()
    def execute(microbatches: Sequence[Microbatch]) -> None:
        for microbatch in microbatches:
            stage((), microbatch)

    return Passes(provider, {0: stage.eval()}, plan.state, execute)
