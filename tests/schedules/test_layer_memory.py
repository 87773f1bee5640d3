"""DeepSeek-V3's experts in `apply_experts`, compiled for H100s. `-s` prints the memory."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from overlap_examples import parts

import jax_ep
from jax_ep._experts import gemm
from jax_ep._experts.gemm import grouped_gemm, loops

pytestmark = pytest.mark.schedules
TOKENS, TOP_K, CAPACITY = 4096, 8, 40960
H100 = parts.H100 + 'device_description_str: "NVIDIA H100"'  # Pallas asks for the name.


def gated_mlp(params, rows, sizes):
    gate, up = jnp.split(grouped_gemm(rows, params[0], sizes), 2, axis=1)
    return grouped_gemm(jax.nn.silu(gate) * up, params[1], sizes)


def worst_case(group, params, x, weights, ids):
    plan = jax_ep.plan(ids, group)
    rows = gated_mlp(params, jax_ep.dispatch(x, plan), plan.group_sizes)
    return jax_ep.combine(rows, plan, weights)


def in_rounds(group, params, x, weights, ids):
    return jax_ep.apply_experts(gated_mlp, params, x, ids, weights, group, capacity=CAPACITY)


def compile_with_gradients(layer, experts=256, hidden=7168, width=2048):
    jax.devices()  # Loads the plugin.
    topology = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x8")
    mesh = Mesh(np.array(topology.devices), ("ep",))
    sizes = {"num_experts": experts, "top_k": TOP_K, "hidden": hidden, "max_tokens": TOKENS}
    group = jax_ep.Group(mesh, "ep", backend="cuda", **sizes)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("ep"), out_specs=P("ep"))
    def program(cotangent, ids, *inputs):
        y, pull_back = jax.vjp(lambda *inputs: layer(group, *inputs, ids), *inputs)
        return y, pull_back(cotangent)

    def array(*shape, dtype=jnp.bfloat16):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P("ep")))

    x = array(8 * TOKENS, hidden)
    params = array(experts, hidden, 2 * width), array(experts, width, hidden)
    ids, weights = (array(8 * TOKENS, TOP_K, dtype=dtype) for dtype in (jnp.int32, jnp.float32))
    return program.lower(x, ids, params, x, weights).compile()


@pytest.mark.parametrize("products", list(dict.fromkeys([gemm.products, loops])))
def test_rounds_take_a_third_of_the_memory_and_the_first_copies_nothing(products, monkeypatch):
    monkeypatch.setattr(gemm, "products", products)
    jax.clear_caches()
    programs = [compile_with_gradients(layer) for layer in (in_rounds, worst_case)]
    bounded, worst = (each.memory_analysis().temp_size_in_bytes for each in programs)
    print(f"{bounded >> 20} MiB against {worst >> 20} MiB")
    assert 3 * bounded <= worst

    first_round = programs[0].as_text().partition("\nENTRY")[2]
    kernels = 0 if products is loops else 6
    assert first_round.count('custom_call_target="__gpu$xla.gpu.triton"') == kernels
    assert not re.findall(r"= (?:bf16|f32)\S+ copy\(", first_round)
