"""Models that transformers builds, on CUDA."""

import pytest
from torch._dynamo.utils import counters

from megaloom import pretrain
from tests.cuda.steps import GRADIENT_TOLERANCE
from tests.support.commands import read_metrics
from tests.support.ranks import on_ranks
from tests.support.runs import assemble, assert_same_tensors, train, train_rank
from tests.unit.auto.support import config_of, keys_of, save_with_images
from tests.unit.auto.test_images import TALKS, config_for, write
from tests.unit.auto.test_layouts import tokens

pytestmark = pytest.mark.cuda


def compiled(config):
    [step] = train_rank(config, tokens)
    return assemble([step.gradients]), counters["stats"]["unique_graphs"], list(counters["graph_break"])


def test_a_sparse_layer_compiles_whole_and_once():
    keys = keys_of(
        "mixtral", num_experts_per_tok=4, num_hidden_layers=2
    )  # Rounding can't change that choice.
    on_cuda = {"steps": 1, "device": "cuda", "precision": "bf16", "compile": True}
    [(gradients, graphs, breaks)] = on_ranks(1, compiled, config_of(keys, train=on_cuda))
    [expected] = train(config_of(keys, train={"steps": 1, "device": "cpu"}), 1, tokens)
    assert (graphs, breaks) == (3, [])  # One for the layers and two for the loss.
    assert_same_tensors(gradients, expected.gradients, GRADIENT_TOLERANCE["bf16"])


def test_packed_images_in_a_pipeline(tmp_path):
    save_with_images(tmp_path / "model", "qwen3_vl")
    config = config_for(tmp_path / "model", write(tmp_path, [{"messages": each} for each in TALKS]))
    for device, precision, pp in (("cuda", "bf16", 2), ("cpu", "fp32", 1)):
        train_keys = {"device": device, "precision": precision, "compile": False}
        on_ranks(
            pp, pretrain, config.updated(run_dir=tmp_path / device, train=train_keys, parallel={"pp": pp})
        )
    [ours], [expected] = (read_metrics(tmp_path / device) for device in ("cuda", "cpu"))
    assert ours["loss"] == pytest.approx(expected["loss"], rel=0.01)
    assert ours["grad_norm"] == pytest.approx(expected["grad_norm"], rel=GRADIENT_TOLERANCE["bf16"])
