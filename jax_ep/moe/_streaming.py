"""Takes an array from the host to its devices, reading only this process's parts of it."""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ep._core.formats import cast
from jax_ep.moe._given import Source
from jax_ep.moe._layout import Arrays, Entry, as_stored
from jax_ep.moe._mesh import with_auto_axes

Index = tuple[slice, ...]
_SMALL_BYTES = 2**20  # A rank's experts go in one piece up to this size, which saves compiling.


def stream(source: Source, indices: np.ndarray, mesh: Mesh, ranks: int) -> Arrays:
    """The source's targets. Each slot gets the expert at its index in the source, or zeros for -1.

    The host holds one expert at a time, and a device one beside those that it keeps.
    """
    by_rank, entry = indices.reshape(ranks, -1), source.entry
    size = by_rank.shape[1] * math.prod(entry.shape) * source.array.dtype.itemsize
    if not entry.slot_axes or size <= _SMALL_BYTES or len(indices) == ranks:
        return dict(zip(source.targets, _piece(source, indices, mesh), strict=True))
    zeros, write = _writers(mesh, len(indices), *source.targets.values())
    arrays = zeros()
    for slot, each in enumerate(by_rank.T):
        arrays = jax.block_until_ready(write(arrays, _piece(source, each, mesh), np.int32(slot)))
    return dict(zip(source.targets, arrays, strict=True))


def _piece(source: Source, indices: np.ndarray, mesh: Mesh) -> list[jax.Array]:
    """The targets for so many slots."""
    array, entry, targets = source
    is_plain = len(targets) > 1  # Then it is rounded only once, to the format.
    dtype = array.dtype if is_plain else entry.dtype

    def part(index: Index) -> np.ndarray:
        if not entry.slot_axes:
            return cast(_read(array, entry, (), index), dtype)
        own = indices[index[0]].tolist()
        result = np.zeros((len(own), *_shape(index[1:])), dtype)
        for slot, at in enumerate(own):
            if at >= 0:
                result[slot] = cast(_read(array, entry, (slice(at, at + 1),), index[1:]), dtype)
        return result

    shape = (len(indices),) * bool(entry.slot_axes) + entry.shape
    piece = _from_parts(shape, NamedSharding(mesh, entry.spec), part)
    return _quantizer(mesh, *targets.values())(piece, indices >= 0) if is_plain else [piece]


def _read(array: Any, entry: Entry, expert: Index, index: Index) -> np.ndarray:
    """The part of one expert that `index` picks from its stored shape."""
    comes_in_halves = len(array.shape) > len(expert) + len(entry.plain_shape)
    if (axis := entry.gated_axis) is None or not (comes_in_halves or entry.has_halves):
        return np.asarray(array[*expert, *index]).reshape(_shape(index))
    width, before = entry.plain_shape[axis] // 2, (*expert, *index[:axis])
    own, *after = index[axis + 1 :] if entry.has_halves else (slice(0, width), *index[axis + 1 :])

    def half(number: int) -> np.ndarray:
        if comes_in_halves:
            return array[*before, slice(number, number + 1), own, *after]
        return array[*before, slice(own.start + number * width, own.stop + number * width), *after]

    return np.concatenate([half(0), half(1)], len(before)).reshape(_shape(index))


def _shape(index: Index) -> tuple[int, ...]:
    return tuple(each.stop - each.start for each in index)


def _from_parts(
    shape: tuple[int, ...], sharding: NamedSharding, part: Callable[[Index], np.ndarray]
) -> jax.Array:
    """`jax.make_array_from_callback` would hold all parts at once, and read each for each copy."""
    devices = collections.defaultdict(list)
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        bounds = tuple(
            each.indices(size)[:2] for each, size in zip(index or (), shape, strict=True)
        )
        devices[bounds].append(device)
    arrays = []
    for bounds, own in devices.items():
        values = part(tuple(slice(*each) for each in bounds))
        arrays += jax.block_until_ready(jax.device_put([values] * len(own), own))
    return jax.make_array_from_single_device_arrays(shape, sharding, arrays)


@functools.lru_cache(256)
def _quantizer(mesh: Mesh, *entries: Entry) -> Any:
    def quantize(plain: jax.Array, is_used: jax.Array) -> list[jax.Array]:
        return as_stored(plain, is_used, *entries)

    specs = [each.spec for each in entries]
    shardings = [NamedSharding(mesh, spec) for spec in specs]
    return jax.jit(lambda *x: with_auto_axes(quantize, mesh, specs)(*x), out_shardings=shardings)


@functools.lru_cache(256)
def _writers(mesh: Mesh, slots: int, *entries: Entry) -> tuple[Any, Any]:
    """Programs that make the arrays, and that write one slot of each rank in place."""
    specs = [each.spec for each in entries]
    shardings = [NamedSharding(mesh, spec) for spec in specs]

    def zeros() -> list[jax.Array]:
        return [jnp.zeros((slots, *each.shape), each.dtype) for each in entries]

    @jax.shard_map(mesh=mesh, in_specs=(specs, specs, P()), out_specs=specs)
    def write(arrays: list[jax.Array], pieces: list[jax.Array], slot: jax.Array) -> Any:
        return jax.tree.map(
            lambda x, y: lax.dynamic_update_slice_in_dim(x, y, slot, 0), arrays, pieces
        )

    return (
        jax.jit(zeros, out_shardings=shardings),
        jax.jit(write, out_shardings=shardings, donate_argnums=0),
    )
