"""A user's data set may draw from the global generators of torch, numpy and Python. Samples must not depend on them."""

import random
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from megaloom.core.randomness import all_seeded

Scope = Callable[..., AbstractContextManager[object]]
"""What surrounds the making of a sample, given its key. With none, the generators go on as they are."""


def seeded_sample(*key: object) -> AbstractContextManager[object]:
    return all_seeded(*key) if key else nullcontext()


def unseeded(*_: object) -> AbstractContextManager[object]:
    return nullcontext()


def global_states() -> tuple[Any, ...]:
    _, words, *rest = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), np.asarray(words).tobytes(), rest
