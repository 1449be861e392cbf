"""Pipeline schedules as lists of actions, one executor that runs them, and a simulator that times them."""

from megaloom.core.pipeline.stage import Stage, TensorSpec

__all__ = ["Stage", "TensorSpec"]
