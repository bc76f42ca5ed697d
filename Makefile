PYTHON ?= python3
BIN := .venv/bin
# Most tests wait for kernels, ranks and deadlines, so there are more workers than the two cores that CI has.
WORKERS ?= 3
PYTEST := $(BIN)/python -m pytest -q --ignore tests/gpu --ignore tests/libraries
CUDA_PYTHON := $(CURDIR)/.venv-cuda/bin/python
FRAMEWORKS_PYTHON := $(CURDIR)/.venv-frameworks/bin/python
HAS_GPU := $(CUDA_PYTHON) -c "import torch; exit(not torch.cuda.is_available())"
SIMULATED := PYTHON=$(CUDA_PYTHON) tests/gpusim/run

.PHONY: demo lab test test-all test-slow test-floors test-gpu prepare-gpu test-frameworks lint bench

demo: .venv/.has-demo
	$(BIN)/python notebooks/run.py notebooks/01-quickstart.ipynb

lab: .venv/.has-demo
	$(BIN)/jupyter lab notebooks

test: .venv/.has-test
	$(PYTEST) -n $(WORKERS) --dist worksteal -m "not slow"

test-all: .venv/.has-test-all test test-floors test-slow

test-slow: .venv/.has-test-all
	$(PYTEST) -n 2 --dist loadgroup --no-loadscope-reorder -m slow --durations 15

# The tests that depend on Jupyter, again on Colab's IPython, ipykernel and ipywidgets, which shadow the ones in .venv.
test-floors: .venv/.has-test .venv/floors
	PYTHONPATH=$(CURDIR)/.venv/floors $(PYTEST) -n 2 --dist worksteal -m "not slow and jupyter"

# On real GPUs where there are any, and otherwise on two simulated ones. Both need torch's CUDA build.
test-gpu: export USE_HUB_KERNELS := NO
test-gpu: .venv-cuda/.ready
	if $(HAS_GPU); then \
	  $(CUDA_PYTHON) -m pytest -q tests/gpu; \
	else \
	  $(SIMULATED) $(CUDA_PYTHON) -m pytest -q -n 2 tests/gpusim/selftest.py && \
	  $(SIMULATED) $(CUDA_PYTHON) -m pytest -q -n 2 --dist worksteal tests/gpu --durations 15; \
	fi

# What test-gpu would otherwise do first: the install, and compiling the simulator.
prepare-gpu: .venv-cuda/.ready
	$(HAS_GPU) || $(SIMULATED) true

# The libraries that are too heavy for CI's hour.
test-frameworks: .venv-frameworks/.ready
	$(FRAMEWORKS_PYTHON) -m pytest -q -n 2 --dist loadfile tests/libraries --durations 15

# mypy reads the frameworks' own types.
lint: .venv/.has-test-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.has-test-all
	$(BIN)/python benchmarks/run.py $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each of these extras includes the one before it, so one install settles them too.
.venv/.has-test: INCLUDED := demo
.venv/.has-test-all: INCLUDED := demo test
.venv/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[$*]"
	$(BIN)/python -m compileall -q nbddp
	touch $@ $(INCLUDED:%=.venv/.has-%)

.venv-cuda/.ready: pyproject.toml constraints-cuda.txt
	$(PYTHON) -m venv .venv-cuda
	$(CUDA_PYTHON) -m pip install -q -c constraints-cuda.txt -e ".[test-gpu]"
	touch $@

# On torch's CUDA build, which PyPI's torchvision needs even where there is no GPU.
.venv-frameworks/.ready: pyproject.toml constraints-cuda.txt
	$(PYTHON) -m venv .venv-frameworks
	$(FRAMEWORKS_PYTHON) -m pip install -q -c constraints-cuda.txt -e ".[test-frameworks]"
	touch $@

.venv/floors: constraints-floors.txt | $(BIN)/python
	rm -rf $@
	$(BIN)/python -m pip install -q --no-warn-conflicts --target $@ -r constraints-floors.txt
