GPU_PYTHON := $(or $(PYTHON),$(if $(wildcard .venv/dev),.venv/bin/python,python3))
PYTHON ?= python3
TORCH ?= 2.13.0
BIN := .venv/bin
BENCH_BIN := .venv-bench/bin
PARALLEL := -n 2 --dist worksteal
PYTEST := $(BIN)/pytest $(PARALLEL)
GPU_RECORDINGS ?= gpu-recordings

.PHONY: demo test test-slow test-all coverage recordings lint bench bench-tables test-install test-models test-torch test-gpu

demo: .venv/base
	$(BIN)/profiler demo

test: .venv/dev
	$(PYTEST) -m 'not slow and not real_models'

test-slow: .venv/dev
	$(PYTEST) -m 'slow and not real_models'

test-all: .venv/dev
	$(PYTEST)

# All of the tests, then the share of each file's lines that they ran.
coverage: .venv/dev
	$(BIN)/coverage erase
	COVERAGE_FILE=$(CURDIR)/.coverage $(BIN)/coverage run -m pytest $(PARALLEL)
	$(BIN)/coverage combine -q
	$(BIN)/coverage report

recordings: .venv/dev
	$(BIN)/python tests/recordings.py $(ONLY)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv-bench/installed
	$(BENCH_BIN)/python -m benchmarks $(ONLY) $(if $(MINUTES),--minutes $(MINUTES))

bench-tables: .venv/dev
	$(BIN)/python -m benchmarks.publish $(ONLY)

# It installs nothing, so that it runs where the GPU is. That Python needs our dependencies, pytest and hypothesis.
# The tests keep to 430 s by themselves, and `timeout` is there for a pytest that is stuck in the driver.
test-gpu:
	PYTHONPATH=$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH} GPU_RECORDINGS='$(GPU_RECORDINGS)' HF_HUB_OFFLINE=1 \
		timeout --foreground --kill-after=5 470 $(GPU_PYTHON) -m pytest tests/gpu -m gpu --verbose

# What a user gets: the wheel, outside the checkout, with the newest release of every dependency but torch.
test-install:
	PYTHON=$(PYTHON) TORCH=$(TORCH) tests/fresh_install.sh

test-models: .venv/dev
	$(BIN)/pytest -m real_models

# The capture and monitor tests on another torch: make test-torch TORCH=2.6.0
test-torch:
	$(PYTHON) -m venv .venv-torch-$(TORCH)
	.venv-torch-$(TORCH)/bin/pip install -q 'torch==$(TORCH)' -e '.[test]'
	.venv-torch-$(TORCH)/bin/pytest $(PARALLEL) tests/capture tests/watcher

.venv/base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/dev: .venv/base
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

# The libraries of the benchmarks change what transformers imports, so the tests do without them.
.venv-bench/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-bench
	$(BENCH_BIN)/pip install -q -c constraints.txt -e '.[peers,field]'
	touch $@
