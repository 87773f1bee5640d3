load("//bazel:defs.bzl", "HAS_CUDA")

exports_files(["_core/constants.h"])

cc_binary(
    name = "_cuda.so",
    linkshared = True,
    deps = ["//csrc:python"],
)

filegroup(
    name = "jax_ep",
    srcs = glob(["**/*.py", "**/*.h", "data/*"]) + ([":_cuda.so"] if HAS_CUDA else []),
    visibility = ["//visibility:public"],
)
