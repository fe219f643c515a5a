PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Most of the installed files are never imported, and compiling them takes minutes.
INSTALL := $(BIN)/python -m pip install --no-compile
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile
OLDEST_TORCH := $(shell sed -n 's/^ *torch>=\(.*\),.*/\1/p' setup.cfg)
MMPOSE := mmpose==1.3.2
# What converting imports. The extra `litert` adds a tool that holds back pydantic for all the tests.
LITERT := litert-torch==0.10.0 litert-converter==0.5.0 ai-edge-litert==2.3.0 \
	ai-edge-quantizer==0.10.0 jax==0.10.2 jaxlib==0.10.2 absl-py immutabledict opt_einsum
CORE_TESTS := $(addprefix tests/,acceptance core rewriters compat)

.PHONY: help demo test test-slow test-all runtime-env web test-oldest test-newest lint clean

help:  ## List the targets
	@awk -F ':.*## ' '/^[a-z -]+:.*## / {printf "%-24s %s\n", $$1, $$2}' Makefile

demo: $(VENV)/.core  ## Install into .venv, then export, check and run a model offline
	$(BIN)/python examples/demo.py

test: $(VENV)/.test  ## Install into .venv, then run the tests; absent backends are skipped
	$(PYTEST)

test-all: $(VENV)/.backends runtime-env  ## The same, with every CPU backend and model library
	RUNTIME_PYTHON=$(VENV)-runtime/bin/python $(PYTEST)

runtime-env:  ## Install the runtime alone, without torch, into .venv-runtime
	$(PYTHON) -m venv $(VENV)-runtime
	rm -rf packaging/runtime/build
	$(VENV)-runtime/bin/python -m pip install -q --no-compile "./packaging/runtime[onnxruntime,openvino,ncnn,litert,image,text,audio]"

web:  ## Install onnxruntime-web for examples/browser and the browser's tests; needs npm
	npm ci --prefix examples/browser --ignore-scripts --no-audit --no-fund

test-slow: $(VENV)/.backends  ## Run the long tests, and those that download a model
	$(PYTEST) -m slow

# "===" passes over a local build such as 2.13.0+cpu, which the index's torchvision doesn't fit.
test-oldest: TORCH = "torch===$(OLDEST_TORCH)"
# Some rules are for operators that only a later torch has.
test-oldest: CORE_TESTS += -k "not test_every_built_in_target_exists"
# Past the ceiling in setup.cfg, to see whether it can be raised.
test-newest: TORCH = torch
test-oldest test-newest:  ## Run the core tests on the oldest torch in setup.cfg, or on the newest
	$(PYTHON) -m venv .venv-$@
	.venv-$@/bin/python -m pip install -e . pytest hypothesis
	.venv-$@/bin/python -m pip install --upgrade $(TORCH) torchvision
	OMP_NUM_THREADS=1 .venv-$@/bin/python -m pytest -q $(CORE_TESTS)

lint: $(VENV)/.test  ## Check style, types and the layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:  ## Remove what builds and the demo leave, but not .venv
	rm -rf build dist out *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: setup.cfg | $(BIN)/python
	$(INSTALL) -e .
	@touch $@

$(VENV)/.test: setup.cfg | $(BIN)/python
	$(INSTALL) -e ".[test]"
	@touch $(VENV)/.core $@

$(VENV)/.backends: setup.cfg | $(BIN)/python
	$(INSTALL) -e ".[test,cpu-backends,openmmlab,ultralytics]"
	$(INSTALL) --no-deps $(MMPOSE) $(LITERT)
	@touch $(VENV)/.core $(VENV)/.test $@
