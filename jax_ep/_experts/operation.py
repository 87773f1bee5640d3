"""An operation on grouped rows, as a primitive whose path is chosen when it is lowered."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_ep._core.jax_compat import (
    aval_like,
    lowering_devices,
    matmul_precision,
    run_eagerly,
    vary_together,
)
from jax_ep._core.vmap import batch_by_looping, map_own_stages
from jax_ep._experts import cuda

Type = jax.ShapeDtypeStruct
_yields = contextvars.ContextVar("jax_ep.yields", default=False)


@contextlib.contextmanager
def yielding_sms(yields: bool) -> Iterator[None]:
    """Whether the products traced in the block give SMs to a transfer that starts just after them.

    Hopper's kernels otherwise hold all until they end. Yielding costs each some microseconds.
    """
    token = _yields.set(yields)
    try:
        yield
    finally:
        _yields.reset(token)


class _Context(NamedTuple):
    """By the time of lowering, the caller's `with` blocks are over."""

    precision: str | None
    yields: bool


class Operation:
    """It takes pytrees of arrays and hashable options, and returns a list of arrays.

    Args:
        definition: What it computes, in JAX. That runs where no kernel can.
        results: The types of its results, from those of its operands.
        kernel: Its function in cuda.py.
    """

    def __init__(
        self,
        definition: Callable[..., Sequence[jax.Array]],
        results: Callable[..., Sequence[Type]],
        kernel: Callable[..., Sequence[jax.Array] | None],
    ) -> None:
        self._definition, self._results, self._kernel = definition, results, kernel
        self.primitive = primitive = Primitive(f"jax_ep_{kernel.__name__}")
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(run_eagerly, primitive))
        primitive.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[primitive] = self._batch
        mlir.register_lowering(primitive, functools.partial(self._lower, False))
        mlir.register_lowering(primitive, functools.partial(self._lower, True), platform="cuda")

    def __call__(self, *operands: Any, **options: Any) -> list[jax.Array]:
        leaves, structure = jax.tree.flatten(operands)
        traced_in = _Context(matmul_precision(), _yields.get())
        return self.bind(*leaves, structure=structure, traced_in=traced_in, stage_dims=0, **options)

    def bind(self, *leaves: jax.Array, **params: Any) -> list[jax.Array]:
        """`stage_dims` counts leading axes of every leaf, from `vmap` on explicit mesh axes."""
        return self.primitive.bind(*vary_together(leaves, ()), **params)

    def _abstract_eval(
        self, *avals: Any, structure: Any, traced_in: Any, stage_dims: int, **options: Any
    ) -> list[Any]:
        operands = structure.unflatten(Type(x.shape[stage_dims:], x.dtype) for x in avals)
        results = self._results(*operands, **options)
        return [aval_like(avals[0], each.shape, each.dtype, stage_dims) for each in results]

    def _batch(self, leaves: Any, axes: Any, *, stage_dims: int, **params: Any) -> Any:
        one, stacked = (
            functools.partial(self.bind, stage_dims=dims, **params)
            for dims in (stage_dims, stage_dims + 1)
        )
        results = batch_by_looping(one, stacked, leaves, axes)
        return results, [0] * len(results)

    def _lower(self, for_cuda: bool, context: Any, *values: Any, **params: Any) -> Any:
        paths = cuda.paths_for(lowering_devices(context)) if for_cuda else []
        return mlir.lower_fun(functools.partial(self._run, paths))(context, *values, **params)

    def _run(
        self,
        paths: list[str],
        *leaves: Any,
        structure: Any,
        traced_in: _Context,
        stage_dims: int,
        **options: Any,
    ) -> Any:
        if stage_dims:
            one = functools.partial(
                self.bind,
                structure=structure,
                traced_in=traced_in,
                stage_dims=stage_dims - 1,
                **options,
            )
            return map_own_stages(one, leaves, [True] * len(leaves))
        operands = structure.unflatten(leaves)
        results = self._results(*operands, **options)
        for path in paths:
            if found := self._kernel(cuda.Call(path, leaves, results, *traced_in), **options):
                return found
        with jax.default_matmul_precision(traced_in.precision):
            return self._definition(*operands, **options)
