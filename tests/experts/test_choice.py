"""Which kernel each product gets on which card, and the reasons that users are given."""

import importlib
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from activations import ACTIVATIONS, count_halves
from jax.sharding import PartitionSpec as P
from weight_formats import MANY

import jax_ep
from jax_ep._experts import operation
from jax_ep._runtime import extension

BF16 = jnp.bfloat16
needs_kernels = pytest.mark.skipif(
    not any("hopper" in kernel for kernel in extension.gemm_kernels()),
    reason="built without Hopper's kernels",
)


@pytest.fixture
def card(request, monkeypatch):
    """Programs are lowered with that card's custom calls, though the devices are CPUs."""
    devices = [types.SimpleNamespace(compute_capability=getattr(request, "param", "9.0"))]
    lower = operation.Operation._run
    monkeypatch.setattr(operation.Operation, "_run", lambda self, _, *xs: lower(self, devices, *xs))


def step(name="silu", dtype=BF16, width=16, fp8=(), bias=False, param_dtype=None, **options):
    """A function that takes both passes, and its arguments."""
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("ep",))
    group = jax_ep.Group(mesh, "ep", num_experts=2, top_k=1, hidden=16, max_tokens=4)
    shapes = {"gate_up": (2, 16, count_halves(name) * width), "down": (2, width, 16)}
    shapes |= {"gate_up_bias": (2, 2 * width), "down_bias": (2, 16)} if bias else {}
    experts = {name: np.ones(shape, param_dtype or dtype) for name, shape in shapes.items()}
    for each in fp8:
        experts[each] = experts[each].astype(jnp.float8_e4m3fn), np.ones((2, 1, 1), np.float32)
    options = {"activation": ACTIVATIONS[name][0]} | options

    @jax.shard_map(mesh=mesh, in_specs=P("ep"), out_specs=P("ep"))
    def both_passes(x, experts):
        def layer(x, trained):
            routing = jnp.zeros((4, 1), int), jnp.ones((4, 1))
            return jax_ep.expert_mlp(x, *routing, group=group, **experts | trained | options)

        y, backward = jax.vjp(layer, x, {n: w for n, w in experts.items() if n not in fp8})
        return backward(y)

    return both_passes, np.ones((4, 16), dtype), experts


def report(**options):
    return jax_ep.kernel_report(*step(capacity=MANY, **options))


@needs_kernels
@pytest.mark.parametrize("name", ["gelu", "ungated squared_relu", "DeepSeek-V4's clamp"])
@pytest.mark.parametrize("fp8", [(), ("gate_up", "down")], ids=["bfloat16", "FP8"])
def test_every_product_has_a_kernel_on_hopper(name, fp8, card):
    lines = report(name=name, fp8=fp8).splitlines()
    assert len(lines) == 5 - bool(fp8)
    assert all(line.endswith("runs on the hopper kernel.") for line in lines)


@needs_kernels
@pytest.mark.parametrize("options", [{}, {"parts": 2, "param_dtype": np.float32}], ids=str)
def test_the_products_of_the_weights_take_the_biases_gradients(options, card):
    lines = report(bias=True, **options)
    assert "definition" not in lines
    assert "`multiply_outer_biased" in lines
    assert "`down_backward_biased` runs on the hopper kernel." in lines


@needs_kernels
@pytest.mark.parametrize("options", [{}, {"width": 128, "bias": True, "parts": 2}], ids=str)
def test_training_in_fp8_runs_on_kernels_alone(options, card):
    with jax.default_matmul_precision("highest"):
        lines = report(compute="fp8", param_dtype=np.float32, **options).splitlines()
    assert not any("definition" in line for line in lines)
    assert "`multiply_outer_fp8` runs on the hopper kernel." in lines


@needs_kernels
@pytest.mark.parametrize(
    ("card", "kernel"),
    [
        ("9.0", "`multiply_outer_unrounded` runs on the hopper"),
        ("8.0", "`multiply_outer` runs on the portable"),
    ],
    indirect=["card"],
)
def test_float32_weights_have_a_kernel_for_their_gradient(card, kernel):
    assert kernel in report(param_dtype=np.float32)


@needs_kernels
@pytest.mark.parametrize(
    ("card", "options", "words"),
    [
        (
            "10.0",
            {},
            "`activate` runs on the portable kernel.\n  The hopper kernels do not run",
        ),
        ("7.5", {}, "The portable kernels do not run on compute capability 7.5."),
        ("8.9", {"fp8": ("gate_up", "down")}, "There is no portable kernel for it in bfloat16."),
        (
            "9.0",
            {"dtype": np.float32},
            "portable kernel.\n  There is no hopper kernel for it in float32",
        ),
        (
            "9.0",
            {"width": 12},
            f"`inner` has shape ({MANY}, 12), whose last axis is no multiple of 8.",
        ),
        ("9.0", {"fp8": ("gate_up",)}, "different formats.\n`multiply_fp8` runs on the hopper"),
        ("9.0", {"bias": True, "weigh_inputs": True}, "lack `weigh_inputs` with `gate_up_bias`"),
        ("9.0", {"activation": jnp.tanh}, "function of your own.\n`multiply` runs on the hopper"),
        ("9.0", {"grouped_gemm": jax.lax.ragged_dot}, "It has none of jax_ep's products."),
    ],
    indirect=["card"],
)
def test_the_report_gives_the_reason(card, options, words):
    assert words in report(**options)


@needs_kernels
@pytest.mark.parametrize(
    ("format", "kernel"),
    [("mxfp4", "4bit"), ("int4", "4bit"), ("fp8_pow2", "fp8"), ("fp8_channel", "fp8")],
)
def test_every_format_has_fused_kernels_on_hopper(format, kernel, card):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("ep",))
    group = jax_ep.Group(mesh, "ep", num_experts=2, top_k=1, hidden=32, max_tokens=MANY)
    layer = jax_ep.moe.Layer(group, 32, quantized=format)
    arrays = jax.eval_shape(layer.init, jax.random.key(0))
    lines = jax_ep.kernel_report(layer, *arrays, np.ones((MANY, 32), BF16)).splitlines()
    for name in ("activate", "multiply"):
        assert f"`{name}_{kernel}_transposed` runs on the hopper kernel." in lines


@needs_kernels
@pytest.mark.parametrize(
    ("rows", "groups", "context", "is_few"),
    [
        (128, 2, {}, True),
        (129, 2, {}, False),
        (512, 1, {}, True),
        (8, 1025, {}, False),
        (8, 2, {"yields": True}, False),
        (4096, 2, {"expected_rows": 8}, True),
    ],
)
def test_few_rows_have_a_kernel_of_their_own(rows, groups, context, is_few, card, monkeypatch):
    kernels = extension.gemm_kernels() | {(90, 90, "hopper", "multiply_few", "bfloat16")}
    monkeypatch.setattr(extension, "gemm_kernels", lambda: kernels)
    operands = np.ones((rows, 8), BF16), np.ones((groups, 8, 8), BF16), np.ones(groups, int)
    with operation.operations_with(**context):
        assert ("`multiply_few`" in jax_ep.kernel_report(jax_ep.grouped_gemm, *operands)) == is_few


@needs_kernels
def test_a_precision_that_tf32_misses_is_a_reason(card):
    with jax.default_matmul_precision("highest"):
        assert "the precision is 'highest'" in report(dtype=np.float32)


def test_the_report_is_the_same_when_asked_again():
    function, *arguments = step()
    reports = {jax_ep.kernel_report(function, *arguments) for function in [jax.jit(function)] * 2}
    assert len(reports) == 1
    assert "`activate` runs on its definition in JAX.\n  The devices are not GPUs." in reports.pop()


@needs_kernels
def test_the_handler_accepts_what_it_is_given(card):
    """On a CPU, its first argument, the CUDA stream, must be the only one that it lacks."""
    for name, handler in importlib.import_module("jax_ep._gemm").ffi_handlers().items():
        jax.ffi.register_ffi_target(name, handler, platform="cpu")
    function, *arguments = step()
    with pytest.raises((ValueError, RuntimeError), match=r"bad operands at: 0\)"):
        jax.block_until_ready(jax.jit(function)(*arguments))
