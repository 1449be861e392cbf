import tempfile

import pytest
import torch
import yaml

from megaloom import UserError
from megaloom.cli import main
from megaloom.models.families.registry import BUILT_IN
from megaloom.testing import check_layout, on_ranks
from megaloom.tools.verify import verify
from megaloom.tools.verify.verdict import Check, Verdict
from tests.support.commands import ROOT, write_config
from tests.unit.verify import faults
from tests.unit.verify.helpers import failed, small_config

LAYOUTS = {
    "gpt": {"tp": 2, "data_parallel": "zero3"},
    "llama": {"pp": 2, "schedule": "zbv"},
    "mixtral": {"cp": 2, "ep": 4},
    "t5": {"pp": 2},
}
QUICK = (*LAYOUTS, "bert")
PROVIDERS = [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in BUILT_IN]
LARGE = {"hidden_size": 4096, "num_heads": 32, "vocab_size": 50000, "hidden_dropout": 0.1}
ONE_LAYER = {"model": {"num_layers": 1}, "parallel": {"tp": 2}, "train": {"global_batch_size": 2}}


@pytest.mark.parametrize("provider", [*PROVIDERS, f"{ROOT}/examples/gated_attention.py:GatedProvider"])
def test_a_sound_provider_passes_every_check(provider):
    parallel = LAYOUTS.get(provider, {"tp": 2, "sequence_parallel": True})
    model = LARGE | {"provider": provider, "num_layers": 3 if "pp" in parallel else 2}
    is_wide = provider in ("gpt", "mixtral")  # These get the default, which adds data parallelism.
    verdict = verify(small_config(model=model, parallel=parallel), None if is_wide else 2)
    assert verdict.passed, str(verdict)
    assert len(verdict.checks) == 9 and f"on {4 if is_wide else 2} ranks" in verdict.layout


@pytest.mark.slow
def test_conversations_a_window_and_muon_pass_every_check():
    config = small_config(
        model=LARGE | {"provider": "mistral"},
        data={"conversations": ["chat.jsonl"], "tokenizer": "bytes", "seq_length": 8192},
        optimizer={"name": "muon"},
        parallel={"tp": 2},
    )
    verdict = verify(config)
    assert verdict.passed and len(verdict.checks) == 9, str(verdict)


def test_the_command_reads_the_users_data_and_leaves_nothing_behind(tmp_path, capsys, monkeypatch):
    config = write_config(tmp_path, model={"num_layers": 1})
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "metrics.jsonl").write_text("mine")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    assert main(["verify", str(config), "--same-microbatch"]) == 0
    output = capsys.readouterr().out
    assert "Passed" in output and "made up" not in output and "microbatch size" not in output
    after = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    # multiprocessing keeps a folder of its own there.
    assert {path: content for path, content in after.items() if "pymp-" not in str(path)} == before


def test_a_mismatch_is_a_failing_exit_status_and_a_failing_assertion(tmp_path, capsys):
    config = small_config(faults.InitByRank(), **ONE_LAYER)
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json", exclude_unset=True)))
    assert main(["verify", str(tmp_path / "c.yaml"), "--nproc", "2"]) == 1
    assert "Failed: the initial value of layers.0.mlp.extra" in capsys.readouterr().out
    with pytest.raises(AssertionError, match=r"initial weights +FAILED"):
        check_layout(tmp_path / "c.yaml", 2)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"nproc": 0}, "at least 1"), ({"nproc": 3}, "multiple of 2"), ({"tolerance": float("nan")}, "above 0")],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(UserError, match=words):
        verify(small_config(parallel={"tp": 2}), **options)


def test_a_users_text_cannot_drive_the_terminal():
    assert "\x1b" not in str(Verdict("dp 2", (), (Check("loss", False, "\x1b[2J", 1.0),), "\x1b[2J"))


def test_under_a_launcher_its_ranks_are_used_and_all_get_the_verdict():
    config = small_config(faults.UnsavedState(), **ONE_LAYER)
    first, second = on_ranks(2, verify, config)
    assert first == second and "tp 2 × dp 1" in first.layout
    assert failed(first) == ["save and resume"] and "state kept outside parameters" in first.cause


@pytest.mark.skipif(torch.version.cuda is not None, reason="needs a CPU build of torch")
def test_the_cuda_path_without_a_cuda_build_of_torch_says_what_to_install(tmp_path, capsys):
    assert main(["verify", str(write_config(tmp_path)), "--device", "cuda"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "needs a CUDA build of torch" in line and "pip install torch" in line
