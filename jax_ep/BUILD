load("//bazel:defs.bzl", "HAS_CUDA", "HAS_HOPPER")

exports_files(["_core/constants.h"])

cc_binary(
    name = "_cuda.so",
    linkshared = True,
    deps = ["//csrc:python"],
)

cc_binary(
    name = "_hopper.so",
    linkshared = True,
    deps = ["//csrc:experts"],
)

filegroup(
    name = "jax_ep",
    srcs = glob(["**/*.py", "**/*.h", "data/*"]) +
           ([":_cuda.so"] if HAS_CUDA else []) +
           ([":_hopper.so"] if HAS_HOPPER else []),
    visibility = ["//visibility:public"],
)
