"""The state in Megatron's formats arrives exactly, whichever layout wrote it and whichever reads it."""

import pytest
import torch

from megaloom.core.checkpoint import Checkpoint
from megaloom.training.megatron.checkpoint import MegatronCheckpoint
from tests.unit.megatron.unbroken import ENGINE, EP, FLAT, LEGACY, MODELS, PP, TP

BUCKETS = "--overlap-grad-reduce --ddp-bucket-size 900"
VPP = "--virtual-pipeline-model-parallel-size 2"
GROUPED = f"{ENGINE} --moe-grouped-gemm"
FORMATS = {
    "plain": "",
    "buckets": f"{FLAT} {BUCKETS}",
    "legacy": LEGACY,
    "legacy-flat": f"{LEGACY} {FLAT} {BUCKETS}",
}
WRITERS = [
    ("gpt", f"{TP} {PP}"),
    ("gpt", f"{ENGINE} {PP} {VPP}"),
    ("bf16", f"{ENGINE} {TP} {PP}"),
    ("sparse", f"{TP} {EP}"),
    ("sparse", f"{GROUPED} {PP} {EP}"),
    ("latent", TP),
    ("latent", f"{GROUPED} {TP}"),
]
MORE_WRITERS = [
    pytest.param(model, f"{names} {layout}", marks=pytest.mark.slow)
    for model in MODELS
    for names in ("", ENGINE, GROUPED)
    for layout in ("", f"{TP} {PP} {EP if 'experts' in MODELS[model] else VPP}")
]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(("model", "layout"), WRITERS + MORE_WRITERS)
def test_every_tensor_is_found(model, layout, kind, unbroken, tmp_path):
    (run := unbroken(model)).write(tmp_path, f"{FORMATS[kind]} {layout}")
    run.assert_same_state(MegatronCheckpoint(tmp_path, with_optimizer=True))


def test_without_the_optimizer_the_weights_are_the_models_own(unbroken, tmp_path):
    (run := unbroken("bf16")).write(tmp_path, FLAT, release=18)
    found, master = (each.weights.read("head.weight") for each in (MegatronCheckpoint(tmp_path), run.saved))
    assert found.dtype == torch.bfloat16 and torch.equal(found, master.bfloat16())


@pytest.mark.parametrize(
    ("model", "theirs", "ours", "ranks"),
    [
        ("gpt", f"{LEGACY} {FLAT} {TP} {PP}", "--use-torch-fsdp2", 2),
        pytest.param("gpt", f"{ENGINE} {FLAT} {BUCKETS}", f"{TP} {PP}", 4, marks=pytest.mark.slow),
        ("bf16", f"{ENGINE} {LEGACY} {TP} {PP}", "", 1),
        ("sparse", f"{GROUPED} {FLAT} {TP} {EP}", f"{EP} {FLAT}", 2),
        ("latent", PP, TP, 2),
    ],
)
def test_a_run_goes_on_as_if_unbroken_under_another_layout(model, theirs, ours, ranks, unbroken, tmp_path):
    (run := unbroken(model)).write(tmp_path / "theirs", theirs)
    run.assert_goes_on(
        run.train(f"--load {tmp_path}/theirs --save {tmp_path}/ours --save-interval 3 {ours}", ranks)
    )
    run.assert_same_state(Checkpoint(tmp_path / "ours/checkpoints" / run.saved.path.name))
