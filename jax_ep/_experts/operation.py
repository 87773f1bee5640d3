"""An operation on grouped rows: a definition in JAX, which a kernel replaces where one can run."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_ep._backends.targets import Target
from jax_ep._core import jax_compat
from jax_ep._core.closures import closures_in
from jax_ep._core.vmap import batch_by_looping, map_own_stages
from jax_ep._experts.kernels import Choice, Launch, Refused, Type

Operands = ParamSpec("Operands")
Results = TypeVar("Results")
_OWN = "The activation is a function of your own."


class _Context(NamedTuple):
    # Whether the products give SMs to a transfer that starts just after them. Hopper's kernels
    # otherwise hold all SMs until they end. Yielding costs each product some microseconds.
    yields: bool = False
    expected_rows: int | None = None  # In all groups together, if the arrays have room for more.
    part_of: Choice | None = None  # An operation that a user's function kept from its kernel.
    record: Callable[[Choice], None] = lambda _: None


_context = contextvars.ContextVar("jax_ep.operations", default=_Context())  # noqa: B039


@contextlib.contextmanager
def operations_with(**changes: Any) -> Iterator[None]:
    token = _context.set(_context.get()._replace(**changes))
    try:
        yield
    finally:
        _context.reset(token)


def kernel_report(function: Callable[..., Any], /, *args: Any) -> str:
    """Says which kernel each grouped product of `function` runs on, and why not a faster one.

    It lowers the function as `jax.jit` would, but compiles and runs nothing. So the arguments may
    be `jax.ShapeDtypeStruct`s.
    """
    choices: list[Choice] = []
    with operations_with(record=choices.append):
        # No lowering of a new function is cached.
        program = jax.jit(lambda *args: function(*args)).lower(*args).as_text()
    if Target("decode", "latency").name in program:  # It was chosen while tracing.
        choices.append(Choice("decode_layer", "hopper", ()))
    return "\n".join(map(str, dict.fromkeys(choices))) or "It has none of jax_ep's products."


class Operation(Generic[Operands, Results]):
    """It takes pytrees of arrays and hashable options, and returns a pytree of arrays.

    `kernel` takes a `Launch`, the types of the results, and then what `definition` takes. It is
    tried when the program is lowered, since only then are the devices known.
    """

    def __init__(self, kernel: Callable[..., Any], definition: Callable[Operands, Results]) -> None:
        self._definition, self._kernel = definition, kernel
        self.primitive = primitive = Primitive(f"jax_ep_{definition.__name__}")
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(jax_compat.run_eagerly, primitive))
        primitive.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[primitive] = self._batch
        mlir.register_lowering(primitive, functools.partial(self._lower, False))
        mlir.register_lowering(primitive, functools.partial(self._lower, True), platform="cuda")

    def __call__(self, *operands: Operands.args, **options: Operands.kwargs) -> Results:
        if any(own.is_typed for own in closures_in(operands)):  # It needs the caller's context.
            with operations_with(part_of=Choice(self._definition.__name__, None, (_OWN,))):
                return self._definition(*operands, **options)
        leaves, tree = jax.tree.flatten(operands)
        traced_in = jax_compat.matmul_precision(), *_context.get()[:3]
        arrays = self.bind(*leaves, tree=tree, traced_in=traced_in, stage_dims=0, **options)
        return jax.tree.unflatten(
            jax.tree.structure(self._types(leaves, tree, 0, **options)), arrays
        )

    def bind(self, *leaves: jax.Array, **params: Any) -> list[jax.Array]:
        """`stage_dims` counts leading axes of every leaf, from `vmap` on explicit mesh axes."""
        return self.primitive.bind(*jax_compat.vary_together(leaves, ()), **params)

    def _types(self, leaves: Any, tree: Any, stage_dims: int, **options: Any) -> Any:
        types = tree.unflatten(Type(x.shape[stage_dims:], x.dtype) for x in leaves)
        with jax_compat.unchecked_types():
            return jax.jit(self._definition, static_argnames=[*options]).eval_shape(
                *types, **options
            )

    def _abstract_eval(self, *avals: Any, traced_in: Any, unused: Any = (), **params: Any) -> Any:
        types, dims = jax.tree.leaves(self._types(avals, **params)), params["stage_dims"]
        return [jax_compat.aval_like(avals[0], x.shape, x.dtype, dims) for x in types]

    def _batch(self, leaves: Any, axes: Any, *, stage_dims: int, **params: Any) -> Any:
        bind = functools.partial(self.bind, **params)
        one, stacked = (functools.partial(bind, stage_dims=stage_dims + more) for more in (0, 1))
        results = batch_by_looping(one, stacked, leaves, axes)
        return results, [0] * len(results)

    def _lower(self, for_cuda: bool, lowering: Any, *values: Any, **params: Any) -> Any:
        devices = jax_compat.lowering_devices(lowering) if for_cuda else []
        run = functools.partial(self._run, devices, params)
        return jax_compat.lower_unchecked(run, lowering, *values)

    def _run(self, devices: list[jax.Device], params: dict[str, Any], *leaves: jax.Array) -> Any:
        if stage_dims := (options := dict(params)).pop("stage_dims"):
            one = functools.partial(self.bind, stage_dims=stage_dims - 1, **options)
            return map_own_stages(one, leaves, [True] * len(leaves))
        precision, yields, expected_rows, part_of = options.pop("traced_in")
        tree, inherited = options.pop("tree"), {"yields": yields, "expected_rows": expected_rows}
        unused = options.pop("unused", ())
        launch = Launch(devices, _context.get().record, precision, unused=unused, **inherited)
        if part_of:
            launch.record(part_of)
        operands, types = tree.unflatten(leaves), self._types(leaves, tree, 0, **options)
        with jax.default_matmul_precision(precision), operations_with(**inherited):
            with contextlib.suppress(Refused):
                return jax.tree.leaves(self._kernel(launch, types, *operands, **options))
            return jax.tree.leaves(self._definition(*operands, **options))
