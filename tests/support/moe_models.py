"""Small layers on meshes of CPU devices, for tests/moe and tests/nnx."""

import contextlib

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

import jax_ep

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
EXPERTS, TOP_K, HIDDEN, WIDTH = 6, 2, 20, 14
SHARDED = {"fsdp_axis": "fsdp", "tensor_axis": "tensor"}


def make_mesh(axis_type=AUTO, **sizes):
    devices = np.reshape(jax.devices()[: np.prod([*sizes.values()])], [*sizes.values()])
    return Mesh(devices, tuple(sizes), (axis_type,) * len(sizes))


def make_group(mesh, **sizes):
    defaults = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": 32}
    return jax_ep.Group(mesh, "ep", **defaults | sizes)


def make_layer(mesh, slots=None, spare_slots=0, **options):
    placed = {"num_experts": EXPERTS} if slots else {}
    group = make_group(mesh, num_experts=slots or EXPERTS, spare_slots=spare_slots)
    return jax_ep.moe.Layer(group, WIDTH, **placed | options)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@contextlib.contextmanager
def compilations():
    """Gives a list that gains an item for each program that is compiled."""
    compiled = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            compiled.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def assert_close(found, wanted, tolerance=2e-5):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * abs(b).max(), equal_nan=False)
