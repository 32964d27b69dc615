# The whisper extra installs only on the version in .python-version.
PYTHON ?= $(or $(shell command -v python$(file <.python-version)),python3)
NEWEST_PYTHON ?= python3.15
VENV ?= .venv
BIN := $(VENV)/bin
# The tests spend most of their time pacing audio, so they can outnumber the cores.
PYTEST := $(BIN)/pytest -q -n 4 --dist worksteal
# These measure latencies, so they run serially.
TIMED := tests/load/test_runs.py tests/server/test_aws_tiers.py tests/test_benchmarks.py tests/stacks

.PHONY: demo test test-slow test-newest lint constraints

demo: $(VENV)/.base
	$(BIN)/hibiki-harness check bundled

test: lint
	$(PYTEST) -m "not slow and not models"

# Real models, real proxies, third-party clients, and the tests that need an idle machine.
test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "slow and not models" $(TIMED:%=--ignore=%)
	$(BIN)/pytest -q -m "slow and not models" $(TIMED)
	$(BIN)/pytest -q -m models

# Everything but Whisper also runs on the newest Python.
test-newest:
	$(NEWEST_PYTHON) -m venv $(VENV)-newest
	$(VENV)-newest/bin/pip install -q -c constraints.txt -e '.[dev,transcribe,gpu]'
	$(VENV)-newest/bin/pytest -q -n 4 --dist worksteal -m "not slow and not models"

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Pins the newest versions that pyproject.toml allows.
constraints:
	$(PYTHON) -m venv --clear $(VENV)-pins
	$(VENV)-pins/bin/pip install -q -e '.[dev,whisper,transcribe,gpu]'
	$(VENV)-pins/bin/pip freeze --exclude-editable > constraints.txt
	rm -r $(VENV)-pins

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e '.[dev,whisper,transcribe,gpu]'
	touch $@ $(VENV)/.base
