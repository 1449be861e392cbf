"""A checkout on a cluster's own Python: megaloom is not installed, and some of its dependencies are absent."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from megaloom import __version__
from megaloom.cli import main
from tests.support.commands import ROOT, read_metrics, user_environment, write_config

ABSENT = ("megaloom", "__editable__", "zlib_ng", "plotly", "_plotly", "tensorboard")


def uninstalled(tmp_path_factory, absent):
    """Runs a copy of the package, with no metadata beside it, on links to the other installed packages."""
    checkout, site = tmp_path_factory.mktemp("checkout"), tmp_path_factory.mktemp("site")
    shutil.copytree(ROOT / "megaloom", checkout / "megaloom")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not path.name.startswith(absent):
            (site / path.name).symlink_to(path)

    def run(*words):
        return subprocess.run(
            [sys.executable, "-S", "-m", "megaloom", *map(str, words)],
            capture_output=True,
            text=True,
            timeout=400,
            cwd=checkout,
            env=user_environment() | {"PYTHONPATH": str(site)},
        )

    return run


@pytest.fixture(scope="module")
def megaloom(tmp_path_factory):
    return uninstalled(tmp_path_factory, ABSENT)


def test_help_and_version(megaloom):
    assert megaloom("--version").stdout == f"megaloom {__version__}\n"
    assert megaloom("--help").stdout.startswith("usage: megaloom")


@pytest.mark.slow
def test_a_run_needs_neither_zlib_ng_nor_plotly_nor_tensorboard(megaloom, tmp_path):
    config = str(write_config(tmp_path, train={"log_interval": 1}))
    assert main(["train", config, "--train.stop_at_step", "2"]) == 0

    # Each side reads the checksums that the other wrote.
    result = megaloom("train", config, "--train.stop_at_step", 3)
    assert result.returncode == 0, result.stderr
    assert "step 2/4" not in result.stdout and "step 3/4" in result.stdout
    [warning] = [line for line in result.stderr.splitlines() if line.startswith("warning:")]
    assert "No module named 'tensorboard'" in warning and "The run goes on" in warning

    before = read_metrics(tmp_path / "run")
    assert main(["train", config]) == 0
    *kept, last = read_metrics(tmp_path / "run")
    assert kept == before and last["step"] == 4


def test_a_report_without_plotly_says_what_to_install(megaloom, tmp_path):
    result = megaloom("report", tmp_path)
    assert result.returncode == 2
    assert result.stderr.startswith("error: A report needs plotly. Run pip install plotly")
    assert len(result.stderr.splitlines()) == 1


def test_a_missing_dependency_is_named_in_one_error(tmp_path_factory, tmp_path):
    result = uninstalled(tmp_path_factory, (*ABSENT, "pydantic"))("train", "--run_dir", tmp_path)
    assert result.returncode == 2
    [error] = result.stderr.splitlines()
    assert error.startswith("error: ") and "has no module pydantic" in error and "docs/install.md" in error
