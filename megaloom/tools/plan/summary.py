"""Words a plan, for people and as JSON."""

import json
import math
import shlex
from collections.abc import Iterator
from typing import Any

from megaloom.core.errors import UserError
from megaloom.models.building import parameter_shapes
from megaloom.tools.plan.prediction import Prediction
from megaloom.tools.plan.search import Plan, plan
from megaloom.tools.text_table import text_table
from megaloom.training.criterion import criterion_of
from megaloom.training.footprint.kinds import GIB, memory_unit, size_text


def as_json(result: Plan) -> list[dict[str, Any]]:
    return [
        {
            "predicted": True,
            "parallel": entry.config.parallel.model_dump(mode="json"),
            "train": entry.config.train.model_dump(include={"micro_batch_size", "recompute"}),
            "dp": entry.layout.dp,
            "microbatches": entry.microbatches,
            "stage_layers": [len(stage) for stage in entry.stages],
            "memory_gib": entry.memory.total / GIB,
            "memory_by_kind_gib": {kind: size / GIB for kind, size in entry.memory._asdict().items()},
            "bubble": entry.time.bubble / entry.time.total,
            "exposed_communication": entry.time.communication / entry.time.total,
            "hidden_communication": entry.time.hidden / entry.time.total,
            "step_time_s": entry.time.total,
            "tokens_per_s": entry.tokens_per_s,
            "mfu": entry.mfu,
            "days": entry.days,
            "flags": flags(result, entry),
        }
        for entry in result.fitting
    ]


def summarize(result: Plan, top: int) -> str:
    config, hardware = result.config, result.hardware
    train, shown = config.train, result.fitting[:top]
    parameters = sum(map(math.prod, parameter_shapes(config.model).values()))
    changes = shlex.join(flags(result, shown[0]))
    paragraphs = [
        f"{parameters:,} parameters in {train.precision} on {result.gpus:,} × {hardware.name}: {train.steps:,} steps "
        f"of {train.global_batch_size:,} × {config.data.seq_length:,} tokens.\n"
        f"Of {len(result.fitting) + len(result.too_large):,} legal layouts tried, {len(result.fitting):,} are "
        f"predicted to fit in {size_text(hardware.usable_bytes)} ({hardware.usable_memory:.0%} of a rank's memory).",
        f"Predictions, not measurements, for the fastest {len(shown)}:\n{_table(shown)}",
        _own_layout(result),
        f"For the first, add these flags:\n  {changes}" if changes else "",
    ]
    return "\n\n".join(filter(None, paragraphs))


def flags(result: Plan, entry: Prediction) -> list[str]:
    """What turns the planned config into `entry`'s."""
    words = []
    for section in ("parallel", "train"):
        before, after = (getattr(config, section).model_dump() for config in (result.config, entry.config))
        for key, value in after.items():
            if value != before[key]:
                words += [f"--{section}.{key}", value if isinstance(value, str) else json.dumps(value)]
    return words


def blind_spots(result: Plan) -> Iterator[str]:
    if frozen := criterion_of(result.config).frozen_model():
        yield f"Memory includes the frozen {frozen}, but time and MFU leave its forward pass out."
    if warning := result.traces.pieces.warning():
        yield f"Memory, time and MFU may be off. {warning}"
    if result.config.train.precision == "fp8" and "fp8" not in result.hardware.tflops:
        yield f"{result.hardware.name} has no rate for fp8 under tflops, so its GEMMs are costed at bf16's."


def why_nothing_fits(result: Plan, pinned: list[str]) -> UserError:
    config, hardware, gpus = result.config, result.hardware, result.gpus
    if not result.too_large:
        reasons = "".join(f"\n  {reason}" for reason, _ in result.refusals.most_common(3))
        return UserError(f"No layout is legal on {gpus:,} GPUs. The most common reasons:{reasons}")

    smallest = result.too_large[0]
    kinds = ", ".join(f"{kind} {size_text(size)}" for kind, size in smallest.memory._asdict().items())
    problem = (
        f"No layout fits {gpus:,} × {hardware.name}. The smallest ({_describe(smallest)}) is predicted to need "
        f"{size_text(smallest.memory.total)} ({kinds}), and a rank has {size_text(hardware.usable_bytes)} for tensors."
    )
    state = smallest.memory.total - smallest.memory.activations
    if state > hardware.usable_bytes:
        needed = math.ceil(gpus * state / hardware.usable_bytes)
        return UserError(f"{problem} Weights, gradients and optimizer alone need about {needed:,} GPUs.")
    leanest = plan(config.updated(train={"micro_batch_size": 1, "recompute": "full"}), gpus, hardware, pinned)
    if leanest.fitting:
        return UserError(f"{problem} It fits with {shlex.join(flags(result, leanest.fitting[0]))}.")
    return UserError(f"{problem} Use more GPUs, or a shorter data.seq_length.")


def _table(entries: list[Prediction]) -> str:
    name, unit = memory_unit(max(entry.memory.total for entry in entries))
    rows = [_layout_cells(entry) | _prediction_cells(entry, name, unit) for entry in entries]
    return text_table(list(rows[0]), [list(row.values()) for row in rows])


def _layout_cells(entry: Prediction) -> dict[str, object]:
    parallel, train = entry.config.parallel, entry.config.train
    experts = {
        "ep": f"{parallel.ep}{' +o' * parallel.overlap_ep}",
        "expert\ntp": parallel.expert_tp or parallel.tp,
    }
    method = {"ring": " ring", "all_to_all": " a2a"}[parallel.context_parallel]
    return {
        "tp": f"{parallel.tp}{' +sp' * parallel.sequence_parallel}{' +o' * parallel.overlap_tp}",
        "cp": f"{parallel.cp}{method * (parallel.cp > 1)}",
        "pp": parallel.pp,
        "vpp": parallel.vpp,
        "schedule": parallel.schedule if parallel.pp * parallel.vpp > 1 else "-",
        "dp": f"{entry.layout.dp} {parallel.data_parallel}{' +k' * parallel.keep_gathered}",
        **(experts if entry.config.model.sparse_passes else {}),
        "micro\nbatch": train.micro_batch_size,
        "recompute": train.recompute,
    }


def _prediction_cells(entry: Prediction, name: str, unit: int) -> dict[str, object]:
    time, kinds = entry.time, ("weights", "grads", "optim.", "activ.", "peak")
    sizes = zip(kinds, (*entry.memory, entry.memory.total), strict=True)
    return {
        **{f"{kind}\n{name}": f"{size / unit:.1f}" for kind, size in sizes},
        "bubble": f"{time.bubble / time.total:.1%}",
        "exposed\ncomm.": f"{time.communication / time.total:.1%}",
        "hidden\ncomm.": f"{time.hidden / time.total:.1%}",
        "step\ns": f"{time.total:.3g}" if time.total < 100 else f"{time.total:,.0f}",
        "MFU": f"{entry.mfu:.1%}",
        "days": f"{entry.days:,.1f}" if entry.days >= 1 else f"{entry.days:.2g}",
    }


def _own_layout(result: Plan) -> str:
    own = result.own
    if own is None:
        return f"The config's own layout is not legal on {result.gpus:,} GPUs."
    subject = f"The config's own layout ({_describe(own)})"
    if not own.fits:
        return f"{subject} is predicted to need {size_text(own.memory.total)}, which does not fit."
    place = 1 + next(index for index, entry in enumerate(result.fitting) if entry is own)
    return (
        f"{subject} is number {place}, with a predicted {size_text(own.memory.total)} and {own.mfu:.1%} MFU."
    )


def _describe(entry: Prediction) -> str:
    parallel, train = entry.config.parallel, entry.config.train
    schedule = [f"{parallel.schedule} with vpp {parallel.vpp}"] if parallel.pp > 1 else []
    choices = [parallel.data_parallel, f"microbatch {train.micro_batch_size}", f"recompute {train.recompute}"]
    return ", ".join([str(entry.layout), *schedule, *choices])
