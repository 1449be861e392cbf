"""A verification of the CUDA path, in the run's own precision and compiled: on GPUs, or on the stand-in."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from megaloom.core.device.hardware import gpu_count, gpu_name
from megaloom.core.device.stand_in import is_stand_in
from megaloom.core.errors import RankFailed, UserError
from megaloom.tools import cuda_stand_in
from megaloom.tools.cuda_stand_in.driver import BeyondStandIn
from megaloom.tools.verify import causes, layouts
from megaloom.tools.verify.compare import Kind, Recorded, compare, computed, first_mismatch
from megaloom.tools.verify.launchers import LaunchedRanks, run_here
from megaloom.tools.verify.record import Job, job_of
from megaloom.tools.verify.trial import STEPS, make_trial, with_layout_dependent
from megaloom.tools.verify.verdict import Check, Verdict, row_of
from megaloom.training import launch
from megaloom.training.config.checks import with_device_choices
from megaloom.training.config.schema import Config

TOLERANCES = {"fp64": 1e-10, "fp32": 1e-4, "fp16": 0.02, "bf16": 0.06, "fp8": 0.35}
_FLOOR = 0.02  # Of the largest gradient. In 16 bits, a smaller one is mostly the rounding of larger terms.
_LOSS_SCALE = 256  # The usual first ones overflow, and such a step has no gradients to compare.


def verify_on_cuda(
    config: Config, ranks: int | None, scratch: Path, launched: LaunchedRanks | None, tolerance: float | None
) -> Verdict:
    if gpu_count():
        on_stand_in = is_stand_in(torch.device("cuda"))
        return _Verification(config, ranks, scratch, tolerance, on_stand_in, launched).run()
    cuda_stand_in.library.build()
    # This process may have started the server that its ranks are forked from, so another takes the lead.
    return launch.run_ranks(1, _lead_on_stand_in, job_of(config).config, ranks, scratch, tolerance)[0]


def _lead_on_stand_in(
    config: dict[str, Any], ranks: int | None, scratch: Path, tolerance: float | None
) -> Verdict:
    os.environ["OMP_NUM_THREADS"] = "1"
    cuda_stand_in.activate_for_ranks()
    return _Verification(Config.from_dict(config), ranks, scratch, tolerance, on_stand_in=True).run()


class _Failed(Exception):
    """Nothing after it is worth checking. Its text is the cause."""


class _Verification:
    def __init__(
        self,
        config: Config,
        ranks: int | None,
        scratch: Path,
        tolerance: float | None,
        on_stand_in: bool,
        launched: LaunchedRanks | None = None,
    ) -> None:
        trial = make_trial(config, ranks, scratch, on_cpu=True)
        self._ranks, self._notes, self._saved = trial.ranks, list(trial.changes), scratch / "checkpoints"
        self._on_ranks: Callable[[Job, int], Recorded] = run_here if launched is None else launched.run
        self._shares_gpus = not on_stand_in and launched is None and trial.ranks > gpu_count()
        self._on_stand_in, self._checks, self._waits = on_stand_in, list[Check](), Counter[str]()

        train = self._numbers(config)
        self._own = with_layout_dependent(trial.config, config).updated(train=train)
        self._exact = trial.config
        if (model := trial.config.model).num_experts > model.top_k:
            self._exact = trial.config.updated(model=model.all_experts())
            self._notes.append(
                "For the comparison each token takes every expert, or rounding would pick others."
            )
        self._comparable = self._exact.updated(train=train)
        self._tolerance = tolerance or max(TOLERANCES[train["precision"]], trial.tolerance)

    def run(self) -> Verdict:
        cause = None
        with mock.patch.dict(os.environ, {"MEGALOOM_SHARE_GPUS": "1"} if self._shares_gpus else {}):
            try:
                self._check()
            except _Failed as failure:
                cause = str(failure)
        times = {line: "once" if count == 1 else f"{count} times" for line, count in self._waits.items()}
        waits = tuple(f"{line}, {often} a step" for line, often in times.items())
        layout = layouts.describe(self._own, self._ranks)
        return Verdict(layout, tuple(self._notes), tuple(self._checks), cause, self._where(), waits)

    def _numbers(self, config: Config) -> dict[str, Any]:
        """The keys of `train` that decide which kernels run."""
        if self._on_stand_in and config.train.precision == "auto":
            config = config.updated(train={"precision": "bf16"})
        train = with_device_choices(config, torch.device("cuda")).train
        numbers = train.model_dump(include={"device", "precision", "fp8_scaling", "compile", "kernels"})
        if self._on_stand_in and train.kernels != "torch":
            numbers["kernels"] = "torch"
            self._notes.append(
                f"The kernels are torch's, since the stand-in can't run those of {train.kernels}."
            )
        return numbers | {"initial_loss_scale": min(train.initial_loss_scale, _LOSS_SCALE)}

    def _where(self) -> str:
        train = self._own.train
        numbers = f"in {train.precision}{', compiled' * bool(train.compile)}"
        if self._on_stand_in:
            return f"{numbers}, on a stand-in for the CUDA driver. No GPU ran"
        shared = f", {gpu_count()} shared by all ranks" * self._shares_gpus
        return f"{numbers}, on {gpu_name()}{shared}"

    def _check(self) -> None:
        # Eager first, since a compiled graph has no lines to name.
        is_compiled = self._own.train.compile
        with self._stage("eager steps", f"{STEPS} steps and an evaluation"):
            eager = self._own.updated(train={"compile": False})
            run = self._take(eager, None if is_compiled else self._saved)
        self._note_waits(run)
        races = [race for findings in run.findings for race in findings.races]
        self._checks.append(Check("streams", not races, "a race" if races else "no race in the eager steps"))
        if races:
            raise _Failed(
                f"{races[0]} use one tensor on two streams, in no fixed order. Is a wait_stream() missing?"
            )
        if is_compiled:
            with self._stage("compiled steps", f"{STEPS} steps"):
                run = self._take(self._own, self._saved)
            self._note_waits(run)
        comparable = run
        if job_of(self._own) != job_of(self._comparable):
            with self._stage("steps to compare", "with the changes above"):
                comparable = self._take(self._comparable)
        self._compare(comparable)
        self._resume(run)

    def _take(self, config: Config, save_to: Path | None = None, resume_from: Path | None = None) -> Recorded:
        return self._on_ranks(replace(job_of(config, save_to, resume_from), is_watched=True), self._ranks)

    @contextmanager
    def _stage(self, name: str, scope: str | None = None) -> Iterator[None]:
        try:
            yield
        except (UserError, RankFailed) as error:
            if str(error).startswith(BeyondStandIn.OPENING):
                raise
            self._checks.append(Check(name, False, "the run stops"))
            is_place = str(error).startswith(("at ", "in "))
            raise _Failed(f"the run stops {error}" if is_place else str(error)) from None
        if scope is not None:
            self._checks.append(Check(name, True, scope))

    def _note_waits(self, run: Recorded) -> None:
        found: Counter[str] = Counter()
        for findings in run.findings:
            found |= findings.waits
        # Compiled code repeats the eager waits under another name, so it counts only if it has more.
        if found.total() > self._waits.total():
            self._waits |= found

    def _reference(self) -> Recorded:
        try:
            return run_here(job_of(layouts.on_one_process(self._exact)), 1)
        except (UserError, RankFailed):
            self._notes.append("The model does not run on a CPU in fp64, so the one process is eager CUDA.")
        with self._stage("one process"):
            plain = layouts.on_one_process(self._comparable).updated(train={"compile": False})
            return run_here(replace(job_of(plain), is_watched=True), 1)

    def _compare(self, run: Recorded) -> None:
        reference = self._reference()
        # Adam magnifies the rounding in small gradients, so after the first step only the losses are compared.
        early = ("gradients", "gradient norm")
        everything = compare(run, reference, _FLOOR)
        comparisons = [found for found in everything if found.step <= 1 or found.kind not in early]
        scopes: dict[Kind, str] = {
            "initial weights": f"{len(reference.initial.tensors)} parameters",
            "samples": f"{STEPS * self._own.train.global_batch_size} sequences",
            "loss": f"of {STEPS} steps",
            "gradients": "of the first step, before clipping",
            "gradient norm": "on every rank",
            "replicas": "every copy of a weight or gradient, bit for bit",
        }
        mismatches = []
        for kind, scope in scopes.items():
            own = [found for found in comparisons if found.kind == kind]
            tolerance = 0 if kind == "replicas" else self._tolerance
            self._checks.append(row_of(kind, scope, own, tolerance))
            mismatches += [found for found in own if found.error > tolerance]
        if mismatches:
            first = min(mismatches, key=lambda found: found.step)
            explained = causes.explain(first, self._own.parallel.layout(self._ranks), None)
            raise _Failed(
                f"{explained}\nIf verify passes without --device cuda, the layout is not the cause."
            )

    def _resume(self, unbroken: Recorded) -> None:
        with self._stage("save and resume"):
            comparisons = list(computed(self._take(self._own, resume_from=self._saved), unbroken, _FLOOR))
        self._checks.append(row_of("save and resume", "under this layout", comparisons, self._tolerance))
        if mismatch := first_mismatch(comparisons, self._tolerance):
            subject = causes.subject(mismatch)
            raise _Failed(f"after a resume, the first to differ is {subject}: {causes.RESUME}")
