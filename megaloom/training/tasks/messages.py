"""What the ranks and the harness's process say to each other. Each evaluation goes from `Ready` to `Results`."""

from dataclasses import dataclass

import numpy as np

from megaloom.data.tokenizers.tokenizer import Tokenizer
from megaloom.training.config.train import TrainConfig
from megaloom.training.inference.sampling import Sampling


@dataclass(frozen=True)
class Setup:
    train: TrainConfig
    tokenizer: Tokenizer
    begin_tokens: list[int]
    end_tokens: list[int]
    max_length: int
    replicas: int
    """The data-parallel size. A message brings work for all of them."""
    standard_errors: bool


@dataclass(frozen=True)
class Scoring:
    """The answer has each ending's log-probability, and whether greedy decoding would write it."""

    sequences: list[np.ndarray]
    endings: list[int]
    """How many of each sequence's last tokens count."""
    share_done: float


@dataclass(frozen=True)
class Continuing:
    """The answer has each prompt's new tokens."""

    prompts: list[np.ndarray]
    sampling: Sampling
    stop_texts: tuple[str, ...]
    stop_tokens: frozenset[int]
    share_done: float


@dataclass(frozen=True)
class Ready:
    """All requests are built, and the model can take each."""

    rehearsal: list[Scoring | Continuing]
    """The passes that need the most memory."""
    warnings: list[str]


@dataclass(frozen=True)
class TaskScores:
    name: str
    is_part: bool
    """Whether a group's scores sum it up."""
    shots: int | None
    documents: int | None
    metrics: dict[str, float]
    standard_errors: dict[str, float]


@dataclass(frozen=True)
class Results:
    tasks: list[TaskScores]


@dataclass(frozen=True)
class Failure:
    cause: str


Message = Ready | Scoring | Continuing | Results | Failure
