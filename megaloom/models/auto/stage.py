"""One pipeline stage of a model from transformers. Its forward() runs from the top, and is left at the stage's end."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megaloom.core.batch import batch_field
from megaloom.core.errors import UserError
from megaloom.core.microbatch import Microbatch
from megaloom.core.pipeline import Stage, TensorSpec
from megaloom.core.tensor_parallel import VocabParallelHead
from megaloom.models.auto.attention import Pattern
from megaloom.models.auto.blueprint import library, set_attention
from megaloom.models.auto.calls import argument_names, logits_of, split_stream, stream_of, with_stream
from megaloom.models.auto.copying import partial_copy, widen_where_asked
from megaloom.models.auto.experts import Experts, Running
from megaloom.models.auto.limits import turns_by_length
from megaloom.models.auto.outline import outline_of
from megaloom.models.auto.skeleton import skeleton_of
from megaloom.models.auto.splitting import Splitting, split_embedding
from megaloom.models.auto.survey import survey_of
from megaloom.models.auto.whole_logits import WholeLogits
from megaloom.models.runner import attach, random_scope
from megaloom.models.stage_plan import Layer, StagePlan
from megaloom.models.token_batch import TokenBatch, tokens_of

_NOT_PASSED_ON = ("input_ids", "labels", "attention_mask", "position_ids", "padding_mask", "cu_seqlens")


class _Reached(BaseException):
    """Leaves the model's forward() with the stage's result. No `except Exception` on the way may take it."""


@dataclass
class _Pass:
    microbatch: TokenBatch
    received: Tensor | None
    calls: int = 0


_pass: ContextVar[_Pass] = ContextVar("pass")


class TransformersStage(Stage):
    """Its modules and parameters have the names that they have in transformers."""

    _root: Any
    """The model itself. It is no child, but shares its children with the stage."""

    def __init__(self, provider: Any, stage: StagePlan) -> None:
        super().__init__()
        blueprint = provider.blueprint
        self.provider, self.stage, self._survey = provider, stage, survey_of(blueprint)
        self._outline, skeleton = outline_of(blueprint), skeleton_of(blueprint, stage.dtype, stage.seed)
        self._skeleton, self._running = skeleton, {index: Running() for index in stage.layers}
        set_attention(skeleton.model, self._survey.reading.attention)

        splitting = Splitting(skeleton, stage.tp, self._survey)
        for index in stage.layers:
            self._declare_layer(splitting, index)
        table = self._declare_others(splitting)
        device = stage.state.device
        model = partial_copy(skeleton, stage.layers, self._survey.outputs, splitting.replaced, device)
        if stage.dtype.itemsize < 4:
            widen_where_asked(model)
        for path, module in model.named_modules():
            if f"{path}.weight" in self._survey.routers:
                module._is_router = True  # Muon leaves it to AdamW.
        if table is not None:
            split_embedding(model.get_input_embeddings(), table)
        # Dynamic scaling keeps the frequencies of the longest text so far, so one pass would change the next.
        modules = model.modules() if turns_by_length(blueprint) else ()
        self._rotaries = [module for module in modules if hasattr(module, "max_seq_len_cached")]
        self._has_tower = any(skeleton.is_in_tower(path) for path, _ in model.named_parameters())
        vars(self).update(_root=model, _modules=model._modules, _parameters=model._parameters)
        vars(self).update(
            _buffers=model._buffers, _non_persistent_buffers_set=model._non_persistent_buffers_set
        )
        for index, layer in enumerate(self._layers):
            layer.forward = partial(self._call_layer, index, self._attached(layer, index))
        if stage.recompute == "full":
            self._recompute_towers()

    def forward(self, inputs: tuple[Tensor, ...], microbatch: Microbatch) -> tuple[Tensor, ...]:
        batch = TokenBatch.of(microbatch, self.provider, self.stage)
        output = self.run(inputs, batch)
        if not self.stage.is_last:
            return (output,)
        (batch.ending or self.provider.loss)(output, self.head, batch)
        return ()

    def run(self, inputs: tuple[Tensor, ...], microbatch: TokenBatch) -> Tensor:
        """The residual stream for the next stage, or on the last what `head` takes, [tokens, features]."""
        stage, tp, self._root.training = self.stage, self.stage.tp, self.training
        if not (stage.layers or stage.is_first or stage.is_last):
            return inputs[0]
        stream = tp.rank if tp.size > 1 else None
        starts, recomputes = microbatch.document_starts, microbatch.recomputes_attention
        pattern = Pattern(starts, microbatch.cp, stream, recomputes, microbatch.cache)
        # A copy, since a model may write to its residual stream.
        token = _pass.set(_Pass(microbatch, inputs[0].clone() if inputs else None))
        try:
            with (
                random_scope(stage, microbatch, ("outside layers", stage.is_first)),
                _restoring(self._rotaries),
            ):
                how = self._survey.reading, pattern, microbatch.positions
                output, scale = logits_of(self._root, self._inputs(microbatch.batch), *how), 1.0
            if not stage.is_last:
                raise UserError(f"{type(self._root).__name__} never came to layer {stage.layers.stop}.")
        except _Reached as reached:
            output, scale = reached.args
        finally:
            _pass.reset(token)
        if not stage.is_last:
            return output
        return (output if scale == 1 else output * scale).reshape(-1, output.shape[-1])

    @property
    def head(self) -> Any:
        head = self._root.get_output_embeddings()
        return head if isinstance(head, _FusedHead) else WholeLogits()

    def units(self) -> list[nn.Module]:
        return [self._layers[index] for index in self.stage.layers]

    def input_specs(self, microbatch: Microbatch) -> tuple[TensorSpec, ...]:
        return () if self.stage.is_first else (self._stream_spec(microbatch, self.stage.layers.start),)

    def output_specs(self, microbatch: Microbatch) -> tuple[TensorSpec, ...]:
        return () if self.stage.is_last else (self._stream_spec(microbatch, self.stage.layers.stop),)

    @property
    def _layers(self) -> nn.ModuleList:
        return self._root.get_submodule(self._skeleton.path)

    def _stream_spec(self, microbatch: Microbatch, cut: int) -> TensorSpec:
        shape = self._outline.stream_shape(*tokens_of(microbatch.batch).shape)
        return TensorSpec(shape, self._survey.stream_dtypes(self.stage.dtype)[cut])

    def _declare_layer(self, splitting: Splitting, index: int) -> None:
        skeleton, path = self._skeleton, f"{self._skeleton.path}.{index}"
        for name, stacked in skeleton.experts.items():
            if name.startswith(f"{path}."):
                balances = self.provider.balance_loss_weight > 0
                ours = splitting.replaced[stacked] = Experts(
                    stacked, self.stage.state, self._running[index], name, balances
                )
                for pair in ours.counterparts(stacked).items():
                    splitting.adopt(*pair)
        splitting.layer(path, skeleton.layers[index])

    def _declare_others(self, splitting: Splitting) -> Any:
        """Those outside the layers. Returns the embedding, if this stage has it and it is split."""
        skeleton, stage, ending = self._skeleton, self.stage, self._outline.ending
        held, table = self._held_outside_layers(), skeleton.model.get_input_embeddings()
        head, is_split = skeleton.head, isinstance(table, nn.Embedding) and self._survey.only_looks_up
        is_tied = head is not None and head.weight is getattr(table, "weight", None)
        if head is None or ending is None or (is_tied and not is_split):
            is_split = is_split and head is not None and not is_tied
        elif stage.is_last:
            ours = _FusedHead(stage.tp, *head.weight.shape, init=0.0, bias=head.bias is not None)
            ours.scale, ours.fuse, ours.asks_smoothing = (
                ending.scale,
                stage.compile,
                self.provider.label_smoothing > 0,
            )
            ours.cap_logits(ending.cap)
            splitting.adopt_all(head, ours)
        split = splitting.embedding(table) if is_split and table.weight in held else None
        for parameter in held:
            splitting.whole(parameter)
        for parameter in self._idle().intersection(held):
            splitting.replaced[parameter].requires_grad_(False)  # Or weight decay would wear it away.
        return split

    def _idle(self) -> set[nn.Parameter]:
        """The towers that get no input, and without images what joins them to the text model."""
        skeleton, used = self._skeleton, frozenset().union(*self._survey.needs)
        unused = {parameter for parameter, name in skeleton.names.items() if name not in used}
        if skeleton.towers and not self.provider.images:
            return unused
        towers = ({*tower.parameters()} for tower in skeleton.towers.values())
        return set().union(*(parameters for parameters in towers if parameters <= unused))

    def _held_outside_layers(self) -> dict[nn.Parameter, None]:
        """What its results are made of. A parameter that several stages need is tied between them."""
        skeleton, stage, needs = self._skeleton, self.stage, self._survey.needs
        mine = needs[
            0 if stage.is_first else stage.layers.start + 1 : None if stage.is_last else stage.layers.stop + 1
        ]
        needed, used = frozenset().union(*mine), frozenset().union(*needs)
        inside = {module for _, module in skeleton.in_layers()}
        outside = (module for module in skeleton.model.modules() if module not in inside)
        return {
            parameter: None
            for module in outside
            for parameter in module.parameters(recurse=False)
            if (name := skeleton.names[parameter]) in needed or (stage.is_first and name not in used)
        }

    def _attached(self, layer: Any, index: int) -> Any:
        """The layer's forward(), with all that a run does to a block."""
        if index not in self.stage.layers:
            return layer.forward
        prefix = f"{self._skeleton.path}.{index}."
        for path, place in self._skeleton.routers.items() if self.provider.balance_loss_weight else ():
            if path.startswith(prefix):
                self.get_submodule(path).register_forward_hook(
                    partial(self._running[index].note_router, place)
                )
        layer.forward, layer.breaks_graph = partial(_run_layer, layer.forward, self._running[index]), True
        runner = attach(layer, Layer(index, self.provider, self.stage), index).forward
        return lambda stream, *args, **kwargs: runner(stream, _pass.get().microbatch, args, kwargs)

    def _call_layer(self, index: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        stage, this, order = self.stage, _pass.get(), self._survey.order
        if order[this.calls : this.calls + 1] != [index]:
            raise UserError(f"{type(self._root).__name__} chooses which layers to run, as ranks must not.")
        this.calls += 1
        stream, args, kwargs = split_stream(self._skeleton.layers[index], args, kwargs)
        if index == stage.layers.stop and not stage.is_last:
            raise _Reached(stream, 1.0)
        is_start = index == stage.layers.start and this.received is not None
        output = forward(this.received if is_start else stream, *args, **kwargs)
        if index == len(self._skeleton.layers) - 1:
            if not stage.is_last:
                raise _Reached(stream_of(output), 1.0)
            if not stage.layers and (received := this.received) is not None:
                return with_stream(output, lambda _: received)
        return output

    def _inputs(self, batch: Any) -> dict[str, Tensor]:
        """The fields of the batch that the model's forward() names."""
        inputs = {"input_ids": tokens_of(batch).long()}
        for name in argument_names(self._root):
            if name not in _NOT_PASSED_ON and isinstance(value := batch_field(batch, name), Tensor):
                if not value.is_floating_point():
                    inputs[name] = value
                elif not self.provider.images:
                    raise UserError(f"The batch has {name!r}, which takes model.images=true.")
                elif self._has_tower:
                    inputs[name] = value.to(self.stage.dtype)
        return inputs

    def _recompute_towers(self) -> None:
        kind = library("modeling_layers").GradientCheckpointingLayer
        for path, module in self.named_modules():
            if isinstance(module, kind) and self._skeleton.is_in_tower(path):
                module.forward = partial(_recomputed, module.forward)


@contextmanager
def _restoring(modules: list[nn.Module]) -> Iterator[None]:
    before = [(state, dict(state)) for module in modules for state in (vars(module), module._buffers)]
    try:
        yield
    finally:
        for state, values in before:
            state.clear()
            state.update(values)


def _run_layer(
    forward: Any, running: Running, stream: Tensor, microbatch: TokenBatch, args: Any, kwargs: Any
) -> Any:
    running.microbatch = microbatch
    output = forward(stream, *args, **kwargs)
    running.microbatch = None
    return output


def _recomputed(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


class _FusedHead(VocabParallelHead):
    """Where the model calls it, the pass ends, and the loss is computed with no whole logits."""

    scale: float

    def forward(self, residual: Tensor) -> Tensor:
        if _pass.get(None) is not None:
            raise _Reached(residual, self.scale)
        return super().forward(residual)
