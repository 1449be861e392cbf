"""Repeats a store's requests until it answers, and says when that takes long."""

import contextvars
import math
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from megaloom.core.errors import FailedRead, UserError
from megaloom.core.stores.failures import answer_in, cause_of

T = TypeVar("T")
R = TypeVar("R")

_LONGEST_PAUSE = 5.0
_QUIET_SECONDS = 3.0
_SECONDS_BETWEEN_WARNINGS = 300.0


class Unreachable(FailedRead):
    """The store kept failing. That says nothing about what it holds."""


@dataclass
class Patience:
    """How long the requests of one task are repeated. Another thread may cut that short."""

    seconds: float | None = None
    """For each request. By default, the setting `store_retry_seconds`."""
    consequence: str = ""
    ends_at: float = math.inf
    warned_at: float = -math.inf

    def run(self, function: Callable[..., T], *args: Any) -> T:
        token = _current.set(self)
        try:
            return function(*args)
        finally:
            _current.reset(token)

    @property
    def has_warned(self) -> bool:
        return self.warned_at > -math.inf

    @property
    def limit(self) -> float:
        from megaloom.core import settings  # The command line starts without pydantic.

        return settings.current().store_retry_seconds if self.seconds is None else self.seconds

    def warn(self, problem: str) -> None:
        if (now := time.monotonic()) - self.warned_at >= _SECONDS_BETWEEN_WARNINGS:
            self.warned_at = now
            limit = f"{self.limit:g} s" if self.limit < 600 else f"{self.limit / 60:g} minutes"
            words = ["warning:", problem, self.consequence, f"Trying again for up to {limit}.\n"]
            print(" ".join(filter(None, words)), end="", file=sys.stderr, flush=True)


_usual = Patience()
_current = contextvars.ContextVar("patience", default=_usual)
_jitter = random.SystemRandom()  # Forked ranks would share any other's state, and come back in step.


def patiently(url: str, request: Callable[[], T]) -> T:
    """Repeat a request through throttling, timeouts and server errors. The store's clear answers pass."""
    patience, start, pause = _current.get(), time.monotonic(), 0.05
    while True:
        try:
            return request()
        except Exception as error:  # Each store's client has errors of its own.
            if (answer := answer_in(error, url)) is not None:
                raise answer from None
            problem = f"{url} can't be reached ({cause_of(error)})."
        if (left := min(start + patience.limit, patience.ends_at) - time.monotonic()) <= 0:
            raise Unreachable(f"{problem} Try again later.")
        if time.monotonic() - start >= _QUIET_SECONDS:
            patience.warn(problem)
        time.sleep(min(pause * _jitter.uniform(0.5, 1), left))
        pause = min(2 * pause, _LONGEST_PAUSE)


@contextmanager
def despite_bad_input() -> Iterator[None]:
    """Like `suppress(UserError)`, but an outage must not pass for a file that is of no use."""
    try:
        yield
    except Unreachable:
        raise
    except UserError:
        return


def concurrently(function: Callable[[T], R], items: Iterable[T], threads: int = 8) -> list[R]:
    """A request spends its time waiting. The threads share the caller's patience."""
    if len(items := list(items)) < 2:
        return list(map(function, items))
    patience = _current.get()
    with ThreadPoolExecutor(threads, "store") as pool:
        return list(pool.map(lambda item: patience.run(function, item), items))
