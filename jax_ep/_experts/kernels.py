"""Chooses among the kernels that csrc/gemm registered, and calls them."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Device
from jax.typing import DTypeLike

from jax_ep._core import fp8
from jax_ep._core.closures import closures_in
from jax_ep._core.constants import VECTOR_BYTES
from jax_ep._core.formats import GRADIENT_ROWS, POW2_ROWS, Encoding, Format
from jax_ep._core.quantized import Joined, Quantized, row_format
from jax_ep._experts.activations import Activation, ClampedSwiGLU
from jax_ep._runtime import extension

Type = jax.ShapeDtypeStruct
_MET_BY_TF32 = None, "default", "bfloat16", "high", "tensorfloat32"
_ROUND_TO_TF32 = "multiply", "multiply_transposed", "multiply_outer"
# The limits of the kernels for few rows: a group's mean rows, a lone group's rows, and the groups.
_FEW_ROWS, _FEW_LONE_ROWS, MOST_GROUPS_OF_FEW = 64, 512, 1024


class Choice(NamedTuple):
    """The kernel that one product runs on, and why each faster way was refused."""

    operation: str
    architecture: str | None  # "hopper" or "portable", or None for the definition in JAX.
    refusals: tuple[str, ...]

    def __str__(self) -> str:
        way = f"the {self.architecture} kernel" if self.architecture else "its definition in JAX"
        return "\n  ".join([f"`{self.operation}` runs on {way}.", *self.refusals])


class Refused(Exception):
    """No kernel can run the product."""


def choose(operation: str, dtype: str, devices: Sequence[Device], obstacle: str = "") -> Choice:
    """The fastest kernel that all of the devices can run. An `obstacle` rules out every one."""
    found = {round(10 * float(getattr(each, "compute_capability", 0))) for each in devices}
    if not any(found) or not (kernels := extension.gemm_kernels()):
        cause = "jax_ep was built without CUDA." if any(found) else "The devices are not GPUs."
        return Choice(operation, None, (cause,))
    refusals = []
    for oldest, newest, name in sorted({kernel[:3] for kernel in kernels}, reverse=True):
        if unfit := [each for each in found if not oldest <= each <= newest]:
            refusals.append(f"The {name} kernels do not run on compute capability {unfit[0] / 10}.")
        elif (oldest, newest, name, operation, dtype) not in kernels:
            refusals.append(f"There is no {name} kernel for it in {dtype}.")
        elif not obstacle:
            return Choice(operation, name, tuple(refusals))
    return Choice(operation, None, tuple(filter(None, [*refusals, obstacle])))


def vector_size(dtype: DTypeLike) -> int:
    """The kernels take only matrices whose rows hold a multiple of it."""
    return VECTOR_BYTES // np.dtype(dtype).itemsize


class Launch(NamedTuple):
    """Calls a kernel in the program that is being lowered, or raises `Refused`."""

    devices: Sequence[Device]
    record: Callable[[Choice], None]
    precision: str | None
    yields: bool
    zero_tail: bool = False
    obstacle: str = ""
    options: Mapping[str, float] = {}  # What `Call::option` finds.
    expected_rows: int | None = None
    dtype: DTypeLike | None = None  # The kernel's. By default, that of its first result.
    unused: tuple[int, ...] = ()  # The results that `mark_unused_results` found nothing to read.

    def __call__(self, operation: str, results: dict[str, Any], **operands: Any) -> list[Any]:
        """Returns a value for each of `results`."""
        activation = operands.get("activation") or Activation.of(jax.nn.silu)
        outputs = by_path(results)
        dtype = np.dtype(next(iter(outputs.values())).dtype if self.dtype is None else self.dtype)
        weights = operands.get("weights")
        options = format_options(weights, operands.get("format")) | {**self.options}
        is_forward = operation in ("multiply", "activate")
        operation += "_ungated" * (activation.halves == 1)
        if is_forward and self._has_few_rows(f"{operation}_few", dtype.name, operands):
            operation += "_few"
            options["rows_per_group"] = self._rows_per_group(operands)
        elif isinstance(weights, Quantized):
            format = weights.format
            operation += f"_{format.kernel or format.name}" + "_transposed" * weights.transposed
            if isinstance(rows := operands["rows"], Quantized):  # A step's scales lie together.
                operands["rows"] = dataclasses.replace(rows, scales=rows.scales.T)
        inputs = by_path(operands)
        obstacle = self.obstacle or self._find_obstacle(
            operation, operands, inputs | outputs, dtype
        )
        self.record(choice := choose(operation, dtype.name, self.devices, obstacle))
        if choice.architecture is None:
            raise Refused
        types, names = [Type((1,), np.int32), *outputs.values()], [*inputs, "scratch", *outputs]
        kernel = f"{choice.architecture}_{operation}_{dtype.name}"
        given = attributes(kernel, names, activation, options, self.yields, self.zero_tail)
        with jax.named_scope(scope := f"jax_ep_gemm_{choice.architecture}"):
            _, *arrays = jax.ffi.ffi_call(f"{scope}_{operation}", types)(*inputs.values(), **given)
        return jax.tree.unflatten(jax.tree.structure([*results.values()]), arrays)

    def _rows_per_group(self, operands: Any) -> float:
        rows = operands["rows"].shape[0] if self.expected_rows is None else self.expected_rows
        return rows / len(operands["sizes"])

    def _has_few_rows(self, kernel: str, dtype: str, operands: Any) -> bool:
        """Whether that kernel, which streams the weights, should run. Its bits are the same."""
        weights, groups = operands["weights"], len(operands["sizes"])
        if isinstance(weights, Quantized):
            if not (weights.transposed and weights.format.kernel):
                return False
            weights = weights.values
        return (
            not (self.yields or isinstance(weights, Joined))
            and groups <= MOST_GROUPS_OF_FEW
            and self._rows_per_group(operands) <= (_FEW_ROWS if groups > 1 else _FEW_LONE_ROWS)
            and choose(kernel, dtype, self.devices).architecture is not None
        )

    def _find_obstacle(
        self, operation: str, operands: Any, arrays: dict[str, Type], dtype: DTypeLike
    ) -> str:
        if row_format(operands.get("weights")) and not isinstance(operands["rows"], Quantized):
            return "The FP8 kernels need rows in FP8."
        if own := closures_in(operands):
            return f"The kernels do not have `{own[0].jaxpr.debug_info.func_name}`."
        is_tf32 = dtype == np.float32 and operation in _ROUND_TO_TF32
        if is_tf32 and self.precision not in _MET_BY_TF32:
            return f"The kernels round float32 to TF32, but the precision is {self.precision!r}."
        for name, x in arrays.items():
            is_matrix = x.ndim > 1 and (x.dtype == dtype or x.dtype.itemsize == 1)
            is_matrix &= not name.endswith(".scales")
            if is_matrix and x.shape[-1] % (size := vector_size(x.dtype)):
                return f"`{name}` has shape {x.shape}, whose last axis is no multiple of {size}."
        return ""


def format_options(weights: Any, result: Format | None) -> dict[str, float]:
    """What a product must be told of its weights' format, and of its result's."""
    encoding = weights.format.encoding if isinstance(weights, Quantized) else Encoding.PLAIN
    return {
        "format": encoding,
        "power_of_two": result in (POW2_ROWS, GRADIENT_ROWS),
        "smallest_amax": fp8.SMALLEST_GRADIENT_AMAX
        if result == GRADIENT_ROWS
        else fp8.SMALLEST_AMAX,
    }


def attributes(
    kernel: str,
    names: Sequence[str],
    activation: Activation,
    options: Mapping[str, float],
    yields: bool = False,
    zero_tail: bool = False,
) -> dict[str, Any]:
    """Those of a custom call, as csrc/gemm/ffi_call.h reads them."""
    constants = dataclasses.asdict(activation.clamp or ClampedSwiGLU())
    return {
        "kernel": kernel,
        "names": " ".join(names),
        "yields": yields,
        "zero_tail": zero_tail,
        "function": activation.name,
        "constants": jax.tree.map(np.float32, constants),
        "weighs_inputs": activation.weighs_inputs,
        "options": {name: np.float64(value) for name, value in options.items()},
    }


def by_path(trees: dict[str, Any]) -> dict[str, Any]:
    """A kernel finds each array by a name such as "rows.scales"."""
    leaves, _ = jax.tree.flatten_with_path(collections.OrderedDict(trees))
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}
