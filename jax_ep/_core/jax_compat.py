"""Everything that leans on JAX's private or changing parts."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jaxlib.version
from jax._src import clusters, config, core, dispatch, distributed
from jax._src import mesh as meshes
from jax._src.interpreters import partial_eval
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

# Older versions ignore the collective stream's annotation, or mostly gain nothing from it.
OVERLAPS_CUSTOM_CALLS = jax.__version_info__ >= (0, 12, 1)
TAKES_CERTIFICATES = min(jax.__version_info__, jaxlib.version.__version_info__) >= (0, 11, 2)


def coordination_client() -> Any:
    return distributed.global_state.client


def wrap_coordination_service(wrap: Callable[[Any], Any]) -> None:
    """Replaces the service that JAX will shut down, if this process runs one."""
    if service := distributed.global_state.service:
        distributed.global_state.service = wrap(service)


def cluster_detector(name: str) -> Any:
    """One of JAX's own. Its public call joins at once, before we could see the address."""
    return getattr(clusters, name)


def ambient_mesh() -> Mesh | None:
    """The mesh in context, with its devices. JAX's public call refuses to run under `jit`."""
    found = meshes.get_concrete_mesh(), meshes.thread_resources.env.physical_mesh
    return next((mesh for mesh in found if not mesh.empty), None)


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Operations inside the block run at once, whatever is being traced."""
    with core.eval_context(), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        yield


def used_arguments(traced: Any) -> list[bool]:
    """For each argument of what `jax.make_jaxpr` returned, whether a result depends on it."""
    _, used = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))
    return used[-len(traced.in_avals) :]


def open_jaxpr(traced: Any) -> Any:
    """Its constants become its first arguments. Since jax 0.12, it would keep them alive."""
    return partial_eval.convert_constvars_jaxpr(traced.jaxpr)


def without_dead_code(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, for a `while_loop`'s body, in which JAX would leave dead code."""
    traced, results = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()
    jaxpr, _ = partial_eval.dce_jaxpr(traced.jaxpr, True, instantiate=True)
    return jax.tree.unflatten(jax.tree.structure(results), core.eval_jaxpr(jaxpr, traced.consts))


def mark_unused_results(primitive: Any) -> None:
    """As JAX removes dead code, it then sets the primitive's `unused` to those results' indices."""

    def rule(is_used: list[bool], *others: Any) -> Any:
        equation, unused = others[-1], tuple(i for i, each in enumerate(is_used) if not each)
        marked = equation.replace(params=equation.params | {"unused": unused})
        return [any(is_used)] * len(equation.invars), marked if any(is_used) else None

    partial_eval.dce_rules[primitive] = rule


def is_being_staged() -> bool:
    """Whether operations are recorded, as under `jit`. Under a bare `grad` they run at once."""
    return isinstance(jax.lax.iota("int32", 1), core.Tracer)


def mesh_context(mesh: Mesh) -> contextlib.AbstractContextManager[Any]:
    """Replaces any mesh that the caller has in context. JAX allows `set_mesh` in no trace."""
    if core.trace_state_clean():
        return jax.set_mesh(mesh)
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


def varying_axes(tree: Any) -> frozenset[Hashable]:
    """The mesh axes over which any of the arrays varies."""
    return frozenset().union(
        *(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree))
    )


def typed_axes(axes: tuple[Hashable, ...]) -> tuple[Hashable, ...]:
    """Under an option that MaxText sets, nothing varies over an axis of one device."""
    sizes, drops = (
        jax.sharding.get_abstract_mesh().shape,
        config.remove_size_one_mesh_axis_from_type,
    )
    return tuple(axis for axis in axes if sizes[axis] > 1 or not drops.value)


def checks_varying_axes() -> bool:
    """The `check_vma` of the `shard_map` being traced."""
    return config._check_vma.value


def unchecked_types() -> contextlib.AbstractContextManager[None]:
    """Code in the block is traced as under `check_vma=False`."""
    return config._check_vma(False)


def lower_unchecked(function: Callable[..., Any], context: Any, *values: Any) -> Any:
    """Lowers a function of arrays, in which nothing is typed as varying over mesh axes."""
    avals = [x.update(manual_axis_type=jax.sharding.ManualAxisType()) for x in context.avals_in]
    with unchecked_types():
        return mlir.lower_fun(function)(context.replace(avals_in=avals), *values)


def result_varying_axes(jaxpr: Any) -> frozenset[Hashable]:
    return jaxpr.outvars[0].aval.manual_axis_type.varying


def uses_mesh_axes(jaxpr: Any) -> bool:
    """Whether it has a collective, or asks for a device's index."""
    return any(isinstance(effect, core.NamedAxisEffect) for effect in jaxpr.effects)


def matmul_precision() -> str | None:
    return config.default_matmul_precision.value


class StageAxes(NamedTuple):
    """The mesh axes on which the batches of `vmap`s lie."""

    spmd: frozenset[Hashable]
    explicit: frozenset[Hashable]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """JAX forgets them while it batches the rules of a `custom_vjp`, and then mistypes."""
        with core.add_spmd_axis_names(self.spmd), core.add_explicit_mesh_axis_names(self.explicit):
            yield


def stage_axes() -> StageAxes:
    """Those of the `vmap`s being traced."""
    names = core.get_axis_env()
    return StageAxes(frozenset(names.spmd_axis_names), frozenset(names.explicit_mesh_axis_names))


def vary_together(arrays: Iterable[Any], axes: Iterable[Hashable]) -> list[jax.Array]:
    """Casts the arrays to vary over `axes`, and over every axis that one of them varies over."""
    arrays = list(arrays)
    wanted = varying_axes(arrays).union(axes)
    order = jax.sharding.get_abstract_mesh().axis_names

    def cast(x: Any) -> jax.Array:
        missing = tuple(axis for axis in order if axis in wanted - varying_axes(x))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return [cast(x) for x in arrays]


def aval_like(aval: Any, shape: tuple[int, ...], dtype: Any, leading: int) -> Any:
    """A type that varies as `aval` does, with its `leading` axes and then `shape`."""
    sharding = aval.sharding.update(spec=PartitionSpec(*aval.sharding.spec[:leading]))
    shape = (*aval.shape[:leading], *shape)
    return aval.update(
        shape=shape, dtype=jax.numpy.dtype(dtype), weak_type=False, sharding=sharding
    )


def lowering_mesh(context: Any) -> Mesh | None:
    """The mesh of the `shard_map` being lowered, unless it names no devices."""
    mesh = getattr(context.module_context.axis_context, "mesh", None)
    return mesh if isinstance(mesh, Mesh) else None


def lowering_devices(context: Any) -> list[Any]:
    """Those that a program may be lowered for, which may be compile-only ones."""
    backend = context.module_context.backend
    return (backend.local_devices() or backend.devices()) if backend else jax.local_devices()


def lower_for_each_device_order(primitive: Any) -> None:
    """As for callbacks, JAX then refuses a program whose meshes differ in shape or type."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def run_eagerly(primitive: Any, *operands: Any, **params: Any) -> Any:
    """A primitive's implementation outside `jit`: its own lowering, compiled once."""
    return dispatch.apply_primitive(primitive, *operands, **params)


def cuda_ordinal(device: Any) -> int | None:
    """The CUDA runtime's number for a device of this process; None if it is no NVIDIA GPU."""
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return device.local_hardware_id if is_cuda else None


def is_compile_only(mesh: Mesh) -> bool:
    """Whether its devices come from `jax.experimental.topologies`, and so can run nothing."""
    return mesh.devices.flat[0].client.runtime_type == "compile_only_runtime"
