# h5py and scikit-image have no build for a later Python yet.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/.installed
# The suite runs on the newest supported nnU-Net, and these tests on the oldest too.
NEWEST_NNUNET := 2.9.2
OLDEST_NNUNET := 2.8.1
OLDEST_NNUNET_PATH := $(CURDIR)/.venv/oldest-nnunet
OLDEST_NNUNET_TESTS := tests/integration/test_nnunet_compat.py tests/integration/test_release_0_1_0.py \
	tests/integration/workflows/test_run.py::test_run_reports_dice_of_printed_predict_command

# Without bytecode, every process that a test starts would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test suite lint oldest-nnunet quick bench bench-gpu

demo: $(INSTALLED)
	$(BIN)/nnunet-meta demo

# The suite waits for servers and timeouts, and the other two targets use that idle time.
test: $(INSTALLED)
	$(MAKE) --jobs 2 --keep-going --output-sync suite lint oldest-nnunet

suite: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

oldest-nnunet: $(INSTALLED)
	PYTHONPATH=$(OLDEST_NNUNET_PATH) $(BIN)/pytest $(OLDEST_NNUNET_TESTS)

quick: $(INSTALLED)
	$(BIN)/pytest -n 2 tests/unit

# Writes site/. `.venv/bin/zensical serve` shows it.
docs: $(INSTALLED)
	$(BIN)/zensical build --clean

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks

bench-gpu: $(INSTALLED)
	$(BIN)/python -m benchmarks gpu.checks gpu.training_speed

$(INSTALLED): pyproject.toml setup.py Makefile
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
# With --no-deps, as 2.9 asks for a batchgeneratorsv2 that not every package index has. It runs on 0.3.6.
	$(BIN)/pip install --quiet --no-deps nnunetv2==$(NEWEST_NNUNET)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(OLDEST_NNUNET_PATH) nnunetv2==$(OLDEST_NNUNET)
	touch $@
