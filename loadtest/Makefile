VENV ?= .venv
PYTHON_IN_VENV := $(if $(filter /%,$(VENV)),,../)$(VENV)/bin/python

.PHONY: bench bench-quick chaos setup

bench: setup
	$(PYTHON_IN_VENV) -m benchmarks $(ARGS)

bench-quick: setup
	$(PYTHON_IN_VENV) -m benchmarks --quick

chaos: setup
	$(PYTHON_IN_VENV) -m chaos $(ARGS)

setup:
	@$(MAKE) --no-print-directory --silent -C .. setup
