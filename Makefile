# Each target does its own set-up. PYTHON names another interpreter, and ARGS goes to the command.
# The newest Python that TensorFlow has a build for.
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
PAGE := web/tfdbg_broker/ui/static/index.html
PAGE_SOURCES := $(shell find web/src -type f) $(wildcard web/*.html web/*.ts web/*.json)
BENCHMARKS := $(filter-out _%,$(basename $(notdir $(wildcard tests/benchmarks/*.py))))
MINIMUM_TESTS := tests/unit/store tests/system/store tests/unit/probe/torch tests/system/probe/torch tests/system/probe/tensorflow \
  tests/unit/health tests/contract tests/unit/gateway tests/system/analysis/test_import.py
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c deploy/constraints.txt
# Compiling every module of TensorFlow and PyTorch takes minutes, and few of them are ever imported.
# So they are installed as source, and Python keeps what it compiles on first use.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: help demo test test-minimum transparency check faults bench format page constraints setup system-packages
.DELETE_ON_ERROR:

help:
	@sed -n 's/^\([a-z-]*\):.*## /make \1|/p' Makefile | awk -F'|' '{printf "%-20s%s\n", $$1, $$2}'

demo: .venv/demo.done $(PAGE) ## the debugger, with a small model that has a bug to find
	@$(BIN)/tfdbg-broker demo $(ARGS)

test: check ## every check and test
	$(BIN)/pytest --numprocesses=2 --dist=loadfile $(ARGS)

test-minimum: .venv-minimum/done ## the probe and store tests, at the lower bound of every dependency
	bash .ci/platforms.sh
	.venv-minimum/bin/pytest --numprocesses=2 --dist=loadfile $(MINIMUM_TESTS) $(ARGS)

transparency: setup ## every op of the frameworks' sweeps, with and without a probe; `make test` runs a sample
	$(BIN)/python -m tests.system.probe.torch.opinfo_sweep
	$(BIN)/python -m tests.system.probe.tensorflow.op_sweep

check: setup ## lint, formatting, types and import rules, in Python and TypeScript
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	npm --prefix web run check

faults: setup ## many rounds of the fault test; SEED=N repeats them
	$(BIN)/python -m tests.system.faults.rounds $(if $(SEED),--seed $(SEED)) $(ARGS)
	CUT_SECONDS=45 $(BIN)/pytest tests/system/deploy -k network_partitions

bench: setup ## the benchmarks, beside other tools; BENCHMARKS=NAME runs one
	@$(INSTALL) -e '.[bench]'
	@for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python -m tests.benchmarks.$$name || exit; done

format: setup ## apply the fixes of the formatters and linters
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	npm --prefix web run format

page: $(PAGE) ## build the page

constraints: ## pin the newest versions that are mutually compatible
	$(PYTHON) .ci/pin.py

setup: ## install what the tests need
	@$(MAKE) --no-print-directory --jobs=3 .venv/dev.done .venv-tf1/done system-packages $(PAGE)

$(BIN)/python:
	@$(PYTHON) --version 2>&1 | grep -qF "Python $(PYTHON_VERSION)." || \
	  { echo "Python $(PYTHON_VERSION) is needed. Install it, or name it: make PYTHON=path/to/python $(MAKECMDGOALS)"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/core.done: pyproject.toml deploy/constraints.txt | $(BIN)/python $(PAGE)
	@echo "Installing tfdbg-broker into .venv."
	@$(INSTALL) -e .
	@$(BIN)/python -m compileall -q services shared protos
	@touch $@

.venv/demo.done: .venv/core.done
	@echo "Installing TensorFlow, which takes about a minute."
	@$(INSTALL) --no-compile -e '.[tensorflow]'
	@$(BIN)/python -c 'import tensorflow' 2>.venv/import.log || { cat .venv/import.log; exit 1; }
	@touch $@

.venv/dev.done: .venv/demo.done
	@echo "Installing PyTorch and the test tools, which downloads about 3 GB."
	@$(INSTALL) --no-compile -e '.[torch,s3,dask,dev]'
	@touch $@

.venv-tf1/done: .ci/requirements-tf1.txt
	@bash .ci/tensorflow1.sh

.venv-minimum/done: pyproject.toml .ci/lower_bounds.py .ci/minimum.sh | $(PAGE)
	@bash .ci/minimum.sh
	@touch $@

system-packages:
	@bash .ci/system-packages.sh

web/node_modules/.package-lock.json: web/package-lock.json
	@command -v npm >/dev/null || { echo "Building the page needs Node 26 or later, with npm."; exit 1; }
	npm --prefix web ci --include=dev --no-audit --no-fund

$(PAGE): web/node_modules/.package-lock.json $(PAGE_SOURCES)
	npm --prefix web run build
