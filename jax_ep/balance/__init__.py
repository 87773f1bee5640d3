"""Evens out the ranks' rows, by moving experts and giving the busiest ones replicas.

It is for serving. In training, `Group(spare_slots=)` does that within each call.

Each of R ranks has S slots, and a slot holds one expert's weights. A placement is a plain
`int32[R, S]` array of the expert in each slot, with -1 for an empty one. The group is made with
`num_experts=R * S`, so its "experts" are the slots.
"""

from jax_ep.balance._move import move
from jax_ep.balance._place import place
from jax_ep.balance._replicas import sum_replicas
from jax_ep.balance._route import route

__all__ = ["move", "place", "route", "sum_replicas"]
