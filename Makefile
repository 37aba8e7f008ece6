PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Runs a command so that any Ray it starts stays on this machine.
LOCAL := $(BIN)/python release_tests/local_ray.py
# Sweeps spend much of their time waiting, so the tests run in two processes. ARGS=-n0 for one.
PYTEST := -m pytest -n 2 --dist worksteal

# Composer pins an older torch and takes 6 GB, so it has a venv of its own, kept between checkouts.
MOSAIC_VENV ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/tune_sgd/venv-mosaic
MOSAIC_STAMP := $(MOSAIC_VENV)/.installed-$(firstword $(shell cat setup.py constraints-mosaic.txt | cksum))

# The tests that also run under Composer's older torch: the first ones in CI, and all for a release.
TORCH_TESTS := $(addprefix tests/,contract)
MORE_TORCH_TESTS := $(addprefix tests/,checkpoint distributed function gpu loading operator runners settings strategies)

.PHONY: demo test test-slow test-frameworks test-mosaic mosaic-venv bench release soak lint docs clean

demo: $(VENV)/.installed-demo
	rm -rf examples/script/results/train
	cd examples/script && $(abspath $(LOCAL) $(BIN)/tune-sgd) run --metric val_loss \
		--pattern 'Average loss: (\S+)' --budget 100 --shared data -- \
		train.py --lr='loguniform(1e-4, 0.1)' --width='choice(32, 128, 512)'

test: $(VENV)/.installed
	$(BIN)/python $(PYTEST) -m 'not slow and not frameworks and not release' $(ARGS)

test-slow: $(VENV)/.installed
	$(BIN)/python $(PYTEST) -m 'slow and not frameworks and not release' $(ARGS)

test-frameworks: $(VENV)/.installed
	$(BIN)/python $(PYTEST) -m 'frameworks and not release' $(ARGS)

mosaic-venv: $(MOSAIC_STAMP)

test-mosaic: $(MOSAIC_STAMP)
	$(MOSAIC_VENV)/bin/python $(PYTEST) -m 'not release' tests/mosaic $(ARGS)
	$(MOSAIC_VENV)/bin/python $(PYTEST) -m 'not ray and not frameworks' $(TORCH_TESTS) $(ARGS)

bench: $(VENV)/.installed
	status=0; for script in release_tests/bench_*.py; do $(BIN)/python $$script || status=1; done; exit $$status

release: $(VENV)/.installed $(MOSAIC_STAMP)
	$(BIN)/python $(PYTEST) -m release
	$(MOSAIC_VENV)/bin/python $(PYTEST) -m release tests/mosaic
	$(MOSAIC_VENV)/bin/python $(PYTEST) -m 'not ray and not frameworks' $(MORE_TORCH_TESTS)
	$(BIN)/python release_tests/installs.py
	$(BIN)/python release_tests/installs.py --extras
	$(BIN)/python release_tests/pbt_example.py
	$(BIN)/python release_tests/fashion_accuracy.py

soak: $(VENV)/.installed
	$(BIN)/python release_tests/soak_sweeps.py
	$(BIN)/python release_tests/soak_long.py
	$(BIN)/python release_tests/soak_kills.py
	$(BIN)/python release_tests/soak_pools.py
	$(BIN)/python release_tests/soak_stops.py
	$(BIN)/python release_tests/soak_draws.py

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.installed
	$(BIN)/sphinx-build -q -W -b html docs build/docs

clean:
	rm -rf build dist *.egg-info

$(VENV)/.installed: setup.py constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[dev]'
	touch $@

$(VENV)/.installed-demo: setup.py constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[demo]'
	touch $@

# Only the dependencies stay installed: the tests import the package from the checkout.
$(MOSAIC_STAMP):
	test -x $(MOSAIC_VENV)/bin/python || $(PYTHON) -m venv $(MOSAIC_VENV)
	$(MOSAIC_VENV)/bin/python -m pip install -q -c constraints-mosaic.txt '.[mosaic,test]' scikit-learn
	$(MOSAIC_VENV)/bin/python -m pip uninstall -q -y tune_sgd
	touch $@
