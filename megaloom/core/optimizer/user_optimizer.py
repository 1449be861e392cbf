"""Makes a user's own torch optimizer drive the buckets, so that it stays the object that schedulers know."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn, optim

from megaloom.core import comm
from megaloom.core.data_parallel.strategy import DataParallel
from megaloom.core.errors import UserError
from megaloom.core.kernels.numerics import wide
from megaloom.core.optimizer.distributed import DistributedOptimizer, States
from megaloom.core.optimizer.user_checks import ELEMENTWISE, has_stepped, inner_optimizers
from megaloom.core.sharding import spec_of
from megaloom.core.structures import map_tensors

_TORCHS_SCALARS = {"step", "mu_product", "eta", "mu"}
_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


class UserOptimizer(DistributedOptimizer):
    """The groups and the state name the model's parameters, as in plain torch, and masters only during a step.

    So whatever reaches a parameter through the optimizer meets the same guards as through the model.
    """

    def __init__(self, optimizer: optim.Optimizer, buckets: DataParallel, check: Callable[[], None]) -> None:
        """`check` runs before each step, and stops it by raising."""
        self.is_whole = all(bucket.shards.size == 1 for bucket in buckets.buckets)
        self._check = check
        self._listed: list[dict[str, list[Any]]] | None = None
        super().__init__(optimizer, buckets)
        self._parameter_of = {shard.master: parameter for parameter, shard in self.shards.items()}
        plain_step = optimizer.step

        @functools.wraps(plain_step)  # A scheduler marks the function that it has wrapped.
        def step(_: optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
            return self._step_with_hooks(plain_step, args, kwargs)

        vars(optimizer).update(
            step=MethodType(step, optimizer), zero_grad=self._zero_grad, add_param_group=_refuse_group
        )

    @contextmanager
    def on_masters(self) -> Iterator[None]:
        """Inside, the optimizer lists what this rank updates."""
        self._swap_in()
        try:
            yield
        finally:
            self._swap_out()

    def is_per_element(self, key: str, value: Any, like: Tensor) -> bool:
        """Whether a state has a value for each element of `like`. If that is a scalar, only the key can tell."""
        if not isinstance(value, Tensor) or value.shape != like.shape:
            return False
        states = self.optimizer.state
        others = (states[p].get(key) for p in self.shards if p.ndim and p in states)
        return like.ndim > 0 or not (
            key in _TORCHS_SCALARS or any(isinstance(other, Tensor) and not other.ndim for other in others)
        )

    def state_of(self, master: Tensor) -> dict[str, Any]:
        parameter = self._parameter_of.get(master)
        if parameter is None:
            return {}
        return {
            key: value.reshape(-1) if self.is_per_element(key, value, self.stepped[parameter]) else value
            for key, value in self.optimizer.state.get(parameter, {}).items()
            if not self._is_irregular(parameter, key, value)
        }

    def irregular_state(self) -> dict[str, Any]:
        """What `state_of` leaves out, such as Adafactor's rows and columns. All ranks have the same."""
        for inner in inner_optimizers(self.optimizer):
            if inner.state and inner.state is not self.optimizer.state:
                raise UserError(
                    f"A checkpoint would miss the state of the {type(inner).__name__} inside this "
                    f"{type(self.optimizer).__name__}. Prepare the inner optimizer, and wrap it afterwards."
                )
        states = self.optimizer.state
        by_name = {
            spec_of(p).name: {k: v for k, v in states.get(p, {}).items() if self._is_irregular(p, k, v)}
            for p in self.shards
        }
        return {
            "parameters": {name: state for name, state in by_name.items() if state},
            "shared": {key: value for key, value in states.items() if not isinstance(key, Tensor)},
        }

    def load_irregular_state(self, saved: dict[str, Any]) -> None:
        self.optimizer.state.update(saved["shared"])
        for parameter, shard in self.shards.items():
            if state := saved["parameters"].get(spec_of(parameter).name):
                self.optimizer.state[parameter].update(_to_device(state, shard.master.device))

    def load_states(self, states: States) -> None:
        for master, state in states.items():
            parameter = self._parameter_of[master]
            # A checkpoint from before the first step has no moments, and those of later steps must go.
            if state or has_stepped(self.optimizer.state.get(parameter)):
                flat = [key for key, value in state.items() if self.is_per_element(key, value, master)]
                shape = self.stepped[parameter].shape
                self.optimizer.state[parameter] = state | {key: state[key].view(shape) for key in flat}

    def groups_by_master(self) -> dict[Tensor, dict[str, Any]]:
        groups = self.optimizer.param_groups
        return {self.shards[p].master: group for group in groups for p in group["params"] if p in self.shards}

    def cut_state(self, parameter: nn.Parameter, state: dict[str, Any]) -> dict[str, Any]:
        """This rank's part of a whole parameter's state."""
        span, stepped = self.shards[parameter].span, self.stepped[parameter]

        def part(value: Tensor) -> Tensor:
            dtype = stepped.dtype if value.is_floating_point() else value.dtype
            mine = value.reshape(-1)[span.start : span.stop]
            return mine.to(stepped.device, dtype, copy=True).view(stepped.shape)

        cut = {key: part(value) for key, value in state.items() if self.is_per_element(key, value, parameter)}
        return _to_device(state | cut, stepped.device)

    def _point_at_masters(self) -> None:
        self.stepped: dict[nn.Parameter, nn.Parameter] = {}
        """Each master as the optimizer sees it: in the parameter's shape, unless that is sharded."""
        for parameter, shard in self.shards.items():
            shape = parameter.shape if self.is_whole else -1
            self.stepped[parameter] = nn.Parameter(shard.master.view(shape))
            # Optimizers may read marks that a user has put on a parameter.
            vars(self.stepped[parameter]).update(vars(parameter))
        self._known = {parameter for group in self.optimizer.param_groups for parameter in group["params"]}
        states = self.optimizer.state
        for parameter in self._known & states.keys() & self.shards.keys():
            states[parameter] = self.cut_state(parameter, states[parameter])
        with self.on_masters():  # Drops the state of what this rank doesn't update.
            pass

    def _is_irregular(self, parameter: nn.Parameter, key: str, value: Any) -> bool:
        is_scalar = not value.ndim if isinstance(value, Tensor) else type(value) in (bool, int, float)
        return self.is_whole and not is_scalar and not self.is_per_element(key, value, parameter)

    @torch.compiler.disable
    def _step_with_hooks(
        self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """The user's hooks run outside the step, where they see the model's parameters and their new values."""
        optimizer = self.optimizer
        hooks = {name: vars(optimizer).get(name, OrderedDict()) for name in _HOOKS}
        (before, after), args = hooks.values(), (optimizer, *args)
        for hook in list(before.values()):
            args, kwargs = hook(optimizer, args, kwargs) or (args, kwargs)
        vars(optimizer).update({name: OrderedDict() for name in _HOOKS})
        try:
            result = self._step(step, args[1:], kwargs)
        finally:
            vars(optimizer).update(hooks)
        for hook in list(after.values()):
            hook(optimizer, args, kwargs)
        return result

    def _step(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if getattr(self.optimizer, "grad_scale", None) is not None:
            raise UserError("A GradScaler can't see a prepared model's gradients. Use precision='bf16'.")
        closure = args[0] if args and callable(args[0]) else kwargs.get("closure")
        local_losses: dict[int, tuple[Any, Any]] = {}

        def evaluate() -> Any:
            """An optimizer such as L-BFGS moves the weights between calls, and branches on the loss."""
            assert closure is not None
            self._end_update()
            loss = closure()
            self._begin_update()
            mean = self._mean_over_ranks(loss)
            local_losses[id(mean)] = mean, loss
            return mean

        if closure is not None:
            stand_in = evaluate
            if type(self.optimizer) in ELEMENTWISE or not self.is_whole:
                # These call it once, at the start. Calling it here saves a reduction.
                with torch.enable_grad():
                    loss = closure()
                stand_in = lambda: loss  # noqa: E731
            if "closure" in kwargs:
                kwargs = kwargs | {"closure": stand_in}
            else:
                args = (stand_in, *args[1:])
        try:
            self._begin_update()
            result = step(*args, **kwargs)
        finally:
            self._end_update()
        return local_losses.get(id(result), (None, result))[1]

    def _zero_grad(self, set_to_none: bool = True) -> None:
        self.buckets.zero_grad()
        self.buckets.absent.clear()
        self.buckets.absent.update(self.shards if set_to_none else ())

    def _without_gradient(self) -> set[nn.Parameter]:
        """Those that torch would skip: .grad is None here or they are frozen, and no rank has added to it."""
        absent = [p for p in self.shards if p in self.buckets.absent or not p.requires_grad]
        if not absent:  # The usual step, which must not wait for the device.
            return set()
        has_values = torch.stack([self.shards[parameter].gradient.any() for parameter in absent]).tolist()
        return {parameter for parameter, has in zip(absent, has_values, strict=True) if not has}

    def _begin_update(self) -> None:
        self._check()
        self.buckets.finish()
        self.refresh_masters()
        self.check_frozen()
        skipped = self._without_gradient()
        self._swap_in()
        for parameter, stepped in self.stepped.items():
            # Given zeros, decay and momentum would go on moving a parameter that has been frozen.
            if parameter not in skipped:
                stepped.grad = self.shards[parameter].gradient.view(stepped.shape)

    def _end_update(self) -> None:
        if self._listed is None:
            return
        self._swap_out()
        for parameter, stepped in self.stepped.items():
            stepped.grad, master = None, self.shards[parameter].master
            if stepped.data_ptr() != master.data_ptr():  # The optimizer assigned to `.data`.
                stepped.data = master.view(stepped.shape).copy_(stepped.detach())
        self.publish()

    def _mean_over_ranks(self, loss: Any) -> Any:
        if not isinstance(loss, (Tensor, float)):
            return loss
        state = self.buckets.state
        is_tensor = isinstance(loss, Tensor)
        total = loss.detach() if isinstance(loss, Tensor) else torch.tensor(loss, dtype=torch.float64)
        total = total.to(state.device, wide(total.dtype), copy=True)
        comm.all_reduce(total.view(-1), state.dp_cp).wait()
        mean = total / state.dp_cp.size
        return mean if is_tensor else mean.item()

    def _swap_in(self) -> None:
        groups = self.optimizer.param_groups
        states: dict[Any, Any] = self.optimizer.state
        if any(parameter not in self._known for group in groups for parameter in group["params"]):
            _refuse_group()
        self._listed = [
            {key: list(group[key]) for key in ("params", "param_names") if key in group} for group in groups
        ]
        for group, listed in zip(groups, self._listed, strict=True):
            kept = [index for index, parameter in enumerate(listed["params"]) if parameter in self.stepped]
            # In place, since an optimizer may hold on to the list, as L-BFGS does.
            group["params"][:] = [self.stepped[listed["params"][index]] for index in kept]
            if "param_names" in group:
                group["param_names"] = [listed["param_names"][index] for index in kept]
        for parameter in [key for key in states if key in self._known]:
            state = states.pop(parameter)
            if parameter in self.stepped:
                states[self.stepped[parameter]] = state

    def _swap_out(self) -> None:
        assert self._listed is not None
        for group, listed in zip(self.optimizer.param_groups, self._listed, strict=True):
            group["params"][:] = listed.pop("params")
            group.pop("param_names", None)
            group.update(listed)
        states, self._listed = self.optimizer.state, None
        for parameter, stepped in self.stepped.items():
            if stepped in states:
                states[parameter] = states.pop(stepped)


def _refuse_group(*_: object, **__: object) -> None:
    raise UserError(
        "A prepared optimizer can't take more groups or parameters. Add them before prepare_model()."
    )


def _to_device(state: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """torch keeps a step count on the host, unless the kernel reads it."""
    return {
        key: value if key == "step" else map_tensors(value, lambda tensor: tensor.to(device))
        for key, value in state.items()
    }
