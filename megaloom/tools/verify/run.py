"""A verification from start to end: which runs it takes, and what their differences add up to."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from megaloom.core.device.hardware import gpu_count
from megaloom.core.errors import RankFailed, UserError
from megaloom.tools.verify import causes, compare, layouts
from megaloom.tools.verify.compare import Comparison, Kind, Recorded, computed, first_mismatch
from megaloom.tools.verify.launchers import LaunchedRanks, run_here, scratch_folder
from megaloom.tools.verify.on_cuda import verify_on_cuda
from megaloom.tools.verify.record import Job, job_of
from megaloom.tools.verify.trial import STEPS, Trial, make_trial
from megaloom.tools.verify.verdict import Check, Verdict, row_of
from megaloom.training import launch
from megaloom.training.config.schema import Config

Outcome = tuple[Check, str | None]
"""A row of the table and, if it failed, why."""


def verify(
    config: Config,
    nproc: int | None = None,
    *,
    tolerance: float | None = None,
    vary_microbatch: bool = True,
    device: Literal["cpu", "cuda"] | None = None,
) -> Verdict:
    """Compare a few steps under the config's layout with the same steps on one process.

    It starts `nproc` CPU ranks. Under a launcher it uses that job's ranks instead, and all must call it.
    With `device="cuda"` it checks the CUDA path, in the config's own precision, on a stand-in if there is no GPU.
    """
    if device not in (None, "cpu", "cuda"):
        raise UserError(f"device={device!r} is not known. Use cpu or cuda.")
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise UserError(f"The tolerance {tolerance} must be a number above 0, such as 1e-6.")
    if nproc is not None and nproc < 1:
        raise UserError(f"nproc={nproc} must be at least 1.")

    def check(scratch: Path, ranks: int | None, launched: LaunchedRanks | None) -> Verdict:
        if device == "cuda":
            return verify_on_cuda(config, ranks, scratch, launched, tolerance)
        trial = make_trial(config, ranks, scratch, on_cpu=launched is None or device == "cpu")
        return _Verification(trial, scratch, launched, tolerance or trial.tolerance).run(vary_microbatch)

    if not LaunchedRanks.exist():
        with scratch_folder() as scratch:
            return check(scratch, nproc, None)
    if nproc not in (None, launch.world_size()):
        raise UserError(
            f"nproc={nproc}, but a launcher has started {launch.world_size()} ranks. Leave it out."
        )
    if device == "cuda" and not gpu_count():
        raise UserError(
            "This machine has no GPU, and the stand-in starts its own ranks. Run it with no launcher."
        )
    launched = LaunchedRanks(device or (None if config.train.device == "auto" else config.train.device))
    return launched.lead(lambda scratch: check(scratch, launched.size, launched))


class _Verification:
    def __init__(self, trial: Trial, scratch: Path, launched: LaunchedRanks | None, tolerance: float) -> None:
        self._trial, self._tolerance, self._saved = trial, tolerance, scratch / "checkpoints"
        self._is_local = launched is None
        self._on_ranks: Callable[[Job, int], Recorded] = run_here if launched is None else launched.run
        self._plain = layouts.on_one_process(trial.config)
        # What fails here is no matter of layout, so it is raised as it would be in training.
        self._reference = run_here(job_of(self._plain), 1)

    def run(self, vary_microbatch: bool) -> Verdict:
        config, ranks = self._trial.config, self._trial.ranks
        numbers = f"in {config.train.precision}"
        verdict = Verdict(layouts.describe(config, ranks), self._trial.changes, (), numbers=numbers)
        try:
            run = self._on_ranks(job_of(config, save_to=self._saved), ranks)
        except (UserError, RankFailed) as error:
            stopped = Check("ranks finish", False, "one process does, but the layout does not")
            return replace(verdict, checks=(stopped,), cause=str(error))

        comparisons = self._compare(run)
        checks = self._rows(comparisons)
        if mismatch := first_mismatch(comparisons, self._tolerance):
            return replace(verdict, checks=checks, cause=self._explain(mismatch))
        outcomes = [self._resume(run), *([self._other_microbatch()] if vary_microbatch else [])]
        cause = next((why for _, why in outcomes if why), None)
        return replace(verdict, checks=(*checks, *(check for check, _ in outcomes)), cause=cause)

    def _compare(self, run: Recorded) -> list[Comparison]:
        """Up to the first step with a mismatch. After it everything differs, which tells nothing."""
        comparisons = list(compare.compare(run, self._reference))
        if (mismatch := first_mismatch(comparisons, self._tolerance)) is None:
            return comparisons
        comparisons = [comparison for comparison in comparisons if comparison.step <= max(mismatch.step, 1)]
        may_be_data = mismatch.kind in ("loss", "gradients")
        if may_be_data and (changed := compare.changed_by_data_step(mismatch.step, run, self._reference)):
            return [changed, *comparisons]
        return comparisons

    def _rows(self, comparisons: Sequence[Comparison]) -> tuple[Check, ...]:
        first, steps = self._reference.steps[1], max(comparison.step for comparison in comparisons)
        scopes: dict[Kind, str] = {
            "initial weights": f"{len(self._reference.initial.tensors)} parameters",
            "samples": f"{steps * self._trial.config.train.global_batch_size} sequences",
            "loss": ", ".join(first.by_rank[0].losses),
            "gradients": f"{len(first.gradients.tensors)} parameters, before clipping",
            "gradient norm": "on every rank",
            "weights": f"after each of {steps} steps" if steps > 1 else "after the step",
            "replicas": "every copy of a weight or gradient",
        }
        return tuple(
            row_of(kind, scope, [found for found in comparisons if found.kind == kind], self._tolerance)
            for kind, scope in scopes.items()
        )

    def _explain(self, mismatch: Comparison) -> str:
        culprit = self._culprit(mismatch)
        layout = self._trial.config.parallel.layout(self._trial.ranks)
        alone = "" if culprit is None else f"\nIt takes only {culprit} to bring this about."
        return causes.explain(mismatch, layout, culprit) + alone

    def _culprit(self, mismatch: Comparison) -> str | None:
        """The first setting that brings about the same kind of mismatch by itself."""
        candidates = list(layouts.one_at_a_time(self._trial.config, self._trial.ranks))
        if len(candidates) == 1:
            return candidates[0][0]
        if not self._is_local:
            return None
        for name, config, ranks in candidates:
            try:
                found = first_mismatch(self._compare(run_here(job_of(config), ranks)), self._tolerance)
            except (UserError, RankFailed):
                continue  # Not every setting can run without the others.
            if found is not None and found.kind == mismatch.kind:
                return name
        return None

    def _resume(self, unbroken: Recorded) -> Outcome:
        """The last step again from the checkpoint before it, under the same layout and on one process."""
        config, ranks = self._trial.config, self._trial.ranks

        def comparisons() -> Iterable[Comparison]:
            resumed = self._on_ranks(job_of(config, resume_from=self._saved), ranks)
            # Both runs have one layout, so each rank must have met the very same samples.
            views = zip(resumed.steps[STEPS].by_rank, unbroken.steps[STEPS].by_rank, strict=True)
            for rank, (ours, theirs) in enumerate(views):
                if ours.samples != theirs.samples:
                    yield Comparison("samples", STEPS, "samples", math.inf, ranks=(rank,))
            yield from computed(resumed, unbroken)
            yield from computed(run_here(job_of(self._plain, resume_from=self._saved), 1), unbroken)

        scope = "under this layout and on one process"
        return self._outcome("save and resume", scope, comparisons, "after a resume", causes.RESUME)

    def _other_microbatch(self) -> Outcome:
        train = self._plain.train
        size = 1 if train.micro_batch > 1 else train.global_batch_size
        config = self._plain.updated(train={"micro_batch_size": size})
        return self._outcome(
            "microbatch size",
            f"{size} against {train.micro_batch}, on one process",
            lambda: computed(run_here(job_of(config), 1), self._reference),
            f"with train.micro_batch_size={size}",
            "is a loss a mean over its microbatch? Add a sum, and give its count in loss_counts(). If the "
            "samples of a microbatch are meant to see each other, pass --same-microbatch.",
        )

    def _outcome(
        self, name: str, scope: str, comparisons: Callable[[], Iterable[Comparison]], when: str, guess: str
    ) -> Outcome:
        try:
            compared = list(comparisons())
        except (UserError, RankFailed) as error:
            return Check(name, False, "the run stops"), f"{when} the run stops.\n{error}"
        check = row_of(name, scope, compared, self._tolerance)
        return check, None if check.passed else f"{when}, the first to differ is {check.detail}: {guess}"
