"""The grouped GEMM against NumPy."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_path
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

from jax_ep import grouped_gemm

WIDTH = 136
SIZES = [[130, 0, 1, 140], [0, 0, 0, 300], [0, 0, 0, 0], [128, 128, 0, 0], [3, 0, 2, 290]]


@jax.jit
def products(*operands):
    def with_gradients(rows, kernels, sizes, cotangent):
        y, pull_back = jax.vjp(lambda *xs: grouped_gemm(*xs, sizes), rows, kernels)
        return y, *pull_back(cotangent)

    mesh = jax.sharding.Mesh(jax.devices()[:1], ("ep",))
    return jax.shard_map(with_gradients, mesh=mesh, in_specs=P("ep"), out_specs=P("ep"))(*operands)


@pytest.mark.parametrize(
    ("dtype", "depth", "scale", "suits_hopper"),
    [
        (jnp.bfloat16, 72, 1, True),
        (jnp.float32, 72, 1, False),
        (jnp.float16, 1, 1, True),
        pytest.param(jnp.float32, 777, 17, False, marks=pytest.mark.kernels),
        pytest.param(jnp.bfloat16, 776, 17, True, marks=pytest.mark.kernels),
    ],
)
def test_products_are_exact_whatever_the_tail_holds(dtype, depth, scale, suits_hopper):
    """No tile divides any axis."""
    random, length, width = np.random.default_rng(0), 300 * scale, WIDTH * min(scale, 9)
    for sizes in scale * np.array(SIZES):
        rows, kernels, cotangent = (
            random.choice([-1.0, 1.0, 2.0], shape)
            for shape in ((length, depth), (len(sizes), depth, width), (length, width))
        )
        expected = np.zeros_like(cotangent), np.zeros_like(rows), np.zeros_like(kernels)
        for group, end in enumerate(np.cumsum(sizes)):
            own = slice(end - sizes[group], end)
            expected[0][own] = rows[own] @ kernels[group]
            expected[1][own] = cotangent[own] @ kernels[group].T
            expected[2][group] = rows[own].T @ cotangent[own]
        rows[sum(sizes) :] = cotangent[sum(sizes) :] = np.nan

        rows, kernels, cotangent = (x.astype(dtype) for x in (rows, kernels, cotangent))
        operands = rows, kernels, np.int32(sizes), cotangent
        for found, wanted in zip(products(*operands), expected, strict=True):
            assert found.dtype == dtype
            np.testing.assert_array_equal(np.float32(found), np.float32(wanted.astype(dtype)))
    assert_path(products.lower(*operands), suits_hopper)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_other_gpus_get_the_same_products(dtype, request):
    random = np.random.default_rng(0)
    shapes = (900, 264), (4, 264, 392), (900, 392)
    rows, kernels, cotangent = (random.integers(-2, 3, shape).astype(dtype) for shape in shapes)
    operands = rows, kernels, np.int32([513, 0, 1, 300]), cotangent
    wanted = products(*operands)
    request.getfixturevalue("only_portable")
    assert_path(products.lower(*operands), suits_hopper=False)
    for ours, theirs in zip(products(*operands), wanted, strict=True):
        np.testing.assert_array_equal(np.float32(ours), np.float32(theirs))


@pytest.mark.parametrize(
    "sizes",
    [
        np.int32([2, -7, 2**31 - 1, 2**31 - 1]),
        np.uint32([2, 0, 2**31, 1]),
        np.int64([2, 1 - 2**32, 2**32, 1]),
        np.uint64([2, 0, 2**63 + 1, 1]),
    ],
    ids=lambda sizes: sizes.dtype.name,
)
def test_a_negative_size_counts_as_none_and_groups_end_with_the_rows(sizes):
    kernels = np.arange(1, 5, dtype=np.float16)[:, None, None] * np.eye(8, dtype=np.float16)
    y = grouped_gemm(np.ones((5, 8), np.float16), kernels, sizes)
    np.testing.assert_array_equal(y[:, 0], [1, 1, 3, 3, 3])


def small(*leading):
    random = np.random.default_rng(1)
    rows, kernels = (random.integers(1, 4, (*leading, *s)) for s in ((7, 3), (3, 3, 2)))
    return (
        rows.astype(np.float32),
        kernels.astype(np.float32),
        random.integers(3, size=(*leading, 3)),
    )


def in_numpy(rows, kernels, sizes):
    own = np.repeat(kernels, sizes, 0)
    return np.pad(
        np.einsum("mk,mkn->mn", rows[: len(own)], own), [(0, len(rows) - len(own)), (0, 0)]
    )


def test_both_modes_of_derivative_work_twice():
    rows, kernels, _ = small()
    function = jax.jit(lambda *operands: grouped_gemm(*operands, np.uint8([2, 0, 4])) ** 2)
    with jax.default_matmul_precision("highest"):
        check_grads(function, (rows, kernels), order=2, eps=1e-2)


@pytest.mark.parametrize(
    "axes", [(0, 0, 0), (1, None, None), (None, 2, None), (None, None, 0)], ids=str
)
def test_vmap_gives_what_each_element_gives(axes):
    stacks = [
        np.stack([x[0]] * 2) if axis is None else x for x, axis in zip(small(2), axes, strict=True)
    ]
    operands = [
        x[0] if a is None else np.moveaxis(x, 0, a) for x, a in zip(stacks, axes, strict=True)
    ]
    np.testing.assert_array_equal(
        jax.vmap(grouped_gemm, axes)(*operands), list(map(in_numpy, *stacks))
    )


def test_a_row_depends_on_no_other_group():
    rows, kernels, _ = small()
    wanted = in_numpy(rows, kernels, [2, 0, 3])
    kernels[:2] = rows[:2] = wanted[:2] = np.nan
    np.testing.assert_array_equal(grouped_gemm(rows, kernels, np.int32([2, 0, 3])), wanted)


@pytest.mark.parametrize(("m", "groups", "k", "n"), [(0, 2, 3, 4), (5, 0, 3, 4), (5, 2, 0, 4)])
def test_empty_operands_give_zeros(m, groups, k, n):
    y = grouped_gemm(jnp.ones((m, k)), jnp.ones((groups, k, n)), jnp.ones(groups, int))
    np.testing.assert_array_equal(y, np.zeros((m, n), np.float32), strict=True)


def test_the_program_keeps_the_precision_and_names_the_path():
    def exactly(*operands):
        with jax.default_matmul_precision("highest"):
            return grouped_gemm(*operands)

    traced = jax.jit(exactly).trace(*small())
    text = traced.lower(lowering_platforms=("cpu",)).as_text(debug_info=True)
    assert "HIGHEST" in text
    assert "jax_ep_gemm_loops" in text


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({1: np.ones((3, 3, 2), jnp.bfloat16)}, TypeError, "float32 rows and bfloat16 kernels"),
        ({0: np.ones((7, 3), np.int8)}, TypeError, "`rows` has dtype int8"),
        ({2: np.ones(3)}, TypeError, "`group_sizes` has dtype float32"),
        ({2: [1, 2, 3]}, TypeError, "`group_sizes` is a list"),
        ({2: np.ones(2, int)}, ValueError, "group sizes (2,)"),
        ({2: np.ones((), int)}, ValueError, "group sizes ()"),
        ({0: np.ones(3)}, ValueError, "rows (3,)"),
    ],
)
def test_wrong_operands_are_refused(change, error, words):
    with pytest.raises(error, match=re.escape(words)):
        grouped_gemm(*(dict(enumerate(small())) | change).values())
