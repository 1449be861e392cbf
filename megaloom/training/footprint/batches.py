"""The micro-batch that a dry run trains on."""

from typing import Any

from megaloom.data.config import NO_SOURCES
from megaloom.data.corpus.mock import MOCK
from megaloom.data.objectives import check_objective
from megaloom.data.reading import collate, read_samples
from megaloom.models.provider import ModelProvider
from megaloom.training.config.schema import Config
from megaloom.training.datasets import open_datasets


def sample_microbatch(config: Config, size: int | None = None) -> Any:
    """Made of mock data. A provider with data sets of its own is asked for a real one."""
    size = size or config.train.micro_batch
    if type(config.model).build_datasets is not ModelProvider.build_datasets:
        dataset = open_datasets(config).train
        return collate(dataset, list(read_samples(dataset, range(size), config.seed)))

    check_objective(config.model.objective(), config.data)
    data = NO_SOURCES | {"preferences" if config.data.preferences else "paths": [MOCK], "order": "stream"}
    if config.data.conversations:
        data |= {"reset_position_ids": True, "reset_attention_mask": True}
    sample = open_datasets(config.updated(data=data)).train[0]
    if "document_ids" in sample:
        sample["document_ids"].zero_()  # Attention costs most over one long document.
    if config.data.conversations:
        sample["padding_mask"] = sample["loss_mask"] == 0
    if config.data.preferences:  # The head costs most where all tokens are answers.
        sample["loss_mask"].fill_(1)
        sample["padding_mask"].fill_(False)
        sample["answer_ids"].zero_()[config.data.seq_length // 2 :] = 1
    return collate(None, [sample] * size)
