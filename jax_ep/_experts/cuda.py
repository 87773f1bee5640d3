"""The operations as custom calls, handled in csrc/experts/handlers.cc."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ep._core.constants import COLUMNS_PER_TERM, VECTOR_BYTES
from jax_ep._core.jax_compat import compute_capability
from jax_ep._experts.activations import ClampedSwiGLU, Gating
from jax_ep._runtime import extension

Results = Sequence[jax.ShapeDtypeStruct]
Call = Callable[..., Sequence[jax.Array]]  # Of a kernel, by its name, on an operation's operands.
_SCRATCH = jax.ShapeDtypeStruct((1,), np.int32)
_TF32 = None, "default", "bfloat16", "high", "tensorfloat32"  # Precisions that it is enough for.


def paths_for(devices: Iterable[Any]) -> tuple[str, ...]:
    """Those that all of the devices can take, the fastest first."""
    capabilities = set(map(compute_capability, devices))
    can_run = {"hopper": capabilities == {9}, "portable": min(capabilities) >= 8}
    return tuple(
        path
        for path, ok in can_run.items()
        if ok and f"jax_ep_gemm_{path}_multiply" in extension.gemm_targets()
    )


def takes(path: str, operands: Sequence[Any], results: Results, precision: str | None) -> bool:
    """The second operand is the rows. Other arrays of 32 bits are sizes, weights and scales."""
    is_float32 = 4 in (operands[1].dtype.itemsize, results[0].dtype.itemsize)
    if path == "portable":
        return not is_float32 or precision in _TF32
    arrays = [x for x in (*operands, *results) if x.dtype.itemsize < 4]
    return not is_float32 and all(
        x.shape[-1] * x.dtype.itemsize % VECTOR_BYTES == 0 for x in arrays
    )


def multiply(call: Call, results: Results, *, transposed: bool) -> Any:
    return call("multiply", results, transposed=transposed, zero_tail=True)


def sum_outer_products(call: Call, results: Results) -> Any:
    return call("sum_outer_products", results)


def project(call: Call, results: Results, *, transposed: bool) -> Any:
    return call("multiply", results, transposed=transposed, zero_tail=False)


def activate(call: Call, results: Results, *, gating: Gating) -> Any:
    return call("activate", results, **_attributes(gating))


def pull_back(call: Call, results: Results, *, gating: Gating) -> Any:
    length, width = results[0].shape
    by_columns = jax.ShapeDtypeStruct((-(-width // COLUMNS_PER_TERM), length), jnp.float32)
    *arrays, terms = call("pull_back", [*results[:2], by_columns], **_attributes(gating))
    return *arrays, sum(terms)  # In a fixed order. That of a reduction would depend on the shape.


def multiply_fp8(call: Call, results: Results, *, dtype: Any) -> Any:
    return call("multiply_fp8", results)


def activate_fp8(call: Call, results: Results, *, gating: Gating) -> Any:
    return call("activate_fp8", results, **_attributes(gating))


def _attributes(gating: Gating) -> dict[str, Any]:
    activation = gating.activation
    gate = {"alpha": 1.0, "limit": math.inf, "shift": 0.0}
    if isinstance(activation, ClampedSwiGLU):
        gate = {"alpha": activation.alpha, "limit": activation.limit, "shift": 1.0}
    return {"gate": jax.tree.map(np.float32, gate), "weighs_inputs": gating.weigh_inputs}


def call_on(path: str, operands: Sequence[jax.Array]) -> Call:
    def call(name: str, results: Results, **attributes: Any) -> Any:
        with jax.named_scope(f"jax_ep_gemm_{path}"):
            kernel = jax.ffi.ffi_call(f"jax_ep_gemm_{path}_{name}", [_SCRATCH, *results])
            return kernel(*operands, **attributes)[1:]

    return call
