PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q

.PHONY: demo lab test test-all test-floors lint bench

demo: .venv/.has-demo
	$(BIN)/python notebooks/run.py notebooks/01-quickstart.ipynb

lab: .venv/.has-demo
	$(BIN)/jupyter lab notebooks

test: .venv/.has-test
	$(PYTEST) -n 2 -m "not slow"

test-all: .venv/.has-test-all test-floors
	$(PYTEST) -m slow

# The kernel tests again, on Colab's IPython, ipykernel and ipywidgets, which shadow the ones in .venv.
test-floors: .venv/.has-test .venv/floors
	PYTHONPATH=$(CURDIR)/.venv/floors $(PYTEST) -n 2 -m "not slow" tests/kernels tests/views

lint: .venv/.has-lint .venv/.has-test-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.has-test-all
	$(BIN)/python benchmarks/run.py $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[$*]"
	$(BIN)/python -m compileall -q nbddp
	touch $@

.venv/floors: constraints-floors.txt | $(BIN)/python
	rm -rf $@
	$(BIN)/python -m pip install -q --no-warn-conflicts --target $@ -r constraints-floors.txt
