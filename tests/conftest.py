import gc
import os

import jax
import pytest
from harness import JOB_SIZES, Ranks, Setup, on_gpu

import jax_ep
from jax_ep._runtime import extension
from jax_ep.balance import _transport

# For each size of group, the sizes of node with which it also runs across a network.
NODE_SIZES = {2: [1], 3: [1], 4: [2], 6: [3], 8: [4, 2, 1], 16: [8]}
IN_JOB = "JAX_EP_PROCESS_ID" in os.environ

if folder := os.environ.get("JAX_EP_KERNEL_CACHE"):
    # A test's programs differ between set-ups only in the custom calls. XLA does not lock the file.
    flag = f"--xla_gpu_kernel_cache_file={folder}/{os.environ['JAX_EP_PROCESS_ID']}"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flag}"

gc.set_threshold(50_000)  # Tracing makes many objects, and few cycles.
jax_ep.initialize()
if not IN_JOB:
    # JAX_PLATFORMS=cuda runs the conformance tests on all GPUs of this one process.
    jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS") or "cpu")
    jax.config.update("jax_num_cpu_devices", 16)


@pytest.fixture
def ranks(size, setup):
    with Ranks(size, setup) as ranks:
        yield ranks


@pytest.fixture(params=["dispatch", "relay"])
def transport(request, monkeypatch):
    """Runs a test on each of `balance.move`'s two ways of sending a slot."""
    monkeypatch.setattr(_transport, "_suits_dispatch", lambda *_: request.param == "dispatch")
    return request.param


@pytest.fixture
def only_portable(monkeypatch):
    """From here on, a test has the kernels of a build without Hopper's."""
    portable = {kernel for kernel in extension.gemm_kernels() if "portable" in kernel}
    monkeypatch.setattr(extension, "gemm_kernels", lambda: portable)
    jax.clear_caches()
    yield
    jax.clear_caches()


def pytest_ignore_collect(collection_path, config):
    """These files import Flax, so only `-m models` looks at them."""
    needs_flax = collection_path.match("nnx/*.py") or collection_path.name == "test_granite.py"
    return (needs_flax and "models" not in config.option.markexpr.split()[:1]) or None


def pytest_generate_tests(metafunc):
    if "ranks" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker("ranks")
    # A test of any size takes that of its job, up to eight.
    sizes = marker.args if marker else [min(jax.device_count(), 8) if IN_JOB or on_gpu() else 3]
    if marker and "setups" in marker.kwargs:
        cases = [(size, setup) for size in sizes for setup in marker.kwargs["setups"]]
    else:
        # A test of any size crosses the network only in the larger jobs, to save time.
        crosses = IN_JOB and not metafunc.definition.get_closest_marker("one_node")
        cases = [(n, setup) for n in sizes for setup in _setups(n, crosses and (marker or n > 3))]
    metafunc.parametrize(("size", "setup"), cases, ids=[f"R{n}-{setup}" for n, setup in cases])


def _setups(size, with_network):
    if not on_gpu():  # The xla back end has one way to do everything.
        return [Setup()]
    nodes = NODE_SIZES.get(size, []) if with_network else []
    networks = [(None, False), *((n, hostile) for n in nodes for hostile in (False, True))]
    return [Setup(mode, *each) for mode in ("throughput", "latency") for each in networks]


def pytest_collection_modifyitems(config, items):
    elsewhere = [item for item in items if not _runs_here(item)]
    config.hook.pytest_deselected(items=elsewhere)
    items[:] = [item for item in items if item not in elsewhere]


def _runs_here(item):
    if item.get_closest_marker("kernels") and not on_gpu():
        return False
    if "ranks" not in item.fixturenames:
        return True
    size, setup = item.callspec.params["size"], item.callspec.params["setup"]
    if setup.ranks_per_node and on_gpu() and not (IN_JOB or setup.hostile):
        return False  # NVSHMEM needs a process for each rank.
    if on_gpu() and not IN_JOB:
        return size <= jax.device_count()
    return _job_for(size) == jax.device_count() or not IN_JOB


def _job_for(size):
    """Each size runs in the first job that it divides."""
    jobs = [job for job in JOB_SIZES if job % size == 0]
    if not jobs:
        raise pytest.UsageError(f"No GPU job would run {size} ranks. Add one to JOB_SIZES.")
    return jobs[0]
