"""Finds every dependency on this machine, through probe_env.py. Nothing is downloaded."""

def _local_deps_impl(ctx):
    python = ctx.os.environ.get("JAX_EP_PYTHON") or ctx.which("python3")
    result = ctx.execute([python, ctx.path(Label("//bazel:probe_env.py"))])
    if result.return_code:
        fail(result.stderr)
    found = json.decode(result.stdout)
    ctx.path(found["purelib"]).readdir(watch = "yes")  # Look again after a pip install.

    if found["nvcc"]:
        ctx.symlink(found["python_include"], "python")
        ctx.symlink(found["jaxlib"] + "/include", "xla_ffi")
        ctx.symlink(found["nanobind"], "nanobind")
        for package in ("cuda", "nvshmem"):
            for folder in ("include", "lib"):
                ctx.symlink("%s/%s" % (found[package], folder), "%s/%s" % (package, folder))

        # CMakeLists.txt says why.
        weaken = "--weaken-symbol=nvshmem_selected_device_transport"
        result = ctx.execute(["objcopy", weaken, "nvshmem/lib/libnvshmem_device.a", "libnvshmem_device.a"])
        if result.return_code:
            fail(result.stderr)
        if found["why_no_hopper"]:
            print("jax_ep: building WITHOUT the experts' kernels for Hopper (%s)" % found["why_no_hopper"])  # buildifier: disable=print
    else:
        print("jax_ep: building WITHOUT CUDA (%s)" % found["why_no_cuda"])  # buildifier: disable=print
    ctx.file("BUILD", ctx.read(Label("//bazel:deps.BUILD")))
    names = ("python", "nvcc", "nvshmem", "cutlass", "architectures")
    ctx.file("config.bzl", "".join(["%s = %r\n" % (name.upper(), found[name]) for name in names]))

_local_deps = repository_rule(
    _local_deps_impl,
    environ = ["PATH", "JAX_EP_PYTHON", "JAX_EP_CUDA", "JAX_EP_CUDA_ARCHS", "CUDA_HOME", "NVSHMEM_HOME", "CUTLASS_HOME"],
    local = True,
)

def jax_ep_repositories():
    _local_deps(name = "deps")
