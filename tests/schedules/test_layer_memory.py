"""DeepSeek-V3's layer, compiled for H100s. `-s` prints the memory."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pages
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from overlap_examples import parts

import jax_ep
from jax_ep import moe

pytestmark = pytest.mark.schedules
EXPERTS, TOP_K, HIDDEN, WIDTH, TOKENS, CAPACITY = 256, 8, 7168, 2048, 4096, 40960
PRODUCTS = "activate down_backward multiply multiply_outer multiply_outer multiply_transposed"
TRAINING = [f"hopper_{name}" for name in PRODUCTS.split()]


def h100s(hidden=HIDDEN, spare_slots=0, **sizes):
    jax.devices()  # Loads the plugin.
    layout = f"{np.prod([*sizes.values()]) // 8}x1x8"
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=parts.H100, topology=layout
    )
    mesh = Mesh(np.reshape(topology.devices, [*sizes.values()]), tuple(sizes))
    options = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden": hidden, "max_tokens": TOKENS}
    return mesh, jax_ep.Group(mesh, "ep", backend="cuda", spare_slots=spare_slots, **options)


def worst_case(group, params, x, weights, ids):
    plan = jax_ep.plan(ids, group)
    gate_up = jax_ep.grouped_gemm(jax_ep.dispatch(x, plan), params[0], plan.group_sizes)
    gate, up = jnp.split(gate_up, 2, axis=1)
    rows = jax_ep.grouped_gemm(jax.nn.silu(gate) * up, params[1], plan.group_sizes)
    return jax_ep.combine(rows, plan, weights)


def in_rounds(group, params, x, weights, ids):
    return jax_ep.expert_mlp(x, ids, weights, *params, group, capacity=CAPACITY)


def compile_with_gradients(layer, **options):
    mesh, group = h100s(ep=8, **options)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("ep"), out_specs=P("ep"))
    def program(cotangent, ids, *inputs):
        y, pull_back = jax.vjp(lambda *inputs: layer(group, *inputs, ids), *inputs)
        return y, pull_back(cotangent)

    def array(*shape, dtype=jnp.bfloat16):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P("ep")))

    x = array(8 * TOKENS, HIDDEN)
    params = array(EXPERTS, HIDDEN, 2 * WIDTH), array(EXPERTS, WIDTH, HIDDEN)
    ids, weights = (array(8 * TOKENS, TOP_K, dtype=dtype) for dtype in (jnp.int32, jnp.float32))
    return program.lower(x, ids, params, x, weights).compile()


def expert_kernels(text):
    return re.findall(
        r'(?:custom_call_target="|custom_call @)jax_ep_gemm_(?!hopper_route)(\w+)', text
    )


def test_rounds_take_a_third_of_the_memory_and_the_first_copies_nothing():
    programs = [compile_with_gradients(layer) for layer in (in_rounds, worst_case)]
    bounded, worst = (each.memory_analysis().temp_size_in_bytes for each in programs)
    print(f"{bounded >> 20} MiB against {worst >> 20} MiB")
    assert 3 * bounded <= worst

    first_round = programs[0].as_text().partition("\nENTRY")[2]
    assert sorted(expert_kernels(first_round)) == TRAINING
    assert not re.findall(r"= (?:bf16|f32)\S+ copy\(", first_round)
    passes = re.findall(
        rf"= \w+\[{CAPACITY},\d+\]\S* (?!get-tuple-element|custom-call|call-done)\S+", first_round
    )
    assert not passes


def test_spare_slots_add_no_pass_over_a_rank_s_own_experts():
    compiled = compile_with_gradients(in_rounds, spare_slots=2)
    print(f"{compiled.memory_analysis().temp_size_in_bytes >> 20} MiB")
    entry = compiled.as_text().partition("\nENTRY")[2]
    assert sorted(expert_kernels(entry)) == TRAINING
    whole = r"= bf16\[3[24],\d+,\d+\]\S* (?!get-tuple-element|parameter|bitcast)\S+"
    assert not re.findall(whole, entry)
    assert not re.findall(r"= bf16\[3[24],\d+,\d+\]\S* copy\(", compiled.as_text())


@pytest.mark.parametrize(
    ("hidden", "width", "options"),
    [
        (4096, 14336, {}),
        (2048, 768, {}),
        (7168, 2048, {"router": moe.GroupLimitedRouter(), "shared_width": 2048}),
        (7168, 2048, {"router": moe.GroupLimitedRouter(), "shared_width": 2048, "quantized": True}),
        (2880, 2880, {"activation": jax_ep.ClampedSwiGLU(), "use_bias": True}),
        (5120, 8192, {"router": moe.SigmoidRouter(), "weigh_inputs": True}),
    ],
    ids=["Mixtral", "Qwen3", "DeepSeek-V3", "DeepSeek-V3 in FP8", "GPT-OSS", "Llama 4"],
)
def test_each_family_takes_the_fused_kernels(hidden, width, options):
    mesh, group = h100s(hidden, ep=8)
    layer = moe.Layer(group, width, param_dtype=jnp.bfloat16, **options)
    x, few = (
        jax.ShapeDtypeStruct((8 * n, hidden), jnp.bfloat16, sharding=NamedSharding(mesh, P("ep")))
        for n in (TOKENS, 8)
    )

    def step(params, state, x):
        y, pull_back = jax.vjp(lambda params, x: layer(params, state, x)[0], params, x)
        return y, pull_back(x)

    program = jax.jit(layer.__call__ if layer.quantized else step)
    lowered = program.lower(*arrays_of(layer), x)
    text = lowered.as_text(debug_info=True)
    in_fp8 = "hopper_activate_fp8_transposed", "hopper_multiply_fp8_transposed"
    wanted = [*in_fp8, "portable_round_rows"] if layer.quantized else TRAINING
    if layer.use_bias:  # XLA must drop the products that the fused ones replace.
        wanted = [name + "_biased" * name.endswith(("backward", "outer")) for name in wanted]
        assert sorted(expert_kernels(lowered.compile().as_text().partition("\nENTRY")[2])) == wanted
    else:
        assert set(expert_kernels(text)) == set(wanted)
    assert "jax_ep_gemm_loops" not in text

    decode = jax.jit(lambda *given: layer(*given)[0]).lower(*arrays_of(layer), few).compile()
    assert re.findall(r'custom_call_target="(\w+)"', decode.as_text()) == ["jax_ep_decode_both"]


def test_biases_train_without_the_gradients_of_frozen_matrices():
    mesh, group = h100s(2880, ep=8)
    layer = moe.Layer(group, 2880, param_dtype=jnp.bfloat16, use_bias=True)
    x = jax.ShapeDtypeStruct((8 * TOKENS, 2880), "bfloat16", sharding=NamedSharding(mesh, P("ep")))

    def step(params, state, x):
        biases = {name: params[name] for name in ("gate_up_bias", "down_bias")}
        return jax.vjp(lambda biases: layer(params | biases, state, x)[0], biases)[1](x)

    text = jax.jit(step).lower(*arrays_of(layer), x).compile().as_text()
    assert "hopper_multiply_outer" in expert_kernels(text)
    assert not re.findall(r"= \(.*\[32,2880,\d+\].*custom-call\(", text)


def arrays_of(layer):
    def on_mesh(x, sharding):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    key = jax.eval_shape(jax.random.key, 0)
    return jax.tree.map(on_mesh, jax.eval_shape(layer.init, key), layer.shardings())


@pytest.mark.parametrize(
    "sizes", [{"ep": 64}, {"fsdp": 4, "ep": 8, "tensor": 2}], ids=lambda sizes: "-".join(sizes)
)
def test_the_manual_gives_the_bytes_on_each_of_64_gpus(sizes):
    mesh, group = h100s(**sizes)
    axes = {f"{axis}_axis": axis for axis in sizes if axis != "ep"}
    options = {"router": moe.GroupLimitedRouter(), "shared_width": WIDTH}
    layer = moe.Layer(group, WIDTH, param_dtype=jnp.bfloat16, **options, **axes)
    params, state = arrays_of(layer)
    by_token = NamedSharding(mesh, P(tuple(axis for axis in sizes if axis != "tensor")))
    tokens = TOKENS * 64 // sizes.get("tensor", 1)
    x = jax.ShapeDtypeStruct((tokens, HIDDEN), jnp.bfloat16, sharding=by_token)

    @jax.jit(out_shardings=(by_token, (layer.shardings()[0], by_token)))
    def step(params, state, x, cotangent):
        y, pull_back = jax.vjp(lambda params, x: layer(params, state, x)[0], params, x)
        return y, pull_back(cotangent)

    compiled = step.lower(params, state, x, x).compile()
    stored = sum(
        x.dtype.itemsize * np.prod(x.sharding.shard_shape(x.shape)) for x in params.values()
    )
    temporary = compiled.memory_analysis().temp_size_in_bytes
    print(f"{stored >> 20} MiB of parameters, and {temporary >> 20} MiB temporary")
    name = ", ".join(f"{axis} {size}" for axis, size in sizes.items())
    row = re.search(rf"^\| {name} \|.*", (pages.ROOT / "docs/moe.md").read_text(), re.MULTILINE)
    written = [int(figure) for figure in re.findall(r"(\d+) MiB", row[0])]
    assert written == [stored >> 20, pytest.approx(temporary >> 20, rel=0.1)]


def test_fsdp_gathers_float32_parameters_rounded_and_sums_their_gradients_unrounded():
    mesh, group = h100s(1024, fsdp=2, ep=8)
    layer = moe.Layer(group, 384, dtype=jnp.bfloat16, fsdp_axis="fsdp")
    by_token = NamedSharding(mesh, P(("fsdp", "ep")))
    x = jax.ShapeDtypeStruct((16 * TOKENS, 1024), jnp.bfloat16, sharding=by_token)

    @jax.jit
    @jax.grad
    def step(params, state, x):
        y, _ = jax.lax.scan(lambda x, _: (layer(params, state, x)[0], None), x, length=2)
        return y.sum(dtype=jnp.float32)

    text = step.lower(*arrays_of(layer), x).compile().as_text()

    def dtypes(collective):
        results = re.findall(rf"= (.*?) {collective}(?:-start)?\(", text)
        return set(re.findall(r"(\w+)\[[\d,]*\b(?:384|768)\b", " ".join(results)))

    assert dtypes("all-gather") == {"bf16"}
    assert dtypes("reduce-scatter") == {"f32"}
    assert not re.findall(r"f32\[2,32,(?:1024,768|384,1024)\]", text)  # Kept by `scan`.
