"""The feed-forward branch, plain or gated."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from megaloom.core.tensor_parallel import ColumnParallelLinear, Part, RowParallelLinear
from megaloom.models.layer_config import GATED, ClampConfig
from megaloom.models.stage_plan import Layer
from megaloom.models.token_batch import TokenBatch

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "squared_relu": lambda x: F.relu(x).square(),
    "silu": F.silu,
    "swiglu": F.silu,
    "geglu": F.gelu,
    "geglu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


def activate(features: Tensor, activation: str, clamp: ClampConfig | None = None) -> Tensor:
    """A gated activation takes the gate's features followed by the values', and halves the width."""
    if activation not in GATED:
        return _FUNCTIONS[activation](features)
    gate, values = features.chunk(2, dim=-1)
    if clamp is not None:
        gate, values = gate.clamp(max=clamp.limit), values.clamp(-clamp.limit, clamp.limit)
        return gate * (clamp.alpha * gate).sigmoid() * (values + 1)
    return _FUNCTIONS[activation](gate) * values


class MLP(nn.Module):
    def __init__(self, layer: Layer, size: int | None = None) -> None:
        super().__init__()
        config, mlp, tp = layer.description, layer.description.mlp, layer.tp
        self.activation, self._clamp, size = mlp.activation, mlp.clamp, size or mlp.size
        parts = [Part(size)] * (2 if mlp.activation in GATED else 1)
        self.up = ColumnParallelLinear(tp, config.hidden_size, parts, init=config.init, bias=mlp.bias)
        self.down = RowParallelLinear(tp, size, config.hidden_size, init=config.output_init, bias=mlp.bias)

    def forward(self, hidden: Tensor, microbatch: TokenBatch) -> Tensor:
        return self.down(activate(self.up(hidden), self.activation, self._clamp))
