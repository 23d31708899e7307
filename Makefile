# Each target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
DIST ?= dist
BIN := $(VENV)/bin
NATIVE := CMakeLists.txt $(shell find core_native -type f)
CXX_FILES := $(shell find core_native tests -name '*.cpp' -o -name '*.h' -o -name '*.c' -o -name '*.cu')

.PHONY: demo test lint dist tools

demo: $(VENV)/.package
	$(BIN)/tms-integrations demo $(ARGS)

# Without a GPU, torch's CUDA build runs over the tests' fake driver, on every core.
test: tools
	@if $(BIN)/python -c 'import torch; exit(torch.cuda.is_available() or not torch.version.cuda)'; \
	then set -x; $(BIN)/python -m tests.fake_cuda $(BIN)/python -m pytest -n auto --dist worksteal $(ARGS); \
	else set -x; $(BIN)/python -m pytest $(ARGS); fi

lint: tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

# The sdist, and a wheel for glibc 2.28 and later, whatever this machine has.
dist: tools
	rm -rf build/dist
	TMSI_MANYLINUX=1 $(BIN)/python -m build --installer uv --outdir build/dist
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m auditwheel repair \
		--plat manylinux_2_28_$(shell uname -m) --only-plat --wheel-dir $(DIST) build/dist/*.whl
	cp build/dist/*.tar.gz $(DIST)/

tools: $(VENV)/.package $(VENV)/.tools

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'

$(VENV)/.package: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(BIN)/python -m pip install --editable '.[demo]'
	touch $@

$(VENV)/.tools: pyproject.toml | $(VENV)/.package
	$(BIN)/python -m pip install --group dev
	touch $@
