"""The model as the harness sees it: it turns requests into work for the ranks."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from multiprocessing.connection import Connection
from typing import Any

from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs

from megaloom.core.errors import UserError
from megaloom.core.randomness import derive_seed
from megaloom.training.inference.sampling import Sampling
from megaloom.training.tasks.encoding import Encoding, Prompt, Window
from megaloom.training.tasks.messages import Continuing, Ready, Scoring, Setup

# In a message, for each replica. Between two messages a run can be stopped.
_WINDOWS, _PROMPTS = 128, 32
_SAMPLED_PROMPTS = 256  # For all replicas, since a prompt's place in its message seeds its draws.


class Backend(LM):
    """For one evaluation."""

    tokenizer_name = "megaloom"

    def __init__(
        self,
        setup: Setup,
        encoding: Encoding,
        tasks: Mapping[str, Any],
        ranks: Connection,
        warnings: list[str],
    ) -> None:
        super().__init__()
        self._setup, self._encoding, self._tasks, self._ranks = setup, encoding, tasks, ranks
        self._warnings = list(warnings)
        self._encoded: dict[int, list[Any]] = {}
        self._done = self._total = 0

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self._encoding.chat(chat_history, add_generation_prompt)

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return self._score([window for (window,) in self._parts_of(requests)])

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        texts = self._parts_of(requests)
        scores = iter(self._score([window for windows in texts for window in windows]))
        return [sum(next(scores)[0] for _ in windows) for windows in texts]

    def generate_until(self, requests: list[Any]) -> list[str]:
        prompts: list[Prompt] = [prompt for (prompt,) in self._parts_of(requests)]
        alike, answers = defaultdict(list), dict[int, str]()
        for number, prompt in enumerate(prompts):
            # A task's draws don't depend on which other tasks there are.
            task = requests[number].task_name if prompt.sampling.temperature else None
            alike[prompt.sampling, prompt.stops, task].append(number)
        for (sampling, stops, task), numbers in alike.items():
            size = _SAMPLED_PROMPTS if sampling.temperature else _PROMPTS * self._setup.replicas
            for index, some in enumerate(_longest_first(prompts, numbers, size)):
                seeded = replace(sampling, seed=derive_seed(0, str(task), index))
                tokens, ends = [prompts[number].tokens for number in some], self._encoding.stop_tokens
                found = self._ask(Continuing(tokens, seeded, stops, ends, self._done / self._total))
                answers |= {n: self._encoding.answer(new, stops) for n, new in zip(some, found, strict=True)}
        return [answers[number] for number in range(len(prompts))]

    def _score(self, windows: list[Window]) -> list[tuple[float, bool]]:
        answers: dict[int, tuple[float, bool]] = {}
        for some in _longest_first(windows, list(range(len(windows))), _WINDOWS * self._setup.replicas):
            tokens, endings = [windows[n].tokens for n in some], [windows[n].ending for n in some]
            answers.update(
                zip(some, self._ask(Scoring(tokens, endings, self._done / self._total)), strict=True)
            )
        return [answers[number] for number in range(len(windows))]

    def _ask(self, work: Scoring | Continuing) -> list[Any]:
        self._ranks.send(work)
        answers = self._ranks.recv()
        self._done += len(answers)
        return answers

    def _parts_of(self, requests: list[Any]) -> list[list[Any]]:
        if not self._encoded:
            self._ranks.send(self._encode_all())
        return [self._encoded[id(request)] for request in requests]

    def _encode_all(self) -> Ready:
        """The harness has built all requests before it makes the first, so none can be refused later."""
        cut = Counter[str]()
        for name, task in self._tasks.items():
            for request in task.instances:
                try:
                    parts = self._encoded[id(request)] = self._encode(request.request_type, *request.args)
                except UserError as error:
                    raise UserError(f"The task {name}, document {request.doc_id}: {error}") from None
                cut[name] += sum(part.is_cut for part in parts)
                self._total += len(parts) * request.repeats
        if names := list(+cut):
            self._warnings.append(
                f"{cut.total():,} requests of {names[0]}{' and other tasks' * (len(names) > 1)} don't fit in the "
                f"model's {self._setup.max_length:,} positions, so they lose the start of their context."
            )
        return Ready([*self._rehearsal()], self._warnings)

    def _rehearsal(self) -> Iterator[Scoring | Continuing]:
        parts = sorted(chain(*self._encoded.values()), key=lambda part: -len(part.tokens))
        if windows := [part.tokens for part in parts if isinstance(part, Window)]:
            yield Scoring(windows[:1], [1], 0)
        if prompts := [part.tokens for part in parts if isinstance(part, Prompt)]:
            yield Continuing(prompts[: _PROMPTS * self._setup.replicas], Sampling(2), (), frozenset(), 0)

    def _encode(self, kind: str, text: str, *rest: Any) -> list[Any]:
        if kind == "loglikelihood":
            return [self._encoding.pair(text, *rest)]
        if kind == "loglikelihood_rolling":
            return self._encoding.windows(text)
        return [self._encoding.prompt(text, dict(normalize_gen_kwargs(*rest)))]


def _longest_first(parts: list[Any], numbers: list[int], size: int) -> Iterator[list[int]]:
    """Those of like length need little padding."""
    numbers = sorted(numbers, key=lambda number: -len(parts[number].tokens))
    return (numbers[start : start + size] for start in range(0, len(numbers), size))
