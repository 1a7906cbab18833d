PYTHON ?= python3
BIN := .venv/bin
MNIST ?= mnist.npz
DEVICE_TESTS := $(patsubst %,tests/test_%.py,devices count likelihood sweep train jacobians curvature_networks resuming)

.PHONY: demo test lint bench accelerator

demo: .venv/has-package
	$(BIN)/eaic demo

test: .venv/has-dev
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports

bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

accelerator: .venv/has-dev .venv/has-bench
	$(BIN)/python -c "import jax, sys; sys.exit(jax.default_backend() == 'cpu' and 'JAX finds no accelerator. Run: $(BIN)/pip install -e .[cuda]')"
	$(BIN)/pytest -q -n 4 $(DEVICE_TESTS)
	$(BIN)/python -m benchmarks count train sweep --mnist $(MNIST)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-package: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
