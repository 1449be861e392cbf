import pytest
import torch

from megaloom.tools.export import export
from megaloom.training.inference.weights import huggingface_weights
from megaloom.training.job import joined
from megaloom.training.saved_models import open_saved_model
from megaloom.training.step import Trainer
from tests.cuda.steps import FAMILIES, LEAN, small
from tests.support.ranks import on_ranks
from tests.unit.huggingface.helpers import tensors_in
from tests.unit.huggingface.test_live_weights import LORA, save, step

pytestmark = pytest.mark.cuda


def take_and_save(config, folder):
    with joined(config) as (config, state):
        trainer = Trainer(config, state)
        step(trainer, 1)
        found = dict(huggingface_weights(trainer))
        assert all(tensor.is_cuda for tensor in found.values())
        save(trainer, folder, 1)
        return {name: tensor.cpu() for name, tensor in found.items()}


def test_offloaded_adapters_are_merged_on_the_device(tmp_path):
    model = FAMILIES["deepseek_v3"] | LORA | {"router_bias_rate": 0}
    by_rank = on_ranks(2, take_and_save, small("bf16", model=model, **LEAN), tmp_path / "run")
    export(open_saved_model(str(tmp_path / "run")), tmp_path / "out", torch.bfloat16)
    for found in by_rank:  # A GPU may round the adapters' product in another way.
        torch.testing.assert_close(found, tensors_in(tmp_path / "out"), rtol=2**-7, atol=1e-7)
