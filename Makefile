# Each target installs what it needs into a virtual environment beside this file.
PYTHON ?= python3
PYTHON312 ?= python3.12
BIN := .venv/bin
# The TPU compiler, which some tests use, is built for Linux on x86-64 only.
ifeq ($(shell uname -sm),Linux x86_64)
TPU_COMPILER := .venv/installed-tpu-compiler
endif
PYTEST := -m pytest --numprocesses 2 --dist loadfile -rfEs
WITH_TORCH := LD_PRELOAD="$(CURDIR)/.venv-oracles/any_vendor.so" .venv-oracles/bin/python

.PHONY: demo install test test-slow test-oracles test-hopper test-device compile-h100 lint docs bench notebooks

demo: install
	$(BIN)/orthoattn train quickstart --workdir runs/quickstart
	$(BIN)/orthoattn eval runs/quickstart

install: .venv/installed

test: .venv/installed-for-tests $(TPU_COMPILER)
	$(BIN)/python $(PYTEST) -m "not slow and not oracle and not hopper and not device"

test-slow: .venv/installed-for-tests $(TPU_COMPILER)
	$(BIN)/python $(PYTEST) -m "slow and not oracle and not hopper and not device"

# The comparisons with PyTorch and Transformers. Other files need test tools that are not there.
test-oracles: .venv-oracles/installed
	.venv-oracles/bin/python $(PYTEST) -m oracle $$(grep -rl --include='*.py' mark.oracle tests)

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(if $(shell command -v shellcheck),shellcheck .ci/run clusters/*.sh clusters/*.sbatch,\
		@echo "warning: shellcheck is not installed, so the shell scripts are NOT checked" >&2)

# Builds the site into site/, and fails on a broken link or anchor.
docs: .venv/installed-for-tests
	PATH="$(CURDIR)/$(BIN):$$PATH" mkdocs build

# The CPU figures of docs/performance.md. Run it on a quiet machine.
bench: install .venv-oracles/installed-for-benchmarks .venv-oracles/any_vendor.so
	$(WITH_TORCH) benchmarks/cpu_peers.py
	$(WITH_TORCH) benchmarks/decoding.py distilbert/distilgpt2
	$(WITH_TORCH) benchmarks/decoding.py HuggingFaceTB/SmolLM2-135M --rounds 3
	$(WITH_TORCH) benchmarks/starting.py HuggingFaceTB/SmolLM2-135M
	$(WITH_TORCH) benchmarks/scoring.py
	$(WITH_TORCH) benchmarks/adapters.py
	$(WITH_TORCH) benchmarks/features.py
	$(BIN)/python benchmarks/savings.py
	$(if $(shell command -v llama-bench),$(WITH_TORCH) benchmarks/against_llama_cpp.py,\
		@echo "warning: llama.cpp is not installed, so decoding is NOT timed against it" >&2)

# Runs the notebooks, and stores their outputs in them.
notebooks: .venv/installed-for-tests
	PATH="$(CURDIR)/$(BIN):$$PATH" python notebooks/store.py notebooks/*.ipynb

# Interprets and lowers the Hopper kernel, which needs the newest JAX and so Python 3.12.
test-hopper: .venv-hopper/installed
	.venv-hopper/bin/python $(PYTEST) -m "hopper and not device" tests/kernels

# Compiles the Hopper kernel, and the planner's cases, for an H100 without one.
# It downloads about 6 GB of CUDA libraries.
compile-h100:
	$(PYTHON312) -m venv .venv-h100
	.venv-h100/bin/python -m pip install --quiet "jax[cuda12]==0.11.2" -e .
	.venv-h100/bin/python benchmarks/compile_h100.py
	.venv-h100/bin/python benchmarks/estimate_h100.py

# On a GPU or TPU, in an environment whose JAX sees it. It needs only flax, optax, jaxtyping, pytest
# and pytest-timeout. The tests and all timings end within an hour, in on_device.json.
test-device:
	PYTHONPATH=. $(PYTHON) benchmarks/on_device.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "orthoattn needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[hf]"
	@touch $@

.venv/installed-for-tests: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[all]"
	@touch $@ .venv/installed

# Not every package index serves libtpu. A failure leaves no stamp, so the next run tries again.
.venv/installed-tpu-compiler: .venv/installed-for-tests
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[tpu]" && touch $@ || \
		echo "warning: libtpu did not install, so the tests that compile for a TPU are SKIPPED" >&2

# The last import makes a broken installation fail, where the tests would skip.
.venv-oracles/installed: pyproject.toml constraints.txt constraints-oracles.txt
	$(PYTHON) -m venv .venv-oracles
	grep -v '^tokenizers==' constraints.txt | cat - constraints-oracles.txt > .venv-oracles/pins.txt
	.venv-oracles/bin/python -m pip install --quiet --no-compile -c .venv-oracles/pins.txt \
		-e ".[hf]" chex hypothesis pytest pytest-timeout pytest-xdist peft torch transformers
	.venv-oracles/bin/python -c "import peft, torch, transformers"
	@touch $@

.venv-oracles/installed-for-benchmarks: .venv-oracles/installed
	.venv-oracles/bin/python -m pip install --quiet -c .venv-oracles/pins.txt \
		-e ".[analysis,lm-eval,notebooks,tasks]" accelerate gguf
	@touch $@

.venv-oracles/any_vendor.so: benchmarks/any_vendor.c | .venv-oracles/installed
	$(CC) -shared -fPIC $< -o $@

.venv-hopper/installed: pyproject.toml constraints-hopper.txt
	$(PYTHON312) -m venv .venv-hopper
	.venv-hopper/bin/python -m pip install --quiet -c constraints-hopper.txt \
		-e . chex hypothesis pytest pytest-timeout pytest-xdist
	@touch $@
