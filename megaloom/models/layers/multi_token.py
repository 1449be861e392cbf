"""Multi-token prediction (MTP; DeepSeek-V3, arXiv:2412.19437): further blocks that each look one more token ahead."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megaloom.core.batch import batch_field, required_field
from megaloom.core.errors import UserError
from megaloom.core.tensor_parallel import VocabParallelEmbedding
from megaloom.core.tensor_parallel.vocabulary import IGNORED_LABEL, token_weights
from megaloom.models.architecture import EMBEDDING
from megaloom.models.layers.norm import Norm
from megaloom.models.runner import attach
from megaloom.models.stage_plan import Layer
from megaloom.models.token_batch import TokenBatch

FIELDS = ("mtp_tokens", "mtp_labels", "mtp_mask")


def with_lookahead(batch: Any, depth: int) -> Any:
    """The batch with `FIELDS`, each [sequences, length, depth]. No target lies past the end of a document."""
    if not isinstance(batch, Mapping):
        raise UserError(f"model.mtp_depth needs batches that are mappings, not a {type(batch).__name__}.")

    def ahead(values: Tensor, filler: int) -> Tensor:
        return F.pad(values, (0, depth), value=filler).unfold(1, depth + 1, 1)[..., 1:].contiguous()

    tokens, labels = required_field(batch, "tokens"), required_field(batch, "labels")
    mask = ahead(token_weights(labels, batch_field(batch, "loss_mask")).float(), 0)
    documents = batch_field(batch, "document_ids")
    if (starts := batch_field(batch, "cu_seqlens")) is not None:  # As in attention, these come first.
        places = torch.arange(tokens.numel(), device=tokens.device).view(tokens.shape)
        documents = torch.bucketize(places, starts, right=True)
    if documents is not None:
        mask = mask * (ahead(documents, -1) == documents[..., None])
    return {**batch, **dict(zip(FIELDS, (ahead(tokens, 0), ahead(labels, IGNORED_LABEL), mask), strict=True))}


class Depth(nn.Module):
    """Mixes the states of the depth before with the next token's embedding, and runs a block on them."""

    def __init__(self, layer: Layer, block: nn.Module) -> None:
        super().__init__()
        config, size = layer.description, layer.description.hidden_size
        self.hidden_norm, self.token_norm = Norm(config, layer.tp), Norm(config, layer.tp)
        self.mix = layer.tp.parameter((size, 2 * size), init=config.init, used_on="residual")
        self.block = block
        self.output_norm = Norm(config, layer.tp)


class MultiToken(nn.Module):
    def __init__(self, layers: list[Layer], depths: list[Depth]) -> None:
        """With one of `depths`, it serves every depth."""
        super().__init__()
        layer, config = layers[0], layers[0].config
        assert config.vocab_size is not None
        table = layer.tp, config.vocab_size, config.hidden_size
        self.embedding = VocabParallelEmbedding(*table, init=config.embedding_init, name=EMBEDDING)
        self._reads_normed = config.mtp_reads_normed
        self.depths = nn.ModuleList(depths)
        for index, (depth, layer) in enumerate(zip(depths, layers, strict=True)):
            depth.block = attach(depth.block, layer, ("mtp", index))
        self.blocks = [depth.block for depth in depths]

    def predictions(
        self, hidden: Tensor, normed: Tensor, microbatch: TokenBatch
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each depth, the head's input, the labels and their mask. `normed` is `hidden` after the final norm."""
        fields = [required_field(microbatch.batch, name).unbind(-1) for name in FIELDS]
        for index, (tokens, labels, mask) in enumerate(zip(*fields, strict=True)):
            depth: Any = self.depths[index % len(self.depths)]
            before = normed if self._reads_normed else hidden
            both = torch.cat([depth.hidden_norm(before), depth.token_norm(self.embedding(tokens))], dim=-1)
            hidden = depth.block(F.linear(both, depth.mix), microbatch, _site=("mtp", index))
            normed = depth.output_norm(hidden)
            yield normed, labels, mask
