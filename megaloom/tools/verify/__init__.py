"""Checks that a model computes under a layout what it computes on one process."""

from megaloom.tools.verify.run import verify

__all__ = ["verify"]
