PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Runs a command so that any Ray it starts stays on this machine.
LOCAL := $(BIN)/python release_tests/local_ray.py

.PHONY: demo test lint docs clean

demo: $(VENV)/.installed
	rm -rf results/digits
	$(LOCAL) $(BIN)/python examples/digits_asha.py
	$(BIN)/tune-sgd report results/digits

test: $(VENV)/.installed
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.installed
	$(BIN)/sphinx-build -q -W -b html docs build/docs

clean:
	rm -rf build dist *.egg-info

$(VENV)/.installed: setup.py constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[dev]'
	touch $@
