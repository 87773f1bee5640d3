"""Reads MoE blocks from checkpoints, in the layouts in which Hugging Face's hub has them."""

import os
from collections.abc import Hashable
from typing import Any

from jax.sharding import Mesh

from jax_ep.moe._layer import Layer
from jax_ep.moe._layout import Arrays


def from_pretrained(
    source: str | os.PathLike[str],
    index: int,
    axis_name: Hashable | tuple[Hashable, ...],
    *,
    max_tokens: int,
    mesh: Mesh | None = None,
    **options: Any,
) -> tuple[Layer, Arrays, Arrays]:
    """Returns the layer, `params` and `state` of an MoE block of a Hugging Face checkpoint.

    Every process calls it, outside `jit`, and reads only what its own devices hold. The weights
    stay in the checkpoint's format and dtype. It needs the `pretrained` extra.

    Args:
        source: A folder with config.json and safetensors, or a model's name on the hub.
        index: The number of the decoder layer, from 0.
        axis_name: As in `get_group`, which gives the group.
        max_tokens: The same.
        mesh: The same.
        **options: Those of `Layer`, which override the checkpoint's; `revision`, a branch, tag or
            commit of the hub; `placement`, as in `Layer.load`; and `group_options`, a dict of
            further arguments for `get_group`.
    """
    from jax_ep.moe._pretrained.pretrained import open_pretrained  # It imports the extra.

    block = open_pretrained(source, index, axis_name, max_tokens=max_tokens, mesh=mesh, **options)
    layer = Layer(**block.options)
    return layer, *block.load(layer)
