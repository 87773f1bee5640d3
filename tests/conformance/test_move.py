"""`balance.move`, by each of its transports."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import Setup
from jax import lax
from moves import moved, moved_back, on_every_rank

from jax_ep import balance


def placements(ranks, *shapes):
    """With replicas, also within a rank, with empty slots, and with experts that one lacks."""
    experts = ranks.random.integers(1, min(map(np.prod, shapes)) + 1)
    return [ranks.random.integers(-1, experts, shape, np.int32) for shape in shapes]


@pytest.mark.ranks(4)
def test_random_moves_and_their_derivatives_match_numpy(ranks, transport):
    group = ranks.group(num_experts=8, top_k=2, hidden=8, max_tokens=2)

    @ranks.compile
    def calls(x, steps, cotangent, old, new):
        def move(x):
            return balance.move((x, steps), old, new, group)

        y, backward, steps_after = jax.vjp(move, x, has_aux=True)
        tangent = jax.jvp(move, (x,), (2 * x,))[1][0]
        return jnp.where(jnp.isnan(y), 99, y), steps_after, tangent, backward(cotangent)[0]

    for _ in range(40):
        old, new = placements(ranks, (4, 3), (4, 4))
        # Five rows of 1 KiB, so three calls.
        x, dy = (ranks.small_integers(n, 7, 151, dtype=np.float32) for n in (3, 4))
        steps = ranks.small_integers(3, dtype=np.int8, limit=100)
        values = moved(x, old, new, 99), moved(steps, old, new, -128)
        expected = *values, moved(2 * x, old, new), moved_back(dy, old, new)
        ranks.assert_equal(calls(x, steps, dy, *on_every_rank(ranks, old, new)), expected)


@pytest.mark.ranks(2, setups=[Setup()])
def test_nibbles_and_every_other_dtype_move_bit_for_bit(ranks, transport):
    group = ranks.group(num_experts=2, top_k=1, hidden=8, max_tokens=4)
    old, new = np.array([[0, 1], [2, 3]]), np.array([[0, 3, 1], [-1, 2, 0]])
    halves = ranks.random.integers(2**16, size=(2, 2, 4096), dtype=np.uint16)
    floats = {
        "bfloat16": halves,
        "float16": halves,
        "float32": halves.view(np.uint32),
        "float8_e5m2": halves.view(np.uint8),
        "float4_e2m1fn": (halves % 16).astype(jnp.uint4),
    }
    others = [halves % 2 == 0, (halves % 8).astype(jnp.int4), (halves * 1j).astype(np.complex64)]

    def call(floats, others):
        values = {name: lax.bitcast_convert_type(x, name) for name, x in floats.items()}
        values, others, empty = balance.move((values, others, others[0][:, :0]), old, new, group)
        assert empty.shape == (3, 0)
        return {n: lax.bitcast_convert_type(x, floats[n].dtype) for n, x in values.items()}, others

    expected = jax.tree.map(lambda x: moved(x, old, new), (floats, others))
    ranks.assert_equal(jax.jit(ranks.mapped(call))(*ranks.put((floats, others))), expected)


@pytest.mark.ranks(3, setups=[Setup()])
def test_layers_move_under_vmap_and_scan(ranks, transport):
    group = ranks.group(num_experts=3, top_k=2, hidden=8, max_tokens=4)
    old = np.array([[0, 1], [2, 3], [4, 0]], np.int32)
    news = np.array([[[4, 1], [0, 0], [2, 3]], old], np.int32)
    x = ranks.small_integers(2, 2, 5, dtype=np.float32)

    def move(x, new):
        return balance.move(x, old, new, group)

    def calls(x, news):
        ways = [
            lambda x: jax.vmap(move)(x, news),
            lambda x: lax.map(lambda each: move(*each), (x, news)),
            lambda x: jax.vmap(move, (0, None))(x, news[0]),
        ]
        return [(way(x), jax.grad(lambda x, way=way: (way(x) ** 2).sum())(x)) for way in ways]

    def expected(news):
        ys = [moved(x[:, n], old, new) for n, new in enumerate(news)]
        gradients = [moved_back(2 * y, old, new) for y, new in zip(ys, news, strict=True)]
        return np.stack(ys, 1), np.stack(gradients, 1)

    actual = ranks.run(calls, x, *on_every_rank(ranks, news))
    ranks.assert_equal(actual, [expected(news), expected(news), expected(news[[0, 0]])])
