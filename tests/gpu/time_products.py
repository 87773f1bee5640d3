"""Times each product of a gated MLP on one GPU, against XLA's dense product in the same run.

python tests/gpu/time_products.py [--experts 32] [--rows 32768] [--hidden 7168] [--width 2048]

The products take turns, since a GPU at its power limit changes its clock from second to second. The
dense product runs alone for over a second: in a short turn it would find the card cool.
"""

import argparse
import functools
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jax_ep._core import fp8
from jax_ep._experts import cuda, fused, gemm
from jax_ep._experts.activations import Gating
from jax_ep._experts.weights import BlockScaled, transpose_fp8

TURNS, CALLS, SIDE = 5, 20, 8192


def normal(*shape):
    return jax.random.normal(jax.random.key(sum(shape)), shape, jnp.bfloat16)


def compiled(function, *operands, **options):
    program = jax.jit(functools.partial(function, **options)).lower(*operands).compile()
    return functools.partial(program, *operands)


def products(experts, rows, hidden, width):
    """Each one's operations, and a call of it."""
    sizes = jnp.int32(np.random.default_rng(0).multinomial(rows, [1 / experts] * experts))
    x, inner, projected = (normal(rows, n) for n in (hidden, width, 2 * width))
    gate_up = normal(experts, hidden, 2 * width) / hidden**0.5
    down, weights = normal(experts, width, hidden) / width**0.5, jnp.full(rows, 0.125)
    rows8, kernels8 = jax.jit(lambda x, k: (fp8.quantize(x, False), BlockScaled.quantize(k)))(
        x, gate_up
    )
    in_fp8 = functools.partial(fused.multiply_fp8, dtype=jnp.bfloat16)
    unit, gating = 2 * rows * hidden * width, Gating()

    def case(units, operation, *operands, **options):
        return units * unit, compiled(operation, sizes, *operands, **options)

    cases = {
        "gate and up, activated": case(2, fused.activate, x, gate_up, weights, None, gating=gating),
        "down": case(1, fused.project, inner, down, None, transposed=False),
        "through down and the activation": case(
            1, fused.pull_back, x, down, projected, weights, None, gating=gating
        ),
        "the rows' gradient": case(2, fused.project, projected, gate_up, None, transposed=True),
        "gate_up's gradient": case(2, gemm.sum_outer_products, x, projected),
        "down's gradient": case(1, gemm.sum_outer_products, inner, x),
        "FP8: gate and up": case(2, in_fp8, rows8, transpose_fp8(*kernels8), transposed=True),
        "FP8: the same, plain pair": case(2, in_fp8, rows8, kernels8, transposed=False),
    }
    with mock.patch.object(cuda, "paths_for", return_value=["portable"]):
        jax.clear_caches()
        return cases | {
            "portable: gate and up": case(2, gemm.multiply, x, gate_up, transposed=False),
            "portable: the rows' gradient": case(
                2, gemm.multiply, projected, gate_up, transposed=True
            ),
            "portable: gate_up's gradient": case(2, gemm.sum_outer_products, x, projected),
        }


def seconds_of(call, calls=CALLS):
    call()
    jax.block_until_ready(call())
    start = time.perf_counter()
    for _ in range(calls):
        result = call()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"experts": 32, "rows": 32768, "hidden": 7168, "width": 2048}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    cases = products(**vars(parser.parse_args()))
    square = normal(SIDE, SIDE)
    dense = 2 * SIDE**3 / seconds_of(compiled(jnp.dot, square, square), 40 * CALLS)
    print(f"{'dense':42} {dense / 1e12:5.0f} TFLOP/s")
    turns = [[seconds_of(call) for _, call in cases.values()] for _ in range(TURNS)]
    for (name, (operations, _)), each in zip(cases.items(), np.median(turns, axis=0), strict=True):
        rate = operations / each
        print(f"{name:32} {each * 1e6:6.0f} us {rate / 1e12:5.0f} TFLOP/s {rate / dense:5.0%}")


if __name__ == "__main__":
    main()
