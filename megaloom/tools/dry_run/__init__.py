"""Runs the real training step with no device, no data and no other processes."""

from megaloom.tools.dry_run.run import dry_run

__all__ = ["dry_run"]
