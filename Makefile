PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint setup

run:
	@$(PYTHON) packaging/bootstrap.py --window
	@$(BIN)/decodescope

test: lint
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup:
	@$(PYTHON) packaging/bootstrap.py
