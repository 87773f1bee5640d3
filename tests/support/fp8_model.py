"""What `compute="fp8"` computes, in NumPy, with each of its roundings."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from harness import on_gpu
from moe_models import normal

TINY = 2.0**-60
# Sums in another order may tip a few roundings. Leaving a whole step's out costs about 0.02.
TOLERANCE = 0.002


def rounded(x, height, width, smallest=1e-4, power_of_two=False):
    result = np.zeros_like(x)
    for i in range(0, len(x), height):
        for j in range(0, x.shape[1], width):
            block = x[i : i + height, j : j + width]
            amax, is_weights = np.float32(max(abs(block).max(), smallest)), height == width
            scale = amax * np.float32(1 / 448) if is_weights else amax / np.float32(448)
            scale = 2 ** np.ceil(np.log2(scale)) if power_of_two else scale
            values = (block * (1 / scale) if is_weights else block / scale).astype(
                jnp.float8_e4m3fn
            )
            result[i : i + height, j : j + width] = values.astype(np.float32) * scale
    return result


def one_expert(x, weights, d_y, gate_up, down, dtype=np.float32):
    """Its result, and the gradients of its rows, routing weights and matrices."""
    backward = functools.partial(rounded, smallest=1e-28, power_of_two=True)

    def stored(x):
        return x.astype(dtype).astype(np.float32)

    widened = np.float32 if on_gpu() else stored  # The kernels multiply FP8 as it is.
    x, (gate_up, down) = (
        rounded(x, 1, 128),
        (widened(rounded(w, 128, 128)) for w in (gate_up, down)),
    )
    gate, up = np.split(stored(widened(x) @ gate_up), 2, 1)
    sigmoid = 1 / (1 + np.exp(-gate))
    inner, d_y = gate * sigmoid * up, backward(d_y, 1, 128)
    d_inner = stored(d_y @ down.T)
    slopes = up * sigmoid * (1 + gate * (1 - sigmoid)), gate * sigmoid
    d_first = stored(np.hstack([weights * d_inner * slope for slope in slopes]))
    return (
        weights * rounded(inner, 1, 128) @ down,
        backward(d_first, 1, 128) @ gate_up.T,
        (d_inner * inner).sum(1),
        backward(x, 128, 1).T @ backward(d_first, 128, 1),
        backward(stored(weights * inner), 128, 1).T @ backward(d_y, 128, 1),
    )


def model(ids, d_y, x, weights, gate_up, down, dtype=np.float32):
    y, d_x, d_weights, d_gate_up, d_down = map(np.zeros_like, (x, x, weights, gate_up, down))
    for e in np.unique(ids[ids >= 0]):
        t, k = np.nonzero(ids == e)
        results = one_expert(x[t], weights[t, k, None], d_y[t], gate_up[e], down[e], dtype)
        y[t] += results[0]
        d_x[t] += results[1]
        d_weights[t, k], d_gate_up[e], d_down[e] = results[2:]
    return y, d_x, d_weights, d_gate_up, d_down


def assert_near(found, wanted, tolerance=TOLERANCE):
    pairs = zip(*(map(np.float64, jax.tree.leaves(x)) for x in (found, wanted)), strict=True)
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]
    np.testing.assert_array_less(errors, tolerance)


def inputs(tokens=300, hidden=144, width=136):
    """Expert 0 has one row, 1 all tokens, 2 none, and 3 some. The rows differ in size."""
    ids = np.stack([np.ones(tokens, int), np.where(np.arange(tokens) % 4, -1, 3)], 1)
    ids[5, 1] = 0
    x, d_y = normal(2, tokens, hidden) * np.exp(normal(2, tokens, 1) / 2)
    gate_up, down = normal(4, hidden, 2 * width) / 12, normal(4, width, hidden) / 12
    return ids, TINY * d_y, x, normal(tokens, 2), gate_up, down
