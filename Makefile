PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
STAGES ?= 2

# Tests and benchmarks start hundreds of processes, and each would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: reference setup serve test test-quick test-oldest test-gpu lint bench bench-gpu has-gpu chaos

# The build does nothing unless the source has changed. pip leaves it to this rule, which shows its progress.
setup: $(VENV)/.installed
	@$(BIN)/python hatch_build.py

$(VENV)/.installed: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	AIODAG_COMPILED=0 $(BIN)/python -m pip install --disable-pip-version-check -c $(CONSTRAINTS) -e '.[hf,dev]'
	touch $@

serve: setup
	$(BIN)/aiodag serve --model $(MODEL) --stages $(STAGES) $(ARGS)

# Each part is a run of its own, so that it imports only its own files. It prints its output as it ends.
PARTS := ray service models programs library tensors uncompiled

test: setup
	$(MAKE) --no-print-directory --assume-old=setup --keep-going --output-sync -j $(words $(PARTS)) $(PARTS:%=test-part-%)

test-part-%: setup
	$(BIN)/python -m pytest --part $* -o cache_dir=.pytest_cache/$* $(ARGS)

test-part-uncompiled: $(VENV)/.installed
	AIODAG_COMPILED=0 $(BIN)/python -m pytest --quick -o cache_dir=.pytest_cache/uncompiled $(ARGS)

test-quick: setup
	$(BIN)/python -m pytest -n 3 --dist loadfile --quick $(ARGS)

# Each dependency at its lower bound, in an environment of its own.
test-oldest:
	$(MAKE) test-quick VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt

# These two take the Python that has this machine's CUDA build of torch, and install nothing. See docs/development/testing.md.
test-gpu bench-gpu: export PYTHONPATH := $(CURDIR):$(CURDIR)/server:$(CURDIR)/loadtest$(PYTHONPATH:%=:%)

has-gpu:
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit(f"torch {torch.__version__} finds no GPU")'

test-gpu: has-gpu
	$(PYTHON) -m pytest -m gpu tests/gpu $(ARGS)

bench-gpu: has-gpu
	$(PYTHON) -m benchmarks --peers $(PYTHON) --only gpu --rounds 1 --out loadtest/results/gpu $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/.installed
	AIODAG_COMPILED=0 $(BIN)/python docs/generate.py

bench chaos:
	$(MAKE) -C loadtest $@
