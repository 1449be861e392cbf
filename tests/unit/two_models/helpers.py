"""Pairs of answers, and runs whose one step of plain SGD shows their gradients."""

import json

import torch

from megaloom import pretrain
from megaloom.tools.export import export
from megaloom.training.saved_models import open_saved_model
from tests.support.ranks import on_ranks
from tests.unit.huggingface.helpers import config_from, tensors_in

PAIRS = [
    {"prompt": "2 + 2 =", "chosen": " 4", "rejected": " twenty-two"},
    {"prompt": "Hi", "chosen": ", how are you?", "rejected": "!"},
    {"prompt": "The sky is", "chosen": " blue", "rejected": " a fish"},
    {"prompt": "a", "chosen": "b", "rejected": "c"},
    {"prompt": "Cats say", "chosen": " meow", "rejected": " moo"},
]
SGD = {
    "name": "sgd",
    "lr": 1.0,
    "momentum": 0.0,
    "weight_decay": 0.0,
    "clip_grad": None,
    "schedule": "constant",
}


def write_pairs(path, pairs=PAIRS):
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return str(path)


def preference_config(source, folder, preference, pack=True, **sections):
    """Its one step reads each of `PAIRS` once, with or without packing."""
    data = {"preferences": write_pairs(folder / "pairs.jsonl"), "seq_length": 64, "split": 100, "pack": pack}
    train = {"steps": 1, "global_batch_size": 2 if pack else 5, "preference": preference}
    config = config_from(source, run_dir=folder / "run", data=data, train=train, optimizer=SGD)
    return config.updated(**sections)


def one_step(config, ranks=1):
    """The row, and the weights afterwards under Hugging Face's names."""
    row = on_ranks(ranks, pretrain, config)[0]
    export(open_saved_model(str(config.run_dir)), config.run_dir / "export")
    return row, tensors_in(config.run_dir / "export")


def assert_stepped_down(after, model, tolerance=2e-5):
    floor = 1e-2 * max(parameter.grad.norm() for parameter in model.parameters())
    for name, parameter in model.named_parameters():
        error = (parameter - after[name] - parameter.grad).norm() / max(parameter.grad.norm(), floor)
        assert error < tolerance, f"{name} is off by {error:.1e}"


@torch.no_grad()
def shaken(model):
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.add_(0.05 * torch.randn(parameter.shape, generator=generator))
    return model
