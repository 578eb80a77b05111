PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-servers test-gpu benchmark lint setup check-wheel viewer

run:
	@$(PYTHON) packaging/bootstrap.py --window
	@$(BIN)/decodescope

# Idle threads of torch must sleep, or the two workers starve each other.
test: lint
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile -m "not servers"

test-servers: setup
	$(BIN)/python tests/install_servers.py
	$(BIN)/pytest -m servers

test-gpu: setup
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'No CUDA device.')"
	$(BIN)/pytest -m gpu

benchmark: setup
	cd tests && ../$(BIN)/python -m benchmarks $(PARTS)

check-wheel: setup
	$(BIN)/python packaging/check_wheel.py

viewer: setup
	$(BIN)/pip install -c packaging/tested-versions.txt pyinstaller
	$(BIN)/pyinstaller --noconfirm packaging/viewer.spec

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup:
	@$(PYTHON) packaging/bootstrap.py --llama-cpp
