"""Fills a module that was built on the meta device, a tensor at a time."""

import os
from pathlib import Path

import torch
from torch import Tensor, nn

from megaloom.core.checkpoint import boxes
from megaloom.core.checkpoint.source import some_of
from megaloom.core.errors import UserError
from megaloom.data.text_encoding import printable
from megaloom.models.auto.initial_values import initialize
from megaloom.models.auto.weights import ModuleWeights
from megaloom.models.huggingface.folder import Folder
from megaloom.models.huggingface.stored import tensors_in
from megaloom.models.huggingface.weights import stored_tensors
from megaloom.training.console import warn


class FromFiles:
    def __init__(self, module: nn.Module, weights: str | os.PathLike[str], speaks: bool) -> None:
        """It gives the buffers their values at once."""
        where = os.fspath(weights)
        is_file = os.path.isfile(path := Path(where).expanduser())
        stored = dict(tensors_in(path)) if is_file else stored_tensors(Folder(where))
        self._weights = ModuleWeights(where, stored, module)
        if lacking := [name for name, _ in module.named_parameters() if name not in self._weights.shapes]:
            raise UserError(f"{where} lacks {some_of(lacking)}, which the model has.")
        if self._weights.unused and speaks:
            unused = printable(some_of(self._weights.unused))
            warn(f"{where} holds {unused}, which the model lacks.")
        if hasattr(module, "initialize_weights") and any(buffer.is_meta for buffer in module.buffers()):
            initialize(module, seed=0)  # transformers computes its tables of positions there.
        for name, buffer in list(module.named_buffers(remove_duplicate=False)):
            owner, _, attribute = name.rpartition(".")
            if name in self._weights.shapes:
                setattr(module.get_submodule(owner), attribute, self.read(name).to(buffer.dtype))
            elif buffer.is_meta:
                raise UserError(
                    f"The buffer {name} has no values, and none are stored. Make it with device='cpu'."
                )

    def read(self, name: str) -> Tensor:
        return self._weights.read(name, boxes.whole(self._weights.shapes[name]))


def set_data(parameter: nn.Parameter, values: Tensor) -> None:
    """`parameter.data = values`, from the meta device too. The object stays, since an optimizer may hold it."""
    if not parameter.is_meta:
        parameter.data = values
        return
    attributes = vars(parameter).copy()
    torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))
    vars(parameter).update(attributes)
