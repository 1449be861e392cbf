"""The model's log-probabilities for given tokens."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megaloom.core.batch import required_field
from megaloom.models.token_batch import TokenBatch
from megaloom.training.inference.passes import Passes, evaluating
from megaloom.training.inference.texts import check_sequences

_MICROBATCHES_A_STAGE = 4  # In one run of the pipeline.


class Scores(NamedTuple):
    """For each token of a sequence but its first, on the host."""

    log_probs: Tensor
    is_likeliest: Tensor


def score(passes: Passes, sequences: list[list[int]], microbatch_tokens: int) -> list[Scores]:
    """All ranks give the same sequences, of any lengths, and get the same. A pass takes about so many tokens."""
    check_sequences(passes, sequences, "tokens")
    order = sorted(range(len(sequences)), key=lambda number: -len(sequences[number]))
    scores: dict[int, Scores] = {}
    with evaluating(passes.stages.values()):
        while order:
            found = dict(_score_some(passes, order, sequences, microbatch_tokens))
            scores, order = scores | found, order[len(found) :]
    return [scores[number] for number in range(len(sequences))]


def _score_some(
    passes: Passes, order: list[int], sequences: list[list[int]], microbatch_tokens: int
) -> Iterator[tuple[int, Scores]]:
    """The first of `order`, which is the longest, and as many more as one run of the pipeline takes."""
    dp, pp = passes.state.dp, passes.state.pp
    length, share = passes.padded_length(len(sequences[order[0]]) - 1), math.ceil(len(order) / dp.size)
    rows = min(max(microbatch_tokens // length, 1), math.ceil(share / pp.size))
    rows = 1 if passes.depends_on_length else rows
    count = min(math.ceil(share / rows), _MICROBATCHES_A_STAGE * pp.size if pp.size > 1 else 1)
    taken = order[: dp.size * count * rows]
    mine = torch.zeros(count * rows, length + 1, dtype=torch.int64)
    lengths = [len(sequences[number]) for number in taken[dp.rank :: dp.size]] + [1] * len(mine)
    for row, number in zip(mine, taken[dp.rank :: dp.size], strict=False):
        row[: len(sequences[number])] = torch.tensor(sequences[number])

    samples = [
        passes.sample(ids[:, :-1].contiguous(), range(longest - 1), ids[:, 1:].contiguous())
        for ids, longest in zip(mine.split(rows), lengths[::rows], strict=False)
    ]
    found = passes.run(samples, [_read_scores] * count)
    results = passes.from_last_stage(
        torch.cat(found) if found else None, (len(mine), length, 2), torch.float64
    )
    for number, result in zip(taken, results.transpose(0, 1).flatten(0, 1), strict=False):
        log_probs, is_likeliest = result[: len(sequences[number]) - 1].T
        yield number, Scores(log_probs.clone(), is_likeliest != 0)


def _read_scores(hidden: Tensor, head: Any, microbatch: TokenBatch) -> Tensor:
    labels = required_field(microbatch.batch, "labels")
    log_probs, likeliest = head._scores(hidden, labels)
    return microbatch.cp.whole(torch.stack([log_probs, (likeliest == labels).to(log_probs.dtype)], 2))


def padded_log_probs(scores: list[Scores]) -> Tensor:
    """[sequences, the longest's length − 1], with zeros past a sequence's end."""
    width = max((len(each.log_probs) for each in scores), default=0)
    rows = [F.pad(each.log_probs, (0, width - len(each.log_probs))) for each in scores]
    return torch.stack(rows) if rows else torch.zeros(0, 0, dtype=torch.float64)
