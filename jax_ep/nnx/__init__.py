"""A mixture-of-experts layer for Flax NNX."""

import importlib.util

if importlib.util.find_spec("flax") is None:
    raise ModuleNotFoundError(
        "`jax_ep.nnx` needs Flax. Install it with `pip install flax`.", name="flax"
    )

from jax_ep.moe import GroupLimitedRouter, Routing, SigmoidRouter, SoftmaxRouter, Stats
from jax_ep.nnx._moe import MoE, Placement, Quantized, RouterBias

__all__ = [
    "GroupLimitedRouter",
    "MoE",
    "Placement",
    "Quantized",
    "RouterBias",
    "Routing",
    "SigmoidRouter",
    "SoftmaxRouter",
    "Stats",
]
