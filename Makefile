PYTHON ?= python3
BIN := .venv/bin
CUDA_TORCH := torch==2.14.1
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

# Tests start many processes, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-cuda test-install test-slow lint golden bench gpu-check wheels

.venv/.runtime: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

# Few of the extras' modules are ever imported, and compiling all of them is most of the install.
.venv/.dev .venv/.test-slow .venv/.bench: .venv/.%: .venv/.runtime
	$(INSTALL) --no-compile --editable ".[$*]"
	touch $@

# The same packages around a CUDA build of torch.
.venv-cuda/.torch: constraints.txt
	test -x .venv-cuda/bin/python || $(PYTHON) -m venv .venv-cuda
	sed 's/^torch==.*/$(CUDA_TORCH)/' constraints.txt > .venv-cuda/constraints.txt
	.venv-cuda/bin/pip install --quiet --no-compile --constraint .venv-cuda/constraints.txt $(CUDA_TORCH)
	touch $@

.venv-cuda/.dev: pyproject.toml .venv-cuda/.torch
	.venv-cuda/bin/pip install --quiet --no-compile --constraint .venv-cuda/constraints.txt --editable ".[dev]"
	touch $@

demo: .venv/.runtime
	$(BIN)/megaloom train --nproc 2

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-cuda: .venv-cuda/.dev
	.venv-cuda/bin/pytest --numprocesses 2 --dist worksteal -m cuda tests/cuda

test-install: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m install tests/functional/test_install.py

# The drills under Slurm are skipped without it, and need root. Those against SeaweedFS need `weed`.
test-slow: .venv/.test-slow
	-command -v slurmctld || { test $$(id -u) = 0 && apt-get update -qq && \
		apt-get install -qq --no-install-recommends slurmctld slurmd slurm-client; }
	-command -v weed || test -x .venv/seaweedfs/bin/weed || \
		micromamba create --yes --quiet --prefix $(CURDIR)/.venv/seaweedfs --channel conda-forge seaweedfs
	PATH="$$PATH:$(CURDIR)/.venv/seaweedfs/bin" $(BIN)/pytest --numprocesses 2 --dist worksteal -m slow

# These two use the machine's own Python and install nothing, since a cluster is offline and brings its torch.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(CHECK_FLAGS)

wheels:
	$(PYTHON) -m scripts.gather_wheels $(WHEEL_FLAGS)

golden: .venv/.dev
	$(BIN)/pytest tests/functional/test_loss_curves.py --update-golden

bench: .venv/.bench
	$(BIN)/python -m benchmarks.train_speed
	$(BIN)/python -m benchmarks.slow_link
