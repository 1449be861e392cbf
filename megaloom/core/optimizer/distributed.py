"""The distributed optimizer of ZeRO (Rajbhandari et al. 2019, arXiv:1910.02054): a rank steps only its own shards."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from megaloom.core.data_parallel.bucket import overlap, shift
from megaloom.core.data_parallel.strategy import DataParallel
from megaloom.core.errors import UserError
from megaloom.core.optimizer.loss_scale import LossScale
from megaloom.core.sharding import spec_of

States = dict[Tensor, dict[str, Any]]


@dataclass(frozen=True)
class Shard:
    """The run of one parameter's flattened elements that this rank updates."""

    span: range
    master: Tensor
    """Their values in at least fp32. The optimizer's state is keyed by this tensor."""
    gradient: Tensor


class DistributedOptimizer:
    """Steps `optimizer`, whose groups list the model's parameters, on master copies of the owned shards.

    A step whose gradient is not finite is skipped on all ranks. With a fused optimizer, the host never waits.
    """

    _update_casts = False
    """Whether `_update` writes the weights too, and not only their masters."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        buckets: DataParallel,
        clip_grad: float | None = None,
        loss_scale: LossScale | None = None,
        overlap_gather: bool = True,
    ) -> None:
        self.optimizer, self.buckets, self.loss_scale = optimizer, buckets, loss_scale
        self._clip_grad, self._overlap_gather = clip_grad, overlap_gather
        self.shards: dict[nn.Parameter, Shard] = {}
        for bucket in buckets.buckets:
            for parameter, span in bucket.spans.items():
                if mine := overlap(span, bucket.owned):
                    master = bucket.own(bucket.masters, mine)
                    gradient = bucket.own(bucket.owned_gradients, mine)
                    self.shards[parameter] = Shard(shift(mine, -span.start), master, gradient)
        self._check_groups()
        self._point_at_masters()

    def step(self) -> Tensor:
        """Finish the reduction, update the weights and clear the gradients. Returns the norm before clipping."""
        self.buckets.finish()
        self.refresh_masters()
        scale = 1.0 if self.loss_scale is None else self.loss_scale.value
        norm = self.buckets.replicas.gradient_norm() / scale
        overflowed = ~norm.isfinite()
        excess = ((norm + 1e-6) / self._clip_grad).clamp(min=1) if self._clip_grad else torch.ones_like(norm)
        self._update(excess * scale, overflowed)
        if self.loss_scale is not None:
            self.loss_scale.update(overflowed)
        self.publish(self._update_casts)
        self.buckets.zero_grad()
        return norm

    def publish(self, is_cast: bool = False) -> None:
        """Make the masters the model's values on every rank, starting with those that forward needs first."""
        for bucket in reversed(self.buckets.buckets):
            bucket.publish(is_cast)
        if not self._overlap_gather:
            self.await_parameters()

    def refresh_masters(self) -> None:
        """Adopt what was written to the parameters since the last step."""
        for bucket in self.buckets.buckets:
            bucket.refresh_masters()

    def state_of(self, master: Tensor) -> dict[str, Any]:
        """What has a value for each element is flat, as the master is."""
        return self.optimizer.state.get(master, {})

    def empty_state(self, master: Tensor) -> Tensor:
        """Room for a floating-point state with a value for each element."""
        return torch.empty_like(master)

    def settle(self) -> None:
        """Call it before the host reads or writes the masters or their state."""

    def load_states(self, states: States) -> None:
        self.optimizer.state.update({master: state for master, state in states.items() if state})

    def forget_states(self) -> None:
        """As if it had never stepped. That also makes room for the states that are to be loaded."""
        self.settle()
        self.optimizer.state.clear()
        self._zero_momentum()
        if self.loss_scale is not None:
            self.loss_scale.reset()

    def groups_by_master(self) -> dict[Tensor, dict[str, Any]]:
        return {master: group for group in self.optimizer.param_groups for master in group["params"]}

    def check_frozen(self) -> None:
        if thawed := [spec_of(parameter).name for parameter in self._frozen if parameter.requires_grad]:
            raise UserError(
                f"{thawed[0]} was frozen when the buckets were made, so it can't be trained. Leave it "
                "trainable until then, and freeze it afterwards."
            )

    def show_gradients(self) -> None:
        self.check_frozen()
        for parameter, shard in self.shards.items():
            # Given zeros, decay and momentum would go on moving a parameter that has been frozen.
            shard.master.grad = shard.gradient if parameter.requires_grad else None

    def await_parameters(self) -> None:
        for bucket in self.buckets.buckets:
            bucket.await_values()

    def _check_groups(self) -> None:
        listed = {parameter for group in self.optimizer.param_groups for parameter in group["params"]}
        self._frozen = listed.difference(*(bucket.spans for bucket in self.buckets.buckets))
        for bucket in self.buckets.buckets:
            for parameter in bucket.spans.keys() - listed:
                raise UserError(
                    f"{spec_of(parameter).name} is in no parameter group. Add it to one, or freeze it with "
                    "requires_grad_(False)."
                )

    def _point_at_masters(self) -> None:
        # Some optimizers, such as Adagrad, make their state when they are built.
        for parameter in [key for key in self.optimizer.state if isinstance(key, nn.Parameter)]:
            state, shard = self.optimizer.state.pop(parameter), self.shards.get(parameter)
            if shard is not None:
                mine = {key: _part(key, value, shard) for key, value in state.items()}
                self.optimizer.state[shard.master] = mine
        for group in self.optimizer.param_groups:
            kept = [index for index, parameter in enumerate(group["params"]) if parameter in self.shards]
            group["params"] = [self.shards[group["params"][index]].master for index in kept]
            if "param_names" in group:
                group["param_names"] = [group["param_names"][index] for index in kept]
        self._zero_momentum()

    def _zero_momentum(self) -> None:
        for group in self.optimizer.param_groups:
            if isinstance(self.optimizer, torch.optim.SGD) and group["momentum"] and group["fused"]:
                # Fused SGD would leave these uninitialised if its first step were skipped.
                for master in group["params"]:
                    self.optimizer.state[master]["momentum_buffer"] = torch.zeros_like(master)

    def _update(self, divisor: Tensor, overflowed: Tensor) -> None:
        self.show_gradients()
        if getattr(self.optimizer, "_step_supports_amp_scaling", False):
            # Fused kernels divide and skip by themselves, but take the divisor only in fp32.
            self.optimizer.found_inf = overflowed.float()  # type: ignore[attr-defined]
            if all(bucket.masters.dtype == torch.float32 for bucket in self.buckets.buckets):
                self.optimizer.grad_scale = divisor.float()  # type: ignore[attr-defined]
                self.optimizer.step()
                return
        elif overflowed:
            return
        self.buckets.scale(1 / divisor)
        self.optimizer.step()


def _part(key: str, value: object, shard: Shard) -> object:
    if key == "step" or not isinstance(value, Tensor):
        return value
    return value.reshape(-1)[shard.span.start : shard.span.stop].to(shard.master, copy=True)
