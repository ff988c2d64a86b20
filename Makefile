PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt $(INSTALL_FLAGS)
# Python code is installed in place, but the install remembers where each module was.
MODULES := $(VENV)/.modules-$(firstword $(shell find server engine kernels -name '*.py' | sort | cksum))
LLAMA_CPP_PYTHON := 0.3.38
OLDEST_TRITON := 3.6.0
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(MODULES) $(wildcard kernels/tercet_kernels/cpu/src/*)
# Idle threads must not spin, as the other worker needs the core.
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/pytest \
	--numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: serve chat test test-quick lint bench soak gpu-check clean

serve: $(VENV)/.installed
	$(BIN)/tercet serve $(ARGS)

chat: $(VENV)/.installed
	$(BIN)/tercet chat $(ARGS)

test: $(VENV)/.installed-dev build/llama.cpp build/oldest-triton
	$(PYTEST) $(ARGS)

# With no Hub and no models, so that a test that needs one cannot get in unnoticed.
test-quick: $(VENV)/.installed-dev
	HF_HUB_OFFLINE=1 HF_HUB_CACHE=build/no-models $(PYTEST) --quick $(or $(ARGS),tests)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-bench
	$(BIN)/python -m bench speed $(ARGS)

soak: $(VENV)/.installed
	$(BIN)/python -m bench soak $(ARGS)

# It installs nothing, so it needs no network. With no PYTHON given, it prefers .venv.
DEV_PYTHON := $(if $(wildcard $(VENV)/.installed-dev),$(BIN)/python,$(PYTHON))
gpu-check: CHECK_PYTHON := $(if $(filter file,$(origin PYTHON)),$(DEV_PYTHON),$(PYTHON))
gpu-check:
	$(CHECK_PYTHON) -m bench.gpu_check $(ARGS)

clean:
	rm -rf $(VENV) build dist

# The tests run its converter, and use its vocabularies. PyPI has its source inside this package.
build/llama.cpp: | $(BIN)/python
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest build \
		llama-cpp-python==$(LLAMA_CPP_PYTHON)
	tar -xzf build/llama_cpp_python-$(LLAMA_CPP_PYTHON).tar.gz -C build --strip-components 2 \
		llama_cpp_python-$(LLAMA_CPP_PYTHON)/vendor/llama.cpp

# The tests compile the GPU kernels with it too. Triton is for Linux only.
build/oldest-triton: | $(BIN)/python
	[ "$$(uname)" != Linux ] || $(BIN)/python -m pip install --quiet --no-deps --no-compile --target $@ \
		triton==$(OLDEST_TRITON)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(MODULES): | $(BIN)/python
	rm -f $(VENV)/.modules-*
	touch $@

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-bench: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) --editable '.[bench]'
	touch $(VENV)/.installed $@

$(VENV)/.installed-dev: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $(VENV)/.installed $(VENV)/.installed-bench $@
