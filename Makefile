PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow

demo: .venv/base
	$(BIN)/untuned ask --seed 1 "Why is the sky blue?"

test: .venv/dev
	scripts/install-test-servers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

test-slow: .venv/dev
	scripts/install-test-servers
	scripts/install-vllm
	$(BIN)/pytest -m slow

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
