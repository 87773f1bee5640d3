"""Build macros."""

load("@deps//:config.bzl", "ARCHITECTURES", "CUTLASS", "NVCC", "NVSHMEM", "PYTHON")

HAS_CUDA = bool(NVCC)
HAS_HOPPER = bool(CUTLASS)
CUDA_ONLY = [] if HAS_CUDA else ["@platforms//:incompatible"]

_NVCC = "%s -std=c++20 -O3 -Xcompiler -fPIC,-fvisibility=hidden" % NVCC

def _for_architectures(architectures):
    return _NVCC + "".join([" -gencode arch=compute_%s,code=sm_%s" % (a, a) for a in architectures])

def _compile(nvcc, srcs, hdrs, compatible_with):
    """Returns the objects. `hdrs` has all of ours."""
    objects = [src + ".pic.o" for src in srcs]
    for src, out in zip(srcs, objects):
        native.genrule(
            name = src + "_object",
            srcs = [src] + hdrs,
            outs = [out],
            cmd = "%s --expt-relaxed-constexpr -I. -c $(location %s) -o $@" % (nvcc, src),
            target_compatible_with = compatible_with,
        )
    return objects

def expert_library(name, srcs, hdrs, deps, for_hopper = False, **kwargs):
    """Compiles with nvcc. For Hopper, that is with CUTLASS and the instructions that only it has."""
    nvcc, compatible_with = _for_architectures(ARCHITECTURES.split(",")), CUDA_ONLY
    if for_hopper:
        nvcc = "%s -DNDEBUG -isystem %s/include" % (_for_architectures(["90a"]), CUTLASS)
        compatible_with = [] if HAS_HOPPER else ["@platforms//:incompatible"]
    objects = _compile(nvcc, [src for src in srcs if src.endswith(".cu")], hdrs, compatible_with)
    native.cc_library(
        name = name,
        srcs = objects + [src for src in srcs if src.endswith(".cc")],
        hdrs = hdrs,
        deps = deps,
        linkstatic = True,
        alwayslink = True,
        **kwargs
    )

def cuda_library(name, srcs, hdrs, deps):
    """Compiles with nvcc, and links the device code with NVSHMEM's."""
    nvcc = _for_architectures(ARCHITECTURES.split(","))
    flags = " -rdc=true -maxrregcount=64 -isystem %s/include" % NVSHMEM
    objects = _compile(nvcc + flags, srcs, hdrs, CUDA_ONLY)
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
