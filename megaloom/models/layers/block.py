"""One transformer layer."""

import torch.nn.functional as F
from torch import Tensor, nn

from megaloom.models.layers.norm import Norm
from megaloom.models.stage_plan import Layer
from megaloom.models.token_batch import TokenBatch


class Block(nn.Module):
    """Maps the residual stream, [tokens, hidden size], to itself. So does each of its branches, unless it is None."""

    def __init__(
        self,
        layer: Layer,
        attention: nn.Module | None,
        mlp: nn.Module | None,
        *,
        cross_attention: nn.Module | None = None,
    ) -> None:
        super().__init__()
        placement = layer.description.norm.placement

        def norm(branch: nn.Module | None, is_wanted: bool = True) -> Norm | None:
            return Norm(layer.description, layer.tp) if branch is not None and is_wanted else None

        self.attention_norm, self.attention = norm(attention), attention
        self.attention_output_norm = norm(attention, placement == "sandwich")
        self.cross_attention_norm, self.cross_attention = norm(cross_attention), cross_attention
        self.cross_attention_output_norm = norm(cross_attention, placement == "sandwich")
        self.mlp_norm, self.mlp = norm(mlp), mlp
        self.mlp_output_norm = norm(mlp, placement == "sandwich")
        self.norm_first = placement != "post"
        self._is_sandwich = placement == "sandwich"  # A subclass may have norms of its own by those names.
        self.dropout = layer.description.dropout

    def forward(self, hidden: Tensor, microbatch: TokenBatch) -> Tensor:
        # No loop, since a graph break inside one would leave the whole block eager.
        hidden = self._add(
            hidden, microbatch, self.attention, self.attention_norm, self.attention_output_norm
        )
        hidden = self._add(
            hidden,
            microbatch,
            self.cross_attention,
            self.cross_attention_norm,
            self.cross_attention_output_norm,
        )
        return self._add(hidden, microbatch, self.mlp, self.mlp_norm, self.mlp_output_norm)

    def _add(
        self,
        hidden: Tensor,
        microbatch: TokenBatch,
        branch: nn.Module | None,
        norm: Norm | None,
        output_norm: Norm | None,
    ) -> Tensor:
        if branch is None:
            return hidden
        assert norm is not None
        update = branch(norm(hidden) if self.norm_first else hidden, microbatch)
        update = output_norm(update) if self._is_sandwich and output_norm is not None else update
        hidden = hidden + F.dropout(update, self.dropout, self.training)
        return hidden if self.norm_first else norm(hidden)
