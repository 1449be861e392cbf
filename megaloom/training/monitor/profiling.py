"""Traces of chosen steps, from torch's profiler."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.profiler import ProfilerActivity, profile, record_function

from megaloom.core.pipeline.actions import Slot, passes_in
from megaloom.core.pipeline.executor import Timed
from megaloom.core.torch_private import profiler_enabled
from megaloom.training.callbacks import Callback, Run
from megaloom.training.config.lengths import step_ranges
from megaloom.training.config.train import ProfileConfig
from megaloom.training.monitor.timeline import PASSES


class Profiler(Callback):
    """Writes one trace for each range of steps."""

    def __init__(self, section: ProfileConfig) -> None:
        self._ranges = step_ranges(section.steps)
        self._profile: profile | None = None

    def before_step(self, run: Run) -> None:
        if not self._is_chosen(run.step):
            self._write(run)  # The range's last steps may have been left out by train.skip_data.
        elif self._profile is None:
            kernels = [ProfilerActivity.CUDA] if run.config.train.device == "cuda" else []
            self._profile = profile(activities=[ProfilerActivity.CPU, *kernels], record_shapes=True)
            self._profile.start()
            self._first = run.step
        if self._profile is not None:
            self._last, self._label = run.step, record_function(f"step {run.step}")
            self._label.__enter__()

    def after_step(self, run: Run) -> None:
        if self._profile is not None:
            self._label.__exit__(None, None, None)
            if not self._is_chosen(run.step + 1):
                self._write(run)

    def on_rollback(self, run: Run) -> None:
        self._write(run)

    def on_end(self, run: Run) -> None:
        self._write(run)

    def close(self) -> None:
        if self._profile is not None:
            self._profile.stop()

    def _is_chosen(self, step: int) -> bool:
        return any(step in steps for steps in self._ranges)

    def _write(self, run: Run) -> None:
        trace, self._profile = self._profile, None
        if trace is not None:
            trace.stop()
            path = run.config.run_dir / "profile" / f"steps_{self._first}-{self._last}_rank_{run.rank}.json"
            path.parent.mkdir(exist_ok=True)
            trace.export_chrome_trace(str(path))


def with_phase_names(timed: Timed) -> Timed:
    """Also labels each phase in the trace, if any profiler is recording."""
    if not profiler_enabled():
        return timed

    @contextmanager
    def labelled(what: str | Slot) -> Iterator[None]:
        if not isinstance(name := what, str):
            name = " and ".join(
                f"{PASSES[type(p)]} (stage {p.stage}, microbatch {p.microbatch})" for p in passes_in(name)
            )
        with record_function(name), timed(what):
            yield

    return labelled
