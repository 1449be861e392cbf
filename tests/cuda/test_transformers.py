"""Models that transformers builds, on CUDA."""

from collections import Counter

import pytest
from torch._dynamo.utils import counters

from megaloom import pretrain
from tests.cuda.steps import GRADIENT_TOLERANCE
from tests.cuda.test_steady_step import SteadyStep
from tests.support.commands import read_metrics, write_corpus
from tests.support.ranks import on_ranks
from tests.support.runs import assemble, assert_same_tensors, train, train_rank
from tests.unit.auto.support import SIZES, WITH_IMAGES, config_of, keys_of, save_with_images
from tests.unit.auto.test_images import TALKS, config_for, write
from tests.unit.auto.test_layouts import PACKED, tokens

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


STEADY = {"device": "cuda", "precision": "bf16", "compile": False, "steps": 4, "log_interval": 100}


def waits_of(configs, folder):
    """For each config, the innermost line of each wait in a steady step, or None if it is autograd's own."""
    found = {}
    for name, config in configs.items():
        pretrain(
            config.updated(run_dir=folder / f"run-{name}", train=STEADY),
            callbacks=[step := SteadyStep()],
            loggers=[],
        )
        waits = (wait for wait in step.waits if wait.kind == "wait")
        found[name] = Counter(wait.lines[0] if wait.lines else None for wait in waits)
    return found


def text_configs(folder, cases):
    data = {"paths": [str(write_corpus(folder / "corpus"))], "eod_token": 0}
    return {
        name: config_of(kind, **sections | {"data": data | sections.get("data", {})})
        for name, (kind, sections) in cases.items()
    }


def test_on_text_only_transformers_search_for_documents_waits(tmp_path):
    in_chunks = {"model_type": "llama4_text", **SIZES, "head_dim": 8, "intermediate_size_mlp": 48}
    in_chunks |= {
        "num_hidden_layers": 2,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 4,
        "moe_layers": [],
    }
    del in_chunks["intermediate_size"]
    cases = {
        "dense": ("olmo2", {"model": {"lora": {"rank": 8}}}),
        "sparse": ("mixtral", {"data": PACKED, "model": {"balance_loss_weight": 0.1}}),
        "own attention": (in_chunks, {}),
        "own attention packed": (in_chunks, {"data": PACKED}),
    }
    [found] = on_ranks(1, waits_of, text_configs(tmp_path, cases), tmp_path)
    searching = {line.function: count for line, count in found.pop("own attention packed").items()}
    assert searching == {"find_packed_sequence_indices": 2 * 2}  # Kinds of mask, and microbatches
    assert found == {"dense": {}, "sparse": {}, "own attention": {}}


def test_no_layout_adds_a_wait(tmp_path):
    layouts = {"zero3": {"data_parallel": "zero3"}, "pp": {"pp": 2}, "tp": {"tp": 2}}
    cases = {name: ("olmo2", {"data": PACKED, "parallel": layout}) for name, layout in layouts.items()}
    assert (
        on_ranks(2, waits_of, text_configs(tmp_path, cases), tmp_path) == [{name: {} for name in cases}] * 2
    )


def test_with_images_only_the_models_own_code_waits(tmp_path):
    path, configs = write(tmp_path, [{"messages": TALKS[0]}] * 4), {}
    for kind in WITH_IMAGES:
        save_with_images(tmp_path / kind, kind)
        configs[kind] = config_for(tmp_path / kind, path, pack=False).updated(train={"global_batch_size": 1})
    [found] = on_ranks(1, waits_of, configs, tmp_path)
    assert not [line for lines in found.values() for line in lines if line and line.is_ours]
    assert found["llava"].total() == found["gemma3"].total() == 3
