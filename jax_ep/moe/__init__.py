"""A whole mixture-of-experts layer on global arrays, with no Flax."""

from jax_ep._routing.routers import GroupLimitedRouter, SigmoidRouter, SoftmaxRouter
from jax_ep.moe._forward import Routing, Stats
from jax_ep.moe._layer import Layer
from jax_ep.moe._migrate import slots_to_experts

__all__ = [
    "GroupLimitedRouter",
    "Layer",
    "Routing",
    "SigmoidRouter",
    "SoftmaxRouter",
    "Stats",
    "slots_to_experts",
]
