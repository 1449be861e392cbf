"""Checks the token sequences that ranks bring to a common call."""

import hashlib
import operator
from collections.abc import Iterable
from typing import Any

from megaloom.core import comm
from megaloom.core.errors import UserError
from megaloom.training.inference.passes import Passes


def as_sequences(given: Any, name: str) -> list[list[int]]:
    """From a tensor or an array of [sequences, length], or a list of sequences that may differ in length."""

    def listed(values: Any) -> Iterable[Any]:
        return values.tolist() if hasattr(values, "tolist") else values

    try:
        return [[operator.index(token) for token in listed(row)] for row in listed(given)]
    except TypeError:
        raise UserError(
            f"{name} must be sequences of token ids: integers of shape [sequences, length], or a list of lists."
        ) from None


def check_same(passes: Passes, value: object, name: str) -> None:
    """All ranks must call this, and all get the same verdict."""
    digest, host = hashlib.blake2b(repr(value).encode(), digest_size=8).digest(), passes.state.host
    if len(ranks := comm.merge_objects({digest: host.rank}, host)) > 1:
        raise UserError(
            f"The ranks were given different {name}. Call this with the same on every rank: it divides the work "
            f"among them. Rank {max(ranks.values())} differs from rank {min(ranks.values())}."
        )


def check_sequences(passes: Passes, sequences: list[list[int]], name: str) -> None:
    """All ranks must call this, and all get the same verdict."""
    check_same(passes, sequences, name)
    size, positions = passes.provider.vocab_size or 0, passes.max_length
    for number, tokens in enumerate(sequences):
        if not tokens:
            raise UserError(
                f"{name}[{number}] is empty. Give at least one token, such as the end-of-text token."
            )
        if min(tokens) < 0 or max(tokens) >= size:
            stray = min(tokens) if min(tokens) < 0 else max(tokens)
            raise UserError(f"{name}[{number}] has the token id {stray}, but model.vocab_size={size}.")
        # The last of the tokens to score is only a label.
        if positions is not None and len(tokens) > positions + (name == "tokens"):
            raise UserError(
                f"{name}[{number}] has {len(tokens)} tokens, but the model has {positions} positions. Shorten it."
            )
