load("//bazel:defs.bzl", "HAS_HOPPER", "cuda_library", "expert_library")

package(default_visibility = ["//visibility:public"])

PROTOCOL = glob(["wire/*.h", "protocol/*.h", "experts/tiles.h"]) + ["//jax_ep:_core/constants.h"]

# Plain C++: no CUDA, NVSHMEM or XLA.
cc_library(
    name = "protocol",
    hdrs = PROTOCOL,
)

cuda_library(
    name = "kernels",
    srcs = glob(["**/*.cu"], exclude = ["experts/**"]),
    hdrs = PROTOCOL + glob(["transport/*.h", "kernels/*.h", "testing/simulated_network.h", "**/*.cuh"], exclude = ["experts/**"]),
    deps = ["@deps//:nvshmem_libs"],
)

cc_library(
    name = "runtime",
    srcs = glob(["runtime/*.cc"]),
    hdrs = glob(["runtime/*.h"]),
    deps = [":kernels"],
)

cc_library(
    name = "testing",
    srcs = glob(["testing/*.cc"]),
    hdrs = glob(["testing/*.h"]),
    deps = [":runtime"],
)

cc_library(
    name = "ffi",
    srcs = glob(["ffi/*.cc"]),
    hdrs = glob(["ffi/*.h"]),
    deps = [":runtime", "@deps//:xla_ffi_headers"],
)

cc_library(
    name = "python",
    srcs = glob(["python/*"]),
    deps = [":ffi", ":testing", "@deps//:nanobind_lib"],
    alwayslink = True,
)

EXPERTS = glob(["experts/*.h", "experts/*.cuh"]) + ["runtime/device.h", "wire/shape.h", "//jax_ep:_core/constants.h"]

expert_library(
    name = "hopper",
    srcs = glob(["experts/hopper/*.cc", "experts/hopper/*.cu"]),
    hdrs = EXPERTS + glob(["experts/hopper/*.h", "experts/hopper/*.cuh"]) + ["kernels/common/fp8.cuh"],
    defines = ["JAX_EP_HOPPER"],
    for_hopper = True,
    deps = ["@deps//:cudart"],
)

expert_library(
    name = "experts",
    srcs = glob(["experts/*.cc", "experts/*.cu"]) + ["runtime/device.cc"],
    hdrs = EXPERTS + ["kernels/common/ptx.cuh"],
    deps = ["@deps//:cudart", "@deps//:nanobind_lib", "@deps//:xla_ffi_headers"] +
           ([":hopper"] if HAS_HOPPER else []),
)
