"""The methods that `prepare_model` adds to a module."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from megaloom.core import comm
from megaloom.core.checkpoint.load import load_checkpoint
from megaloom.core.checkpoint.reader import Checkpoint
from megaloom.core.checkpoint.saver import Saver
from megaloom.core.data_parallel.bucket import Bucket, cut
from megaloom.core.errors import UserError
from megaloom.core.local_model import LocalModel
from megaloom.core.stores.path import Place
from megaloom.training.own_loop.as_plain import AsPlainModule, Parts


class PreparedModel(AsPlainModule):
    """All ranks must call each of these methods."""

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """For gradient accumulation: backward passes inside don't communicate. `zero3` must reduce-scatter each."""
        buckets = self._parts.buckets
        before, buckets.syncs = buckets.syncs, False
        try:
            yield
        finally:
            buckets.syncs = before

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Scale the averaged gradients to a global L2 norm of at most `max_norm`. Returns the norm before."""
        check_parameters(self._parts.model, to_step=True)
        buckets = self._parts.buckets
        buckets.finish()
        norm = buckets.replicas.gradient_norm()
        buckets.scale((max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def full_state_dict(self) -> dict[str, Any]:
        """A copy of the module's own state dict, whole and on the CPU, with the masters' precision."""
        with _only_reading(self._parts):
            whole = _assemble(self._parts.buckets.all_buckets, Bucket.whole_masters)
        state = self.state_dict(keep_vars=True)
        for key, value in state.items():
            if isinstance(value, Tensor):
                state[key] = whole[value] if value in whole else value.detach().to("cpu", copy=True)
        return state

    def full_gradients(self) -> dict[str, Tensor]:
        """The averaged gradients by parameter name, whole and on the CPU."""

        def gather(bucket: Bucket) -> Tensor:
            gradients = bucket.owned_gradients.new_empty(bucket.size)
            comm.all_gather(gradients, bucket.owned_gradients, bucket.shards).wait()
            return gradients

        self._parts.buckets.finish()
        whole = _assemble(self._parts.buckets.buckets, gather)
        return {name: whole[parameter] for name, parameter in self.named_parameters() if parameter in whole}

    def gathered(self) -> AbstractContextManager[None]:
        """Inside, parameters can be read and written under any strategy. All ranks must write the same."""
        return self._parts.buckets.gathered()

    def save_checkpoint(
        self,
        folder: str | Path,
        step: int = 0,
        *,
        extras: Mapping[str, Any] | None = None,
        keep: int | None = None,
    ) -> Place:
        """Add a checkpoint to `folder`, and return its path. Rank 0's `extras` are saved with it."""
        parts = self._parts
        check_parameters(parts.model)
        groups = [] if parts.optimizer is None else parts.optimizer.optimizer.param_groups
        notes = {
            "user": dict(extras or {}),
            "groups": [_settings(group) for group in groups],
            "modules": {name: child.get_extra_state() for name, child in _with_extra_state(self)},
            "optimizer": None if parts.optimizer is None else parts.optimizer.irregular_state(),
        }
        saver = Saver(folder, parts.model, parts.optimizer, parts.state, keep=keep)
        with _only_reading(parts), closing(saver):
            path = saver.save(step, extras=notes)
            saver.wait()
        return path

    def load_checkpoint(self, path: str | Path) -> tuple[int, dict[str, Any]]:
        """Load a checkpoint, or a folder's newest, saved under any strategy. Returns its step and extras."""
        parts = self._parts
        check_parameters(parts.model)
        groups = [] if parts.optimizer is None else parts.optimizer.optimizer.param_groups

        def accept(checkpoint: Checkpoint) -> None:
            saved = len(checkpoint.extras.get("groups", ()))
            if groups and saved and saved != len(groups):
                raise UserError(
                    f"{checkpoint.path} has {saved} parameter groups, but the optimizer has {len(groups)}."
                )

        checkpoint = load_checkpoint(path, parts.model, parts.optimizer, parts.state, accept)
        # As optimizer.load_state_dict does. Schedulers compute the next rate from the current one.
        for group, saved in zip(groups, checkpoint.extras.get("groups", ()), strict=False):
            for key, value in saved.items():
                if isinstance(group.get(key), Tensor):
                    group[key].fill_(value)
                else:
                    group[key] = tuple(value) if isinstance(value, list) else value
        if parts.optimizer is not None and checkpoint.extras.get("optimizer"):
            parts.optimizer.load_irregular_state(checkpoint.extras["optimizer"])
        for name, child in _with_extra_state(self):
            if name in checkpoint.extras.get("modules", ()):
                child.set_extra_state(checkpoint.extras["modules"][name])
        return checkpoint.step, checkpoint.extras.get("user", {})


def check_parameters(model: LocalModel[nn.Module], to_step: bool = False) -> None:
    """Refuse parameters that the buckets don't know. A step can do without those that get no gradient."""
    known, present = set(model.parameters.values()), dict(model.stages[0].named_parameters())
    changed = [name for name, p in present.items() if p not in known and not (to_step and p.grad is None)]
    if not to_step:
        kept = set(present.values())
        changed += [name for name, parameter in model.parameters.items() if parameter not in kept]
    if changed:
        raise UserError(
            f"{changed[0]} was added, replaced or removed after prepare_model(), so it would be neither "
            "averaged nor saved. Change the model's parameters before you prepare it."
        )


@contextmanager
def _only_reading(parts: Parts) -> Iterator[None]:
    with ExitStack() as stack:
        for bucket in parts.buckets.all_buckets:
            stack.enter_context(bucket.only_reading())
        yield


def _with_extra_state(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_modules():
        if type(child).get_extra_state is not nn.Module.get_extra_state:
            yield name, child


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """A group's numbers. Its switches, such as `fused`, suit the machine and are not restored."""
    values = {key: value.item() if _is_one_number(value) else value for key, value in group.items()}
    parts = {key: value if isinstance(value, tuple) else (value,) for key, value in values.items()}
    return {key: values[key] for key in values if all(type(part) in (int, float) for part in parts[key])}


def _is_one_number(value: Any) -> bool:
    """A schedule that is computed with numpy leaves its rates as numpy's scalars."""
    return isinstance(value, np.generic) or (isinstance(value, Tensor) and value.numel() == 1)


@torch.no_grad()
def _assemble(buckets: list[Bucket], gather: Callable[[Bucket], Tensor]) -> dict[Tensor, Tensor]:
    whole: dict[Tensor, Tensor] = {}
    for bucket in buckets:
        flat = gather(bucket)
        for parameter, span in bucket.spans.items():
            whole[parameter] = cut(flat, span).view(parameter.shape).to("cpu", copy=True)
    return whole
