"""Which curves count as a divergence."""

import json
import math

import numpy as np
import pytest

from megaloom import Config
from megaloom.training.monitor.divergence import LossWatch

STEPS = 400


def falling(noise=0.03):
    """As pretraining begins: steeply at first."""
    return 3 + 8 * np.exp(-np.arange(STEPS) / 30) + noise * np.random.RandomState(0).randn(STEPS)


def raised(losses, first, by, last=STEPS):
    losses = np.array(losses)
    losses[first - 1 : last] += by
    return losses


def verdict(losses, norms=None, data=None, **train):
    """The step and the number of bad ones. The watch passes through a checkpoint at each step."""
    watch = LossWatch(Config.from_dict({"train": {"steps": STEPS, **train}, "data": data or {}}))
    for step, loss in enumerate(losses, 1):
        watch.note(step, float(loss), 1.0 if norms is None else norms[step - 1])
        if watch.divergence:
            return watch.divergence[:2]
        watch.restore(json.loads(json.dumps(watch.state_dict())))
    return None


RANDOM = np.random.RandomState(1)
CURVES = {
    "healthy": (falling(), None),
    "noisy": (1.5 + 0.5 * RANDOM.randn(STEPS), None),
    "near zero": (0.7 * np.exp(-np.arange(STEPS) / 20) + RANDOM.exponential(0.01, STEPS) ** 2, None),
    "near zero and a little up": (raised(np.full(STEPS, 1e-4), 200, 0.05), None),
    "negative": (falling() - 20, None),
    "a spike of nine steps": (raised(falling(), 200, 50, 208), None),
    "a lone nan": (raised(falling(), 200, math.nan, 200), None),
    "a spike at the last step": (raised(falling(), STEPS, 50), None),
    "a small lasting rise": (raised(falling(), 200, 0.4), None),
    "a jump": (raised(falling(), 200, 2), (209, 10)),
    "a jump of a negative loss": (raised(falling() - 20, 200, 10), (209, 10)),
    "a jump while the loss falls": (raised(falling(), 60, 6), (69, 10)),
    "a blow-up at once": (raised(falling(), 3, 50), (12, 10)),
    "nan for good": (raised(falling(), 1, math.nan), (10, 10)),
    "the last two steps": (raised(falling(), STEPS - 1, 2), (STEPS, 2)),
}


@pytest.mark.parametrize(("losses", "expected"), CURVES.values(), ids=CURVES)
def test_the_verdict(losses, expected):
    assert verdict(losses) == expected


def test_a_slow_climb_is_found():
    assert verdict(raised(falling(), 251, 0.01 * np.arange(150)))


def test_without_a_threshold_only_what_is_not_finite_counts():
    assert verdict(raised(falling(), 200, 50), spike_threshold=None) is None
    assert verdict(raised(falling(), 200, math.inf), spike_threshold=None) == (209, 10)


def test_fp16_may_overflow_until_max_skipped_steps():
    norms = [math.inf] * 30 + [1.0] * STEPS
    assert verdict(falling(), norms, precision="bf16") == (10, 10)
    assert verdict(falling(), norms, precision="fp16") is None
    assert verdict(falling(), norms, precision="fp16", max_skipped_steps=25) == (25, 25)


@pytest.mark.parametrize("end", [{"until_step": 199}, {"until_tokens": 198 * 16 * 8 + 1}])
def test_a_new_phase_may_be_harder_but_hides_no_divergence(end):
    phases = [end | {"weights": [1, 0]}, {"weights": [0, 1]}]
    data = {"paths": ["a", "b"], "seq_length": 8, "phases": phases}
    assert verdict(raised(falling(), 200, 9), data=data) is None
    assert verdict(raised(falling(), 195, 9), data=data) == (204, 10)
    assert verdict(raised(raised(falling(), 200, 2), 300, 2), data=data) == (309, 10)
