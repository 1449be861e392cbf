"""Loss and perplexity on held-out data."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from megaloom.data.reading import evaluation_batches
from megaloom.training.losses import loss_metrics, means_of
from megaloom.training.step import Trainer


def evaluate(trainer: Trainer, sources: Mapping[str, Any], split: str) -> dict[str, float]:
    """Metrics over all `sources` together and, if there are several, for each. All ranks must call this."""
    train, dp, weights = trainer.config.train, trainer.state.dp, trainer.criterion.loss_weights()
    metrics: dict[str, float] = {}
    all_sums: Any = Counter()
    all_counts: Any = Counter()
    for name, dataset in sources.items():
        batches = evaluation_batches(
            dataset,
            dp_rank=dp.rank,
            dp_size=dp.size,
            micro_batch_size=train.micro_batch,
            limit=train.eval_samples,
        )
        sums, counts = trainer.evaluate(batches).totals()
        all_sums.update(sums)
        all_counts.update(counts)
        if len(sources) > 1:
            metrics |= loss_metrics(means_of(sums, counts), weights, f"{split}_loss_on/{name}")

    means = means_of(all_sums, all_counts)
    if "lm" in means:
        metrics[f"{split}_perplexity"] = math.exp(min(means["lm"], 700))  # Beyond that, exp overflows.
    return loss_metrics(means, weights, f"{split}_loss") | metrics if sources else {}
