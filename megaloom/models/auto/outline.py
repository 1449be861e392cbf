"""What only the model at its real size can tell: the residual stream's shape, and what becomes of the logits."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megaloom.core.torch_private import disable_current_modes
from megaloom.models.auto.attention import Pattern
from megaloom.models.auto.blueprint import Blueprint, explained
from megaloom.models.auto.calls import Reading, logits_of, split_stream
from megaloom.models.auto.copying import partial_copy
from megaloom.models.auto.skeleton import skeleton_of
from megaloom.models.auto.survey import survey_of

_SEQUENCES, _LENGTH = 5, 7  # No other dimension is likely to have these sizes.
_HUGE = 1e6


class Ending(NamedTuple):
    """The logits are cap × tanh(scale × the head's output / cap)."""

    scale: float = 1.0
    cap: float | None = None


class Outline(NamedTuple):
    stream: tuple[int, ...] | None = None
    ending: Ending | None = None
    """None if the model does more to its head's output."""

    def stream_shape(self, sequences: int, length: int) -> tuple[int, ...]:
        sizes = {_SEQUENCES: sequences, _LENGTH: length, _SEQUENCES * _LENGTH: sequences * length}
        return tuple(sizes.get(size, size) for size in self.stream or ())


@lru_cache(maxsize=8)
def outline_of(blueprint: Blueprint) -> Outline:
    """From a pass with no layers and no weights, which costs next to nothing."""
    skeleton, survey, shapes = skeleton_of(blueprint), survey_of(blueprint), []
    with disable_current_modes(), torch.no_grad(), torch.device("cpu"), explained(blueprint.name):
        model = partial_copy(skeleton, range(0), survey.outputs, {}, torch.device("cpu")).eval()
        first = model.get_submodule(skeleton.path)[survey.order[0]]
        first.register_forward_pre_hook(
            lambda _, *arguments: shapes.append(split_stream(first.original, *arguments)[0].shape),
            with_kwargs=True,
        )
        probe = torch.zeros(())
        if skeleton.head is not None:
            # Each token meets the same values, so what depends on the token's id shows too.
            sizes = torch.tensor([1e-6, _HUGE, *torch.logspace(-2, 3, _SEQUENCES * _LENGTH - 2)])
            sizes[2::2] *= -1
            probe = sizes.view(_SEQUENCES, _LENGTH, 1).repeat(1, 1, skeleton.head.out_features)
            model.get_output_embeddings().forward = lambda _: probe.clone()
        rows = {"input_ids": torch.arange(_LENGTH).repeat(_SEQUENCES, 1) % skeleton.text_config.vocab_size}
        try:
            logits = logits_of(model, rows, Reading(), Pattern())
        except Exception:  # It needs its layers, so it gets neither a pipeline nor the fused loss.
            return Outline()
        has_bias = skeleton.head is not None and skeleton.head.bias is not None
        return Outline(tuple(shapes[0]), _fit(probe, logits, has_bias))


def _fit(outputs: Tensor, logits: Any, has_bias: bool) -> Ending | None:
    if not isinstance(logits, Tensor) or logits.shape != outputs.shape:
        return None
    scale, largest = (logits[0, 0, 0] / outputs[0, 0, 0]).item(), logits[0, 1, 0].item()
    scale = 1.0 if abs(scale - 1) < 1e-6 else scale
    cap = largest if largest < scale * _HUGE / 2 else None
    expected = scale * outputs if cap is None else cap * (scale * outputs / cap).tanh()
    fits = torch.allclose(logits, expected, rtol=1e-5, atol=0) and (scale == 1 or not has_bias)
    return Ending(scale, cap) if fits else None
