"""Trains a tiny model of every causal decoder in the installed transformers, beside plain transformers.

python -m benchmarks.census [MODEL_TYPE ...] [--layouts zero3 pp2 tp2] [--output FILE]

Each model is saved by transformers, read through `init_from`, and trained for three steps on two ranks. Its losses and
its weights' changes must then be those of a plain loop. The exit status is 1 if any is wrong without a refusal.
"""

import argparse
import contextlib
import io
import json
import os
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from megaloom import Config, UserError
from megaloom.core import comm
from megaloom.core.errors import RankFailed
from megaloom.models.auto.blueprint import Blueprint, as_json
from megaloom.models.auto.shrinking import shrunk
from megaloom.tools.verify.logical import assemble, local_weights
from megaloom.training import launch
from megaloom.training.config.checks import check_run, with_model_sizes
from megaloom.training.job import joined
from megaloom.training.run.initial_weights import load_initial_weights
from megaloom.training.step import Trainer

LAYOUTS = {
    "zero3": {"data_parallel": "zero3"},
    "pp2": {"pp": 2},
    "tp2": {"tp": 2},
    "ep2": {"ep": 2},
    "cp2": {"cp": 2},
}
STEPS, SEQUENCES, LENGTH, RATE, TOLERANCE = 3, 2, 40, 0.02, 2e-3

# Some classes' defaults are no model: they leave to the published files what their code can't do without.
_WHERE_NULL = {
    "head_dim": 64,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 64,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
}
_DEPTH = re.compile(r"num_hidden_layers|n_layers?|num_layers|decoder_layers|num_blocks|depth")


def tiny_configs(kind: str) -> list[dict[str, Any]]:
    """To try in turn: with few layers, and then with all."""
    keys = transformers.CONFIG_MAPPING[kind]().to_dict() | {"is_encoder_decoder": False}
    keys |= {"is_decoder": True} if "is_decoder" in keys else {}
    keys |= {"causal": True} if "causal" in keys else {}
    filled = keys | {name: value for name, value in _WHERE_NULL.items() if keys.get(name, 0) is None}
    return [_with_few_layers(keys), _with_few_layers(filled), keys]


def _with_few_layers(keys: dict[str, Any]) -> dict[str, Any]:
    keys = {
        name: _with_few_layers(value) if isinstance(value, dict) else value for name, value in keys.items()
    }
    depths = {
        name: value for name, value in keys.items() if _DEPTH.fullmatch(str(name)) and type(value) is int
    }
    depth = max(depths.values(), default=0)
    by_layer = {
        name: value for name, value in keys.items() if isinstance(value, list) and len(value) == depth
    }
    kinds = [value for value in by_layer.values() if value and isinstance(value[0], str)]
    few = min(max([4, *(each.index(kind) + 1 for each in kinds for kind in each)]), depth)
    few = max(few, (keys.get("attn_layer_offset") or 0) + 1)
    keys |= dict.fromkeys(depths, few) | {name: value[:few] for name, value in by_layer.items()}
    for name, value in keys.items() if depths else ():
        if name == "per_layer_config" and value:
            keys[name] = {layer: own for layer, own in value.items() if int(layer) < few}
        elif name not in by_layer and isinstance(value, list) and re.search("layers|layer_id|idxs", name):
            keys[name] = [each for each in value if type(each) is not int or each < few]
        elif name == "num_kv_shared_layers":
            keys[name] = 0
    return keys


def batches(step: int) -> torch.Tensor:
    return torch.randint(32, 200, (SEQUENCES, LENGTH + 1), generator=torch.Generator().manual_seed(step))


def train_plainly(keys: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Saves the model, and returns what three steps make of it."""
    torch.manual_seed(0)
    blueprint = shrunk(Blueprint(json.dumps(as_json(keys))))
    with torch.device("meta"):
        assert sum(each.numel() for each in blueprint.build(torch.float32).parameters()) < 2e7, (
            "It stays large."
        )
    model = blueprint.build(torch.float32, "eager").train()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    model.save_pretrained(folder)
    start = {name: each.detach().clone() for name, each in model.named_parameters(remove_duplicate=False)}
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    for step in range(STEPS):
        tokens = batches(step)
        logits = model(input_ids=tokens[:, :-1], use_cache=False).logits
        loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert torch.tensor(losses).isfinite().all(), "Its loss is not finite."
    end = {name: each.detach() for name, each in model.named_parameters(remove_duplicate=False)}
    has_plan = any(
        ".*." in name for name in model._tp_plan or {} if "vis" not in name and "audio" not in name
    )
    return {"start": start, "end": end, "losses": losses, "has_plan": has_plan}


def config_for(folder: Path, layout: str) -> Config:
    train = {"steps": STEPS, "micro_batch_size": 1, "global_batch_size": SEQUENCES, "precision": "fp32"}
    optimizer = {
        "name": "sgd",
        "lr": RATE,
        "min_lr": RATE,
        "momentum": 0,
        "weight_decay": 0,
        "warmup_steps": 0,
    }
    return Config.from_dict(
        {
            "model": {"provider": "transformers", "init_from": str(folder)},
            "data": {"seq_length": LENGTH},
            "train": train,
            "optimizer": optimizer | {"clip_grad": None},
            "parallel": LAYOUTS[layout] | {"timeout_minutes": 1},
        }
    )


def train_under(config: Config, plain: dict[str, Any]) -> str:
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        joined(config) as (config, state),
    ):
        trainer, losses = Trainer(config, state), []
        load_initial_weights(trainer)
        for step in range(STEPS):
            mine = batches(step)[state.dp.rank :: state.dp.size, None]
            data = ({"tokens": each[:, :-1], "labels": each[:, 1:]} for each in mine)
            losses.append(trainer.train_step(step + 1, data).losses.means()["lm"])
        trainer.optimizer.await_parameters()
        weights = assemble(comm.all_gather_objects(local_weights(trainer), state.host)).tensors
    turned = config.model.skeleton.transposed  # type: ignore[attr-defined]
    changes = {name: plain["end"][name].double() - plain["start"][name] for name in weights}
    floor = 1e-2 * max(change.norm() for change in changes.values())
    errors = {
        "the loss": max(abs(ours / theirs - 1) for ours, theirs in zip(losses, plain["losses"], strict=True))
    }
    for name, found in weights.items():
        distance = ((found.mT if name in turned else found) - plain["end"][name]).norm()
        errors[name] = (distance / max(changes[name].norm(), floor)).nan_to_num(1e9).item()
    worst = max(errors, key=errors.__getitem__)
    return (
        f"agrees {errors[worst]:.0e}"
        if errors[worst] <= TOLERANCE
        else f"WRONG {worst} by {errors[worst]:.0e}"
    )


def on_rank(kind: str, layouts: list[str], scratch: Path) -> None:
    """Writes each outcome as it comes, since a layout's failure ends the job."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rank = os.environ["RANK"]

    def note(name: str, outcome: str) -> None:
        if rank == "0":
            (scratch / name).write_text(outcome)

    plain, causes = None, []
    # Once ranks have joined, transformers saves on the first alone.
    with contextlib.suppress(Exception):
        for number, keys in enumerate(tiny_configs(kind)):
            try:
                plain = train_plainly(
                    keys, folder := scratch / f"model-{'0' if dist.is_initialized() else rank}-{number}"
                )
                break
            except Exception as error:
                causes.append(" ".join(str(error).split())[:200])
    note("plain", "trains" + " with a plan" * plain["has_plan"] if plain else f"fails {causes[-1:]}")
    if dist.is_initialized():
        dist.barrier()
    for layout in layouts if plain else ():
        try:
            check_run(with_model_sizes(config := config_for(folder, layout)), 2)
        except UserError as error:  # Both ranks find this alike, so the job can go on.
            note(layout, f"refused {error}")
        else:
            note(layout, train_under(config, plain))


def census_of(kind: str, layouts: list[str]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        while pending := [layout for layout in layouts if not (scratch / layout).exists()]:
            try:
                launch.run_ranks(2, on_rank, kind, pending, scratch, timeout=300)
                break
            except (UserError, RankFailed) as error:
                stopped = next((layout for layout in pending if not (scratch / layout).exists()), pending[-1])
                (scratch / stopped).write_text(
                    f"{'refused' if isinstance(error, UserError) else 'CRASHES'} {error}"
                )
        return {name: path.read_text() for name in ("plain", *layouts) if (path := scratch / name).exists()}


def summary(outcomes: dict[str, dict[str, str]], layouts: list[str]) -> str:
    trained = [each for each in outcomes.values() if each.get("plain", "").startswith("trains")]
    lines = [
        f"transformers {transformers.__version__} trains {len(trained)} of {len(outcomes)} at this size."
    ]
    for layout in layouts:
        among = [each for each in trained if layout != "tp2" or each["plain"].endswith("plan")]
        counts = Counter(each[layout].split()[0].lower() for each in among)
        share = counts["agrees"] / max(len(among), 1)
        lines.append(
            f"{layout}: of {len(among)}, {', '.join(f'{n} {word}' for word, n in counts.items())} ({share:.0%})"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "kinds", nargs="*", metavar="MODEL_TYPE", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    )
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=["zero3", "pp2", "tp2"])
    parser.add_argument(
        "--output", type=Path, help="a JSON file for every outcome, which a later call adds to"
    )
    args = parser.parse_args()
    # Slow to import, so the fork server does it for all ranks. Saving a model imports deepspeed if that is there.
    for module in (
        "transformers.modeling_utils",
        "transformers.modeling_layers",
        "transformers.masking_utils",
        "transformers.models.auto.modeling_auto",
        "transformers.generation.utils",
        "accelerate",
        "deepspeed",
    ):
        launch.preload(module)
    outcomes = json.loads(args.output.read_text()) if args.output and args.output.exists() else {}
    for kind in args.kinds:
        outcomes[kind] = census_of(kind, args.layouts)
        print(kind, *(f"{name}: {text}" for name, text in outcomes[kind].items()), sep="\n  ", flush=True)
        if args.output:
            args.output.write_text(json.dumps(outcomes, indent=1))
    print(summary(outcomes, args.layouts))
    sys.exit(any(text.startswith("WRONG") for each in outcomes.values() for text in each.values()))


if __name__ == "__main__":
    main()
