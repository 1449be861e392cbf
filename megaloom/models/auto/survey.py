"""What a model does, found by running a shrunken copy of it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, lru_cache, partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from megaloom.core.checkpoint.source import some_of
from megaloom.core.errors import UserError
from megaloom.core.randomness import all_seeded
from megaloom.core.torch_private import disable_current_modes
from megaloom.models.auto import attention, examples
from megaloom.models.auto.attention import OURS, Pattern
from megaloom.models.auto.blueprint import Blueprint, Failure, explained, set_attention
from megaloom.models.auto.calls import Reading, logits_of, split_stream, stream_of, with_stream
from megaloom.models.auto.dependencies import Following, Origins
from megaloom.models.auto.images import Processor
from megaloom.models.auto.products import Products
from megaloom.models.auto.shrinking import shrunk
from megaloom.models.auto.skeleton import Anatomy

_ROUNDING = 1e-4
_NOISE = 0.05
_PLAIN = Reading()


@contextmanager
def apart_from_the_run(blueprint: Blueprint) -> Iterator[None]:
    """For the work on a shrunken copy."""
    way_out = "If its sizes don't fit together, give others in model.shrunken_config."
    with disable_current_modes(), torch.device("cpu"), all_seeded("survey"):
        try:
            with explained(f"transformers can't run {blueprint.name}"):
                yield
        except Failure as error:
            raise UserError(f"A shrunken copy of the model fails. {error} {way_out}") from None


def plain_model(small: Blueprint, dtype: torch.dtype = torch.float32) -> Any:
    """With noise, since gains of 1 and gates that start at 0 would hide faults."""
    model = small.build(dtype, "eager")
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.is_floating_point()):
            parameter.add_(torch.randn_like(parameter), alpha=_NOISE)
    return model


class Survey:
    """Cut number `i` is the residual stream before layer `i`, and the last cut is that after the last layer."""

    order: list[int]
    """The layers in the order in which they run."""
    outputs: int
    """How many things a layer returns, or 0 for a bare tensor."""
    needs: list[Origins]
    """What goes into each cut and then into the logits, where each earlier cut starts afresh."""
    linear_kinds: set[type]
    """The classes that compute just what `nn.Linear` does."""
    between_splits: set[str]
    """The modules that come after a column-parallel layer of the model's plan, and before its row-parallel one."""
    only_looks_up: bool
    """Whether the embedding's weight is used by nothing but itself and the head, so that it can be split."""
    routers: set[str]
    """The names of their weights."""
    borrowed: set[str]
    """The layers' matrices that are used outside their own module's call."""
    multiplied: set[str]
    """The layers' parameters that are a factor of a matrix product."""
    tower_rows: dict[str, float]
    """How many rows each matrix outside the layers multiplies, for each token that stands for an image."""

    def __init__(self, blueprint: Blueprint) -> None:
        if blueprint.with_images:
            Processor.of(blueprint).placeholder  # noqa: B018  What goes wrong here is no matter of shrinking.
        with apart_from_the_run(blueprint), torch.no_grad():
            self._small = shrunk(blueprint)
            self._anatomy = Anatomy(plain_model(self._small).eval())
            self._image = examples.example_image(self._small)
            self._documents = [examples.document(5, 0, self._image), examples.document(19, 1)]
            weights = {parameter: parameter.clone() for parameter in self._anatomy.names}
            self._follow()
            self._refuse_writes(weights)
            self._refuse_foresight()
            self.reading = self._choose_reading()
            self._watch_products()

    @cached_property
    def closed_cuts(self) -> set[int]:
        """Those that more than the residual stream crosses."""
        count = len(self._anatomy.layers)
        if self.order != list(range(count)):
            return set(range(count + 1))
        closed = {cut for cut, like in enumerate(self._streams) if like.shape != self._streams[0].shape}
        for cut, origins in enumerate(self.needs):
            earliest = min((each for each in origins if isinstance(each, int)), default=cut)
            closed |= set(range(earliest + 1, cut))
        return closed

    @cached_property
    def leak(self) -> str | None:
        """The first module through which one packed document reaches the next."""
        other = examples.document(5, 2, self._image)
        start, seen = examples.length_of(other), list[list[tuple[str, Tensor]]]()
        with apart_from_the_run(self._small), torch.no_grad():
            for first in (self._documents[0], other):
                seen.append(self._watch_packed([first, self._documents[1]]))
        for (name, ours), (_, theirs) in zip(*seen, strict=False):
            if not _are_close(ours[:, start:], theirs[:, start:]):
                return name
        return None

    @cached_property
    def calls_our_attention(self) -> bool:
        """A model with no attention at all reads alike under any."""
        watching = mock.patch.object(attention, "_attend", wraps=attention._attend)
        with apart_from_the_run(self._small), torch.no_grad(), watching as attend:
            self._logits(self._documents, self.reading)
        return bool(attend.called)

    def stream_dtypes(self, dtype: torch.dtype) -> list[torch.dtype]:
        """At each cut. Some models keep their residual stream in fp32."""
        return (
            [like.dtype for like in self._streams]
            if dtype == torch.float32
            else _stream_dtypes(self._small, dtype)
        )

    def _logits(
        self, documents: list[examples.Document], reading: Reading = _PLAIN, is_packed: bool = False
    ) -> Tensor:
        """Unless they are packed, the documents are one text."""
        inputs = examples.joined(documents)
        batch = examples.as_batch([documents if is_packed else [inputs]], apart=is_packed, from_zero=True)
        set_attention(self._anatomy.model, reading.attention)
        pattern = Pattern(batch.get("cu_seqlens"), is_trial=True)
        return logits_of(self._anatomy.model, inputs, reading, pattern, batch["position_ids"])

    def _follow(self) -> None:
        anatomy, following, count = self._anatomy, Following(), len(self._anatomy.layers)
        self.order, self.needs, self.linear_kinds, self.tower_rows = [], [], {nn.Linear}, {}
        self._streams: list[Tensor] = []
        self.between_splits = set()

        def cut(stream: Tensor) -> Tensor:
            self.needs.append(following.origins(stream))
            self._streams.append(stream)
            return following.label(stream.clone(), len(self.needs) - 1)

        def run(index: int, layer: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
            stream, args, kwargs = split_stream(layer, args, kwargs)
            self.order.append(index)
            output = forward(cut(stream), *args, **kwargs)
            self.outputs = 0 if isinstance(output, Tensor) else len(output)
            return with_stream(output, cut) if index == count - 1 else output

        def note_input(path: str, _: nn.Module, args: Any) -> None:
            beside = (
                str(each)
                for each in following.origins(args)
                if str(each).startswith(path.rpartition(".")[0] + ".")
            )
            styles = {anatomy.style(name.rpartition(".")[0]) for name in beside}
            if "colwise" in styles and "rowwise" not in styles:
                self.between_splits.add(path)

        for parameter, name in anatomy.names.items():
            following.label(parameter, name)
        with ExitStack() as stack:
            for index, layer in enumerate(anatomy.layers):
                layer.forward = partial(run, index, layer, layer.forward)
                stack.callback(vars(layer).pop, "forward", None)
            for path, module in anatomy.model.named_modules():
                if isinstance(module, nn.Linear):
                    stack.enter_context(module.register_forward_hook(partial(self._note_linear, path)))
            for path, module in anatomy.in_layers():
                if anatomy.style(path) is None and list(module.parameters(recurse=False)):
                    stack.enter_context(module.register_forward_pre_hook(partial(note_input, path)))
            lookups = stack.enter_context(_Lookups(anatomy))
            with following:
                self._expected = self._logits(self._documents)
        self.needs.append(following.origins(self._expected))
        self.only_looks_up = not lookups.has_other_use
        if not self.order:
            raise UserError(f"{self._small.name} doesn't call the layers in {anatomy.path}.")

    def _note_linear(self, path: str, module: nn.Linear, args: Any, output: Any) -> None:
        if not args or not isinstance(output, Tensor):
            return
        if self._image is not None and not self.order:
            rows = output.numel() / output.shape[-1] / examples.length_of(self._image)
            self.tower_rows[f"{path}.weight"] = rows
        if type(module) not in self.linear_kinds and set(module.state_dict()) <= {"weight", "bias"}:
            with suppress(RuntimeError):
                if _are_close(output, F.linear(args[0], module.weight, module.bias)):
                    self.linear_kinds.add(type(module))

    def _watch_products(self) -> None:
        """In training, where some models take another path."""
        products = Products(self._anatomy)
        self._anatomy.model.train()
        with products.watching():
            self._logits(self._documents)
        self._anatomy.model.eval()
        self.routers, self.borrowed, self.multiplied = (
            products.routers,
            products.borrowed,
            products.multiplied,
        )

    def _refuse_writes(self, before: dict[nn.Parameter, Tensor]) -> None:
        if changed := [self._anatomy.names[each] for each, was in before.items() if not each.equal(was)]:
            raise UserError(
                f"{self._small.name} changes {some_of(changed)} when it is evaluated, and a checkpoint would keep "
                "that. If the model has such a key, set model.config.rescale_every=0."
            )

    def _refuse_foresight(self) -> None:
        changed = self._logits([self._documents[0], examples.document(19, 2)])
        start = examples.length_of(self._documents[0])
        if not _are_close(changed[:, :start], self._expected[:, :start]):
            raise UserError(
                f"In {self._small.name} a token sees later ones, so it can't learn to predict them. If the model "
                "has such a key, set model.config.is_decoder=true."
            )

    def _choose_reading(self) -> Reading:
        def gives(expected: Tensor, reading: Reading, is_packed: bool = False) -> bool:
            try:
                return _are_close(self._logits(self._documents, reading, is_packed), expected)
            except Exception:  # Whatever a model's code makes of an argument that it didn't expect.
                return False

        model, plain = self._anatomy.model, Reading("eager", gives(self._expected, Reading("eager", True)))
        fused = [OURS, *(["sdpa"] if model._supports_sdpa else [])] * model._can_set_attn_implementation()
        readings = (plain._replace(attention=name) for name in fused)
        reading = next((each for each in readings if gives(self._expected, each)), plain)
        if reading.attention == OURS:
            return reading
        apart, by_positions = (
            torch.cat([self._logits([each]) for each in self._documents], 1),
            reading._replace(masks_by_positions=True),
        )
        return (
            by_positions if not gives(apart, reading, True) and gives(apart, by_positions, True) else reading
        )

    def _watch_packed(self, documents: list[examples.Document]) -> list[tuple[str, Tensor]]:
        seen, inputs = [], examples.joined(documents)

        def note(name: str, _: nn.Module, __: Any, output: Any) -> None:
            stream = stream_of(output) if isinstance(output, tuple | Tensor) else None
            if isinstance(stream, Tensor) and stream.shape[:2] == inputs["input_ids"].shape:
                seen.append((name, stream.clone()))

        with ExitStack() as stack:
            for path, module in self._anatomy.in_layers():
                if path.count(".") == self._anatomy.path.count(".") + 2:
                    name = f"{path} ({type(module).__name__})"
                    stack.enter_context(module.register_forward_hook(partial(note, name)))
            logits = self._logits(documents, self.reading, is_packed=True)
        return [*seen, (type(self._anatomy.model).__name__, logits)]


class _Lookups(TorchFunctionMode):
    def __init__(self, anatomy: Anatomy) -> None:
        super().__init__()
        table = anatomy.model.get_input_embeddings()
        self._weight = getattr(table, "weight", None)
        holders = [each for each in anatomy.model.modules() if getattr(each, "weight", None) is self._weight]
        self.has_other_use = bool(set(holders) - {table, anatomy.head})

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and function not in (F.embedding, F.linear):
            self.has_other_use |= any(each is self._weight for each in args)
        return result


@lru_cache(maxsize=4)
def survey_of(blueprint: Blueprint) -> Survey:
    return Survey(blueprint)


@lru_cache(maxsize=4)
def _stream_dtypes(small: Blueprint, dtype: torch.dtype) -> list[torch.dtype]:
    dtypes = []
    with apart_from_the_run(small), torch.no_grad():
        anatomy = Anatomy(small.build(dtype, "eager").eval())
        for layer in anatomy.layers:
            layer.register_forward_pre_hook(
                lambda layer, *arguments: dtypes.append(split_stream(layer, *arguments)[0].dtype),
                with_kwargs=True,
            )
        layer.register_forward_hook(lambda _, __, output: dtypes.append(stream_of(output).dtype))
        logits_of(anatomy.model, examples.document(8, 0), _PLAIN, Pattern())
    return dtypes


def _are_close(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and bool((found - expected).norm() <= _ROUNDING * expected.norm())
