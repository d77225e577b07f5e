# Each target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
NATIVE = $(shell find src tests tools bench examples -name '*.h' -o -name '*.cc' -o -name '*.cu')
# Files are tested side by side; ARGS=-n0 uses one process.
# NumPy's threads, and OpenMP's while they wait, would spin on the cores of the other processes.
PYTEST = OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive \
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# nvcc takes minutes for each chip, so it runs only for the GPUs that are here and can use it.
# BLOCKSPARSE_CUDA=1 builds and tests the CUDA kernels without one.
CHIPS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
	| grep -E '^([89]|[0-9]{2})\.[0-9]$$')
export BLOCKSPARSE_CUDA ?= $(if $(CHIPS),,0)
export BLOCKSPARSE_CUDA_ARCHS ?= $(CHIPS)

.PHONY: build demo test test-slow test-exhaustive test-all test-emulated
.PHONY: machine-code gpu-check gpu-check-dry-run bench reference lint format clean

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	@echo "Installing TensorFlow and building the kernels, which takes a few minutes the first time."
	$(PIP) install "setuptools>=77" "pybind11>=2.12" "cmake>=3.24" "ninja>=1.11" "filelock>=3.15"
	$(PIP) install --no-build-isolation --editable ".[tensorflow,test]"
	touch $@

.venv/installed-%: .venv/installed
	$(PIP) install --no-build-isolation --editable ".[$*]"
	touch $@

# zentorch loads only beside the PyTorch of its own version, which its metadata does not say.
.venv/installed-engines: .venv/installed-peers
	$(BIN)/python -c 'import torch; print("zentorch=={}.{}.*".format(*torch.__version__.split(".")))' \
		> .venv/constraints
	$(PIP) install --no-build-isolation --editable ".[engines]" --constraint .venv/constraints
	touch $@

build: .venv/installed
	@$(BIN)/python -m buildtools

demo: build
	$(BIN)/python examples/train_lm.py $(ARGS)

test: build
	$(PYTEST) -m "not slow and not exhaustive" $(ARGS)

test-slow: build .venv/installed-peers
	$(PYTEST) -m "slow and not exhaustive" $(ARGS)

test-exhaustive: build .venv/installed-peers
	$(MAKE) gpu-check-dry-run ARGS=
	$(PYTEST) -m exhaustive $(ARGS)

test-all: test test-slow test-exhaustive

test-emulated: build
	$(BIN)/python -m tools.emulator -m pytest $(or $(ARGS),tests/backends/tensorflow tests/chain tests/keras)

machine-code: build .venv/installed-peers
	BLOCKSPARSE_CUDA=1 BLOCKSPARSE_CUDA_ARCHS="$(or $(BLOCKSPARSE_CUDA_ARCHS),90)" \
		$(BIN)/python -m tools.machine_code $(ARGS)

# For a machine with a GPU, PyTorch and no network: it uses that machine's own Python.
gpu-check:
	$(PYTHON) -m tools.gpu_check $(ARGS)

gpu-check-dry-run: build .venv/installed-peers
	$(BIN)/python -m tools.gpu_check --dry-run $(ARGS)

bench: build .venv/installed-engines
	$(BIN)/python -m bench $(ARGS)

# pdoc would otherwise keep the first-use build from starting its compiler.
reference: build .venv/installed-peers .venv/installed-reference
	PDOC_ALLOW_EXEC=1 $(BIN)/pdoc --docformat google --no-show-source -o build/reference \
		blocksparse $(addprefix blocksparse.,keras torch jax transformers)

lint: .venv/installed-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/installed-lint
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format --quiet
	@$(BIN)/clang-format -i $(NATIVE)

clean:
	rm -rf build dist blocksparse/_native blocksparse/*.so
