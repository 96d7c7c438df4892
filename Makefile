PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# The tests run in two processes, whose threads would only get in each other's way.
ONE_THREAD := OMP_NUM_THREADS=1 ORT_INTRA_OP_NUM_THREADS=1

.PHONY: lab test test-quick test-backend lint bench test-lowest test-highest

lab: $(INSTALLED)
	$(BIN)/nbtools lab $(LAB_FLAGS)

test: lint
	$(ONE_THREAD) $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(PYTEST_FLAGS)

# The tests marked `quick`, offline. mypy is left to `make lint`.
test-quick: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	HF_HUB_OFFLINE=1 $(ONE_THREAD) $(BIN)/pytest --quick --numprocesses 2 --dist loadfile --no-loadscope-reorder $(PYTEST_FLAGS)

# All of ONNX's own backend test models. `make test` takes a sample.
test-backend: $(INSTALLED)
	$(ONE_THREAD) $(BIN)/python -m tests.graph.backend $(BACKEND_FLAGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(BENCH_FLAGS)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

# A sample of the tests, at each end of the version ranges.
test-lowest test-highest: test-%: .venv-%/.installed
	$(ONE_THREAD) .venv-$*/bin/python -m pytest @tests/sample.txt $(PYTEST_FLAGS)

.venv-lowest/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	sed -nE 's/.*"([a-z-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --no-compile --constraint $(@D)/constraints.txt --editable ".[dev]"
	touch $@

.venv-highest/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --no-compile --upgrade --upgrade-strategy eager --editable ".[dev]"
	touch $@
