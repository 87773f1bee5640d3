#!/bin/sh
# Builds, tests and times on this machine's GPU. It needs no network: the Python on PATH must have
# jax with CUDA, NVSHMEM, nanobind, cmake and the `test` extra.
# Usage: tests/gpu/run.sh [build] [test] [bench]   (by default, all three)
# PYTEST_ADDOPTS='-s -k throughput-8' picks one job and shows its progress.
set -eu
cd "$(dirname "$0")/../.."
export PYTHONPATH="$PWD"

build() {
  JAX_EP_CUDA=on cmake -S . -B build/gpu -DCMAKE_BUILD_TYPE=Release \
    -DPython_EXECUTABLE="$(command -v python3)"
  cmake --build build/gpu --parallel "$(nproc)"
  cp build/gpu/_cuda.*.so jax_ep/
}

run_tests() {
  # One job at a time: each has an MPS daemon of its own, and those take turns on the GPU.
  python3 -m pytest -m gpu -v
}

bench() {
  for options in "" --fp8 "--tokens 128" "--tokens 128 --mode latency" \
    "--ranks-per-node 4 --link-rate 50 --link-delay 5" \
    "--ranks-per-node 4 --link-rate 12.5 --link-delay 5" \
    "--ranks-per-node 4 --tokens 128 --link-delay 0" \
    "--ranks-per-node 4 --tokens 128 --link-delay 200"; do
    timeout 300 python3 -m jax_ep bench -n 8 --share-gpu $options
  done
}

[ $# -gt 0 ] || set -- build test bench
for step; do
  case $step in
    build | bench) $step ;;
    test) run_tests ;;
    *) echo "$0: there is no step '$step'; choose from build, test and bench" >&2 && exit 2 ;;
  esac
done
