#!/bin/sh
# Builds and tests on this machine's GPU. It needs no network: the Python on PATH must have
# jax with CUDA, NVSHMEM, CUTLASS, nanobind, cmake, flax, optax and the `test` extra.
# Usage: tests/gpu/run.sh [build] [quick] [test]   (by default, build and test)
# `pytest -m gpu -s -k throughput-8` runs one job and shows its progress.
set -eu
cd "$(dirname "$0")/../.."
export PYTHONPATH="$PWD" XLA_PYTHON_CLIENT_PREALLOCATE=false
# Hundreds of processes import JAX, which takes three times as long with no bytecode.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX="${PYTHONPYCACHEPREFIX:-$PWD/build/bytecode}"

build() {
  JAX_EP_CUDA=on JAX_EP_CUDA_ARCHS="$(python3 bazel/probe_env.py --local-architectures)" \
    cmake -S . -B build/gpu -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE="$(command -v python3)"
  cmake --build build/gpu --parallel "$(nproc)"
  cp build/gpu/_*.so jax_ep/
}

# The jobs mostly compile, so several share the GPU. Each has an MPS daemon of its own.
run_tests() {
  status=0
  python3 -m pytest -v --durations=0 -m "$1 and not alone" -n $(($(nproc) / 4)) --maxschedchunk=1 ||
    status=$?
  python3 -m pytest -v --durations=0 -m "$1 and alone" && return $status
}

[ $# -gt 0 ] || set -- build test
for step; do
  case $step in
    build) build ;;
    quick) run_tests quick ;;
    test) run_tests gpu ;;
    *) echo "$0: there is no step '$step'; choose from build, quick and test" >&2 && exit 2 ;;
  esac
done
