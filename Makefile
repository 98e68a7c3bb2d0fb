PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=worksteal

.PHONY: demo test test-quick test-cluster test-gpu test-crashes test-options test-families test-out-of-memory gpu-check lint generate lock lock-cuda cluster cluster-down

demo: .venv/ready
	$(BIN)/python examples/demo.py

# The GPU tests are a session of their own: the simulated GPU must be there before torch is imported.
test: .venv/ready
	$(PARALLEL) --ignore=tests/cluster
	$(PARALLEL) tests/gpu
	$(BIN)/pytest tests/cluster

test-quick: .venv/ready
	$(PARALLEL) --ignore=tests/cluster -m "not slow"

test-cluster: .venv/ready
	$(BIN)/pytest tests/cluster

test-gpu: .venv/ready
	$(PARALLEL) tests/gpu

test-out-of-memory: .venv/ready
	TUNELET_FAULTS=100 $(PARALLEL) tests/gpu/test_out_of_memory.py -k any_allocation

gpu-check: .venv/ready
	$(BIN)/python -m benchmarks.gpu_check

test-crashes: .venv/ready
	TUNELET_FAULTS=300 $(BIN)/pytest -rP --show-capture=stdout tests/training/test_crashes.py

test-families: .venv/ready
	TUNELET_FAMILIES=all $(PARALLEL) tests/training/test_families.py tests/sidecar/export/gguf

test-options: .venv/ready
	TUNELET_OPTIONS=pairs $(PARALLEL) tests/end_to_end/test_options.py

lint: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: .venv/ready
	$(BIN)/python scripts/generate.py

cluster: .venv/ready
	$(BIN)/python -m devcluster up
	$(BIN)/python -m devcluster install

cluster-down: .venv/ready
	$(BIN)/python -m devcluster down

# Pins what .venv holds now. Upgrade a package there, run the tests, then this.
lock: .venv/ready
	{ head -n 1 constraints.txt; $(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu$$//'; } > constraints.new
	mv constraints.new constraints.txt
	$(BIN)/python scripts/lock_cuda.py

# Pins the newest GPU libraries that fit constraints.txt.
lock-cuda: .venv/ready
	$(BIN)/python scripts/lock_cuda.py

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Tunelet needs Python 3.11+: set PYTHON")'
	$(PYTHON) -m venv .venv
	@echo 'Installing torch and the rest into .venv, which takes a few minutes.'
	$(PIP) --editable '.[operator,trainer,dev]'
	touch $@
