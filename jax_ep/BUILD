load("//bazel:defs.bzl", "HAS_CUDA")

exports_files(["_core/constants.h"])

cc_binary(
    name = "_cuda.so",
    linkshared = True,
    deps = ["//csrc:python"],
)

cc_binary(
    name = "_gemm.so",
    linkshared = True,
    deps = ["//csrc:experts"],
)

filegroup(
    name = "jax_ep",
    srcs = glob(["**/*.py", "**/*.h", "data/*"]) + ([":_cuda.so", ":_gemm.so"] if HAS_CUDA else []),
    visibility = ["//visibility:public"],
)
