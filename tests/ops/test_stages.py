"""`vmap` over pipeline stages, whose axis lies on the mesh, gives what each stage gives alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ep
from jax_ep import balance

PLACEMENT = np.array([[0, 1], [2, 3], [4, 5], [0, 1]])


def plain_calls(x, ids, weights, group):
    plan = jax_ep.plan(ids, group)
    return jax_ep.combine(jax_ep.dispatch(x, plan) ** 2, plan, weights)


def rounds(x, ids, weights, group):
    return jax_ep.apply_experts(lambda _, r, n: r * r, None, x, ids, weights, group, capacity=10)


def replicas(x, ids, weights, group):
    return plain_calls(x, balance.route(ids, PLACEMENT, group), weights, group)


def grouped_gemms(x, ids, weights, group):
    plan = jax_ep.plan(ids, group)
    identities = np.stack([np.eye(8, dtype=np.float32)] * 2)
    rows = jax_ep.grouped_gemm(jax_ep.dispatch(x, plan) ** 2, identities, plan.group_sizes)
    return jax_ep.combine(rows, plan, weights)


def mlps(x, ids, weights, group):
    identities = np.stack([np.eye(8, dtype=np.float32)] * 2)
    kernels = np.tile(identities, 2), identities
    return jax_ep.expert_mlp(x, ids, weights, *kernels, group, capacity=10, activation=lambda x: x)


@pytest.mark.parametrize("layer", [plain_calls, rounds, replicas, grouped_gemms, mlps])
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("wrap", [lambda stage: stage, jax.jit], ids=["bare", "jit"])
def test_stages_and_their_gradients(layer, axis_type, wrap):
    mesh = Mesh(np.reshape(jax.devices()[:8], (2, 4)), ("pp", "ep"), (axis_type,) * 2)
    group = jax_ep.Group(mesh, "ep", num_experts=8, top_k=2, hidden=8, max_tokens=6)
    random = np.random.default_rng(0)
    x, weights = (random.integers(1, 4, (2, 24, n)).astype(np.float32) for n in (8, 2))
    ids = random.integers(0, 6, (2, 24, 2))
    ids[1] = 0  # This stage takes more rounds than the other.

    stage = jax.shard_map(
        lambda *inputs: layer(*inputs, group), mesh=mesh, in_specs=P("ep"), out_specs=P("ep")
    )
    stages = jax.vmap(wrap(stage), spmd_axis_name="pp" if axis_type is AxisType.Auto else None)

    def total(x, weights, ids):
        return jnp.sum(y := stages(x, ids, weights)), y

    inputs = jax.device_put((x, weights, ids), NamedSharding(mesh, P("pp", "ep")))
    with jax.set_mesh(mesh):
        (dx, dweights), y = jax.jit(jax.grad(total, (0, 1), has_aux=True))(*inputs)
    gates = weights.sum(-1, keepdims=True)
    np.testing.assert_array_equal(y, gates * x**2)
    np.testing.assert_array_equal(dx, 2 * gates * x)
    np.testing.assert_array_equal(dweights, (x**2).sum(-1, keepdims=True).repeat(2, -1))
