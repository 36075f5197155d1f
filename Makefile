PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test test-all lint

demo: .venv/.installed
	$(BIN)/cavp-jax train --config=demo

test: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile

test-all: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m ""

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/.installed-dev: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@
