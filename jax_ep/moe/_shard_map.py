"""A call of the layer: its checks, and how its tokens lie on the mesh."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ep._core.checks import SUMMABLE, as_int32_ids, check_wide_float, clip_to_int32, dtype_of
from jax_ep._core.config import Config
from jax_ep._core.formats import cast
from jax_ep._core.jax_compat import (
    checks_varying_axes,
    mesh_context,
    stage_axes,
    typed_axes,
    varying_axes,
)
from jax_ep._ops.api import recheck_devices
from jax_ep._ops.group import Group, config_of
from jax_ep._routing.remat import keep_choice
from jax_ep.moe._forward import Routing, Stats, forward
from jax_ep.moe._layout import EXPERT_WEIGHTS, PLACEMENT, ROUTER, Arrays, Entry, check_dtype, layout
from jax_ep.moe._mesh import (
    between_meshes,
    is_elsewhere,
    mesh_of,
    pinned,
    shard_map_on,
    with_auto_axes,
)
from jax_ep.moe._options import Axes, Options
from jax_ep.moe._programs import run_compiled
from jax_ep.moe._routing import Tokens

Results = tuple[jax.Array, Stats, Routing]


def call(layer: Options, group: Group, arrays: Arrays, given: Tokens) -> Results:
    _check_group(layer._config, config_of(group, "MoE"))
    tokens, is_manual = _as_tokens(layer, given), _is_manual(layer)
    _check_arrays(layer, arrays, is_manual)
    if group._config.can_lose_ranks:
        _check_needs_no_collective(layer, None if is_manual else tokens.mask.shape)
    if PLACEMENT in arrays:
        arrays = arrays | {PLACEMENT: clip_to_int32(arrays[PLACEMENT])}
    if is_manual:
        return _on_shards(layer, group, tokens, arrays)
    return run_compiled(_on_global_arrays, layer, group, tokens, arrays)


def _on_global_arrays(layer: Options, group: Group, tokens: Tokens, arrays: Arrays) -> Results:
    """Each device gets an equal part of the tokens, but those along a tensor axis get the same."""
    stored = layout(layer)["down"].spec
    if stage_axes().explicit:  # Before jax 0.12, only the compiler can gather under such a `vmap`.
        layer = dataclasses.replace(layer, fsdp_axis=None)
    mesh, specs = layer._config.mesh, {name: e.spec for name, e in layout(layer).items()}
    others = frozenset(layer._tensor).union(*stage_axes())
    axes = tuple(axis for axis in mesh.axis_names if axis not in others)
    mapped = shard_map_on(
        mesh,
        functools.partial(forward, layer, group, axes),
        in_specs=(P(axes), specs),
        out_specs=_result_specs(P(axes), P(axes)),
    )

    def run(tokens: Tokens, arrays: Arrays) -> Results:
        parts = math.prod(mesh.shape[axis] for axis in axes)
        return _flattened(mapped, parts, tokens, _cast(layer, arrays, tokens.x.dtype))

    spec = jax.typeof(tokens.x).sharding.spec
    out_specs = _result_specs(spec, P(*spec[: tokens.mask.ndim]))
    arrays = arrays | {"down": pinned(arrays["down"], mesh, stored)}
    meshes = mesh_of(tokens.x), jax.sharding.get_abstract_mesh(), mesh.abstract_mesh
    home = next(each for each in meshes if not each.empty)
    leaves = jax.tree.leaves((tokens, arrays))
    if home != mesh.abstract_mesh or any(is_elsewhere(x, mesh) for x in leaves):
        return between_meshes(run, mesh, home, out_specs)(tokens, arrays)
    with mesh_context(mesh):
        return jax.jit(with_auto_axes(run, mesh, out_specs), inline=True)(tokens, arrays)


def _cast(layer: Options, arrays: Arrays, dtype: Any) -> Arrays:
    """The experts compute in the tokens' dtype. The router is used as it was given.

    So are expert weights in float32, whose gradients a cast would round, and those that train in
    FP8, which it would round twice where a server does so once.
    """
    entries = layout(layer)
    experts = [name for name in EXPERT_WEIGHTS if name in entries]
    kept = [name for name in experts if layer.compute or arrays[name].dtype == jnp.float32]
    return arrays | {
        name: cast(arrays[name], dtype if entry.is_trained else entry.dtype)
        for name, entry in entries.items()
        if name not in (*ROUTER, *kept)
    }


def _result_specs(y: P, by_token: Any) -> Any:
    return y, P(), Routing._make([by_token, by_token, by_token, P()])


def _on_shards(layer: Options, group: Group, tokens: Tokens, shards: Arrays) -> Results:
    """In the caller's `shard_map`. With no types, every device's tokens count as its own."""
    axes = tuple(axis for axis in layer._config.mesh.axis_names if axis not in layer._tensor)
    if checks_varying_axes():
        axes = _typed_token_axes(layer, tokens, shards)
    run = functools.partial(forward, layer, group, axes)
    tokens = tokens._replace(mask=recheck_devices(tokens.mask, group))
    return _flattened(run, 1, tokens, _cast(layer, shards, tokens.x.dtype))


def _typed_token_axes(layer: Options, tokens: Tokens, shards: Arrays) -> Axes:
    """The axes that split the batch. Any other axis on which the weights differ holds stages."""
    config, varying = layer._config, varying_axes(tokens)
    if split := tuple(axis for axis in layer._tensor if axis in varying):
        raise ValueError(
            f"The tokens differ along `tensor_axis` {split}, whose devices must all have the same "
            "ones. Leave it out of their `in_specs`, or gather them with `to='invarying'`."
        )
    if same := tuple(a for a in typed_axes(config.axis_name + layer._fsdp) if a not in varying):
        raise ValueError(
            f"Inside a `shard_map`, each device along {same} must get tokens of its own. Split "
            "them in `in_specs`, or call the layer outside, where a batch may be replicated."
        )
    stages = varying_axes(shards) - {*config.axis_name, *layer._fsdp}
    return tuple(axis for axis in config.mesh.axis_names if axis in varying - stages)


def _flattened(run: Callable[..., Results], parts: int, tokens: Tokens, arrays: Arrays) -> Results:
    """Runs on one axis of tokens, padded with masked ones so that `parts` divides it."""
    leading, count = tokens.mask.shape, tokens.mask.size

    def flatten(x: jax.Array) -> jax.Array:
        x = x.reshape(count, *x.shape[len(leading) :])
        return jnp.pad(x, [(0, -count % parts), *[(0, 0)] * (x.ndim - 1)])

    y, stats, (*by_token, rounds) = run(jax.tree.map(flatten, tokens), arrays)
    y, ids, weights, logits = (x[:count].reshape(*leading, -1) for x in (y, *by_token))
    return y, stats, Routing(ids, weights, logits, rounds)


def _is_manual(layer: Options) -> bool:
    config, stages = layer._config, frozenset().union(*stage_axes())
    if taken := tuple(a for a in config.axis_name + layer._fsdp + layer._tensor if a in stages):
        raise ValueError(
            f"A `vmap` round the layer lies on the mesh axes {taken}, which the layer needs for "
            "its own weights. Give the stages another axis, or pass the whole batch in one call."
        )
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if manual and set(manual) != set(config.mesh.axis_names):
        raise ValueError(
            f"The layer was called inside a `shard_map` over {tuple(manual)}. That must be over "
            f"all of {config.mesh.axis_names}, the axes of the group's mesh. Or call the layer "
            "outside, with `vmap` over any stages."
        )
    return bool(manual)


def _check_arrays(layer: Options, arrays: Arrays, is_manual: bool) -> None:
    def shape(entry: Entry) -> tuple[int, ...]:
        whole = (layer._config.num_experts,) * bool(entry.slot_axes) + entry.shape
        return (
            NamedSharding(layer._config.mesh, entry.spec).shard_shape(whole) if is_manual else whole
        )

    if PLACEMENT in arrays and not layer._is_placed:
        raise ValueError(
            f"The arrays hold a `{PLACEMENT}`, so they lie by slot, but the layer has no placement."
            " Pass them through `load`, or with an optimiser's state through `slots_to_experts`."
        )
    wanted = {name: shape(entry) for name, entry in layout(layer).items()}
    found = {name: jnp.shape(value) for name, value in arrays.items()}
    for name in sorted(wanted.keys() | found.keys()):
        if found.get(name) != wanted.get(name):
            remedy = (
                "The layer is inside a `shard_map`, which must take its arrays by their own specs."
                if is_manual
                else "Take a layer of a stack with `scan` or `vmap`, and other layouts with `load`."
            )
            raise ValueError(
                f"`{name}` has shape {found.get(name)}, but must have {wanted.get(name)}. {remedy}"
            )
    for name, entry in layout(layer).items():
        check_dtype(name, arrays[name], entry)


def _check_needs_no_collective(layer: Options, global_batch: tuple[int, ...] | None) -> None:
    mesh, option = layer._config.mesh, '`on_lost_rank="continue"`'
    if axes := tuple(axis for axis in layer._fsdp + layer._tensor if mesh.shape[axis] > 1):
        raise ValueError(
            f"The layer's weights are split along {axes}, whose collectives need every rank. With "
            f"{option}, use no `fsdp_axis` or `tensor_axis`."
        )
    if global_batch is not None and math.prod(global_batch) % mesh.size:
        raise ValueError(
            f"A batch of shape {global_batch} does not divide among {mesh.size} devices, so XLA "
            f"would move tokens, which needs every rank. With {option}, pad it with masked tokens."
        )


def _check_group(own: Config, given: Config) -> None:
    for name in ("mesh", "axis_name", "num_experts", "top_k"):
        if getattr(given, name) != getattr(own, name):
            raise ValueError(
                f"`group` has `{name}` {given.describe()[name]}, but the layer was made for "
                f"{own.describe()[name]}. Make both groups with the same."
            )


def _as_tokens(layer: Options, given: Tokens) -> Tokens:
    config, (x, mask, ids, weights, router_input) = layer._config, given
    shape = jnp.shape(x)
    if shape[-1:] != (layer._hidden,) or 0 in shape:
        raise ValueError(
            f"`x` has shape {shape}, but must be [..., {layer._hidden}] with at least one token. "
            "That size is the group's `hidden`, or any `outer_hidden` of the layer."
        )
    choices = (*shape[:-1], config.top_k)
    for name, value, wanted in zip(
        Tokens._fields[1:], given[1:], (shape[:-1], choices, choices, shape), strict=True
    ):
        if value is not None and jnp.shape(value) != wanted:
            raise ValueError(
                f"`{name}` has shape {jnp.shape(value)}, but for `x` of {shape} and "
                f"`top_k={config.top_k}` it must have {wanted}."
            )
    if ids is None and weights is not None:
        raise ValueError("`weights` were given without `expert_ids`. Pass both, or only the ids.")
    check_wide_float("x", x, "Dequantise or cast it.")
    _check_router_input(layer, router_input)
    if weights is not None:
        check_wide_float("weights", weights, "Pass the routing weights, and not the ids.")
    if (x := jnp.asarray(x, layer.dtype)).dtype not in SUMMABLE:
        raise TypeError(
            f"`x` has dtype {x.dtype}, but the layer computes in bfloat16, float16 or float32. "
            "Make it with one of them as `dtype`."
        )
    return Tokens(
        x,
        jnp.ones(shape[:-1], bool) if mask is None else keep_choice(_as_mask(mask)),
        None if ids is None else keep_choice(as_int32_ids(ids, config.num_experts)),
        None if weights is None else jnp.asarray(weights, jnp.float32),
        None if router_input is None else jnp.asarray(router_input),
    )


def _check_router_input(layer: Options, given: Any) -> None:
    if layer.router_input != (given is not None):
        raise TypeError(
            f"The layer was made with `router_input={layer.router_input}`, but the call passes "
            f"{'none' if given is None else 'one'}. If the model's router has an input of its "
            "own, make the layer with `router_input=True`, and pass that input in every call."
        )
    if given is not None:
        check_wide_float("router_input", given, "Dequantise or cast it.")


def _as_mask(mask: Any) -> jax.Array:
    if jnp.issubdtype(dtype := dtype_of(mask), jnp.inexact):
        raise TypeError(
            f"`mask` has dtype {dtype}, but must be true, or an integer other than 0, for the "
            "tokens that count. Pass `mask == 0` for an additive mask, or `mask != 0` for ones and "
            "zeros."
        )
    return jnp.asarray(mask, bool)
