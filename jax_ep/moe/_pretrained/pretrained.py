"""Opens a checkpoint's block, gets its group, and puts its weights on the devices."""

import math
import numbers
import os
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.typing import ArrayLike

from jax_ep._core.config import as_axes
from jax_ep._core.jax_compat import ambient_mesh
from jax_ep._ops.group_cache import get_group
from jax_ep.moe._layer import Layer
from jax_ep.moe._layout import Arrays
from jax_ep.moe._pretrained.block import Block
from jax_ep.moe._pretrained.config import Sizes, language_model
from jax_ep.moe._pretrained.experts import Reader
from jax_ep.moe._pretrained.families import FAMILIES, Options
from jax_ep.moe._pretrained.files import CONFIG, Files, tqdm
from jax_ep.moe._pretrained.formats import read_formats
from jax_ep.moe._pretrained.lazy import Lazy
from jax_ep.moe._pretrained.weights import read_weights


class Pretrained(NamedTuple):
    options: Options  # All of the layer's arguments, with `group` and `width`.
    weights: dict[str, Any]
    placement: ArrayLike | None
    block: Block

    def load(self, layer: Layer) -> tuple[Arrays, Arrays]:
        params, state = layer.shardings()
        lazy = {name: x for name, x in self.weights.items() if isinstance(x, Lazy)}
        total = sum(x.nbytes * _own_share((params | state)[name]) for name, x in lazy.items())
        style = {"unit": "B", "unit_scale": True, "disable": jax.process_index() > 0}
        with tqdm(desc=f"Loading layer {self.block.index}", total=total, **style) as bar:
            self.block.on_read = bar.update
            arrays = layer.load(self.weights, self.placement)
            bar.total = bar.n  # The estimate knows nothing of replicas and padding.
        return arrays


def open_pretrained(
    source: str | os.PathLike[str],
    index: int,
    axis_name: Hashable | tuple[Hashable, ...],
    *,
    max_tokens: int,
    mesh: Mesh | None = None,
    revision: str | None = None,
    placement: ArrayLike | None = None,
    group_options: Mapping[str, Any] | None = None,
    **given: Any,
) -> Pretrained:
    """Takes the arguments of `from_pretrained`, and reads no expert yet."""
    if not isinstance(index, numbers.Integral) or isinstance(index, bool):
        raise TypeError(f"`index` is {index!r}, but must be a decoder layer's number, from 0.")
    if (mesh := ambient_mesh() if mesh is None else mesh) is None:
        raise ValueError("`from_pretrained` found no mesh. Pass `mesh`, or call `jax.set_mesh`.")
    files = Files(source, revision)
    config = language_model(files.json(CONFIG), f"{CONFIG} of {source}")
    family = FAMILIES[config.one_of("model_type", *FAMILIES)]
    formats, block = read_formats(config), Block(files, family, int(index))
    options, sizes = family.read_options(config), Sizes.of(config)

    ranks = math.prod(mesh.shape[axis] for axis in as_axes("axis_name", axis_name, mesh))
    slots = sizes.experts + -sizes.experts % ranks if placement is None else np.size(placement)
    if placement is not None or slots > sizes.experts:
        options["num_experts"] = sizes.experts
    # The processes meet here, before downloads of unequal length draw them apart.
    options["group"] = get_group(
        axis_name,
        num_experts=slots,
        top_k=sizes.top_k,
        hidden=sizes.latent,
        max_tokens=max_tokens,
        mesh=mesh,
        **group_options or {},
    )
    weights, options = read_weights(Reader(block, family, formats), sizes, options)
    _check_formats_stay(options, given, source)
    return Pretrained(options | given, weights, placement, block)


def _check_formats_stay(found: Options, given: Options, source: object) -> None:
    for option in ("quantized", "shared_quantized"):
        stored, asked = found.get(option), given.get(option, found.get(option))
        if stored and stored != ("fp8" if asked is True else asked):
            raise ValueError(
                f"`{option}` is {asked!r}, but those experts of {source} are stored as {stored!r} "
                "and stay so. Leave the option out, or use the model's release in bfloat16."
            )


def _own_share(sharding: NamedSharding) -> float:
    """How much of an array this process's devices hold."""
    parts = sharding.devices_indices_map((sharding.mesh.size,) * len(sharding.spec))
    own = {str(parts[device]) for device in sharding.addressable_devices}
    return len(own) / len({*map(str, parts.values())})
