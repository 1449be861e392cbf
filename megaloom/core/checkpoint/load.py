"""Puts a checkpoint's state into a model and its optimizer, under any layout."""

from collections.abc import Callable, Sequence
from typing import Any

from megaloom.core.checkpoint.buffers import read_buffers
from megaloom.core.checkpoint.optimizer_state import read_loss_scale, read_states
from megaloom.core.checkpoint.reader import Checkpoint
from megaloom.core.checkpoint.source import check_shapes, fill_weights, some_of
from megaloom.core.checkpoint.store import P, candidates, first_sound
from megaloom.core.checkpoint.together import on_first_rank
from megaloom.core.errors import UserError
from megaloom.core.local_model import LocalModel
from megaloom.core.optimizer.distributed import DistributedOptimizer, States
from megaloom.core.paths import place_of
from megaloom.core.state import ParallelState
from megaloom.core.stores.path import Place


def load_checkpoint(
    path: str | Place,
    model: LocalModel[Any],
    optimizer: DistributedOptimizer | None,
    state: ParallelState,
    accept: Callable[[Checkpoint], None] = lambda checkpoint: None,
) -> Checkpoint:
    """Load one checkpoint, or the newest sound one of a folder or a run. All ranks must call this.

    `accept` sees a checkpoint before its tensors are read, and refuses it by raising a UserError.
    """
    paths = on_first_rank(lambda: candidates(place_of(path)), state.host)
    return load_first_sound(paths, Checkpoint, model, optimizer, state, accept)


def load_first_sound(
    paths: Sequence[P],
    open_one: Callable[[P], Checkpoint],
    model: LocalModel[Any],
    optimizer: DistributedOptimizer | None,
    state: ParallelState,
    accept: Callable[[Checkpoint], None],
) -> Checkpoint:
    host = state.host
    states: States = {}

    def read(checkpoint: Checkpoint) -> None:
        states.clear()
        accept(checkpoint)
        check_shapes(checkpoint.weights.shapes, model)
        if surplus := [name for name in checkpoint.weights.shapes if name not in model.specs]:
            raise UserError(f"{checkpoint.path} has {some_of(surplus)}, which the model lacks.")
        checkpoint.check_files(slice(host.rank, None, host.size))
        if optimizer is not None:
            states.update(read_states(checkpoint, optimizer))
            read_loss_scale(checkpoint, optimizer)
        read_buffers(checkpoint, model, state)
        fill_weights(checkpoint.weights.read_into, model, optimizer)

    checkpoint = first_sound(paths, read, host, open_one)
    if optimizer is not None:
        optimizer.load_states(states)
        optimizer.publish()
    return checkpoint
