# Needs only make and Python 3.11+. To pick the interpreter: make test PYTHON=python3.12
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
QUESTION ?= What is the most populous neighbour of Peru?
export QUESTION
PARALLEL := --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow lint format bench bench-peers

demo: $(VENV)/.local
	@$(BIN)/python examples/demo.py "$$QUESTION"

# Or each program that a test starts would compile the package anew.
test test-slow: export PYTHONDONTWRITEBYTECODE =

test: $(VENV)/.dev
	$(BIN)/pytest $(PARALLEL) $(ARGS)

# All that `test` leaves out. Downloads the demo model, and installs a wheel and a git URL into new environments.
test-slow: $(VENV)/.dev
	$(BIN)/pytest $(PARALLEL) -m "slow and not alone"
	$(BIN)/pytest -m "slow and alone"

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

bench: $(VENV)/.dev
	$(BIN)/python -m fanjoin.bench.cases

# The peers get an environment of their own. For some rows only: make bench-peers ARGS="wide deep"
bench-peers: $(VENV)/peers/.installed
	$(VENV)/peers/bin/python -m fanjoin.bench.peers $(ARGS)

$(VENV)/peers/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m venv $(VENV)/peers
	$(VENV)/peers/bin/pip install --quiet --upgrade "pip>=25.1"
	$(VENV)/peers/bin/pip install --quiet --editable . --group peers
	@touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fanjoin needs Python 3.11+: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.local: pyproject.toml | $(BIN)/python
	@echo "Installing fanjoin into $(VENV)"
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[local]"
	@touch $@

$(VENV)/.dev: $(VENV)/.local
	@echo "Installing the test tools into $(VENV)"
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[ag-ui,local,mcp,otel,postgres,prices,pydantic-ai,redis,temporal,dev]"
	@touch $@
