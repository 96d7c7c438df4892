PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# The tests run in two processes, whose threads would only get in each other's way.
ONE_THREAD := OMP_NUM_THREADS=1 ORT_INTRA_OP_NUM_THREADS=1

.PHONY: lab test lint

lab: $(INSTALLED)
	$(BIN)/jupyter lab $(if $(filter 0,$(shell id -u)),--allow-root) $(LAB_FLAGS) notebooks/00_start_here.ipynb

test: lint
	$(ONE_THREAD) $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(PYTEST_FLAGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
