import pytest

from megaloom.core.checkpoint import Checkpoint
from tests.unit.huggingface.helpers import megaloom
from tests.unit.megatron.unbroken import ENGINE, FLAT, TP


@pytest.mark.slow
def test_an_average_of_megatrons_checkpoints_is_of_their_masters(unbroken, tmp_path, capsys):
    run = unbroken("bf16")
    inputs = [
        run.write(tmp_path / name, f"{ENGINE} {FLAT} {flags}") for name, flags in (("a", TP), ("b", ""))
    ]
    megaloom(capsys, "average", *inputs, "--output", tmp_path / "mean")
    found, masters = Checkpoint(tmp_path / "mean").weights, run.saved.weights
    assert found.shapes == masters.shapes and all(
        found.read(name).equal(masters.read(name)) for name in found.shapes
    )
    megaloom(capsys, "export", tmp_path / "mean", tmp_path / "exported")
