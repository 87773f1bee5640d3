"""A mixture-of-experts layer for Flax NNX."""

import importlib.util

if importlib.util.find_spec("flax") is None:
    raise ModuleNotFoundError(
        "`jax_ep.nnx` needs Flax. Install it with `pip install flax`.", name="flax"
    )

from jax_ep._layers.routers import GroupLimitedRouter, SoftmaxRouter
from jax_ep.nnx._moe import MoE, RouterBias, Stats

__all__ = ["GroupLimitedRouter", "MoE", "RouterBias", "SoftmaxRouter", "Stats"]
