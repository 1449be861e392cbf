"""Saved models, from Hugging Face, from a run or from Megatron."""

from megaloom.training.saved_models.auto import TransformersModel
from megaloom.training.saved_models.base import ROTARY_CONTEXT, SavedModel
from megaloom.training.saved_models.huggingface import HuggingFaceModel
from megaloom.training.saved_models.opening import is_run, open_saved_model, open_source
from megaloom.training.saved_models.runs import MegatronModel, SavedRun

__all__ = [
    "ROTARY_CONTEXT",
    "HuggingFaceModel",
    "MegatronModel",
    "SavedModel",
    "SavedRun",
    "TransformersModel",
    "is_run",
    "open_saved_model",
    "open_source",
]
