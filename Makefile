PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
STAGES ?= 2

# Tests and benchmarks start hundreds of processes, and each would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup serve test test-quick test-oldest test-gpu lint bench chaos

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --disable-pip-version-check -c $(CONSTRAINTS) -e '.[hf,dev]'
	touch $@

serve: setup
	$(BIN)/aiodag serve --model $(MODEL) --stages $(STAGES) $(ARGS)

test: setup
	$(BIN)/python -m pytest -n 5 --dist loadgroup $(ARGS)

test-quick: setup
	$(BIN)/python -m pytest -n 3 --dist loadfile --quick $(ARGS)

# Each dependency at its lower bound, in an environment of its own.
test-oldest:
	$(MAKE) test-quick VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt

# With the Python that has this machine's CUDA build of torch. Ray is not needed.
test-gpu:
	$(PYTHON) -m pytest -m gpu tests/tensors/test_gpus.py tests/service/test_models.py $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench chaos:
	$(MAKE) -C loadtest $@
