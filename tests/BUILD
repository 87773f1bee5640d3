load("//bazel:defs.bzl", "pytest_test")

[
    cc_test(
        name = source.removeprefix("protocol/").removesuffix(".cc"),
        srcs = [source, "expect.h"] + glob(["protocol/*.h"]),
        deps = ["//csrc:protocol"],
    )
    for source in glob(["protocol/*_test.cc"])
]

pytest_test(
    name = "conformance_test",
    timeout = "long",
    paths = ["conformance"],
)

pytest_test(
    name = "api_and_jobs_test",
    timeout = "long",
    paths = glob(["test_*.py"]) + ["jobs"],
)

cc_test(
    name = "streams_test",
    srcs = ["expect.h", "gpu/streams_test.cc", "gpu/world.h"],
    tags = ["exclusive", "gpu", "local"],
    deps = ["//csrc:runtime"],
)

pytest_test(
    name = "gpu_test",
    timeout = "eternal",
    args = ["-m", "gpu"],
    data = [":streams_test"],
    env = {"JAX_EP_STREAMS_TEST": "$(rootpath :streams_test)"},
    paths = ["gpu", "jobs"],
    tags = ["exclusive", "gpu", "local"],
)
