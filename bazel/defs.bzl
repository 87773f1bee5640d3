"""Build macros."""

load("@deps//:config.bzl", "ARCHITECTURES", "NVCC", "NVSHMEM", "PYTHON")

HAS_CUDA = bool(NVCC)
CUDA_ONLY = [] if HAS_CUDA else ["@platforms//:incompatible"]

def cuda_library(name, srcs, hdrs, deps):
    """Compiles with nvcc, and links the device code with NVSHMEM's. `hdrs` has all of ours."""
    nvcc = "%s -std=c++20 -O3 -Xcompiler -fPIC,-fvisibility=hidden" % NVCC
    for arch in ARCHITECTURES.split(","):
        nvcc += " -gencode arch=compute_%s,code=sm_%s" % (arch, arch)
    flags = "-rdc=true -maxrregcount=64 --expt-relaxed-constexpr -I. -isystem %s/include" % NVSHMEM
    objects = [src + ".pic.o" for src in srcs]
    for src, out in zip(srcs, objects):
        native.genrule(
            name = src + "_object",
            srcs = [src] + hdrs,
            outs = [out],
            cmd = "%s %s -c $(location %s) -o $@" % (nvcc, flags, src),
            target_compatible_with = CUDA_ONLY,
        )
    native.genrule(
        name = name + "_device_link",
        srcs = objects,
        outs = [name + "_linked.pic.o"],
        cmd = "%s -dlink $(SRCS) %s/lib/libnvshmem_device.a -o $@" % (nvcc, NVSHMEM),
        target_compatible_with = CUDA_ONLY,
    )
    native.cc_library(
        name = name,
        srcs = objects + [name + "_linked.pic.o"],
        hdrs = hdrs,
        deps = deps,
        linkstatic = True,
        alwayslink = True,
    )

def pytest_test(name, paths, data = [], args = [], **kwargs):
    native.sh_test(
        name = name,
        srcs = ["//bazel:pytest.sh"],
        args = [PYTHON] + args + ["tests/" + path for path in paths],
        data = data + native.glob(["**/*.py"]) + ["//:examples", "//:pyproject.toml", "//jax_ep"],
        **kwargs
    )
