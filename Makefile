PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The oldest Triton that fastgman supports, kept beside the installed one. Triton exists for Linux only.
OLD_TRITON := $(if $(filter Linux,$(shell uname -s)),$(VENV)/triton-3.6)
# The tests are small, so a process on each core beats a team of threads.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal
TRITON_TESTS := tests/kernels tests/test_functional.py tests/engine/dispatch/test_compiling.py

.PHONY: demo test lint docs installs bench gpu-check

demo: $(VENV)/.installed
	$(BIN)/fastgman train --out runs/demo --steps 1500

test: $(VENV)/.installed-dev $(OLD_TRITON)
	$(PYTEST)
	$(if $(OLD_TRITON),PYTHONPATH=$(abspath $(OLD_TRITON)) $(PYTEST) $(TRITON_TESTS))

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.installed-dev
	$(BIN)/python -m docs.build build/api

installs: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q tests/installs.py

bench: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q bench $(ARGS)

# Installs nothing: it uses the virtual environment if there is one, and otherwise the machine's Python.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m bench.gpu_check $(STAGES)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fastgman needs Python 3.11 or later; set PYTHON")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@ $(VENV)/.installed

$(VENV)/triton-3.6: | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --target $@ 'triton==3.6.*'
