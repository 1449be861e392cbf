"""Refuses a job whose loss or models can't work, before any rank starts."""

from megaloom.training.config.checks import check_run
from megaloom.training.config.schema import Config
from megaloom.training.criterion import check_criterion
from megaloom.training.two_models.source import FrozenSource


def check_job(config: Config, world_size: int) -> FrozenSource | None:
    """Takes a config whose model has its sizes, and gives the run's frozen model, if it has one."""
    check_criterion(config)
    frozen = FrozenSource.of(config)
    check_run(config, world_size, others=[frozen.config.model] if frozen else [])
    if frozen is not None:
        frozen.check(config, world_size)
    return frozen
