"""Before a model from transformers trains, a shrunken copy is compared with the plain one under the job's layout."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megaloom.core import comm
from megaloom.core.checkpoint.boxes import Box
from megaloom.core.checkpoint.source import load_weights, some_of
from megaloom.core.errors import UserError
from megaloom.core.sharding import spec_of
from megaloom.core.state import ParallelState
from megaloom.models.auto import examples
from megaloom.models.auto.blueprint import Failure, explained
from megaloom.models.auto.limits import SHARD_INSTEAD, check_fp8, out_of_reach
from megaloom.models.auto.provider import TransformersProvider
from megaloom.models.auto.skeleton import Anatomy
from megaloom.models.auto.survey import apart_from_the_run, plain_model, survey_of
from megaloom.models.layers.lora import A, B, adapted_layers, is_adapter
from megaloom.training.build import stage_layers
from megaloom.training.config.schema import Config
from megaloom.training.console import warn
from megaloom.training.step import Trainer

TOLERANCE = 1e-3
"""Of a gradient's norm, in fp32. Rounding stays a hundred times below, and the faults that were seen far above."""

_FLOOR = 1e-3  # Of the largest gradient. One that is truly zero holds only rounding.
_SHORTEST = 24

Rows = list[list[examples.Document]]


def check_agreement(config: Config, state: ParallelState) -> float:
    """The largest relative error, or a refusal. All ranks must call this."""
    provider = config.model
    assert isinstance(provider, TransformersProvider)
    _refuse_options(config, provider)
    trial = _trial(config, provider, state)
    name, suspects = provider.blueprint.name, list(_suspects(config))
    under = f" under {', '.join(suspects)}" * bool(suspects)
    try:
        with explained(f"A shrunken copy of {name} fails{under}"):
            error, where = _compare(trial, state)
    except Failure as failure:
        raise UserError(f"{failure} {_way_out(suspects)}") from failure
    if error > TOLERANCE:
        raise UserError(
            f"A shrunken copy of {name} differs from plain transformers{under}: {where} is off by {error:.1e} of its "
            f"size. {_way_out(suspects)}"
        )
    if state.world.rank == 0:
        _name_what_is_left_out(config, provider)
    return error


def _refuse_options(config: Config, provider: TransformersProvider) -> None:
    if config.train.recompute == "selective" and not survey_of(provider.blueprint).calls_our_attention:
        raise UserError(
            f"train.recompute=selective does nothing: {provider.blueprint.name} has no attention, or keeps its own. "
            "Use full."
        )
    if config.optimizer.name == "muon" and config.optimizer.muon.matrices == "megatron":
        raise UserError("optimizer.muon.matrices=megatron is for megaloom's own families. Leave it out.")
    if config.train.precision == "fp8":
        check_fp8(provider.blueprint)


def _name_what_is_left_out(config: Config, provider: TransformersProvider) -> None:
    lora = provider.lora
    for setting, is_on, of_muon, outcome in (
        ("model.lora", lora is not None and lora.targets is None, False, "frozen with no adapter"),
        ("train.precision=fp8", config.train.precision == "fp8", False, "in bf16"),
        ("optimizer.name=muon", config.optimizer.name == "muon", True, "to AdamW"),
    ):
        if is_on and (names := out_of_reach(provider.blueprint, of_muon)):
            warn(
                f"{setting} leaves {some_of(names)} {outcome}, since {provider.blueprint.name} calls no plain "
                "linear layer for them."
            )


def _suspects(config: Config) -> Iterator[str]:
    """What makes the run differ from a plain loop."""
    parallel, data = config.parallel, config.data
    yield from (
        f"parallel.{axis}={size}"
        for axis in ("tp", "pp", "cp", "ep")
        if (size := getattr(parallel, axis)) > 1
    )
    if data.conversations:
        yield from ["data.pack=true"] * data.pack
    elif data.preferences:
        yield "data.preferences"
    else:
        yield from (
            f"data.{key}=true" for key in ("reset_attention_mask", "reset_position_ids") if getattr(data, key)
        )
    yield from [f"train.recompute={config.train.recompute}"] * (config.train.recompute != "none")
    yield from ["model.lora"] * (config.model.lora is not None)


def _way_out(suspects: list[str]) -> str:
    if not suspects:
        return (
            "megaloom can't train this model. For data parallelism in a loop of your own, see prepare_model."
        )
    instead = f": {SHARD_INSTEAD}" * suspects[0].startswith("parallel.")
    return f"Run it without {'that' if len(suspects) == 1 else 'one or all of these'}{instead}."


def _trial(config: Config, provider: TransformersProvider, state: ParallelState) -> Config:
    own = {name: getattr(provider, name) for name in TransformersProvider.own_fields()}
    plain = TransformersProvider(**own | {"balance_loss_weight": 0.0, "label_smoothing": 0.0})
    size, layers = min(config.train.micro_batch, 2), [len(each) for each in stage_layers(config)]
    batches = {"micro_batch_size": size, "global_batch_size": size * state.dp.size * 2 * state.pp.size}
    numbers: dict[str, object] = {
        "precision": "fp32",
        "fp8_scaling": "tensor",
        "kernels": "torch",
        "compile": False,
    }
    numbers |= {"preference": None, "distill": None}
    # Copied and not validated anew, since keys that go with the real precision or length would be refused.
    return config.model_copy(
        update={
            "model": plain.shrunken(config.parallel, config.data.seq_length),
            "train": config.train.model_copy(update=batches | numbers | {"loss_mean": "tokens"}),
            "parallel": config.parallel.model_copy(
                update={"reduce_in_bf16": False, "layers_per_stage": layers}
            ),
            "optimizer": type(config.optimizer)(name="sgd"),
        }
    )


def _compare(trial: Config, state: ParallelState) -> tuple[float, str]:
    trainer, provider = Trainer(trial, state), trial.model
    assert isinstance(provider, TransformersProvider)
    shapes = {name: spec.shape for name, spec in trainer.model.specs.items()}
    with apart_from_the_run(provider.blueprint):
        reference = Reference(plain_model(provider.blueprint), shapes, provider.lora)
        rows = [made_up_rows(trial, number) for number in range(2)]
        batches = [as_batch(trial, each) for each in rows]
        loss = reference.backward(trial, rows, batches)
    reference.fill(trainer)

    # Every data-parallel rank has both, so the reference costs the same in a job of any size.
    dealt = (batches[(number + state.dp.rank) % 2] for number in range(trainer.microbatches))
    losses, _ = trainer.compute_gradients(1, dealt)
    trainer.optimizer.buckets.finish()
    expected = reference.gradients()
    floor = _FLOOR * max(each.norm().item() for each in expected.values())
    errors = [(abs(losses.means()["lm"] / loss - 1), "the loss")]
    for parameter, shard in trainer.optimizer.shards.items():
        spec, whole = spec_of(parameter), expected[str(spec_of(parameter).name)]
        local = torch.zeros(spec.local_shape, device="cpu")
        for mine, theirs in spec.pairs(local, whole):
            mine.copy_(theirs)
        distance = (shard.gradient.cpu() - local.flatten()[shard.span.start : shard.span.stop]).norm().item()
        errors.append((distance / max(whole.norm().item(), floor), f"the gradient of {spec.name}"))
    worst = max((math.inf if math.isnan(error) else error, where) for error, where in errors)
    return max(comm.all_gather_objects(worst, state.host))


def made_up_rows(config: Config, number: int) -> Rows:
    """The sequences of a microbatch, as documents. With images, the first microbatch has two and the second none."""
    blueprint, data = config.model.blueprint, config.data  # type: ignore[attr-defined]
    images = [examples.example_image(blueprint, index) for index in range(2)]
    taken = [0 if image is None else examples.length_of(image) for image in images]
    unit = 2 * config.parallel.tp * config.parallel.cp
    length = math.ceil((_SHORTEST + sum(taken)) / unit) * unit
    rows = []
    for row in range(config.train.micro_batch):
        shown, used = (images, taken) if (number, row) == (0, 0) else ([None, None], [0, 0])
        first = 5 + 6 * row + 3 * number
        sizes = first, length - first - sum(used)
        documents = [
            examples.document(size, (number, row, size), image)
            for size, image in zip(sizes, shown, strict=True)
        ]
        is_packed = data.pack if data.conversations else data.reset_attention_mask or data.reset_position_ids
        rows.append(documents if is_packed else [examples.joined(documents)])
    return rows


def as_batch(config: Config, rows: Rows) -> dict[str, Tensor]:
    return examples.as_batch(rows, config.data.reset_attention_mask, config.data.reset_position_ids)


@dataclass
class Reference:
    """The plain model, which takes each document by itself. As a `TensorSource` it gives its weights."""

    model: Any
    shapes: dict[str, tuple[int, ...]]
    lora: Any

    def __post_init__(self) -> None:
        anatomy = Anatomy(self.model.train())
        self._transposed, self._parameters = (
            anatomy.transposed,
            {name: each for each, name in anatomy.names.items()},
        )
        self._start = {
            name: self._logical(name, each.detach()).clone() for name, each in self._parameters.items()
        }
        self._start |= {
            name: torch.randn(shape) / 10 for name, shape in self.shapes.items() if is_adapter(name)
        }
        for layer in adapted_layers(self.shapes):
            merged = self._logical(f"{layer}.weight", self._parameters[f"{layer}.weight"].detach())
            merged.addmm_(self._start[layer + B], self._start[layer + A], alpha=self.lora.scale)

    def read(self, name: str, box: Box) -> Tensor:
        return self._start[name][box]

    def fill(self, trainer: Trainer) -> None:
        load_weights(self, trainer.model, trainer.optimizer)
        stored = self.model.state_dict()
        for name, buffer in (
            each for stage in trainer.model.stages.values() for each in stage.named_buffers()
        ):
            if name in stored:
                buffer.copy_(stored[name])

    def backward(self, config: Config, microbatches: list[Rows], batches: list[dict[str, Tensor]]) -> float:
        """Of the mean loss, which it returns."""
        count, total = sum(batch["labels"].numel() for batch in batches), 0.0
        for rows, batch in zip(microbatches, batches, strict=True):
            for index, row in enumerate(rows):
                if len(row) > 1 and not config.data.reset_attention_mask:
                    seen = {"position_ids": batch["position_ids"][index : index + 1]}
                    row = [
                        examples.joined(row)
                        | seen
                        | {"attention_mask": torch.ones_like(seen["position_ids"])}
                    ]
                logits = torch.cat([self.model(**each, use_cache=False).logits[0] for each in row])
                loss = F.cross_entropy(logits, batch["labels"][index], reduction="sum") / count
                loss.backward()
                total += loss.item()
        return total

    def gradients(self) -> dict[str, Tensor]:
        found = {
            name: self._logical(name, torch.zeros_like(each) if each.grad is None else each.grad)
            for name, each in self._parameters.items()
        }
        for layer in adapted_layers(self.shapes):
            scaled = self.lora.scale * found[f"{layer}.weight"]
            found |= {
                layer + A: self._start[layer + B].T @ scaled,
                layer + B: scaled @ self._start[layer + A].T,
            }
        return found

    def _logical(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.mT if name in self._transposed else tensor
