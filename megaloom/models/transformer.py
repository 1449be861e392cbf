"""One pipeline stage of a stack: its layers, with the embedding on the first and the head on the last."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from megaloom.core.microbatch import Microbatch
from megaloom.core.pipeline import Stage, TensorSpec
from megaloom.core.randomness import seeded
from megaloom.core.tensor_parallel import TensorParallel, VocabParallelEmbedding, VocabParallelHead
from megaloom.models.architecture import EMBEDDING, HEAD
from megaloom.models.layers.multi_token import Depth, MultiToken
from megaloom.models.layers.norm import Norm
from megaloom.models.layers.positions import LearnedPositions
from megaloom.models.runner import attach, random_scope
from megaloom.models.stage_plan import Layer, StagePlan
from megaloom.models.token_batch import TokenBatch, tokens_of


class Transformer(Stage):
    _causal = True

    def __init__(self, provider: Any, stage: StagePlan) -> None:
        """`provider` is the `ModelProvider`."""
        super().__init__()
        self.provider, self.stage = provider, stage
        if stage.is_first:
            self._build_input()
        self._build_layers()
        self.mtp = self._build_lookahead() if stage.is_last and provider.mtp_depth else None
        if stage.is_last:
            self._build_output()

    def _build_input(self) -> None:
        provider, stage = self.provider, self.stage
        self.embedding = VocabParallelEmbedding(*self._table, init=provider.embedding_init, name=EMBEDDING)
        self.positions = LearnedPositions(provider, stage) if provider.positions == "learned" else None

    def _build_layers(self) -> None:
        # Keyed by their numbers in the whole model, so that names don't depend on the layout.
        self.layers = nn.ModuleDict({str(index): self._build_layer(index) for index in self.stage.layers})

    def _build_layer(self, index: int) -> nn.Module:
        with seeded(self.stage.seed, "build layer", index):
            return self._attached(self.provider.build_block(Layer(index, self.provider, self.stage)), index)

    def _attached(self, block: nn.Module, index: int) -> nn.Module:
        return attach(block, Layer(index, self.provider, self.stage), self._site_of(index))

    def _site_of(self, index: int) -> object:
        """The name of a layer's random stream. Stored runs depend on it."""
        return index

    def _build_output(self) -> None:
        provider = self.provider
        self.final_norm = self._closing_norm()
        name = EMBEDDING if provider.tie_embeddings else HEAD
        init = provider.embedding_init if provider.tie_embeddings else provider.init
        self.head = VocabParallelHead(*self._table, init=init, name=name, bias=provider.head_bias)
        self.head.fuse, self.head.asks_smoothing = self.stage.compile, provider.label_smoothing > 0

    def _closing_norm(self) -> nn.Module:
        return Norm(self.provider, self.stage.tp) if self.provider.norm_placement != "post" else nn.Identity()

    def forward(self, inputs: tuple[Tensor, ...], microbatch: Microbatch) -> tuple[Tensor, ...]:
        batch = TokenBatch.of(microbatch, self.provider, self.stage, self._causal)
        hidden = self.run_layers(self.embed(batch) if self.stage.is_first else inputs[0], batch)
        if not self.stage.is_last:
            return (hidden,)
        self._add_losses(hidden, batch)
        return ()

    def embed(self, microbatch: TokenBatch, site: str = "embedding") -> Tensor:
        hidden = self._look_up(microbatch)
        with random_scope(self.stage, microbatch, site):
            return F.dropout(hidden, self.provider.hidden_dropout, self.training)

    def _look_up(self, microbatch: TokenBatch) -> Tensor:
        hidden = self.embedding(tokens_of(microbatch.batch))
        return hidden if self.positions is None else hidden + self.positions(microbatch)

    def _add_losses(self, hidden: Tensor, microbatch: TokenBatch) -> None:
        normed = self.final_norm(hidden)
        (microbatch.ending or self.provider.loss)(normed, self.head, microbatch)
        if self.mtp is None or (microbatch.ending and "mtp" not in microbatch.scales):
            return
        for predicted in self.mtp.predictions(hidden, normed, microbatch):
            self.head.add_cross_entropy(microbatch, "mtp", *predicted, self.provider.label_smoothing)

    def run_layers(self, hidden: Tensor, microbatch: TokenBatch) -> Tensor:
        for block in self.layers.values():
            hidden = block(hidden, microbatch)
        return hidden

    def units(self) -> list[nn.Module]:
        return [*self.layers.children(), *(() if self.mtp is None else self.mtp.blocks)]

    def input_specs(self, microbatch: Microbatch) -> tuple[TensorSpec, ...]:
        return () if self.stage.is_first else (self._residual_spec(tokens_of(microbatch.batch)),)

    def output_specs(self, microbatch: Microbatch) -> tuple[TensorSpec, ...]:
        return () if self.stage.is_last else (self._residual_spec(tokens_of(microbatch.batch)),)

    def _residual_spec(self, tokens: Tensor) -> TensorSpec:
        tp = self.stage.tp
        rows = tokens.numel() // tp.size if tp.sequence_parallel else tokens.numel()
        return TensorSpec((rows, self.provider.hidden_size), self.stage.dtype)

    def _build_lookahead(self) -> MultiToken:
        provider, depths, layers = self.provider, [], []
        for index in range(provider.num_layers, provider.num_layers + provider.mtp_blocks):
            layers.append(layer := Layer(index, provider, self.stage))
            with seeded(self.stage.seed, "build layer", index):
                depths.append(Depth(layer, provider.build_block(layer)))
        return MultiToken(layers, depths)

    @property
    def _table(self) -> tuple[TensorParallel, int, int]:
        assert self.provider.vocab_size is not None
        return self.stage.tp, self.provider.vocab_size, self.provider.hidden_size
