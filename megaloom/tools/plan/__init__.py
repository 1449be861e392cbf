"""The parallelism planner: predicts peak memory, step time and MFU under each layout, from traces of its blocks."""

from megaloom.tools.plan.hardware import load_hardware
from megaloom.tools.plan.local import measure_hardware
from megaloom.tools.plan.prediction import predict
from megaloom.tools.plan.search import plan

__all__ = ["load_hardware", "measure_hardware", "plan", "predict"]
