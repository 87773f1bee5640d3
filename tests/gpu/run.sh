#!/bin/sh
# Builds, tests and times on this machine's GPU. It needs no network: the Python on PATH must have
# jax with CUDA, NVSHMEM, CUTLASS, nanobind, cmake, flax, optax and the `test` extra.
# Usage: tests/gpu/run.sh [build] [quick] [test] [bench]   (by default, all but quick)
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

bench() {
  both="bench --no-baselines --call=dispatch,combine"
  nodes="--ranks-per-node=4 --link-rate=50 --link-delay=5"
  # Each rank gets SMs of its own, and a pool that the largest case fits in on an H200.
  CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=100 \
    XLA_PYTHON_CLIENT_PREALLOCATE=true XLA_PYTHON_CLIENT_MEM_FRACTION=0.105 \
    timeout 600 python3 -m jax_ep launch -n 8 --share-gpu tests/gpu/in_one_job.py \
    "bench --call=dispatch,combine,plan,fp8,quantized,round-trip,backward" \
    "$both --mode=throughput --call=round-trip --sweep=tokens=128,1" \
    "bench --no-baselines --mode=latency --call=round-trip,fp8-round-trip --sweep=tokens=128,1" \
    "$both --sweep=num-sms=4,8 --sweep=zero-tail=yes" \
    "$both $nodes --sweep=link-rate=50,12.5 --sweep=ranks-per-node=2 --sweep=top-k=2" \
    "$both --call=round-trip --ranks-per-node=4 --tokens=128 --link-delay=0 --sweep=link-delay=0,200" \
    "bench --call=dispatch,combine --sweep=model=qwen3,mixtral,gpt-oss,granite --plot=docs/models.svg" \
    "bench --no-baselines --call=round-trip,experts,layer" \
    "bench --no-baselines --call=decode --mode=throughput --sweep=tokens=1,16,128" \
    "bench --no-baselines --call=decode --mode=latency --sweep=tokens=1,16,128" \
    "$both --sweep=tokens=40960"
  # One rank with the whole GPU: its share of DeepSeek-V3's layer, of Qwen3-30B's, and decoding.
  layer="bench --no-baselines --call=mlp,mlp-step"
  timeout 300 python3 tests/gpu/in_one_job.py \
    "$layer --call=mlp-fp8 --experts=32 --sweep=tokens=4096,128" \
    "$layer --experts=16 --hidden=2048 --width=768 --tokens=8192"
  timeout 300 python3 tests/gpu/time_products.py
}

[ $# -gt 0 ] || set -- build test bench
for step; do
  case $step in
    build | bench) $step ;;
    quick) run_tests quick ;;
    test) run_tests gpu ;;
    *) echo "$0: there is no step '$step'; choose from build, quick, test and bench" >&2 && exit 2 ;;
  esac
done
