"""Made-up preference pairs, for the tools that try a run without its files or its tokenizer."""

import numpy as np

from megaloom.core.errors import UserError
from megaloom.data.chat.packing import PackedConversations, PackedPairs
from megaloom.data.config import DataConfig, split_shares
from megaloom.data.corpus.mock import MOCK

_PAIRS = 128
_OF_FILES = ("valid_paths", "test_paths", "chat_template", "fit_to_template", "cache_dir")


def mock_pairs(config: DataConfig, vocab_size: int) -> list[PackedConversations]:
    """For training, validation and test."""
    if len(config.preferences) > 1:
        raise UserError(f"data.preferences has files beside {MOCK}, which is made up. Keep it or them.")
    if keys := [key for key in _OF_FILES if getattr(config, key) not in (None, [])]:
        raise UserError(f"data.{keys[0]} has no use with data.preferences={MOCK}. Leave it out.")
    if config.seq_length < 4:
        raise UserError(
            f"data.seq_length={config.seq_length} holds no pair, which has 4 tokens or more. Raise it."
        )
    shares = enumerate(split_shares(config.split))
    return [_made_up(config, vocab_size, _PAIRS if share else 0, seed) for seed, share in shares]


def _made_up(config: DataConfig, vocab_size: int, count: int, seed: int) -> PackedPairs:
    random, length = np.random.default_rng(seed), config.seq_length
    # Short enough for a sample to hold several. Each row has a prompt and two answers.
    sizes = random.integers(1, max(length // 6, 1) + 1, (count, 3))
    bounds = np.concatenate([[0], (sizes[:, :1] + sizes[:, 1:]).cumsum()])
    ids, is_answer = random.integers(0, vocab_size, bounds[-1], np.int32), np.ones(bounds[-1], np.uint8)
    for (chosen, rejected), prompt in zip(bounds[:-1].reshape(-1, 2), sizes[:, 0], strict=True):
        ids[rejected : rejected + prompt] = ids[chosen : chosen + prompt]
        is_answer[chosen : chosen + prompt] = is_answer[rejected : rejected + prompt] = 0
    name = f"mock-{seed}-{length}-{vocab_size}" + ("" if config.pack else "-apart")
    return PackedPairs(ids, is_answer, bounds, length, name, together=config.pack)
