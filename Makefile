PYTHON ?= python3
BIN := .venv/bin

.PHONY: quickstart install test test-all lint pytest pytest-all bench gpu-check soak

quickstart: install
	$(BIN)/python train.py --dataset=python_stdlib --minutes=1
	$(BIN)/python sample.py --out_dir=out/python_stdlib --start="def" --num_samples=3 --max_new_tokens=120 --top_k=20

install: .venv/installed

test: lint pytest

test-all: lint pytest-all

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow and not hub"

pytest-all: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal

# ARGS picks cases and passes flags: `make bench ARGS="shakespeare --shakespeare=input.txt"`.
bench: .venv/installed-dev
	$(BIN)/python -m bench $(ARGS)

soak: .venv/installed-dev
	$(BIN)/python -m bench.soak --kills=100
	COMMANDS=1000 $(BIN)/pytest -q tests/run/test_any_commands.py

# This uses the system's Python and installs nothing, so that it works on a GPU machine with no network.
gpu-check:
	$(PYTHON) -m bench.gpu_check

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch .venv/installed $@
