"""The grouped GEMM against NumPy. Without a GPU, Pallas interprets the kernels."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import run
from harness import on_gpu
from jax.sharding import PartitionSpec as P

from jax_ep._core.jax_compat import HAS_PALLAS_TRITON
from jax_ep._experts import gemm
from jax_ep._experts.gemm import loops

ROWS, DEPTH, WIDTH = 300, 72, 136  # No tile divides any of them.
SIZES = [[130, 0, 1, 140], [0, 0, 0, 300], [0, 0, 0, 0], [128, 128, 0, 0], [3, 0, 2, 290]]


def through_autodiff(rows, kernels, sizes, cotangent):
    y, pull_back = jax.vjp(lambda *xs: gemm.grouped_gemm(*xs, sizes), rows, kernels)
    return y, *pull_back(cotangent)


def three_products(module, rows, kernels, sizes, cotangent, **options):
    return (
        module.multiply(rows, kernels, sizes, **options),
        module.multiply(cotangent, kernels, sizes, transposed=True, **options),
        module.sum_outer_products(rows, cotangent, sizes, **options),
    )


def kernels_alone(*operands):
    if not HAS_PALLAS_TRITON:
        pytest.skip("this jax has no Triton back end")
    return three_products(gemm.products, *operands, interpret=not on_gpu())


def loops_alone(*operands):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("ep",))
    products = functools.partial(three_products, loops)
    return jax.shard_map(products, mesh=mesh, in_specs=P("ep"), out_specs=P("ep"))(*operands)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("products", [through_autodiff, kernels_alone, loops_alone])
def test_products_are_exact_whatever_the_tail_holds(products, dtype):
    random, program = np.random.default_rng(0), jax.jit(products)
    for sizes in SIZES:
        rows, kernels, cotangent = (
            random.choice([-1.0, 1.0, 2.0], shape)
            for shape in ((ROWS, DEPTH), (len(sizes), DEPTH, WIDTH), (ROWS, WIDTH))
        )
        expected = np.zeros_like(cotangent), np.zeros_like(rows), np.zeros_like(kernels)
        for group, end in enumerate(np.cumsum(sizes)):
            own = slice(end - sizes[group], end)
            expected[0][own] = rows[own] @ kernels[group]
            expected[1][own] = cotangent[own] @ kernels[group].T
            expected[2][group] = rows[own].T @ cotangent[own]
        rows[sum(sizes) :] = cotangent[sum(sizes) :] = np.nan

        rows, kernels, cotangent = (x.astype(dtype) for x in (rows, kernels, cotangent))
        results = program(rows, kernels, np.int32(sizes), cotangent)
        for found, wanted in zip(results, expected, strict=True):
            assert found.dtype == dtype
            np.testing.assert_array_equal(found, wanted.astype(dtype))


def test_wrong_operands_are_refused():
    rows, kernels, sizes = jnp.ones((4, 2)), jnp.ones((3, 2, 5)), jnp.ones(3, int)
    with pytest.raises(TypeError, match="float32 rows and bfloat16 kernels"):
        gemm.grouped_gemm(rows, kernels.astype(jnp.bfloat16), sizes)
    with pytest.raises(ValueError, match=r"group sizes \(2,\)"):
        gemm.grouped_gemm(rows, kernels, sizes[:2])


@pytest.mark.gpu
@pytest.mark.quick
def test_on_the_gpu():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    assert "5 passed" in run([*command, "-k", "not kernels_alone"], JAX_PLATFORMS="cuda")
