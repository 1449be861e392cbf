"""The harness's process. It evaluates again and again, so each time's requests are built while the run trains."""

import logging
import os
import pickle
import random
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from numbers import Real
from typing import Any

import numpy as np
import torch

from megaloom.core.errors import UserError
from megaloom.training.tasks.encoding import Encoding
from megaloom.training.tasks.messages import Failure, Results, Setup, TaskScores

_PYTHON_SEED, _SEED, _RESAMPLES = 0, 1234, 100_000  # The harness's defaults.


def main(setup_file: int, ranks: Connection) -> None:
    threading.Thread(target=_end_with_the_rank, daemon=True).start()
    logging.basicConfig(level=logging.INFO)
    try:
        with open(setup_file, "rb") as file:
            setup = pickle.load(file)
        _evaluate_forever(setup, ranks)
    except UserError as error:
        ranks.send(Failure(str(error)))
    except Exception as error:
        traceback.print_exc()
        causes = [error] if error.__cause__ is None else [error, error.__cause__]
        words = [*map(str, causes[:-1]), type(causes[-1]).__name__, str(causes[-1])]
        # A plain one, since the rank must not import a task's code to read it.
        ranks.send(Exception(" ".join(": ".join(filter(None, words)).split())[:500].rstrip(".")))
    threading.Event().wait()  # The rank ends this process once it has read why.


def _end_with_the_rank() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def _evaluate_forever(setup: Setup, ranks: Connection) -> None:
    train, encoding = setup.train, Encoding(setup)
    # Only here, so that a broken install is reported like any other failure.
    from lm_eval.evaluator import evaluate

    from megaloom.training.tasks.backend import Backend
    from megaloom.training.tasks.finding import load_tasks

    random.seed(_PYTHON_SEED)
    np.random.seed(_SEED)
    torch.manual_seed(_SEED)
    loaded = load_tasks(train.eval_tasks, train.eval_unsafe_code)
    warnings = _set_shots(loaded["tasks"], train.eval_shots)
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    while True:
        # Every evaluation asks the same.
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        for task in loaded["tasks"].values():
            task.set_fewshot_seed(_SEED)
        found = evaluate(
            lm=Backend(setup, encoding, loaded["tasks"], ranks, warnings),
            task_dict=loaded,
            limit=train.eval_limit,
            bootstrap_iters=_RESAMPLES if setup.standard_errors else 0,
            log_samples=False,
            apply_chat_template=train.eval_chat,
            fewshot_as_multiturn=True,
            confirm_run_unsafe_code=train.eval_unsafe_code,
        )
        members = found["group_subtasks"]
        roots = [name for name in found["results"] if not any(name in each for each in members.values())]
        ranks.send(Results([each for name in roots for each in _scores(name, found, is_part=False)]))


def _set_shots(tasks: dict[str, Any], shots: int | None) -> list[str]:
    """As in the harness, a task that says 0 keeps it."""
    fixed = [name for name, task in tasks.items() if task.get_config("num_fewshot") == 0]
    for name, task in tasks.items():
        if name not in fixed:
            own = task.get_config("num_fewshot") or 0
            task.set_config(key="num_fewshot", value=own if shots is None else shots)
    if not (shots and fixed):
        return []
    others = f" and {len(fixed) - 1} more" * (len(fixed) > 1)
    return [
        f"There will be no shots, and not {shots}, for {fixed[0]}{others}, whose YAML has num_fewshot: 0."
    ]


def _scores(name: str, found: dict[str, Any], is_part: bool) -> Iterator[TaskScores]:
    """Those of a task, or of a group and then its members. The harness's keys are `metric,filter`."""
    metrics: dict[str, float] = {}
    errors: dict[str, float] = {}
    for key, value in found["results"][name].items():
        metric, comma, selection = key.partition(",")
        if comma and isinstance(value, Real):
            label = metric.removesuffix("_stderr") + ("" if selection == "none" else f",{selection}")
            (errors if metric.endswith("_stderr") else metrics)[label] = float(value)
    members = found["group_subtasks"].get(name, ())
    if metrics:
        documents = found["results"][name].get("sample_len")
        yield TaskScores(name, is_part, found["n-shot"].get(name), documents, metrics, errors)
    elif not members:
        raise UserError(f"No metric of the task {name} is a number. Leave it out.")
    for member in members:
        yield from _scores(member, found, is_part or bool(metrics))


if __name__ == "__main__":
    main(int(sys.argv[1]), Connection(int(sys.argv[2])))
