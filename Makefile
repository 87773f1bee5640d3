# Each target sets up what it needs. OFFLINE=1 builds on the packages that PYTHON already has.
PYTHON ?= python3
VENV ?= .venv
JAX ?= jax
BAZEL_COMMAND ?= test //...
OFFLINE ?=
WHEEL_CUDA ?= 12 13

unexport PYTHONDONTWRITEBYTECODE  # Installs leave compiling to the first import.

GPUS := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU ')
CUDA := $(shell $(PYTHON) bazel/probe_env.py --cuda-major)
NVSHMEM := $(shell $(PYTHON) bazel/probe_env.py --nvshmem)
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \([0-9]*\).*/\1/p')
CUTLASS := $(shell $(PYTHON) bazel/probe_env.py --cutlass)
ARCHS := $(shell $(PYTHON) bazel/probe_env.py --local-architectures)
# On a GPU, JAX's CUDA plugin. Without one, only what the module needs in order to load.
RUNTIME := $(if $(filter 0,$(GPUS)),-e '.[test]' $(NVSHMEM),-e '.[test,cuda$(or $(CUDA),$(DRIVER))]')
# The demo compiles no kernels that it cannot run.
DEMO := $(VENV)/$(if $(ARCHS)$(wildcard $(VENV)/installed),installed,without-kernels)
# A lone GPU stands in for eight, if it can be shared.
SHARED := $(and $(filter 1,$(GPUS)),$(shell command -v nvidia-cuda-mps-control))
SOURCES := pyproject.toml CMakeLists.txt $(wildcard bazel/*.py) jax_ep/_core/constants.h $(shell find csrc -type f)
NATIVE := $(shell find csrc jax_ep tests -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo maxtext test test-gpu test-gpu-quick wheel lint format bazel

demo: $(DEMO)
	$(VENV)/bin/python \
	  $(if $(SHARED),-m jax_ep launch -n 8 --share-gpu) examples/train_moe.py

maxtext: .tools/maxtext/installed
	.tools/maxtext/bin/python examples/maxtext/compare.py

# The programs are tiny, so LLVM would take longer to optimise them than they run.
test: $(VENV)/installed
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 OPENBLAS_NUM_THREADS=1 \
	  $(VENV)/bin/python -m pytest -q -n auto --maxprocesses 8

test-gpu test-gpu-quick: $(VENV)/installed
	$(if $(OFFLINE),,$(VENV)/bin/pip install -q nanobind cmake flax optax)
	$(if $(OFFLINE),,$(VENV)/bin/pip install -q --no-deps $(CUTLASS))
	PATH="$(abspath $(VENV))/bin:$$PATH" tests/gpu/run.sh build $(if $(filter %-quick,$@),quick,test)

wheel:
	bazel/wheels.sh $(WHEEL_CUDA)

lint: .tools/lint/installed
	.tools/lint/bin/ruff check
	.tools/lint/bin/ruff format --check
	.tools/lint/bin/clang-format --dry-run --Werror $(NATIVE)
	.tools/lint/bin/mypy
	.tools/lint/bin/lint-imports

format: .tools/lint/installed
	.tools/lint/bin/ruff format
	.tools/lint/bin/ruff check --fix
	.tools/lint/bin/clang-format -i $(NATIVE)

bazel: .tools/bazel/installed
	JAVA_HOME=$(CURDIR)/.tools/bazel/lib/jvm JAX_EP_PYTHON=$(CURDIR)/.tools/bazel/bin/python \
	  .tools/bazel/bin/bazel --batch $(BAZEL_COMMAND)

$(VENV)/installed: export JAX_EP_CUDA_ARCHS ?= $(or $(ARCHS),90)
$(VENV)/installed: PACKAGES = $(RUNTIME)
$(VENV)/without-kernels: export JAX_EP_CUDA = off
$(VENV)/without-kernels: PACKAGES = $(if $(filter 0,$(GPUS)),-e .,$(RUNTIME))
$(VENV)/installed $(VENV)/without-kernels: $(SOURCES)
	$(PYTHON) -m venv $(if $(OFFLINE),--without-pip) $(VENV)
ifdef OFFLINE
	$(PYTHON) -c 'import site; print(*site.getsitepackages(), sep="\n")' \
	  > "$$($(VENV)/bin/python -c 'import site; print(site.getsitepackages()[0])')/outer.pth"
	$(VENV)/bin/python -m pip install -q --no-build-isolation --no-deps --no-index -e .
else
	$(VENV)/bin/pip install -q --no-compile '$(JAX)' $(PACKAGES)
endif
	$(VENV)/bin/python -m jax_ep --version
	touch $@

.tools/lint/installed: pyproject.toml
	$(PYTHON) -m venv .tools/lint
	JAX_EP_CUDA=off .tools/lint/bin/pip install -q --no-compile -e '.[lint]'
	touch $@

# MaxText pins its own jax, so it has an environment of its own.
.tools/maxtext/installed: pyproject.toml examples/maxtext/requirements.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 12) or sys.exit(f"MaxText needs Python 3.12 \
	or later, but $(PYTHON) is {sys.version.split()[0]}. Pass one, such as PYTHON=python3.12.")'
	$(PYTHON) -m venv --clear .tools/maxtext
	.tools/maxtext/bin/pip install -q uv
	JAX_EP_CUDA=off .tools/maxtext/bin/uv pip install -q --python .tools/maxtext \
	  -e '.[test]' -r examples/maxtext/requirements.txt
	touch $@

# Bazel downloads nothing, so this environment holds it, a Python and every input of the build.
.tools/bazel/installed: pyproject.toml
	micromamba create -q -y -p $(CURDIR)/.tools/bazel -c conda-forge bazel=7.7.1 python=3.12 pip
	JAX_EP_CUDA=off .tools/bazel/bin/pip install -q --no-compile '.[test]' nanobind $(NVSHMEM)
	.tools/bazel/bin/pip install -q --no-compile --no-deps $(CUTLASS)
	.tools/bazel/bin/pip uninstall -q -y jax_ep
	touch $@
