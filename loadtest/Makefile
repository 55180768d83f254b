PYTHON ?= python3
VENV ?= .venv
PYTHON_IN_VENV := $(if $(filter /%,$(VENV)),,../)$(VENV)/bin/python
PEERS ?= .peers

.PHONY: bench bench-quick chaos setup

bench: setup $(PEERS)/.installed
	$(PYTHON_IN_VENV) -m benchmarks --peers $(PEERS)/bin/python $(ARGS)

# Compiled Graphs is the only peer here, and the project's own environment has Ray.
bench-quick: setup
	$(PYTHON_IN_VENV) -m benchmarks --peers $(PYTHON_IN_VENV) --only process --rounds 1

chaos: setup
	$(PYTHON_IN_VENV) -m chaos $(ARGS)

setup:
	@$(MAKE) --no-print-directory --silent -C .. setup

$(PEERS)/.installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --disable-pip-version-check -r $<
	touch $@
