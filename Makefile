PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench sanitize

demo: .venv/core
	$(BIN)/rowfold demo

test: .venv/test
	$(BIN)/pytest -q -n auto

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/test
	$(BIN)/python -m benchmarks

# Without PyTorch's cache each tensor is an allocation of its own, whose ends the tool can see.
sanitize: .venv/test
	for tool in memcheck racecheck; do PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
		compute-sanitizer --tool $$tool --error-exitcode 1 $(BIN)/python tests/ragged_calls.py || exit; done

.venv/core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/test: .venv/core
	$(BIN)/pip install -q -e '.[test]'
	touch $@
