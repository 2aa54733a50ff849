PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint requirements/constraints.txt
# Most installed modules are never imported, so bytecode is written on first use. The tests start hundreds of
# interpreters, which would each compile torch if it were not kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick lint docs bench gpu-check chaos fuzz install-check

demo: $(VENV)/.demo
	$(BIN)/batchwell demo

test: $(VENV)/.test
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

# Orders, sources and the loader's core, without frameworks, commands, servers or GPU kernels.
QUICK := $(addprefix tests/,arrays base events lmdb memory order parquet progress tar hdf5/api test_promises.py \
	augment/targets loader/test_like_torch.py loader/test_retries.py workers/test_scheduler.py workers/test_bad_samples.py)

test-quick: $(VENV)/.test
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(QUICK) $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.test
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks --save benchmarks/results.json $(ARGS)
	$(if $(ARGS),,for costs in loader hdf5 image list shard block gpu_host; do $(BIN)/python -m benchmarks.$${costs}_costs || exit; done)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.waiting)
	$(BIN)/python -m benchmarks.publish

# GPU machines often have no network, so this uses what is installed: $(VENV) if there is one.
gpu-check:
	PYTHONPATH=$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH} $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

fuzz: $(VENV)/.test
	$(BIN)/python -m benchmarks.fuzz $(ARGS)

chaos: $(VENV)/.test
	$(BIN)/python -m benchmarks.chaos $(ARGS)

install-check: $(VENV)/.test
	$(BIN)/python tests/install_check.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(PIP) --editable ".[demo]"
	touch $@

$(VENV)/.test: pyproject.toml requirements/test.txt | $(BIN)/python
	$(PIP) --editable ".[all,demo,gpu]" --requirement requirements/test.txt
	touch $@

$(VENV)/.bench: $(VENV)/.test requirements/bench.txt
	$(PIP) --requirement requirements/bench.txt
	touch $@
