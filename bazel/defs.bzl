"""Build macros."""

load("@deps//:config.bzl", "ARCHITECTURES", "NVCC", "PYTHON")

HAS_CUDA = bool(NVCC)
CUDA_ONLY = [] if HAS_CUDA else ["@platforms//:incompatible"]

def cuda_library(name, srcs, hdrs, deps):
    """Compiles each source with nvcc. `hdrs` holds every header of ours that they include."""
    nvcc = "%s -std=c++20 -O3 --expt-relaxed-constexpr -Xcompiler -fPIC,-fvisibility=hidden" % NVCC
    for arch in ARCHITECTURES.split(","):
        nvcc += " -gencode arch=compute_%s,code=sm_%s" % (arch, arch)
    for src in srcs:
        native.genrule(
            name = src + "_object",
            srcs = [src] + hdrs,
            outs = [src + ".pic.o"],
            cmd = "%s -I. -c $(location %s) -o $@" % (nvcc, src),
            target_compatible_with = CUDA_ONLY,
        )
    native.cc_library(name = name, srcs = [src + ".pic.o" for src in srcs], hdrs = hdrs, deps = deps, linkstatic = True)

def pytest_test(name, paths, data = [], args = [], **kwargs):
    native.sh_test(
        name = name,
        srcs = ["//bazel:pytest.sh"],
        args = [PYTHON] + args + ["tests/" + path for path in paths],
        data = data + native.glob(["**/*.py"]) + ["//:examples", "//:pyproject.toml", "//jax_ep"],
        **kwargs
    )
