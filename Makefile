PYTHON ?= python3
TORCH ?= 2.13.0
BIN := .venv/bin
CAPTURE_TESTS := tests/test_capture.py tests/test_safety.py tests/test_orders.py

.PHONY: demo test lint bench test-models test-torch

demo: .venv/base
	$(BIN)/profiler demo

test: .venv/dev
	$(BIN)/pytest -n 2 --dist worksteal -m 'not real_models and not alone'
	$(BIN)/pytest -m alone

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev
	$(BIN)/python -m benchmarks $(ONLY)

test-models: .venv/dev
	$(BIN)/pytest -m real_models

# The capture tests on another torch: make test-torch TORCH=2.6.0
test-torch:
	$(PYTHON) -m venv .venv-torch-$(TORCH)
	.venv-torch-$(TORCH)/bin/pip install -q 'torch==$(TORCH)' -e '.[test]'
	.venv-torch-$(TORCH)/bin/pytest -n 2 --dist worksteal $(CAPTURE_TESTS)

.venv/base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/dev: .venv/base
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
