"""Dynamic loss scaling for fp16 (Micikevicius et al. 2017, arXiv:1710.03740), kept on the device."""

import torch
from torch import Tensor


class LossScale:
    """Halves after an overflow, down to 1, and doubles after `window` good steps in a row."""

    def __init__(self, device: torch.device, initial: float = 2.0**16, window: int = 1000) -> None:
        self.value = torch.full((), initial, dtype=torch.float32, device=device)
        self.good_steps = torch.zeros((), dtype=torch.int64, device=device)
        self._initial, self._window = initial, window

    def reset(self) -> None:
        self.value.fill_(self._initial)
        self.good_steps.zero_()

    def update(self, overflowed: Tensor) -> None:
        good_steps = torch.where(overflowed, 0, self.good_steps + 1)
        grown = torch.where(good_steps >= self._window, self.value * 2, self.value)
        self.value.copy_(torch.where(overflowed, (self.value / 2).clamp(min=1), grown))
        self.good_steps.copy_(good_steps % self._window)
