"""Multi-head latent attention (MLA; DeepSeek-V2, arXiv:2405.04434): heads are expanded from a narrow vector."""

import torch
from torch import Tensor, nn

from megaloom.core.tensor_parallel import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from megaloom.models.layers.norm import Norm
from megaloom.models.stage_plan import Layer
from megaloom.models.token_batch import TokenBatch


class LatentAttention(nn.Module):
    """RoPE turns the last features of a head. All heads share that part of the key, which skips the latent."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        config, attention, tp = layer.description, layer.description.attention, layer.tp
        assert attention.latent is not None and attention.rope is not None
        latent, heads, hidden = attention.latent, attention.num_heads, config.hidden_size
        self._description, self._is_interleaved = attention, latent.interleaved
        self._heads, self._turned = heads // tp.size, attention.rope.size
        self._kept = attention.head_size - self._turned
        self._value_size = attention.value_size or attention.head_size
        down = {"init": config.init, "bias": attention.qkv_bias}

        def norm(size: int) -> nn.Module:
            if latent.eps is None:
                return nn.Identity()
            return Norm(config.updated(norm={"eps": latent.eps}), tp, size=size)

        self.query_down = self.query_norm = None
        if latent.query_rank is not None:
            self.query_down = ReplicatedLinear(tp, hidden, latent.query_rank, **down)  # type: ignore[arg-type]
            self.query_norm = norm(latent.query_rank)
        self.query = ColumnParallelLinear(
            tp, latent.query_rank or hidden, heads * attention.head_size, init=config.init
        )
        self.kv_down = ReplicatedLinear(tp, hidden, latent.kv_rank + self._turned, **down)  # type: ignore[arg-type]
        self.kv_norm = norm(latent.kv_rank)
        self.kv = ColumnParallelLinear(
            tp, latent.kv_rank, heads * (self._kept + self._value_size), init=config.init
        )
        self.output = RowParallelLinear(
            tp, heads * self._value_size, hidden, init=config.output_init, bias=attention.bias
        )

    def forward(self, hidden: Tensor, microbatch: TokenBatch) -> Tensor:
        own = microbatch.attending(self._description, self.training)
        shape = (*microbatch.shape, self._heads, -1)
        narrow = hidden
        if self.query_down is not None and self.query_norm is not None:
            narrow = self.query_norm(self.query_down(hidden))
        query, turning = self.query(narrow).view(shape).split([self._kept, self._turned], -1)
        query = torch.cat([query, self._rotate(turning, own)], -1)

        latent, shared = self.kv_down(hidden).tensor_split([-self._turned], -1)
        key, value = self.kv(self.kv_norm(latent)).view(shape).split([self._kept, self._value_size], -1)
        shared = self._rotate(own.tp.enter(shared.contiguous()).view(*own.shape, 1, -1), own)
        key = torch.cat([key, shared.expand(shape)], -1)
        return self.output(own.attend(query, key, value).reshape(-1, self._heads * self._value_size))

    def _rotate(self, heads: Tensor, microbatch: TokenBatch) -> Tensor:
        assert microbatch.rotary is not None
        if self._is_interleaved:  # Queries and keys are reordered alike, which changes no score.
            heads = heads.unflatten(-1, (-1, 2)).mT.flatten(-2)
        return microbatch.rotary.rotate(heads)
