"""A whole mixture-of-experts layer on global arrays, with no Flax."""

from jax_ep._routing.routers import GroupLimitedRouter, SigmoidRouter, SoftmaxRouter
from jax_ep.moe._forward import Routing, Stats
from jax_ep.moe._layer import Layer
from jax_ep.moe._migrate import slots_to_experts
from jax_ep.moe._pretrained import from_pretrained

__all__ = [
    "GroupLimitedRouter",
    "Layer",
    "Routing",
    "SigmoidRouter",
    "SoftmaxRouter",
    "Stats",
    "from_pretrained",
    "slots_to_experts",
]
