"""The operations as custom calls, handled in csrc/gemm/handlers.cc.

Each takes a `Call` and the operation's options, and returns None if its kernels cannot serve it.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ep._core.checks import round_up
from jax_ep._core.constants import BOX_LINES, COLUMNS_PER_TERM, VECTOR_BYTES
from jax_ep._experts.activations import ClampedSwiGLU, Gating
from jax_ep._runtime import extension

Type = jax.ShapeDtypeStruct
_SCRATCH = Type((1,), np.int32)
_TF32 = None, "default", "bfloat16", "high", "tensorfloat32"  # The precisions that it meets.


def paths_for(devices: Iterable[Any]) -> list[str]:
    """Those that all of the devices can take, the fastest first."""
    capabilities = {float(getattr(each, "compute_capability", 0)) for each in devices}
    can_run = {"hopper": capabilities == {9}, "portable": min(capabilities) >= 8}
    return [
        path
        for path, ok in can_run.items()
        if ok and f"jax_ep_gemm_{path}_multiply" in extension.gemm_targets()
    ]


def fuses(devices: Iterable[Any], kernels: Type) -> bool:
    return "hopper" in paths_for(devices) and kernels.shape == _aligned(kernels)


class Call(NamedTuple):
    path: str
    operands: Sequence[jax.Array]  # The sizes, the rows, and others.
    results: Sequence[Type]
    precision: str | None
    yields: bool  # See `operation.yielding_sms`.

    def plain(self, name: str, **attributes: Any) -> Any:
        """A product that both paths have. Rows that are not whole vectors are padded."""
        if self._is_float32 and not (self.path == "portable" and self.precision in _TF32):
            return None
        (sizes, *arrays), (result,) = self.operands, self.results
        padded = [
            jnp.pad(x, [(0, new - old) for new, old in zip(_aligned(x), x.shape, strict=True)])
            for x in arrays
        ]
        whole = self._replace(operands=[sizes, *padded])
        (y,) = whole._launch(name, [Type(_aligned(result), result.dtype)], attributes)
        return [y[tuple(map(slice, result.shape))]]

    def fused(self, name: str, results: Sequence[Type] = (), **attributes: Any) -> Any:
        """One that only Hopper has. Its arrays of 32 bits are sizes, weights and scales."""
        arrays: list[Any] = [*self.operands, *self.results]
        is_aligned = all(x.shape[-1] == _aligned(x)[-1] for x in arrays if x.dtype.itemsize < 4)
        if self.path != "hopper" or self._is_float32 or not is_aligned:
            return None
        return self._launch(name, results or self.results, attributes)

    @property
    def _is_float32(self) -> bool:
        return jnp.float32 in (self.operands[1].dtype, self.results[0].dtype)

    def _launch(self, name: str, results: Sequence[Type], attributes: dict[str, Any]) -> Any:
        with jax.named_scope(f"jax_ep_gemm_{self.path}"):
            kernel = jax.ffi.ffi_call(f"jax_ep_gemm_{self.path}_{name}", [_SCRATCH, *results])
            return kernel(*self.operands, yields=self.yields, **attributes)[1:]


def multiply(call: Call, *, transposed: bool) -> Any:
    return call.plain("multiply", transposed=transposed, zero_tail=True)


def sum_outer_products(call: Call) -> Any:
    return call.plain("sum_outer_products")


def sum_over_parts(call: Call) -> Any:
    sizes, lefts, rights = (call.operands[i::3] for i in range(3))
    lengths = np.array([len(left) for left in lefts], np.int32)
    ends = jnp.stack(sizes, axis=1).clip(0, lengths).cumsum(0, dtype=jnp.int32)
    bounds = jnp.pad(jnp.minimum(ends, lengths), [(1, 0), (0, 0)])
    depths = round_up(jnp.diff(bounds, axis=0), BOX_LINES).sum(1, dtype=jnp.int32)
    left, right, *later = (rows for pair in zip(lefts, rights, strict=True) for rows in pair)
    return call._replace(operands=[depths, left, right, bounds, *later]).fused("sum_over_parts")


def project(call: Call, *, transposed: bool) -> Any:
    return call.fused("multiply", transposed=transposed, zero_tail=False)


def activate(call: Call, *, gating: Gating) -> Any:
    return call.fused("activate", **_attributes(gating))


def pull_back(call: Call, *, gating: Gating) -> Any:
    length, width = call.results[0].shape
    terms = Type((-(-width // COLUMNS_PER_TERM), length), jnp.float32)
    found = call.fused("pull_back", [*call.results[:2], terms], **_attributes(gating))
    # The terms add up in a fixed order. That of a reduction would depend on the shape.
    return found and [*found[:2], sum(found[2])]


def multiply_fp8(call: Call, *, transposed: bool, dtype: Any) -> Any:
    return call.fused("multiply_fp8", transposed=transposed)


def activate_fp8(call: Call, *, gating: Gating) -> Any:
    return call.fused("activate_fp8", **_attributes(gating))


def _aligned(x: Any) -> tuple[int, ...]:
    return x.shape[0], *(round_up(size, VECTOR_BYTES // x.dtype.itemsize) for size in x.shape[1:])


def _attributes(gating: Gating) -> dict[str, Any]:
    activation = gating.activation
    gate = {"alpha": 1.0, "limit": math.inf, "shift": 0.0}
    if isinstance(activation, ClampedSwiGLU):
        gate = {"alpha": activation.alpha, "limit": activation.limit, "shift": 1.0}
    return {"gate": jax.tree.map(np.float32, gate), "weighs_inputs": gating.weigh_inputs}
