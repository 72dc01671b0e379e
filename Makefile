PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
BENCHMARKS := attention bags coverage fleet generate int8 large latency quantized scale shared_data vulkan

.PHONY: demo test test-fast lint format docs $(BENCHMARKS:%=bench-%)

demo: .venv/demo-installed
	$(BIN)/convert-fleet run configs/demo.yaml

test: lint
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-fast: .venv/dev-installed
	$(BIN)/python -m pytest -p tests.support.fast -n auto --dist worksteal -q -rfE --disable-warnings $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev-installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: .venv/dev-installed
	$(BIN)/python docs/reference/generate.py

$(BENCHMARKS:%=bench-%): bench-%: .venv/dev-installed
	$(BIN)/python $(wildcard benchmarks/$*.py benchmarks/$*_model.py benchmarks/$*_sweep.py) $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	touch $@

.PRECIOUS: .venv/%-installed
