"""Runs the real training step with no device, no data and no other processes."""

from megaloom.tools.dry_run.run import DryRun, dry_run
from megaloom.tools.dry_run.sampling import RankReport

__all__ = ["DryRun", "RankReport", "dry_run"]
