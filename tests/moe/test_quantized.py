"""Quantised layers, against plain ones that hold what their weights stand for."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from moe_models import EXPLICIT, SHARDED, assert_close, make_group, make_mesh, normal

from jax_ep import Quantized, quantize
from jax_ep.moe import Layer

KEY, BF16 = jax.random.key(0), jnp.bfloat16


def small_layer(mesh, width=64, **options):
    return Layer(make_group(mesh, hidden=64, num_experts=4), width, **options)


def plain_weights(layer):
    shapes = jax.eval_shape(layer.init, KEY)[0]
    return {name: normal(*x.shape) / 8 for name, x in shapes.items()}


def test_four_bits_on_a_whole_mesh_give_the_results_of_their_values():
    """The routed and the shared experts have a format each."""
    options = {"shared_width": 64, "use_bias": True}
    plain = small_layer(make_mesh(ep=1), **options)
    formats = {"quantized": "mxfp4", "shared_quantized": "int4"}
    layer = small_layer(make_mesh(EXPLICIT, fsdp=2, ep=2, tensor=2), **options | formats | SHARDED)
    weights, x = plain_weights(plain), normal(8, 64)
    arrays = layer.load(weights)
    exported = layer.export(*arrays)
    for name in ("gate_up", "down", "shared_gate_up", "shared_down"):
        pair = [np.array(exported[each], ndmin=3) for each in (name, name + "_scales")]
        stored = Quantized.from_arrays(*pair, "int4" if "shared" in name else "mxfp4")
        assert_close(stored, quantize(np.array(weights[name], ndmin=3), stored.format.name), 0)
        weights[name] = jax.jit(Quantized.dequantize)(stored).reshape(weights[name].shape)
    assert_close(layer(*arrays, x), plain(*plain.load(weights), x))
    assert_close(layer.load(exported), arrays, tolerance=0)
    scales = arrays[1]["gate_up_scales"]
    assert scales.addressable_shards[0].data.size == scales.size // 8


@pytest.mark.parametrize(("format", "parts"), [("fp8_channel", 2), ("fp8_pow2", 1)])
def test_fp8_rounds_its_rows_as_its_format_says(format, parts):
    """Tensor parallelism cuts each row of `down`, whose scale is that of the whole row."""
    mesh = make_mesh(ep=1, tensor=parts)
    layer = small_layer(mesh, 256, quantized=format, tensor_axis="tensor")
    weights, x = plain_weights(small_layer(mesh, 256)), normal(8, 64)
    y, _, (ids, shares, *_) = layer(*layer.load(weights), x, return_routing=True)

    def rounded(rows):
        pair = oracle.quantize(np.float32(rows), format == "fp8_pow2")
        return oracle.dequantize(*pair, np.float32)

    widen = jax.jit(lambda x: quantize(x, format).dequantize())
    gate_up, down = (np.asarray(widen(weights[name]))[ids] for name in ("gate_up", "down"))
    gate, up = np.split(np.einsum("th,tkhw->tkw", rounded(x), gate_up), 2, -1)
    inner = rounded((gate / (1 + np.exp(-gate)) * up).reshape(16, -1)).reshape(8, 2, -1)
    assert_close(y, np.einsum("tk,tkw,tkwh->th", shares, inner, down), tolerance=2e-3)


@pytest.mark.parametrize("format", ["int4", "fp8_channel"])
def test_a_call_never_widens_all_experts(format):
    """All of them in bfloat16 would take 96 MiB, and one takes 3 MiB in float32."""
    group = make_group(make_mesh(ep=1), hidden=512, num_experts=64)
    layer = Layer(group, 512, quantized=format)
    arguments = *jax.eval_shape(layer.init, KEY), jax.ShapeDtypeStruct((4, 512), BF16)
    memory = jax.jit(layer).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 12 * 2**20


def test_gate_and_up_that_were_quantised_apart_are_not_taken_for_one_matrix():
    layer = small_layer(make_mesh(ep=2), 200, quantized=True)
    shapes = jax.eval_shape(layer.init, KEY)
    weights = {name: np.ones(x.shape, x.dtype) for name, x in (shapes[0] | shapes[1]).items()}
    with pytest.raises(ValueError, match="quantised apart, pad the width"):
        layer.load(weights | {"gate_up_scales": np.ones((4, 2, 2, 1), np.float32)})


def test_one_format_of_four_bits_is_not_taken_for_the_other():
    ours, theirs = (small_layer(make_mesh(ep=2), quantized=each) for each in ("int4", "mxfp4"))
    params, state = jax.eval_shape(theirs.init, KEY)
    for use in (ours.load, lambda arrays: ours(arrays, {}, normal(4, 64))):
        with pytest.raises(TypeError, match="`gate_up_scales` has dtype uint8"):
            jax.eval_shape(use, params | state)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"quantized": "nf4"}, "`quantized` is 'nf4', but must be one of"),
        ({"quantized": "int4", "width": 48}, "`width` is 48, but 'int4' weights need whole blocks"),
        ({"quantized": "mxfp4", "fsdp_axis": "fsdp"}, "Use a multiple of 128, or fewer devices"),
        ({"shared_quantized": "int4", "shared_width": 8}, "`shared_width` is 8"),
    ],
)
def test_a_format_that_cannot_work_is_refused(options, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        small_layer(make_mesh(fsdp=4, ep=2), **options)
