"""Bad input is refused when the group is made or the call is traced, with its values."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_ep
from jax_ep import combine, dispatch, dispatch_fp8, dispatch_weights, plan

OPTIONS = {"num_experts": 6, "top_k": 2, "hidden": 8, "max_tokens": 4}
IDS = np.zeros((4, 2), np.int32)
X, WEIGHTS = np.ones((4, 8), np.float32), np.ones((4, 2), np.float32)


@pytest.fixture
def mesh():
    return Mesh(np.array(jax.devices()[:3]), ("ep",))


@pytest.fixture
def group(mesh):
    return jax_ep.Group(mesh, "ep", **OPTIONS)


def lower(mesh, function):
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=(), out_specs=P("ep"))).lower()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_experts": 256}, ValueError, "Pad to 258"),
        ({"top_k": 0}, ValueError, "`top_k` is 0"),
        ({"hidden": 8.0}, TypeError, "`hidden` is 8.0"),
        ({"max_tokens": True}, TypeError, "`max_tokens` is True"),
        ({"max_tokens": 2**28}, ValueError, "Lower `max_tokens`"),
        ({"backend": "gpu"}, ValueError, "one of 'auto', 'cuda', 'xla'"),
        ({"backend": "cuda"}, RuntimeError, "need NVIDIA GPUs"),
        ({"mode": "fast"}, ValueError, "`mode` is 'fast'"),
        ({"ranks_per_node": 2}, ValueError, "Use one of [1, 3]"),
        ({"dtype": "bf16"}, TypeError, "`dtype` is 'bf16'"),
        ({"overlap": "yes"}, TypeError, "`overlap` is 'yes'"),
        ({"num_sms": -1}, ValueError, "`num_sms` is -1"),
        ({"timeout": float("inf")}, ValueError, "`timeout` is inf"),
        ({"timeout": None}, ValueError, "`timeout` is None"),
        ({"axis_name": "x"}, ValueError, "the mesh's axes ('ep',)"),
        ({"axis_name": ("ep", "ep")}, ValueError, "tuple of different ones"),
        ({"mesh": None}, TypeError, "`mesh` is a NoneType"),
    ],
)
def test_bad_groups(mesh, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        jax_ep.Group(**{"mesh": mesh, "axis_name": "ep"} | OPTIONS | options)


@pytest.mark.parametrize(
    ("ids", "options", "error", "message"),
    [
        (np.zeros((5, 2), np.int32), {}, ValueError, "`max_tokens=5`"),
        (IDS[:0], {}, ValueError, "got 0 tokens"),
        (IDS[:, :1], {}, ValueError, "shape (4, 1), but must be [tokens, 2]"),
        (IDS[None], {}, ValueError, "shape (1, 4, 2)"),
        (WEIGHTS, {}, TypeError, "dtype float32, but must hold integers"),
        ([[0, 1]], {}, TypeError, "is a list"),
        (IDS, {"capacity": 10.0}, TypeError, "`capacity` is 10.0"),
        (IDS, {"capacity": 0}, ValueError, "`capacity` is 0"),
        (IDS, {"capacity": 4, "alignment": 8}, ValueError, "at least 8"),
        (IDS, {"capacity": 2**29, "layout": "batched"}, ValueError, "1073741824 rows"),
        (IDS, {"alignment": 0}, ValueError, "`alignment` is 0"),
        (IDS, {"layout": "padded"}, ValueError, "'ragged', 'batched'"),
    ],
)
def test_bad_plans(mesh, group, ids, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        lower(mesh, lambda: plan(ids, group, **options).counts)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: dispatch(X[:3], p), ValueError, "shape (3, 8), but the plan is for 4 tokens"),
        (lambda p: dispatch({"a": X, "b": X.T}, p), ValueError, "`x['b']` has shape (8, 4)"),
        (lambda p: dispatch((X, 2.0), p), TypeError, "`x[1]` is a float"),
        (lambda p: dispatch(p, X), TypeError, "result of `jax_ep.plan`"),
        (lambda p: dispatch(X, p, zero_tail="no"), TypeError, "`zero_tail` is 'no'"),
        (lambda p: dispatch(X, jax.tree.map(lambda x: x[None], p)), ValueError, "as it was made"),
        (lambda p: dispatch(X, p, wire="int8"), ValueError, "one of None, 'fp8'"),
        (lambda p: dispatch((X, IDS), p, wire="fp8"), TypeError, "`x[1]` has dtype int32"),
        (lambda p: dispatch_fp8(X[:, 0], p), ValueError, "needs [tokens, hidden]"),
        (
            lambda p: jax.jvp(lambda x: dispatch_fp8(x, p), (X,), (X,)),
            TypeError,
            "not differentiable",
        ),
        (lambda p: dispatch_weights(X, p), ValueError, "shape (4, 8), but must have that of"),
        (lambda p: combine(X, p), ValueError, "begin with the axes (24,)"),
        (lambda p: combine(dispatch(IDS, p), p), TypeError, "`rows` has dtype int32"),
        (lambda p: combine(dispatch(X, p), p, IDS), TypeError, "`weights` has dtype int32"),
        (lambda p: combine(dispatch(X, p), p, WEIGHTS.T), ValueError, "shape (2, 4)"),
        (lambda p: jax.grad(lambda x: dispatch(x * 1j, p).imag.sum())(X), TypeError, "complex64"),
    ],
)
def test_bad_calls(mesh, group, call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        lower(mesh, lambda: call(plan(IDS, group)))


def test_a_call_outside_shard_map(group):
    with pytest.raises(ValueError, match=r"inside a `jax\.shard_map`"):
        plan(jnp.asarray(IDS), group)


def test_apply_experts_speaks_for_itself(group):
    with pytest.raises(ValueError, match="`apply_experts` must run inside"):
        jax_ep.apply_experts(print, None, X, IDS, None, group, capacity=1)


def test_a_closed_group(mesh, group):
    group.close()
    group.close()
    with pytest.raises(ValueError, match="is closed"):
        lower(mesh, lambda: plan(IDS, group).counts)


@pytest.mark.parametrize(
    ("order", "message"), [([0, 1], "shape {'ep': 2}"), ([2, 1, 0], "cpu [2, 1, 0]")]
)
def test_a_group_on_another_mesh(group, order, message):
    other = Mesh(np.array(jax.devices())[order], ("ep",))
    with pytest.raises(ValueError, match=re.escape(message)):
        lower(other, lambda: plan(IDS, group).counts)


def test_counters_need_the_kernels(group):
    with pytest.raises(ValueError, match="has `counters=False` and runs on XLA collectives"):
        group.counters()
