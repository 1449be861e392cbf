"""A model's stacked experts, with our dispatch and grouped GEMMs. Its own router still chooses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from megaloom.core.expert_parallel import Dispatch, ExpertLinear, ExpertRanks
from megaloom.core.kernels.numerics import wide
from megaloom.core.microbatch import Name
from megaloom.core.state import ParallelState
from megaloom.core.tensor_parallel import Part
from megaloom.core.tensor_parallel.mappings import group_key
from megaloom.models.layers.experts import add_balance_loss
from megaloom.models.token_batch import TokenBatch


@dataclass
class Running:
    """What a layer's modules need and the model's code doesn't hand them. Each layer has its own."""

    microbatch: TokenBatch | None = None
    router_logits: Tensor | None = None

    def note_router(self, place: int, _: nn.Module, __: Any, output: Any) -> None:
        self.router_logits = output if isinstance(output, Tensor) else output[place]


def sizes_of(stacked: Any) -> tuple[int, int, int]:
    """The number of experts, their inputs and their width."""
    count, first, second = stacked.down_proj.shape
    return (count, second, first) if stacked.is_transposed else (count, first, second)


class Experts(nn.Module):
    _activate: Callable[[Tensor], Tensor]

    def __init__(
        self, stacked: Any, state: ParallelState, running: Running, tally: str, balances: bool
    ) -> None:
        super().__init__()
        self.num_experts, hidden, size = sizes_of(stacked)
        self._running, self._tally, self._balances = running, Name(tally), balances
        group = state.expert_tp_ep
        self._ranks = ExpertRanks(group_key(group), group.size, state.expert_tp.size)
        # Where gates and values alternate, any even run of rows holds whole pairs.
        parts = [Part(size)] * 2 if stacked.is_concatenated else [Part(2 * size)]
        options: dict[str, Any] = {"init": 0.0, "bias": stacked.has_bias}
        self.up = ExpertLinear(
            state, self.num_experts, hidden, parts if stacked.has_gate else [Part(size)], **options
        )
        self.down = ExpertLinear(state, self.num_experts, size, hidden, **options)
        vars(self)["_activate"] = stacked._apply_gate if stacked.has_gate else stacked.act_fn

    def counterparts(self, stacked: Any) -> dict[nn.Parameter, nn.Parameter]:
        """Ours, by the model's."""
        pairs = {"gate_up_proj" if stacked.has_gate else "up_proj": self.up, "down_proj": self.down}
        found = {getattr(stacked, name): ours.weight for name, ours in pairs.items()}
        return found | {
            getattr(stacked, f"{name}_bias"): ours.bias
            for name, ours in pairs.items()
            if ours.bias is not None
        }

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        microbatch = self._running.microbatch
        assert microbatch is not None
        tp = microbatch.tp
        tokens, weights = tp.own_tokens(hidden_states), tp.own_tokens(top_k_weights)
        choices = top_k_index.long().chunk(tp.size)[tp.rank]
        self._balance(choices, microbatch)
        alignment = max(self.up.alignment(tokens), self.down.alignment(tokens))
        dispatch = Dispatch(choices, self.num_experts, self._ranks, alignment=alignment)
        features = self._activate(self.up(dispatch.to_experts(tokens)(), dispatch.ends))
        return tp.from_own_tokens(dispatch.from_experts(self.down(features, dispatch.ends), weights))

    def _balance(self, choices: Tensor, microbatch: TokenBatch) -> None:
        is_real = microbatch.routed_tokens()[1][:, None]
        none = torch.zeros(len(choices), self.num_experts, device=choices.device)
        chosen = none.scatter_(1, choices, 1) * is_real
        microbatch.add_tally(self._tally, chosen.sum(0))
        if self._balances:
            logits, self._running.router_logits = self._running.router_logits, None
            assert logits is not None
            odds = (
                microbatch.tp.own_tokens(logits.reshape(-1, self.num_experts))
                .to(wide(logits.dtype))
                .softmax(-1)
            )
            add_balance_loss(odds * is_real, chosen.to(odds.dtype), choices.shape[1], microbatch)
