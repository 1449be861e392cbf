"""A mixture of experts (MoE) in the place of the MLP.

Its load is balanced by the auxiliary loss of Fedus et al. 2021, arXiv:2101.03961.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megaloom.core.expert_parallel import Dispatch, ExpertLinear, ExpertRanks
from megaloom.core.kernels.numerics import wide
from megaloom.core.kernels.sinkhorn import sinkhorn
from megaloom.core.microbatch import Name
from megaloom.core.tensor_parallel import Part, ReplicatedLinear
from megaloom.core.tensor_parallel.mappings import group_key
from megaloom.models.layer_config import GATED, ExpertsConfig
from megaloom.models.layers.mlp import MLP, activate
from megaloom.models.stage_plan import Layer
from megaloom.models.token_batch import TokenBatch


def load_tally(layer: int) -> str:
    return f"expert_load/{layer}"


def _experts_of(layer: Layer) -> ExpertsConfig:
    """A provider may build experts where the description has none."""
    return layer.description.experts or layer.config.experts_config


class Router(nn.Module):
    """Chooses each token's experts and their weights, in at least fp32, and adds the losses that balance them."""

    bias: Tensor | None

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        config = self.config = _experts_of(layer)
        self.tally = Name(load_tally(layer.index))
        # Each tensor-parallel rank routes tokens of its own.
        shape = (config.count, layer.description.hidden_size)
        self.weight = layer.tp.parameter(shape, init=layer.description.init, used_on="sharded")
        self.logit_bias = None
        if config.logit_bias:
            self.logit_bias = layer.tp.parameter((config.count,), init=0.0, used_on="sharded")
        has_bias = config.bias_rate or config.keeps_bias
        self.register_buffer(
            "bias", torch.zeros(config.count, dtype=wide(layer.stage.dtype)) if has_bias else None
        )

    def forward(self, tokens: Tensor, microbatch: TokenBatch) -> tuple[Tensor, Tensor]:
        config = self.config
        logits = F.linear(tokens.to(wide(tokens.dtype)), self.weight.to(wide(tokens.dtype)))
        logits = logits if self.logit_bias is None else logits + self.logit_bias
        scores = logits.softmax(-1) if config.score == "softmax" else logits.sigmoid()
        choices = self._choose(logits.detach(), scores.detach())
        weights = scores.gather(1, choices)

        is_real = microbatch.routed_tokens()[1]
        chosen = torch.zeros_like(scores).scatter_(1, choices, 1) * is_real[:, None]
        loads = chosen.sum(0)
        if config.counts == "megatron":
            capacity = _capacity(config, choices)
            loads = loads if capacity is None else loads.clamp(max=capacity)
            plain = scores.detach().topk(config.top_k).indices
            chosen = torch.zeros_like(scores).scatter_(1, plain, 1) * is_real[:, None]
        microbatch.add_tally(self.tally, loads)
        if config.balance_loss:
            odds = _normalized(scores) * is_real[:, None]
            add_balance_loss(odds, chosen, config.top_k, microbatch, config.balance_loss)
        if config.z_loss:
            microbatch.add_loss(
                "router_z", microbatch.tp.sum((logits.logsumexp(-1).square() * is_real).sum())
            )
        weights = _normalized(weights) if config.normalize_top_k else weights
        return choices, weights if config.scale == 1 else weights * config.scale

    def rebalance(self, loads: Tensor) -> None:
        """Lower the bias of the experts that got more than their share in a step, and raise the others'."""
        if self.bias is not None:
            self.bias.add_((loads.mean() - loads).sign(), alpha=self.config.bias_rate)

    def _choose(self, logits: Tensor, scores: Tensor) -> Tensor:
        config = self.config
        if config.sinkhorn and self.training:
            return sinkhorn(logits).topk(config.top_k).indices
        scores = logits if config.groups_by_logits else scores
        scores = scores if self.bias is None else scores + self.bias  # It steers the choice but not the mix.
        if config.top_groups < config.groups:
            # Group-limited routing (DeepSeek-V3, arXiv:2412.19437) bounds the machines that a token goes to.
            grouped = scores.unflatten(1, (config.groups, -1))
            best = grouped.topk(config.group_best).values.sum(2).topk(config.top_groups).indices
            is_open = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, True)
            scores = grouped.masked_fill(~is_open[..., None], -torch.inf).flatten(1)
        return scores.topk(config.top_k).indices


def add_balance_loss(
    odds: Tensor, chosen: Tensor, top_k: int, microbatch: TokenBatch, scope: str | None = "sequence"
) -> None:
    """For each sequence: experts × Σ over experts of (its share of the choices × its mean probability).

    Both tensors are [this rank's tokens, experts], and zero for padding.
    """
    sequences, count = microbatch.routed_tokens()[0], microbatch.shape[0]
    if scope == "microbatch":
        sequences, count = torch.zeros_like(sequences), 1
    loads = chosen.new_zeros(count, chosen.shape[1]).index_add_(0, sequences, chosen)
    loads = microbatch.cp.sum(microbatch.tp.sum(loads))
    choices = loads.sum(1, keepdim=True).clamp(min=1)
    per_token = loads / choices * (chosen.shape[1] * top_k / choices)
    # Every context-parallel rank counts each sequence, so its share of the sum is scaled to match.
    mine = (odds * per_token[sequences]).sum() * microbatch.cp.size
    microbatch.add_loss("balance", microbatch.tp.sum(mine))


class MoE(nn.Module):
    breaks_graph = True
    """A block with experts may break its graph, as those written for earlier releases do. This module breaks none."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        config, mlp, routed = layer.description, layer.description.mlp, _experts_of(layer)
        self.state, self._experts, self._activation = layer.stage.state, routed, mlp.activation
        self.config = layer.config  # For subclasses.
        experts, size = (self.state, routed.count), routed.size
        parts = [Part(size)] * (2 if mlp.activation in GATED else 1)
        group = self.state.expert_tp_ep
        self._ranks = ExpertRanks(group_key(group), group.size, self.state.expert_tp.size)
        self.router = Router(layer)
        hidden, self._clamp = config.hidden_size, mlp.clamp
        width = routed.latent_size or hidden
        self.up = ExpertLinear(*experts, width, parts, init=config.init, bias=mlp.bias)
        self.down = ExpertLinear(*experts, size, width, init=config.output_init, bias=mlp.bias)
        self.shared = MLP(layer, routed.shared_size) if routed.shared_size else None
        if routed.shared_gate and routed.shared_size:
            self.shared_gate = layer.tp.parameter((1, hidden), init=config.init, used_on="residual")
        if routed.latent_size is not None:
            self.to_latent = ReplicatedLinear(layer.tp, hidden, width, init=config.init, used_on="sharded")
            self.from_latent = ReplicatedLinear(layer.tp, width, hidden, init=config.init, used_on="sharded")

    def forward(self, hidden: Tensor, microbatch: TokenBatch) -> Tensor:
        tokens = microbatch.tp.own_tokens(hidden)
        choices, weights = self.router(tokens, microbatch)
        capacity = _capacity(self._experts, choices) if self.training else None
        alignment = max(self.up.alignment(tokens), self.down.alignment(tokens))
        is_real, turns = microbatch.routed_tokens()[1], self._turns(weights, microbatch)
        dispatch = Dispatch(choices, self._experts.count, self._ranks, capacity, is_real, alignment, turns)
        is_latent = self._experts.latent_size is not None
        wait_for_rows = dispatch.to_experts(self.to_latent(tokens) if is_latent else tokens)
        shared = None if self.shared is None else self.shared(hidden, microbatch)  # Beside the all-to-all.
        if shared is not None and self._experts.shared_gate:
            shared = shared * F.linear(hidden, self.shared_gate).sigmoid()
        features = activate(self.up(wait_for_rows(), dispatch.ends), self._activation, self._clamp)
        routed = dispatch.from_experts(self.down(features, dispatch.ends), weights)
        routed = microbatch.tp.from_own_tokens(self.from_latent(routed) if is_latent else routed)
        return routed if shared is None else routed + shared

    def _turns(self, weights: Tensor, microbatch: TokenBatch) -> Tensor | None:
        """The order in which a full expert admits its tokens, unless that is their own."""
        if self._experts.drop_policy != "position":
            return -weights.detach() if self._experts.drop_policy == "weight" else None
        tokens = torch.arange(len(weights), device=weights.device) + microbatch.tp.rank * len(weights)
        return (tokens % microbatch.shape[1])[:, None].expand_as(weights)


def _capacity(config: ExpertsConfig, choices: Tensor) -> int | None:
    factor = config.capacity_factor
    return None if factor is None else math.ceil(factor * choices.numel() / config.count)


def _normalized(scores: Tensor) -> Tensor:
    return scores / scores.sum(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).tiny)
