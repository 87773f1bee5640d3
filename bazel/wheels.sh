#!/bin/sh
# Builds manylinux wheels into dist/, with conda-forge's compilers. It needs micromamba, and no GPU.
# Each version of CUDA gets one for Python 3.11, and one on the stable ABI for 3.12 and later.
# Usage: bazel/wheels.sh CUDA_MAJOR...   (WHEEL_PYTHONS=3.11, or 3.12, builds only that one)
set -eu
cd "$(dirname "$0")/.."
tools=$PWD/.tools/wheels
machine=$(uname -m)
glibc=2.28
subdir=linux-$(echo "$machine" | sed s/x86_//)

install() {
  name=$1
  shift
  [ -e "$tools/$name/installed" ] || micromamba create -q -y -p "$tools/$name" -c conda-forge "$@"
  touch "$tools/$name/installed"
}

install 3.11 python=3.11 pip
install 3.12 python=3.12 pip auditwheel patchelf ccache "gxx_impl_$subdir=13" "sysroot_$subdir=$glibc"
export PATH="$tools/3.12/bin:$PATH" JAX_EP_CUDA=on
export CXX="$machine-conda-linux-gnu-g++" CUDAHOSTCXX="$machine-conda-linux-gnu-g++"
# The C++ library of an old system lacks what C++20 needs.
export LDFLAGS="-static-libstdc++ -static-libgcc -Wl,--exclude-libs,libstdc++.a"
# The kernels do not depend on Python, so the second wheel takes them from the cache.
export CMAKE_CUDA_COMPILER_LAUNCHER=ccache CMAKE_CXX_COMPILER_LAUNCHER=ccache
export CCACHE_DIR="$tools/cache"

python -m pip install -q --upgrade --no-deps --no-compile --target "$tools/cutlass" \
  "$(python bazel/probe_env.py --cutlass)"
export CUTLASS_HOME="$tools/cutlass/cutlass_library/source"

for major; do
  case $major in
    12) nvcc=12.9 ;;
    13) nvcc=13.0 ;;
    *) echo "$0: there is no wheel for CUDA '$major'; choose 12 or 13" >&2 && exit 2 ;;
  esac
  install "cuda$major" "cuda-nvcc-impl=$nvcc" cuda-cudart-static
  export CUDA_HOME="$tools/cuda$major" NVSHMEM_HOME="$tools/nvshmem$major/nvidia/nvshmem"
  python -m pip install -q --upgrade --no-deps --target "$tools/nvshmem$major" \
    "$(python bazel/probe_env.py --nvshmem)"
  for python in ${WHEEL_PYTHONS:-3.12 3.11}; do
    rm -rf build/wheel
    "$tools/$python/bin/python" -m pip wheel -q --no-deps -w build/wheel \
      -C "wheel.build-tag=${major}cuda" .
    # The extras install NVSHMEM's host library, and jax_ep loads it from there.
    auditwheel repair --plat "manylinux_$(echo $glibc | tr . _)_$machine" --only-plat \
      --exclude libnvshmem_host.so.3 -w dist build/wheel/*.whl
  done
done
