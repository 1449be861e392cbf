import re

import psutil
import pytest

from benchmarks import gpu_check


@pytest.mark.slow
@pytest.mark.parametrize(
    "parts",
    [
        ["benchmark", "transformers"],
        pytest.param(["sparse", "sparse-transformers"], marks=pytest.mark.slow),
        pytest.param(["fp8", "transformers"], marks=pytest.mark.slow),
    ],
)
def test_both_benchmarks_and_a_profile_reach_the_file(parts, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu_check.main(["--only", *parts, "--output", str(tmp_path / "out.md")]) == 0
    text = (tmp_path / "out.md").read_text()
    rows = re.findall(r"^\| (\w+), .* \| [1-9][\d,]* \| [\d.]+% \| [\d.]+ \|$", text, re.M)
    assert rows == ["megaloom", "transformers"] and text.count("On the CPU, and no GPU") == 2
    assert re.search(r"^\| [\d.]+% \| \d+ \| `aten::\w*mm_?` \|$", text, re.M) and len(text) < 5000


def test_it_goes_on_after_a_part_that_fails_or_hangs(tmp_path, monkeypatch):
    programs = {
        "kernels": "raise SystemExit('x' * 10**6)",
        "layouts": "import os, signal, time; signal.signal(2, signal.SIG_IGN); print(os.fork(), flush=True); "
        "time.sleep(600)",
        "job": "print('fine')",
    }
    for part, program in programs.items():
        (tmp_path / f"part_{part}.py").write_text(program)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(gpu_check, "command_for", lambda part, args: [f"part_{part}"])
    monkeypatch.setattr(gpu_check, "SECONDS", 3)
    monkeypatch.setattr(gpu_check, "SECONDS_TO_REPORT", 0.1)
    assert gpu_check.main(["--only", *programs, "--output", str(tmp_path / "out.md")]) == 1

    text = (tmp_path / "out.md").read_text()
    outcomes = re.findall(r"^## (.*), in", text, re.M)
    assert outcomes == ["kernels: FAILED", "layouts: FAILED: out of time", "job: passed"] and len(text) < 1000
    child = max(map(int, re.findall(r"^\d+$", text, re.M)))
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_every_file_of_cuda_tests_belongs_to_a_part():
    listed = sorted(file for files, _ in gpu_check.TESTS.values() for file in files)
    assert listed == sorted(path.name for path in (gpu_check.ROOT / "tests/cuda").glob("test_*.py"))
