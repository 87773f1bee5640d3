"""All of a block's weights under the layer's names, and the options that follow from them."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ep.moe._layout import SCALES
from jax_ep.moe._pretrained.config import Sizes
from jax_ep.moe._pretrained.experts import Reader
from jax_ep.moe._pretrained.families import LATENT, Options
from jax_ep.moe._pretrained.lazy import Lazy


def read_weights(reader: Reader, sizes: Sizes, options: Options) -> tuple[dict[str, Any], Options]:
    """`options` are the family's. Returns those too, with the width, the formats and the dtype."""
    routed = reader.routed(sizes.experts, sizes.latent, sizes.width)
    weights, found = routed.arrays, options | {"width": routed.width, "quantized": routed.quantized}
    if options.get("use_bias"):
        weights |= reader.biases(sizes.experts, sizes.latent, sizes.width)
    if width := options.get("shared_width"):
        shared = reader.shared(sizes.hidden, width)
        weights |= {f"shared_{name}": array for name, array in shared.arrays.items()}
        found["shared_width"] = shared.width
        if routed.quantized or shared.quantized:  # Otherwise it follows a user's `quantized`.
            found["shared_quantized"] = shared.quantized
    if options.get("outer_hidden"):
        weights |= _small_arrays(reader, sizes, LATENT)
    found["param_dtype"] = _common_dtype(weights)

    family = reader.family
    weights |= _small_arrays(reader, sizes, {"router_kernel": family.router, **family.others})
    reader.block.check_all_used()
    return {"router_bias": np.zeros(sizes.experts, np.float32)} | family.finish(weights), found


def _small_arrays(reader: Reader, sizes: Sizes, names: Mapping[str, str]) -> dict[str, Lazy]:
    shapes = {
        "router_kernel": (sizes.experts, sizes.hidden),
        "router_scale": (sizes.hidden,),
        "shared_gate_kernel": (1, sizes.hidden),
        "to_latent": (sizes.latent, sizes.hidden),
        "from_latent": (sizes.hidden, sizes.latent),
    }
    return {
        ours: reader.block.plain(theirs, shapes.get(ours, (sizes.experts,))).transposed()
        for ours, theirs in names.items()
    }


def _common_dtype(weights: Mapping[str, Lazy]) -> np.dtype:
    """One that holds all the arrays that are not quantised."""
    plain = [name for name in weights if name.removesuffix(SCALES) + SCALES not in weights]
    return jnp.result_type(*[weights[name].dtype for name in plain] or [jnp.bfloat16])
