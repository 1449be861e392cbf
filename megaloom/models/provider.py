"""A provider is a model's config section, and the methods that build the model and define its losses."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, ClassVar

import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from megaloom.core.batch import batch_field, default_data_step, required_field
from megaloom.core.errors import UserError, either
from megaloom.core.pipeline import Stage
from megaloom.core.sharding import spec_of
from megaloom.core.tensor_parallel import VocabParallelHead
from megaloom.core.tensor_parallel.vocabulary import token_weights
from megaloom.models.architecture import Architecture
from megaloom.models.costs import model_flops
from megaloom.models.huggingface import Family
from megaloom.models.layers import multi_token
from megaloom.models.layers.attention import Attention
from megaloom.models.layers.block import Block
from megaloom.models.layers.experts import MoE, Router, load_tally
from megaloom.models.layers.latent_attention import LatentAttention
from megaloom.models.layers.lora import LoRA
from megaloom.models.layers.mlp import MLP
from megaloom.models.layers.recurrent import RECURRENT
from megaloom.models.stage_plan import Layer, StagePlan
from megaloom.models.token_batch import TokenBatch
from megaloom.models.transformer import Transformer

SOURCES = ("init_from", "config_from")
"""The fields that name a saved model."""


class ModelProvider(Architecture):
    """Subclass this, add fields as annotated attributes, and override only what differs.

    docs/providers.md lists the members that are promised to stay. The others serve megaloom's own packages.
    Every rank calls the builders for every stage, so they must not depend on which rank they run on.
    """

    huggingface: ClassVar[Family | None] = None
    """How Hugging Face spells this provider's config and tensors."""

    added_fields: ClassVar[frozenset[str]] = frozenset({"lora"})
    """The fields that add parameters, and leave the meaning of the others as it is."""

    tokens_without_rows: ClassVar[int] = 0
    """How many of its tokenizer's last tokens a published model may lack. A batch that has one stops the run."""

    init_from: str | None = None
    """A Hugging Face name or folder, or a run, to start from. It supplies the provider, shape and tokenizer."""
    config_from: str | None = None
    """Like `init_from`, but only the provider and shape, which other keys may change. Weights start from the seed."""
    lora: LoRA | None = None
    """Freeze the model, and train low-rank adapters on its linear layers."""
    freeze: list[str] = Field(default=[])
    """Globs over the names of parameters or their modules. These are not trained, and have no optimizer state."""

    @classmethod
    def shape_fields(cls) -> list[str]:
        """The fields without which saved weights would mean something else. A subclass's own are not among them."""
        others = {*cls.training_fields, *cls.added_fields, *SOURCES}
        return [name for name in family_owner(cls).model_fields if name not in others]

    @field_validator(*SOURCES, mode="before")
    @classmethod
    def _accept_a_path_object(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("freeze", mode="before")
    @classmethod
    def _accept_one_pattern(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else [] if value is None else value

    def build_model(self, stage: StagePlan) -> Stage:
        return Transformer(self, stage)

    def build_block(self, layer: Layer) -> nn.Module:
        branches = layer.description.branches
        attention = None if branches == "mlp" else self.build_attention(layer)
        return Block(layer, attention, None if branches == "attention" else self.build_mlp(layer))

    def build_attention(self, layer: Layer) -> nn.Module:
        if (recurrence := layer.description.recurrence) is not None:
            return RECURRENT[recurrence.kind](layer)
        return Attention(layer) if layer.description.attention.latent is None else LatentAttention(layer)

    def build_mlp(self, layer: Layer) -> nn.Module:
        return MLP(layer) if layer.description.experts is None else MoE(layer)

    def objective(self) -> dict[str, Any]:
        """What the built-in data sets make of the text: a name in `megaloom.data.objectives`, and its options."""
        return {"name": "next_token"}

    def special_tokens(self) -> list[str]:
        """Those that the objective inserts. Any that the tokenizer lacks take the last ids of the vocabulary."""
        return []

    def build_datasets(self, request: Any) -> Any:
        """From a `megaloom.data.DataRequest` to `megaloom.data.Datasets`."""
        return request.build()

    def data_step(self, iterator: Iterator[Any], device: torch.device) -> Any:
        """The next microbatch, on the device. Every stage gets all of it."""
        batch = default_data_step(iterator, device)
        return multi_token.with_lookahead(batch, self.mtp_depth) if self.mtp_depth else batch

    def sequence_fields(self) -> list[str]:
        """The batch's [sequences, length, ...] fields, which context parallelism slices after `data_step`."""
        return ["tokens", "labels", "loss_mask", "position_ids", "padding_mask", *multi_token.FIELDS]

    def loss_weights(self) -> dict[str, float]:
        """The named losses. The objective is the sum of weight × (loss's sum / loss's count)."""
        weights = {"lm": 1.0}
        if any(experts.balance_loss for experts in self.sparse_passes):
            weights["balance"] = self.balance_loss_weight
        if any(experts.z_loss for experts in self.sparse_passes):
            weights["router_z"] = self.z_loss_weight
        return weights | ({"mtp": self.mtp_loss_weight} if self.mtp_depth else {})

    def loss_counts(self, batch: Any) -> dict[str, Tensor | float]:
        """How many terms each named loss has in one microbatch."""
        weights = token_weights(required_field(batch, "labels"), batch_field(batch, "loss_mask"))
        counts: dict[str, Tensor | float] = {"lm": weights.sum(dtype=torch.float64)}
        passes = self.sparse_passes
        if scopes := [experts.balance_loss for experts in passes if experts.balance_loss]:
            counts["balance"] = sum(len(weights) if scope == "sequence" else 1 for scope in scopes)
        if routers := sum(experts.z_loss for experts in passes):
            padding = batch_field(batch, "padding_mask")
            counts["router_z"] = routers * (weights.numel() if padding is None else (padding == 0).sum())
        if self.mtp_depth:
            counts["mtp"] = required_field(batch, "mtp_mask").sum(dtype=torch.float64)
        return counts

    def tally_sizes(self) -> dict[str, int]:
        """The length of each vector of counts that blocks add to with `microbatch.add_tally`."""
        layers = enumerate(self.layer_configs[: self.num_layers + self.mtp_blocks])
        return {load_tally(index): layer.experts.count for index, layer in layers if layer.experts}

    def after_step(self, stages: Iterable[nn.Module], tallies: Mapping[str, Tensor]) -> None:
        """Update state that has no gradient. The tallies cover all ranks, and are zero for a skipped step."""
        if any(experts.bias_rate for experts in self.sparse_passes):
            modules = {module for stage in stages for module in stage.modules()}
            for router in (module for module in modules if isinstance(module, Router)):
                router.rebalance(tallies[router.tally.text])

    def tally_metrics(self, tallies: Mapping[str, Tensor]) -> dict[str, float]:
        """What to log of a step's tallies: each expert's share over all layers, and the worst overload in one."""
        loads = [tallies[name] for name in self._load_tallies()]
        if not loads:
            return {}
        by_layer = nn.utils.rnn.pad_sequence(loads, batch_first=True).cpu()
        shares = (by_layer.sum(0) / by_layer.sum().clamp(min=1)).tolist()
        means = by_layer.sum(1) / torch.tensor([*map(len, loads)])
        metrics = {f"expert_load/{expert}": share for expert, share in enumerate(shares)}
        return metrics | {"expert_overload": (by_layer.amax(1) / means.clamp(min=1e-9)).max().item()}

    def loss(self, hidden: Tensor, head: VocabParallelHead, microbatch: TokenBatch) -> None:
        """Add the losses of the model's output. `hidden` is the residual stream after the final norm."""
        labels, mask = required_field(microbatch.batch, "labels"), batch_field(microbatch.batch, "loss_mask")
        head.add_cross_entropy(microbatch, "lm", hidden, labels, mask, self.label_smoothing)

    def frozen_model(self) -> str | None:
        """A saved model, named as in `init_from`, that runs beside this one. `loss` gets `microbatch.frozen`."""
        return None

    def param_groups(self, parameters: Mapping[str, nn.Parameter]) -> list[dict[str, Any]]:
        """torch parameter groups for this rank's parameters, which are keyed by logical name."""
        specs = {parameter: spec_of(parameter) for parameter in parameters.values()}
        matrices = [parameter for parameter, spec in specs.items() if len(spec.shape) - spec.of_experts > 1]
        others = [parameter for parameter, spec in specs.items() if len(spec.shape) - spec.of_experts <= 1]
        return [{"params": matrices}, {"params": others, "weight_decay": 0.0}]

    def flops_per_token(self, seq_length: int) -> int:
        """What MFU counts: the traced GEMMs and attention of both passes, without recompute."""
        return round(sum(model_flops(self, seq_length).by_piece) / seq_length)

    def _example_batch(self, length: int) -> dict[str, Tensor]:
        """One sample to trace the model on. Only its shapes matter."""
        tokens = torch.zeros(1, length, dtype=torch.int64)
        batch = {"tokens": tokens, "labels": tokens}
        return multi_token.with_lookahead(batch, self.mtp_depth) if self.mtp_depth else batch

    def _processor(self) -> Any:
        """For conversations with a multimodal model: see `megaloom.data.chat.images.Processor`."""
        return None

    def _load_tallies(self) -> list[str]:
        return list(ModelProvider.tally_sizes(self))

    def _freezes(self, name: str) -> bool:
        return any(names_part(name, pattern) for pattern in self.freeze)

    def _stored_buffers(self) -> dict[str, tuple[int, ...]] | None:
        """The shapes of those that go into Hugging Face's files, if they are others than our routers' biases."""
        return None

    def _settled_by(self, data: Any) -> dict[str, Any]:
        """The fields whose default depends on the `data` section."""
        return {}

    def _flops_beside_text(self, length: int) -> float:
        """What the first stage spends on a sample that the trace of a text doesn't show."""
        return 0.0

    def _possible_cuts(self, cuts: list[int], is_given: bool) -> list[int]:
        """The layers at which stages begin, moved to where the model can be cut."""
        return cuts

    def shrink(self, changes: dict[str, Any]) -> dict[str, Any]:
        """The fields that `megaloom verify` changes, given those that it proposes. Add your own sizes and dropouts."""
        return changes

    def check_run(self, parallel: Any, data: Any) -> None:
        """Refuse what the model can't do, given those two sections of the config, before any rank starts."""

    def check_tensor_parallel(self, tp: int) -> None:
        """Refuse a tensor-parallel size before any rank starts."""
        layers = self.layer_configs
        sizes = [("num_heads", layer.attention.num_heads) for layer in layers if layer.attends]
        sizes += [
            ("recurrent_key_heads", layer.recurrence.num_key_heads) for layer in layers if layer.recurrence
        ]
        sizes += [("shared_ffn_size", experts.shared_size) for experts in self.sparse_passes]
        sizes += [
            ("ffn_size", layer.mlp.size)
            for layer in layers
            if layer.experts is None and layer.branches != "attention"
        ]
        common = math.gcd(*(size for _, size in sizes))
        fitting = [n for n in range(1, common + 1) if common % n == 0]
        for name, size in sizes:
            if size % tp:
                raise UserError(
                    f"parallel.tp={tp} does not divide model.{name}={size}. Use tp {either(fitting)}."
                )


def names_part(parameter: str, pattern: str) -> bool:
    """Whether a glob of `freeze` matches the parameter, or a module that holds it."""
    return fnmatchcase(parameter, pattern) or fnmatchcase(parameter, f"{pattern}.*")


def family_owner(kind: type[ModelProvider]) -> type[ModelProvider]:
    """The class that sets `huggingface`, and so vouches that its model is transformers'."""
    return next(base for base in kind.__mro__ if "huggingface" in vars(base))
