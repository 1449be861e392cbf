"""Stretches of a run, given in steps, samples or tokens, and the samples that each step reads."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from typing import Any

UNITS = ("steps", "samples", "tokens")


def check_one_unit(fields: Any, section: str, prefix: str = "") -> None:
    """Refuse a length, such as the one that `warmup_` starts the keys of, that is given twice."""
    keys = [prefix + unit for unit in UNITS] if isinstance(fields, dict) else []
    given = [f"{section}.{key}={fields[key]}" for key in keys if fields.get(key) not in (None, 0, "0")]
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} give the same length. Keep one.")


def without_replaced_units(base: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`--train.steps 10` takes the place of a file's `train.tokens`, and so on for each length."""
    kept = dict(base)
    for name in ("train", "optimizer"):
        if isinstance(old := base.get(name), dict) and isinstance(new := changes.get(name), dict):
            replaced = {
                key.removesuffix(unit) + other
                for key, value in new.items()
                for unit in UNITS
                for other in UNITS
                if key.endswith(unit) and value is not None
            }
            kept[name] = {key: value for key, value in old.items() if key not in replaced}
    return kept


def step_ranges(text: str | None) -> list[range]:
    """The steps that text such as `100-110,250` names."""
    ranges = []
    for part in text.split(",") if text else ():
        found = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", part)
        if not found or not 1 <= int(found[1]) <= int(found[2] or found[1]):
            raise ValueError("it should be steps from 1 on, or rising ranges of them, as in 100-110,250")
        ranges.append(range(int(found[1]), int(found[2] or found[1]) + 1))
    return ranges


def read_steps(value: Any, key: str) -> str | None:
    """Checks a key that names steps. A number or a list is as good as text."""
    if value is None:
        return None
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    try:
        step_ranges(text)
    except ValueError as rule:
        raise ValueError(f"{key}={text}: {rule}.") from None
    return text or None


class BatchPlan:
    """The batch size of every step. It follows from the config alone, so it is the same under any layout."""

    def __init__(self, stages: Iterable[tuple[int, int | None, int | None]], final_size: int) -> None:
        """A stage is a size, and either the last step that has it or the samples after which it ends."""
        self._steps, self._samples, self._sizes = [0], [0], []
        for size, last_step, last_sample in stages:
            step, sample = self._steps[-1], self._samples[-1]
            count = last_step - step if last_step else -((sample - (last_sample or 0)) // size)
            if count > 0:  # A batch may reach across the whole of a short stage.
                self._steps.append(step + count)
                self._samples.append(sample + count * size)
                self._sizes.append(size)
        self._sizes.append(final_size)

    def samples_of(self, step: int) -> range:
        return range(self.samples_after(step - 1), self.samples_after(step))

    def samples_after(self, step: int) -> int:
        stage = bisect_right(self._steps, step) - 1
        return self._samples[stage] + (step - self._steps[stage]) * self._sizes[stage]

    def steps_within(self, samples: int) -> int:
        """The most whole steps that read no more than this."""
        stage = bisect_right(self._samples, samples) - 1
        return self._steps[stage] + (samples - self._samples[stage]) // self._sizes[stage]

    def sizes_from(self, step: int) -> list[int]:
        return self._sizes[bisect_left(self._steps, step) - 1 :]
