"""The overlap examples on CPU devices."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import run
from jax.sharding import Mesh
from overlap_examples import FOLDER, decode, micro_batches, parts, shared_expert

import jax_ep

QUICKLY = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}


def plain_moe(group, layer, x):
    plan, weights = parts.route(group, layer, x)
    rows = parts.mlp("experts", layer.experts, jax_ep.dispatch(x, plan))
    return parts.mlp("shared", layer.shared, x) + jax_ep.combine(rows, plan, weights)


def plain_stack(group, layers, batches):
    def block(x, layer):
        x += parts.mlp("before", layer.before, x)
        return x + plain_moe(group, layer, x), None

    return jax.lax.map(lambda x: jax.lax.scan(block, x, layers)[0], batches)


def plain_training_step(group, layers, x):
    return jax.value_and_grad(lambda layers: jnp.square(plain_stack(group, layers, x)).sum())(
        layers
    )


def plain_decode(group, layers, x):
    def step(x, _):
        return (jnp.tanh(plain_stack(group, layers, x)),) * 2

    return jax.lax.scan(step, x, length=decode.STEPS)[1]


@pytest.mark.parametrize(
    ("module", "plain"),
    [(shared_expert, plain_moe), (micro_batches, plain_training_step), (decode, plain_decode)],
    ids=["shared_expert", "micro_batches", "decode"],
)
def test_an_example_computes_what_plain_code_does(module, plain):
    mesh, example = Mesh(np.array(jax.devices()[:2]), ("ep",)), module.EXAMPLE
    inputs = jax.tree.map(lambda x: x.astype(jnp.float32), example.inputs(mesh, parts.TINY))

    def compiled(example, group):
        lowered = example.program(mesh, group).lower(*inputs)
        return lowered.compile({"xla_backend_optimization_level": 0})

    with parts.make_group(mesh, parts.TINY, example.mode) as group:
        actual, expected = (
            jax.tree.leaves(jax.device_get(compiled(each, group)(*inputs)))
            for each in (example, example._replace(function=plain))
        )
    for ours, theirs in zip(actual, expected, strict=True):
        assert abs(ours - theirs).max() < 1e-4 * abs(theirs).max()


def test_an_example_runs_as_a_script():
    output = run([sys.executable, FOLDER / "overlap_decode.py"], **QUICKLY)
    assert float(re.search(r"the norm (\S+)", output)[1]) > 0
