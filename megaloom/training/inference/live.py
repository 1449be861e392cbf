"""A run's model as it is now, with the tokenizer and the special tokens that go with it."""

import itertools
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor

from megaloom.core.errors import UserError
from megaloom.core.kernels.numerics import wide
from megaloom.core.randomness import derive_seed
from megaloom.data.chat.transcripts import ChatFormat
from megaloom.data.config import DataConfig
from megaloom.data.tokenizers.load import load_tokenizer
from megaloom.data.tokenizers.tokenizer import Tokenizer
from megaloom.models.huggingface.usage import Usage
from megaloom.training.config.checks import DTYPES
from megaloom.training.inference.generation import IsDone, generate
from megaloom.training.inference.sampling import Sampling
from megaloom.training.inference.scoring import Scores, padded_log_probs, score
from megaloom.training.inference.texts import as_sequences, check_same
from megaloom.training.run.usage import prompt_prefix
from megaloom.training.step import Trainer


class LiveModel:
    """All ranks must make the same calls, with the same arguments, and all get the same answers."""

    def __init__(self, trainer: Trainer, data: DataConfig, usage: Usage) -> None:
        self.trainer, self._data, self._usage = trainer, data, usage
        self._step, self._calls = -1, itertools.count()

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        spec = self._data.tokenizer
        return None if spec is None else load_tokenizer(spec, chat_template=self._data.chat_template)

    @cached_property
    def begin_tokens(self) -> list[int]:
        return [] if self.tokenizer is None else prompt_prefix(self._usage, self.tokenizer)

    @cached_property
    def end_tokens(self) -> list[int]:
        """Those of a document, then of the model that the run began from, then of a turn."""
        data, tokenizer = self._data, self.tokenizer
        choices = data.eod_token, self._usage.end, tokenizer.eod if tokenizer else None
        ends = [next((token for token in choices if token is not None), None), *self._usage.end_tokens]
        if tokenizer and tokenizer.chat_templates and (data.conversations or data.preferences):
            ends.append(ChatFormat(tokenizer).end_of_turn)
        return [token for token in dict.fromkeys(ends) if token is not None]

    def score(self, sequences: list[list[int]]) -> list[Scores]:
        config = self.trainer.config
        return score(self.trainer.passes, sequences, config.train.micro_batch * config.data.seq_length)

    def continue_tokens(
        self, prompts: list[list[int]], sampling: Sampling, is_done: IsDone, batch_size: int = 16
    ) -> list[list[int]]:
        """The rows that pad a table beyond its tokenizer are never drawn."""
        known = None if self.tokenizer is None else self.tokenizer.vocab_size
        return generate(self.trainer.passes, prompts, sampling, is_done, batch_size, known)

    def log_probs(self, tokens: Any) -> Tensor:
        found = padded_log_probs(self.score(as_sequences(tokens, "tokens")))
        return found.to(self.trainer.state.device, wide(DTYPES[self.trainer.config.train.precision]))

    def generate(
        self, prompts: Any, sampling: Sampling, stop_at: Collection[int] | None, batch_size: int, step: int
    ) -> list[Any]:
        if sampling.top_p < 1 and not sampling.temperature:
            raise UserError("top_p does nothing at temperature=0, which is greedy. Give a temperature too.")
        if sampling.seed is None:
            sampling = replace(sampling, seed=self._next_seed(step))
        is_text = isinstance(prompts, Sequence) and any(isinstance(each, str) for each in prompts)
        given = self._encoded(prompts) if is_text else as_sequences(prompts, "prompts")
        stops = set(self.end_tokens if stop_at is None else self._checked_stops(stop_at))
        check_same(self.trainer.passes, sorted(stops), "stop_at")
        answers = self.continue_tokens(given, sampling, lambda _, new: new[-1] in stops, batch_size)
        if not is_text:
            return answers
        return [
            self.text_after(ids, [t for t in new if t not in stops])
            for ids, new in zip(given, answers, strict=True)
        ]

    def text_after(self, prompt: list[int], new: list[int]) -> str:
        """A token's text depends on what came before it, so all are decoded together."""
        assert self.tokenizer is not None
        whole, before = self.tokenizer.decode(prompt + new), self.tokenizer.decode(prompt)
        # With byte fallback, a character that is cut off spoils the prompt's last ones too.
        return whole[len(before) :] if whole.startswith(before) else self.tokenizer.decode(new)

    def _checked_stops(self, stop_at: Any) -> list[int]:
        size = self.trainer.provider.vocab_size or 0
        with suppress(UserError):
            [stops] = as_sequences([stop_at], "stop_at")
            if all(0 <= token < size for token in stops):
                return stops
        raise UserError(
            f"stop_at={stop_at!r}: it should be a list of token ids below model.vocab_size={size}."
        )

    def _next_seed(self, step: int) -> int:
        if step != self._step:
            self._step, self._calls = step, itertools.count()
        return derive_seed(self.trainer.config.seed, "generate", step, next(self._calls))

    def _encoded(self, texts: Any) -> list[list[int]]:
        if isinstance(texts, str) or not all(isinstance(each, str) for each in texts):
            raise UserError("prompts must be a list, either of texts or of sequences of token ids.")
        if self.tokenizer is None:
            raise UserError("The run has no data.tokenizer, so prompts must be token ids.")
        return [
            self.begin_tokens + ids or self.end_tokens[:1] for ids in self.tokenizer.encode_batch([*texts])
        ]
