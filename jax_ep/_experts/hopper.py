"""The operations as Hopper's kernels, handled in csrc/experts/handlers.cc."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ep._core.constants import COLUMNS_PER_TERM, VECTOR_BYTES
from jax_ep._experts.activations import ClampedSwiGLU, Gating
from jax_ep._runtime import extension

Results = Sequence[jax.ShapeDtypeStruct]
_SCRATCH = jax.ShapeDtypeStruct((1,), np.int32)


def serves(devices: Iterable[Any]) -> bool:
    is_hopper = all(getattr(each, "compute_capability", None) == "9.0" for each in devices)
    return is_hopper and extension.has_hopper_kernels()


def takes(operands: Sequence[Any], results: Results) -> bool:
    """The second operand is the rows. Other arrays of 32 bits are sizes, weights and scales."""
    if 4 in (operands[1].dtype.itemsize, results[0].dtype.itemsize):
        return False
    arrays = [x for x in (*operands, *results) if x.dtype.itemsize < 4]
    return all(x.shape[-1] * x.dtype.itemsize % VECTOR_BYTES == 0 for x in arrays)


def multiply(results: Results, *operands: Any, transposed: bool) -> Any:
    return _call("multiply", results, operands, transposed=transposed, zero_tail=True)


def sum_outer_products(results: Results, *operands: Any) -> Any:
    return _call("sum_outer_products", results, operands)


def project(results: Results, *operands: Any, transposed: bool) -> Any:
    return _call("multiply", results, operands, transposed=transposed, zero_tail=False)


def activate(results: Results, *operands: Any, gating: Gating) -> Any:
    return _call("activate", results, operands, **_attributes(gating))


def pull_back(results: Results, *operands: Any, gating: Gating) -> Any:
    length, width = results[0].shape
    by_columns = jax.ShapeDtypeStruct((-(-width // COLUMNS_PER_TERM), length), jnp.float32)
    *arrays, terms = _call("pull_back", [*results[:2], by_columns], operands, **_attributes(gating))
    return *arrays, sum(terms)  # In a fixed order. That of a reduction would depend on the shape.


def multiply_fp8(results: Results, *operands: Any, dtype: Any) -> Any:
    return _call("multiply_fp8", results, operands)


def activate_fp8(results: Results, *operands: Any, gating: Gating) -> Any:
    return _call("activate_fp8", results, operands, **_attributes(gating))


def _attributes(gating: Gating) -> dict[str, Any]:
    activation = gating.activation
    gate = {"alpha": 1.0, "limit": math.inf, "shift": 0.0}
    if isinstance(activation, ClampedSwiGLU):
        gate = {"alpha": activation.alpha, "limit": activation.limit, "shift": 1.0}
    return {"gate": jax.tree.map(np.float32, gate), "weighs_inputs": gating.weigh_inputs}


def _call(name: str, results: Results, operands: Any, **attributes: Any) -> Any:
    extension.load_hopper_kernels()
    with jax.named_scope("jax_ep_gemm_hopper"):
        call = jax.ffi.ffi_call(f"jax_ep_gemm_{name}", [_SCRATCH, *results])
        return call(*jax.tree.leaves(operands), **attributes)[1:]
