PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q
CUDA_PYTHON := $(CURDIR)/.venv-cuda/bin/python

.PHONY: demo lab test test-all test-floors test-gpu lint bench

demo: .venv/.has-demo
	$(BIN)/python notebooks/run.py notebooks/01-quickstart.ipynb

lab: .venv/.has-demo
	$(BIN)/jupyter lab notebooks

test: .venv/.has-test
	$(PYTEST) -n 2 -m "not slow"

test-all: .venv/.has-test-all test-floors
	$(PYTEST) -n 2 --dist loadfile -m slow

# The kernel tests again, on Colab's IPython, ipykernel and ipywidgets, which shadow the ones in .venv.
test-floors: .venv/.has-test .venv/floors
	PYTHONPATH=$(CURDIR)/.venv/floors $(PYTEST) -n 2 -m "not slow" tests/kernels tests/views

# On real GPUs where there are any, and otherwise on two simulated ones. Both need torch's CUDA build.
test-gpu: export USE_HUB_KERNELS := NO
test-gpu: .venv-cuda/.ready
	if $(CUDA_PYTHON) -c "import torch; exit(not torch.cuda.is_available())"; then \
	  $(CUDA_PYTHON) -m pytest -q tests/gpu; \
	else \
	  PYTHON=$(CUDA_PYTHON) tests/gpusim/run $(CUDA_PYTHON) -m pytest -q -n 2 tests/gpusim/selftest.py && \
	  PYTHON=$(CUDA_PYTHON) tests/gpusim/run $(CUDA_PYTHON) -m pytest -q -n 2 tests/gpu; \
	fi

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

.venv-cuda/.ready: pyproject.toml constraints-cuda.txt
	$(PYTHON) -m venv .venv-cuda
	$(CUDA_PYTHON) -m pip install -q -c constraints-cuda.txt -e ".[test-gpu]"
	$(CUDA_PYTHON) -m compileall -q nbddp
	touch $@

.venv/floors: constraints-floors.txt | $(BIN)/python
	rm -rf $@
	$(BIN)/python -m pip install -q --no-warn-conflicts --target $@ -r constraints-floors.txt
