GPU_PYTHON := $(or $(PYTHON),$(if $(wildcard .venv/dev),.venv/bin/python,python3))
PYTHON ?= python3
TORCH ?= 2.13.0
BIN := .venv/bin
PYTEST = $(BIN)/pytest

.PHONY: demo test coverage lint bench test-install test-models test-torch test-gpu

demo: .venv/base
	$(BIN)/profiler demo

test: .venv/dev
	$(PYTEST) -n 2 --dist worksteal -m 'not real_models and not alone'
	$(BIN)/pytest -m alone

# The same tests, then the share of each file's lines that they ran. Tests that read real step times run unmeasured.
coverage: .venv/dev
	$(BIN)/coverage erase
	$(MAKE) test PYTEST='COVERAGE_FILE=$(CURDIR)/.coverage $(BIN)/coverage run -m pytest'
	$(BIN)/coverage combine -q
	$(BIN)/coverage report

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev
	$(BIN)/python -m benchmarks $(ONLY)

# It installs nothing, so that it runs where the GPU is. That Python needs our dependencies, pytest and hypothesis.
test-gpu:
	PYTHONPATH=$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH} $(GPU_PYTHON) -m pytest tests/gpu -m gpu

# What a user gets: the wheel, outside the checkout, with the newest release of every dependency but torch.
test-install:
	PYTHON=$(PYTHON) TORCH=$(TORCH) tests/fresh_install.sh

test-models: .venv/dev
	$(BIN)/pytest -m real_models

# The capture and monitor tests on another torch: make test-torch TORCH=2.6.0
test-torch:
	$(PYTHON) -m venv .venv-torch-$(TORCH)
	.venv-torch-$(TORCH)/bin/pip install -q 'torch==$(TORCH)' -e '.[test]'
	.venv-torch-$(TORCH)/bin/pytest -n 2 --dist worksteal -m 'not alone' tests/capture tests/watcher

.venv/base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/dev: .venv/base
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
