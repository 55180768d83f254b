PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
STAGES ?= 2

# Tests and benchmarks start hundreds of processes, and each would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup serve test test-gpu lint bench chaos

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt -e '.[hf,dev]'
	touch $@

serve: setup
	$(BIN)/aiodag serve --model $(MODEL) --stages $(STAGES) $(ARGS)

test: setup
	$(BIN)/python -m pytest -n 3 --dist loadgroup $(ARGS)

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
