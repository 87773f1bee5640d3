"""`nnx.MoE` with a placement, and on more mesh axes."""

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from moe_models import (
    EXPLICIT,
    HIDDEN,
    SHARDED,
    WIDTH,
    assert_close,
    compilations,
    make_group,
    make_mesh,
    normal,
)

from jax_ep import balance
from jax_ep.nnx import MoE

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("error::UserWarning:flax.*")]
FIRST, SECOND = np.array([[[0, 1, 2, 3], [4, 5, 0, -1]], [[5, 2, 4, 0], [1, 3, 2, 5]]])
X = normal(16, HIDDEN)
output = nnx.jit(lambda layer: layer(X)[0])


def test_a_layer_with_a_placement_serves_and_does_not_train():
    mesh = make_mesh(EXPLICIT, fsdp=2, ep=2, tensor=2)
    group = make_group(mesh, num_experts=8)
    with jax.set_mesh(mesh):
        layer = MoE(group, WIDTH, placement=FIRST, rngs=nnx.Rngs(0), **SHARDED)
        before = output(layer)
        layer.rebalance(FIRST[::-1])
        output(layer)
        with compilations() as compiled:
            layer.rebalance(SECOND)
            assert_close(output(layer), before)
        assert not compiled
        np.testing.assert_array_equal(layer.placement, SECOND)
        with pytest.raises(TypeError, match="`spare_slots=2`"):
            nnx.grad(lambda layer: layer(X)[0].sum())(layer)


def test_a_checkpoint_holds_its_placement_and_opens_on_other_ranks(tmp_path):
    def make(ranks, slots, seed):
        group = make_group(make_mesh(ep=ranks), num_experts=ranks * slots)
        placement = balance.place(np.ones(6), num_ranks=ranks, slots_per_rank=slots)
        return MoE(group, WIDTH, placement=placement, rngs=nnx.Rngs(seed))

    layer = make(2, 4, seed=0)
    layer.rebalance(SECOND)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "layer", nnx.state(layer))
        checkpointer.wait_until_finished()
        as_many, more = make(4, 2, seed=1), make(5, 2, seed=2)
        target = nnx.state(as_many)
        nnx.update(as_many, checkpointer.restore(tmp_path / "layer", target))
        more.load(checkpointer.restore(tmp_path / "layer"))
    np.testing.assert_array_equal(as_many.placement, SECOND.reshape(4, 2))
    assert_close([output(as_many), output(more)], [output(layer)] * 2)


def test_a_stack_is_rebalanced_and_scanned():
    group = make_group(make_mesh(ep=2, tensor=2), num_experts=8)

    @nnx.vmap(transform_metadata={nnx.PARTITION_NAME: None})
    def make(key):
        return MoE(group, WIDTH, placement=FIRST, tensor_axis="tensor", rngs=nnx.Rngs(key))

    stack = make(jax.random.split(jax.random.key(0)))
    run = nnx.jit(nnx.scan(lambda x, layer: x + layer(x)[0], out_axes=nnx.Carry))
    before = run(X, stack)
    stack.rebalance(np.stack([SECOND, FIRST[::-1]]))
    np.testing.assert_array_equal(stack.placement, [SECOND, FIRST[::-1]])
    assert_close(run(X, stack), before)


def test_logical_names_follow_flax_s_rules():
    mesh = make_mesh(data=2, ep=2, model=2)
    names = {"fsdp_axis": "embed", "tensor_axis": "mlp", "shared_width": 4}

    def specs(**rules):
        with nnx.logical_axis_rules(tuple(rules.items())), jax.set_mesh(mesh):
            layer = nnx.eval_shape(lambda: MoE(make_group(mesh), WIDTH, rngs=nnx.Rngs(0), **names))
            return nnx.to_pure_dict(nnx.get_partition_spec(nnx.state(layer, nnx.Param)))

    assert specs(embed=("data", "ep"), mlp="model") == {
        "router_kernel": P("data", None),
        "gate_up": P("ep", "data", None, "model"),
        "down": P("ep", "model", "data"),
        "shared_gate_up": P("data", None, "model"),
        "shared_down": P("model", "data"),
    }
    assert specs(embed=None, mlp=None)["gate_up"] == P("ep", None, None)
    with pytest.raises(ValueError, match=r"`fsdp_axis` is \('embed',\), but must be one of"):
        specs(mlp="model")
