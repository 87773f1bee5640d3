"""The two grouped products as bilinear primitives, which transpose into each other.

A path is a module with both: `pallas` on NVIDIA GPUs if jax can compile it, and `loops` anywhere.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_ep._core.jax_compat import (
    HAS_PALLAS_TRITON,
    aval_like,
    matmul_precision,
    run_eagerly,
    vary_together,
)
from jax_ep._core.vmap import batch_by_looping, map_own_stages


def gpu_path() -> str:
    """Triton needs Ampere or later."""
    is_old = any(float(getattr(each, "compute_capability", 8)) < 8 for each in jax.local_devices())
    return "pallas" if HAS_PALLAS_TRITON and not is_old else "loops"


def multiply(rows: jax.Array, kernels: jax.Array, sizes: jax.Array) -> jax.Array:
    precision = matmul_precision()  # By the time of lowering, the caller's `with` is over.
    return _bind(
        multiply_p, rows, kernels, sizes, transposed=False, precision=precision, stage_dims=0
    )


def _bind(primitive: Primitive, *operands: jax.Array, **params: Any) -> jax.Array:
    return primitive.bind(*vary_together(operands, ()), **params)


def _primitive(name: str, result_shape: Callable[..., tuple[int, ...]]) -> Primitive:
    """`stage_dims` counts leading axes of every operand, from `vmap` on explicit mesh axes."""
    primitive = Primitive(f"jax_ep_{name}")
    bind = functools.partial(_bind, primitive)
    primitive.def_impl(functools.partial(run_eagerly, primitive))

    @primitive.def_abstract_eval
    def _(*avals: Any, precision: Any, stage_dims: int, **options: Any) -> Any:
        shape = result_shape(*(x.shape[stage_dims:] for x in avals), **options)
        return aval_like(avals[0], shape, avals[0].dtype, stage_dims)

    def batch(operands: Any, axes: Any, *, stage_dims: int, **params: Any) -> Any:
        one, stacked = (
            functools.partial(bind, stage_dims=dims, **params)
            for dims in (stage_dims, stage_dims + 1)
        )
        return batch_by_looping(one, stacked, operands, axes), 0

    def run(path: str, *operands: Any, precision: Any, stage_dims: int, **options: Any) -> Any:
        if stage_dims:
            one = functools.partial(bind, precision=precision, stage_dims=stage_dims - 1, **options)
            return map_own_stages(one, operands, [True] * len(operands))
        products = importlib.import_module(f".{path}", __package__)  # Pallas is slow to import.
        with jax.named_scope(f"jax_ep_gemm_{path}"), jax.default_matmul_precision(precision):
            return getattr(products, name)(*operands, **options)

    on_gpu = mlir.lower_fun(lambda *xs, **params: run(gpu_path(), *xs, **params), False)
    mlir.register_lowering(primitive, on_gpu, platform="cuda")
    mlir.register_lowering(primitive, mlir.lower_fun(functools.partial(run, "loops"), False))
    batching.primitive_batchers[primitive] = batch
    ad.defjvp(
        primitive,
        lambda dot, _, right, sizes, **params: bind(dot, right, sizes, **params),
        lambda dot, left, _, sizes, **params: bind(left, dot, sizes, **params),
        None,
    )
    return primitive


multiply_p = _primitive(
    "multiply", lambda rows, kernels, _, transposed: (rows[0], kernels[1 if transposed else 2])
)
sum_outer_products_p = _primitive(
    "sum_outer_products", lambda left, right, sizes: (sizes[0], left[1], right[1])
)


def _transpose_multiply(
    cotangent: Any, rows: Any, kernels: Any, sizes: jax.Array, *, transposed: bool, **params: Any
) -> tuple[Any, ...]:
    if type(cotangent) is ad.Zero:
        return None, None, None
    if ad.is_undefined_primal(rows):
        back = _bind(multiply_p, cotangent, kernels, sizes, transposed=not transposed, **params)
        return back, None, None
    pair = (cotangent, rows) if transposed else (rows, cotangent)
    return None, _bind(sum_outer_products_p, *pair, sizes, **params), None


def _transpose_outer_products(
    cotangent: Any, left: Any, right: Any, sizes: jax.Array, **params: Any
) -> tuple[Any, ...]:
    if type(cotangent) is ad.Zero:
        return None, None, None
    if ad.is_undefined_primal(left):
        return _bind(multiply_p, right, cotangent, sizes, transposed=True, **params), None, None
    return None, _bind(multiply_p, left, cotangent, sizes, transposed=False, **params), None


ad.primitive_transposes[multiply_p] = _transpose_multiply
ad.primitive_transposes[sum_outer_products_p] = _transpose_outer_products
