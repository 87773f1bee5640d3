import os

import jax
import pytest
from harness import Ranks, on_gpu

import jax_ep

# The GPU suite runs the conformance tests in jobs of these sizes.
JOB_SIZES = (1, 2, 3, 8)
IN_JOB = "JAX_EP_PROCESS_ID" in os.environ

jax_ep.initialize()
if not IN_JOB:
    # JAX_PLATFORMS=cuda runs the conformance tests on all GPUs of this one process.
    jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS") or "cpu")
    jax.config.update("jax_num_cpu_devices", 16)


@pytest.fixture
def ranks(size):
    with Ranks(size) as ranks:
        yield ranks


def pytest_generate_tests(metafunc):
    if "ranks" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("ranks")
        usual = jax.device_count() if IN_JOB or on_gpu() else 3
        metafunc.parametrize("size", marker.args if marker else [usual], ids="R{}".format)


def pytest_collection_modifyitems(config, items):
    elsewhere = [item for item in items if not _runs_here(item)]
    config.hook.pytest_deselected(items=elsewhere)
    items[:] = [item for item in items if item not in elsewhere]


def _runs_here(item):
    if item.get_closest_marker("kernels") and not on_gpu():
        return False
    if "ranks" not in item.fixturenames:
        return True
    size = item.callspec.params["size"]
    if IN_JOB:  # Each size runs in the smallest job that it divides.
        return jax.device_count() == next((job for job in JOB_SIZES if job % size == 0), size)
    return size <= jax.device_count()
