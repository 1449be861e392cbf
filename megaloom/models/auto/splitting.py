"""Declares a stage's parameters, and puts our parallel layers in the place of the model's, by its own plans."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from megaloom.core.errors import UserError
from megaloom.core.sharding import Init, describe, spec_of
from megaloom.core.tensor_parallel import (
    ColumnParallelLinear,
    Part,
    RowParallelLinear,
    TensorParallel,
    VocabParallelEmbedding,
    normal,
)
from megaloom.core.tensor_parallel.linear import WholeLinear
from megaloom.core.tensor_parallel.mappings import Paired
from megaloom.models.auto.blueprint import library
from megaloom.models.auto.skeleton import Skeleton
from megaloom.models.auto.survey import Survey

_COLUMNS = ("colwise", "unit_colwise", "packed_colwise")
_GATHERED, _SCATTERED = ("colwise_gather_output", "colwise_rep"), ("rowwise_split_input", "rowwise_rep")
_PARTIAL = "replicated_with_grad_allreduce"
# What these stand for is right too if every rank holds the module whole.
_WHOLE = (None, "replicate", "local_params", "moe_tp_experts", "packed_rowwise", "mla_kv_a_proj")
STYLES = (
    *_COLUMNS,
    *_GATHERED,
    *_SCATTERED,
    *_WHOLE,
    _PARTIAL,
    "rowwise",
    "embedding_rowwise",
    "embedding_colwise",
)


class Splitting:
    def __init__(self, skeleton: Skeleton, tp: TensorParallel, survey: Survey) -> None:
        self._skeleton, self._tp, self._survey = skeleton, tp, survey
        self.replaced: dict[Any, Any] = {}
        """For `partial_copy`."""

    def adopt(self, theirs: nn.Parameter, ours: nn.Parameter) -> nn.Parameter:
        """Give it the name and the start of the model's. One that the model shares is declared once."""
        if theirs not in self.replaced:
            start, spec = self._skeleton.starts[theirs], spec_of(ours)
            name = self._skeleton.names[theirs]
            if isinstance(start, Tensor) and name in self._skeleton.transposed:
                start = start.mT
            # The provider refuses to start from the seed where there is no telling how.
            init: Init = normal(0.02) if start is None else start
            self.replaced[theirs] = describe(ours, replace(spec, name=name, init=init))
            ours.requires_grad_(theirs.requires_grad)
        return self.replaced[theirs]

    def adopt_all(self, theirs: nn.Module, ours: nn.Module) -> None:
        for name, parameter in list(ours.named_parameters(recurse=False)):
            setattr(ours, name, self.adopt(getattr(theirs, name), parameter))
        self.replaced[theirs] = ours

    def layer(self, path: str, layer: nn.Module) -> None:
        for name, module in layer.named_modules(prefix=path):
            # Some plans leave out such a module, as a norm of each head, whose gradient is then a rank's part.
            style = _PARTIAL if name in self._survey.between_splits else self._skeleton.style(name)
            style = style if self._tp.size > 1 else None
            if module in self.replaced:
                continue
            if style != _PARTIAL and (
                _is_linear(module, self._survey)
                if style
                else can_be_ours(module, self._skeleton, self._survey)
            ):
                self.adopt_all(module, self._linear(name, module, style))
            for attribute, parameter in module.named_parameters(recurse=False):
                by_rows = (
                    style != "moe_tp_experts" and self._skeleton.style(f"{name}.{attribute}") == "colwise"
                )
                how: Any = (
                    {"split": 0} if by_rows else {"used_on": "sharded" if style == _PARTIAL else "residual"}
                )
                self.adopt(parameter, self._tp.parameter(parameter.shape, init=0.0, **how))

    def whole(self, parameter: nn.Parameter) -> None:
        self.adopt(parameter, self._tp.parameter(parameter.shape, init=0.0, used_on="whole"))

    def embedding(self, table: Any) -> VocabParallelEmbedding:
        ours = VocabParallelEmbedding(self._tp, *table.weight.shape, init=0.0)
        ours.weight = self.adopt(table.weight, ours.weight)
        return ours

    def _linear(self, path: str, theirs: Any, style: str | None) -> nn.Module:
        tp, shape = self._tp, theirs.weight.shape
        outputs, inputs = shape if isinstance(theirs, nn.Linear) else reversed(shape)
        options: dict[str, Any] = {"init": 0.0, "bias": theirs.bias is not None}
        ours: nn.Module
        if style in _COLUMNS or (style in _GATHERED and outputs % tp.size == 0):
            ours = ColumnParallelLinear(tp, inputs, self._parts(path, outputs, style), **options)
            if style in _GATHERED:
                ours.register_forward_hook(_gather_features)
        elif style == "rowwise" or (style in _SCATTERED and inputs % tp.size == 0):
            ours = RowParallelLinear(tp, inputs, outputs, **options)
            if style in _SCATTERED:
                ours.register_forward_pre_hook(_split_features)
        else:
            ours = WholeLinear(tp, inputs, outputs, **options)
            if style == "mla_kv_a_proj":
                ours.register_forward_hook(
                    partial(_share_rotary_key, self._skeleton.text_config.qk_rope_head_dim)
                )
        vars(ours).update(in_features=inputs, out_features=outputs)
        return ours

    def _parts(self, path: str, outputs: int, style: str | None) -> list[Part]:
        if style == "packed_colwise":
            return [Part(outputs // 2)] * 2
        size = getattr(self._skeleton.model.get_submodule(path.rpartition(".")[0]), "head_dim", None)
        if style in _GATHERED or not size or outputs % size or not path.endswith(("k_proj", "v_proj")):
            return [Part(outputs)]
        if (heads := outputs // size) % self._tp.size and self._tp.size % heads:
            raise UserError(
                f"parallel.tp={self._tp.size} neither divides the {heads} heads of {path} nor is their multiple."
            )
        return [Part(outputs, heads)]


def can_be_ours(module: Any, skeleton: Skeleton, survey: Survey) -> bool:
    """Whether it becomes a linear layer of ours, which takes LoRA and fp8, though no plan asks for that."""
    if not _is_linear(module, survey):
        return False
    name = skeleton.names[module.weight]
    return name not in survey.routers and name not in survey.borrowed


def _is_linear(module: nn.Module, survey: Survey) -> bool:
    return type(module) in survey.linear_kinds or type(module) is library("pytorch_utils").Conv1D


class _SplitEmbedding(nn.Embedding):
    """It comes between `nn.Embedding` and the model's subclass, which may scale what is looked up."""

    split: VocabParallelEmbedding

    def forward(self, input: Tensor) -> Tensor:
        vectors = self.split(input).view(*input.shape, -1)
        if self.padding_idx is None:
            return vectors
        return torch.where((input == self.padding_idx)[..., None], vectors.detach(), vectors)


def split_embedding(table: Any, ours: VocabParallelEmbedding) -> None:
    table.__class__ = _split_kind(table.__class__)
    table.split = ours


@cache
def _split_kind(kind: Any) -> type:
    return _SplitEmbedding if kind is nn.Embedding else type(kind.__name__, (kind, _SplitEmbedding), {})


def _gather_features(module: Any, _: Any, mine: Tensor) -> Tensor:
    return Paired.apply(mine.movedim(-1, 0), "all_gather", "split", module.tp.key).movedim(0, -1).contiguous()


def _split_features(module: Any, args: tuple[Tensor, ...]) -> Tensor:
    return Paired.apply(args[0].movedim(-1, 0), "split", "all_gather", module.tp.key).movedim(0, -1)


def _share_rotary_key(size: int, module: Any, _: Any, output: Tensor) -> Tensor:
    """In latent attention all heads use it, so each rank sees a part of its gradient."""
    return torch.cat([output[..., :-size], module.tp.enter(output[..., -size:])], -1)
