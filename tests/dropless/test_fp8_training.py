"""`compute="fp8"` against a NumPy model of its roundings, and against a quantised server."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fp8_model import assert_near, inputs, model, one_expert
from harness import give_h100_back_end
from jax.sharding import PartitionSpec as P
from moe_models import SHARDED, make_group, make_mesh, normal

import jax_ep
from jax_ep._dropless import fused
from jax_ep._experts import fp8_training
from jax_ep._ops import api
from jax_ep.moe import Layer

KEY = jax.random.key(0)


def with_gradients():
    group = make_group(make_mesh(ep=2), num_experts=4, hidden=144, max_tokens=150)

    @jax.jit
    @jax.shard_map(mesh=group._config.mesh, in_specs=P("ep"), out_specs=P("ep"))
    def run(ids, d_y, *arrays):
        def mlp(x, *others):
            return jax_ep.expert_mlp(x, ids, *others, group, compute="fp8")

        y, pull_back = jax.vjp(mlp, *arrays)
        return y, *pull_back(d_y)

    return run


def test_tiny_gradients_are_the_model_s_whatever_the_padding_holds(monkeypatch):
    sent = []
    monkeypatch.setattr(fp8_training, "_ROWS_FOR_A_SECOND_COPY", 0)  # The other tests have one.

    def with_nan_tail(dispatch, x, plan, **options):
        is_row = jnp.arange(plan._sizes.capacity)[:, None] < plan.group_sizes.sum()
        rows = dispatch(x, plan, **options)
        sent.append(tuple(each.dtype.name for each in jax.tree.leaves(rows)))
        return jax.tree.map(lambda x: jnp.where(is_row, x, jnp.nan), rows)

    for name in ("dispatch", "dispatch_fp8"):  # On a GPU, the tail holds what was there before.
        monkeypatch.setattr(api, name, functools.partial(with_nan_tail, getattr(api, name)))
    found, wanted = with_gradients()(*inputs()), model(*inputs())
    assert set(sent) == {("float8_e4m3fn", "float32")}
    assert_near(found, wanted)
    for ours, theirs in zip(jax.device_get(found[3:]), wanted[3:], strict=True):
        assert_near([ours[e] for e in (0, 1, 3)], [theirs[e] for e in (0, 1, 3)])
        assert not ours[2].any()


def test_a_sharded_layer_has_a_server_s_bits_and_float32_gradients():
    group = make_group(make_mesh(ep=2, fsdp=2, tensor=2), num_experts=4, hidden=144)
    options = {"shared_width": 256, "dtype": jnp.bfloat16, **SHARDED}
    trainer = Layer(group, 256, compute="fp8", **options)
    server = Layer(group, 256, quantized="fp8", **options)
    shapes = {"router_kernel": (144, 4), "gate_up": (4, 144, 512), "down": (4, 256, 144)}
    shapes |= {"shared_gate_up": (144, 512), "shared_down": (256, 144)}
    plain = {name: normal(*shape) / 12 for name, shape in shapes.items()}
    (params, state), (x, d_y) = trainer.load(plain), normal(2, 32, 144).astype(jnp.bfloat16)

    @jax.jit
    def step(params):
        y, pull_back, (_, routing) = jax.vjp(forward, params, has_aux=True)
        return y, routing, *pull_back(d_y)

    def forward(params):
        y, *others = trainer(params, state, x, return_routing=True)
        return y, others

    y, (ids, weights, *_), gradients = jax.device_get(step(params))
    np.testing.assert_array_equal(y, jax.jit(lambda p: server(*server.load(p), x)[0])(plain))
    found, batch = trainer.export(gradients, state), (np.float32(d_y), np.float32(x))
    *_, d_gate_up, d_down = model(ids, *batch, weights, plain["gate_up"], plain["down"], x.dtype)
    shared = one_expert(
        batch[1], 1, batch[0], plain["shared_gate_up"], plain["shared_down"], x.dtype
    )
    wanted = {"gate_up": d_gate_up, "down": d_down}
    wanted |= {"shared_gate_up": shared[3], "shared_down": shared[4]}
    assert_near({name: found[name] for name in wanted}, wanted)
    assert all((found[name] != found[name].astype(jnp.bfloat16)).any() for name in wanted)


def test_the_backward_pass_keeps_rows_in_fp8():
    group = make_group(make_mesh(ep=1), num_experts=4, hidden=144, max_tokens=300)
    trainer = Layer(group, width=64, dtype=jnp.bfloat16, compute="fp8")
    params, state = jax.eval_shape(trainer.init, KEY)

    def pull_back(params, state, x):
        return jax.vjp(lambda params: trainer(params, state, x)[0], params)[1]

    kept = jax.tree.leaves(jax.eval_shape(pull_back, params, state, normal(300, 144)))
    assert [x.dtype for x in kept if x.shape[-2:] == (600, 144)] == [jnp.float8_e4m3fn]


@pytest.mark.parametrize("compute", [None, "fp8"])
def test_the_decode_call_never_takes_weights_that_train_in_fp8(compute, monkeypatch):
    """The group has the back end of an H100, and its calls are only traced."""
    group = make_group(make_mesh(ep=1), hidden=128)
    layer = Layer(group, 128, compute=compute, param_dtype=jnp.bfloat16)
    params, state = jax.eval_shape(layer.init, KEY)
    give_h100_back_end(group, 1)
    monkeypatch.setattr(fused, "_architecture", lambda *_: "hopper")

    @jax.shard_map(mesh=group._config.mesh, in_specs=P("ep"), out_specs=P("ep"))
    def mlp(x, gate_up, down):
        routing = jnp.zeros((4, 2), int), jnp.ones((4, 2))
        return jax_ep.expert_mlp(
            x, *routing, gate_up, down, group, compute=compute, replicated=False
        )

    x = np.ones((4, 128), jnp.bfloat16)
    wide = [np.zeros(params[name].shape, np.float32) for name in ("gate_up", "down")]
    calls = (layer, params, state, x), (mlp, x, params["gate_up"], params["down"]), (mlp, x, *wide)
    for function, *arguments in calls:
        assert ("jax_ep_decode" in str(jax.make_jaxpr(function)(*arguments))) == (compute is None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compute": "fp4"}, "`compute`"),
        ({"quantized": True}, "`compute` to train, or `quantized` to serve"),
        ({"shared_quantized": "int4", "shared_width": 32}, "'int4' weights"),
        ({"grouped_gemm": jax.lax.ragged_dot}, "takes no scales"),
        ({"tensor_axis": "tensor"}, "multiple of 256"),
    ],
)
def test_a_layer_refuses_what_cannot_train_in_fp8(options, message):
    layer = Layer(make_group(make_mesh(ep=2, tensor=2), hidden=32), 128, compute="fp8")
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(layer, **options)


def test_quantised_weights_are_refused():
    *others, down = inputs()
    with pytest.raises(TypeError, match="rounds plain weights itself"):
        with_gradients()(*others, jax_ep.quantize(down, "fp8"))
