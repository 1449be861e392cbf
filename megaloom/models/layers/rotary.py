"""Rotary position embedding (RoPE; Su et al. 2021, arXiv:2104.09864).

Feature i is paired with feature i + size/2, as in Hugging Face's models.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from megaloom.core.kernels.numerics import wide
from megaloom.models.layer_config import RopeConfig
from megaloom.models.rope_scaling import RopeScaling


class Rotary(NamedTuple):
    cos: Tensor
    """[batch or 1, sequence, 1, rotated size / 2]"""
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, config: RopeConfig, dtype: torch.dtype) -> "Rotary":
        # Computed afresh in fp64. A stored table could be cast along with the model, and blur far positions.
        angles = positions[:, :, None, None] * _frequencies(config, positions.device)
        cos, sin = angles.cos(), angles.sin()
        if config.scaling is not None and (magnitude := config.scaling.magnitude) != 1:
            cos, sin = cos * magnitude, sin * magnitude
        return cls(cos.to(wide(dtype)), sin.to(wide(dtype)))

    def rotate(self, heads: Tensor) -> Tensor:
        """`heads` is [batch, sequence, heads, size]. Features beyond the rotated size stay as they are."""
        half = self.cos.shape[-1]
        first, second, rest = heads.split([half, half, heads.shape[-1] - 2 * half], dim=-1)
        turned = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return torch.cat([part.to(heads.dtype) for part in (*turned, rest) if part.shape[-1]], dim=-1)


def _frequencies(config: RopeConfig, device: torch.device) -> Tensor:
    """Each pair's angle from one position to the next."""
    exponents = torch.arange(0, config.size, 2, dtype=torch.float64, device=device)
    frequencies = config.theta ** (-exponents / config.size)
    scaling = config.scaling
    if scaling is None:
        return frequencies
    slowed = frequencies / scaling.factor
    if scaling.type == "linear":
        return slowed
    if scaling.type == "yarn":
        first, last = _yarn_band(config, scaling)
        return torch.lerp(
            frequencies, slowed, ((exponents / 2 - first) / (last - first or 0.001)).clamp(0, 1)
        )
    turns = frequencies * scaling.original_max_positions / math.tau
    kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    return torch.lerp(slowed, frequencies, kept.clamp(0, 1))


def _yarn_band(config: RopeConfig, scaling: RopeScaling) -> tuple[float, float]:
    """The pairs between which slowing sets in: those that make `beta_fast` and `beta_slow` turns."""
    first, last = (
        config.size
        / 2
        * math.log(scaling.original_max_positions / (turns * math.tau))
        / math.log(config.theta)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, config.size - 1)
