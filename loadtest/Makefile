VENV ?= .venv
PYTHON_IN_VENV := $(if $(filter /%,$(VENV)),,../)$(VENV)/bin/python

.PHONY: bench bench-quick setup

bench: setup
	$(PYTHON_IN_VENV) -m benchmarks $(ARGS)

bench-quick: setup
	$(PYTHON_IN_VENV) -m benchmarks --quick

setup:
	@$(MAKE) --no-print-directory --silent -C .. setup
