"""Continues many prompts at once, a token at a time.

The prompts of a microbatch are run together as far as the shortest goes. After that each row takes its prompt's next
token while it has one. So no layer ever meets padding, whatever it keeps of earlier tokens.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Integral

import torch

from megaloom.core.device.transfers import to_device
from megaloom.core.errors import UserError
from megaloom.core.kernels.kv_cache import KVCache
from megaloom.training.inference.passes import Passes, evaluating
from megaloom.training.inference.sampling import Sampling
from megaloom.training.inference.texts import check_same, check_sequences

LOGITS_NOT_FINITE = "The model's logits are not finite. Try the precision fp32, or an earlier checkpoint."

IsDone = Callable[[int, list[int]], bool]
"""Given a prompt's number and its new tokens so far. It must say the same on every rank."""


@dataclass
class _Row:
    number: int
    tokens: list[int]
    given: int
    limit: int
    """The length at which it ends, or has ended."""
    generator: torch.Generator

    def takes(self, length: int) -> bool:
        """Whether the token that follows so many is to be generated."""
        return self.given <= length < self.limit


def generate(
    passes: Passes,
    prompts: list[list[int]],
    sampling: Sampling,
    is_done: IsDone,
    batch_size: int = 16,
    vocab_size: int | None = None,
) -> list[list[int]]:
    """Each prompt's new tokens. All ranks give the same and get the same. Ids from `vocab_size` on never come."""
    new: list[list[int]] = [[] for _ in prompts]
    with evaluating(passes.stages.values()):
        for number, token in as_they_come(passes, prompts, sampling, is_done, batch_size, vocab_size):
            new[number].append(token)
    return new


def as_they_come(
    passes: Passes,
    prompts: list[list[int]],
    sampling: Sampling,
    is_done: IsDone,
    batch_size: int = 1,
    vocab_size: int | None = None,
) -> Iterator[tuple[int, int]]:
    """Pairs of a prompt's number and its next token. A microbatch has about `batch_size` prompts."""
    check_same(passes, (sampling, batch_size), "options")
    check_sequences(passes, prompts, "prompts")
    if not isinstance(batch_size, Integral) or batch_size < 1:
        raise UserError(f"batch_size={batch_size!r}: it should be a whole number, 1 or more.")
    longest = math.inf if passes.max_length is None else passes.max_length + 1
    rows = [
        _Row(
            n,
            list(ids),
            len(ids),
            int(min(len(ids) + sampling.max_new_tokens, longest)),
            sampling.generator(n),
        )
        for n, ids in enumerate(prompts)
    ]
    rows.sort(key=lambda row: -row.given)
    state, cached = passes.state, bool(rows) and passes.can_use_cache()
    while rows and sampling.max_new_tokens:
        share = math.ceil(len(rows) / state.dp.size)
        # Sequence parallelism and experts split a pass's tokens over the tensor-parallel ranks.
        size = math.ceil(min(batch_size, math.ceil(share / state.pp.size)) / state.tp.size) * state.tp.size
        count = min(state.pp.size, math.ceil(share / size))
        wave, rows = rows[: state.dp.size * count * size], rows[state.dp.size * count * size :]
        idle = _Row(-1, wave[-1].tokens[: wave[-1].given], wave[-1].given, 0, torch.Generator())
        wave += [idle] * (state.dp.size * count * size - len(wave))
        batches = [wave[start : start + size] for start in range(0, len(wave), size)]
        yield from _continue(passes, batches, sampling, is_done, vocab_size, cached)


def _continue(
    passes: Passes,
    batches: list[list[_Row]],
    sampling: Sampling,
    is_done: IsDone,
    vocab_size: int | None,
    cached: bool,
) -> Iterator[tuple[int, int]]:
    """Every rank follows all rows, so that all run equally many passes, as ZeRO-3 and experts need."""
    dp, device = passes.state.dp, passes.state.device
    count, size = len(batches) // dp.size, len(batches[0])
    mine = slice(dp.rank * count, (dp.rank + 1) * count)
    lengths = [min(row.given for row in batch) for batch in batches]
    texts = [torch.tensor([row.tokens[: batch[-1].given] for row in batch]) for batch in batches[mine]]
    caches = [KVCache() for _ in texts] if cached else []
    while any(row.limit > length for batch, length in zip(batches, lengths, strict=True) for row in batch):
        chosen = None
        if logits := passes.next_logits(texts, caches):
            rows = zip(batches[mine], lengths[mine], strict=True)
            uniform = torch.stack([_draw(row, length) for batch, length in rows for row in batch])
            chosen = sampling.choose(torch.cat(logits)[:, :vocab_size], to_device(uniform, device))
        everyone = passes.from_last_stage(chosen, [count * size], torch.int64).view(-1, size).tolist()
        for batch, length, tokens in zip(batches, lengths, everyone, strict=True):
            for row, token in (
                (row, token) for row, token in zip(batch, tokens, strict=True) if row.takes(length)
            ):
                if token < 0:
                    raise UserError(LOGITS_NOT_FINITE)
                row.tokens.append(token)
                if is_done(row.number, row.tokens[row.given :]):
                    row.limit = length + 1
                yield row.number, token
        for index, (batch, length) in enumerate(zip(batches[mine], lengths[mine], strict=True)):
            # A row that has ended gets zeros. A batch that has run out of positions keeps its last one busy.
            column = [[row.tokens[length] if length < len(row.tokens) else 0] for row in batch]
            if caches or length < (passes.max_length or math.inf):
                texts[index] = torch.cat([texts[index], torch.tensor(column)], 1)
        lengths = [length + 1 for length in lengths]


def _draw(row: _Row, length: int) -> torch.Tensor:
    if row.takes(length):
        return torch.rand((), generator=row.generator, dtype=torch.float64)
    return torch.zeros((), dtype=torch.float64)
