"""Resolves `train.micro_batch_size: auto`.

It is a prediction. A trial that ran out of memory on one rank would leave the others inside a collective.
"""

import math

from megaloom.core.errors import UserError
from megaloom.core.rank_grid import Layout
from megaloom.training.build import stage_layers
from megaloom.training.config.schema import Config
from megaloom.training.footprint.kinds import size_text
from megaloom.training.footprint.peak import peak_footprint
from megaloom.training.footprint.pipeline import rank_loads
from megaloom.training.footprint.traces import Traces

_MICROBATCHES_A_STAGE = 4  # With fewer, the pipeline's bubble costs more than larger GEMMs gain.


def with_micro_batch_size(config: Config, layout: Layout, usable_bytes: float) -> Config:
    """The largest size that fits, and that divides each of the run's batches. All else must be resolved."""
    train = config.train
    if train.micro_batch_size != "auto":
        return config
    traces, stages = Traces(config), stage_layers(config)
    if warning := traces.pieces.warning():
        raise UserError(
            f"train.micro_batch_size=auto needs a trace of the model, so give a number. {warning}"
        )

    def peak(size: int) -> float:
        sized = config.model_copy(update={"train": train.model_copy(update={"micro_batch_size": size})})
        count = train.global_batch_size // (size * layout.dp)
        loads = rank_loads(config.parallel, stages, traces.kinds_in(sized, stages), count)
        return peak_footprint(sized, layout, traces.under(sized), loads, count).total

    if (least := peak(1)) > usable_bytes:
        raise UserError(
            f"train.micro_batch_size=auto: even one sequence is predicted to need {size_text(least)}, and a rank has "
            f"{size_text(usable_bytes)}. Set train.recompute, run megaloom plan, or give a number to try anyway."
        )
    # A stage of the ramp that no size suits is refused later, unless the run is past it.
    batches = (batch // layout.dp for batch in train.batches.sizes_from(1) if batch % layout.dp == 0)
    per_replica, chosen = math.gcd(train.global_batch_size // layout.dp, *batches), 1
    fewest = _MICROBATCHES_A_STAGE * layout.pp if layout.pp > 1 else 1
    for size in range(2, min(per_replica, train.global_batch_size // layout.dp // fewest) + 1):
        if per_replica % size == 0:
            if peak(size) > usable_bytes:
                break
            chosen = size
    return config.updated(train={"micro_batch_size": chosen})
