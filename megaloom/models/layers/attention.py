"""Self-attention and cross-attention, with grouped queries (GQA; Ainslie et al. 2023, arXiv:2305.13245)."""

import math
from typing import Any

from torch import Tensor, nn

from megaloom.core.tensor_parallel import ColumnParallelLinear, Part, RowParallelLinear
from megaloom.models.layers.norm import Norm
from megaloom.models.stage_plan import Layer
from megaloom.models.token_batch import TokenBatch


def _described(name: str) -> Any:
    """An attribute that a subclass may set, in the place of the layer's value."""
    return property(
        lambda self: getattr(self._description, name),
        lambda self, value: setattr(self, "_description", self._description.updated(**{name: value})),
    )


class _Heads(nn.Module):
    """What both kinds share: this rank's heads, and their projections."""

    window, scale, dropout = map(_described, ("window", "scale", "dropout"))

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        attention = self._description = layer.description.attention
        self.head_size, self._value_size = attention.head_size, attention.value_size or attention.head_size
        self.heads = attention.num_heads // layer.tp.size
        self.kv_heads = attention.num_kv_heads // math.gcd(attention.num_kv_heads, layer.tp.size)
        self._shapes = {
            # A head's gate follows its query.
            "query": (self.heads, self.head_size + self._value_size * attention.output_gate),
            "key": (self.kv_heads, self.head_size),
            "value": (self.kv_heads, self._value_size),
        }

    def _projection(self, layer: Layer, *kinds: str) -> ColumnParallelLinear:
        config, attention = layer.description, self._description
        parts = [
            Part(attention.num_heads * self._shapes[kind][1])
            if kind == "query"
            else Part(attention.num_kv_heads * self._shapes[kind][1], heads=attention.num_kv_heads)
            for kind in kinds
        ]
        return ColumnParallelLinear(
            layer.tp, config.hidden_size, parts, init=config.init, bias=attention.qkv_bias
        )

    def _output(self, layer: Layer) -> RowParallelLinear:
        config, attention = layer.description, self._description
        features = attention.num_heads * self._value_size
        return RowParallelLinear(
            layer.tp, features, config.hidden_size, init=config.output_init, bias=attention.bias
        )

    def _split(self, fused: Tensor, sequences: int, *kinds: str) -> list[Tensor]:
        shapes = [self._shapes[kind] for kind in kinds]
        parts = fused.view(sequences, -1, fused.shape[-1]).split([heads * size for heads, size in shapes], -1)
        return [part.unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)]


class Attention(_Heads):
    """Subclasses usually override `attend`, which sees only this rank's heads."""

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.qkv = self._projection(layer, "query", "key", "value")
        self.query_norm, self.key_norm = (
            Norm(layer.description, layer.tp, per_head=True) if self._description.qk_norm else nn.Identity()
            for _ in range(2)
        )
        if self._description.sinks:
            self.sinks = layer.tp.parameter([self._description.num_heads], init=0.0, split=0)
        self.output = self._output(layer)

    def forward(self, hidden: Tensor, microbatch: TokenBatch) -> Tensor:
        query, key, value = self._split(self.qkv(hidden), microbatch.shape[0], "query", "key", "value")
        gate = None
        if self._description.output_gate:
            query, gate = query.split([self.head_size, self._value_size], -1)
        attended = self.attend(self.query_norm(query), self.key_norm(key), value, microbatch)
        attended = attended if gate is None else attended * gate.sigmoid()
        return self.output(attended.reshape(-1, self.heads * self._value_size))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, microbatch: TokenBatch) -> Tensor:
        """All are [sequences, length, heads, head size], and so is the result."""
        own = microbatch.attending(self._description, self.training)
        return own.attend(
            query, key, value, rotary=own.rotary, sinks=self.sinks if self._description.sinks else None
        )


class CrossAttention(_Heads):
    """From a decoder's tokens to the encoder's output, `microbatch.memory`."""

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.query, self.kv = self._projection(layer, "query"), self._projection(layer, "key", "value")
        self.output = self._output(layer)

    def forward(self, hidden: Tensor, microbatch: TokenBatch) -> Tensor:
        assert microbatch.memory is not None
        [query] = self._split(self.query(hidden), microbatch.shape[0], "query")
        key, value = self._split(self.kv(microbatch.memory.states), len(query), "key", "value")
        reading = microbatch.attending(self._description, self.training, microbatch.memory)
        return self.output(reading.attend(query, key, value).reshape(-1, self.heads * self._value_size))
