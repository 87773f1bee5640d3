"""The layer on one device's tokens. E is the number of experts, and K is `top_k`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jax_ep._backends import scheduling
from jax_ep._core.collectives import pmax, psum
from jax_ep._core.jax_compat import checks_varying_axes
from jax_ep._core.no_gradient import refuse_gradient
from jax_ep._core.quantized import Master
from jax_ep._ops.group import Group
from jax_ep.moe._layout import EXPERT_WEIGHTS, Arrays, layout
from jax_ep.moe._mixture import mix, split_for
from jax_ep.moe._options import Axes, Options
from jax_ep.moe._routing import Tokens
from jax_ep.moe._unchecked import nan_where_tokens_differ, sum_within_stage

_PLACED_GRADIENT = (
    "A gradient was asked for in experts that lie by a stored placement, which is for serving "
    "only: an optimiser would take each replica for a parameter of its own. To train them, make "
    "the group with `spare_slots=2`, give the layer no placement, and pass any checkpoint through "
    "`jax_ep.moe.slots_to_experts`. To train only the rest, apply `lax.stop_gradient` to them."
)


class Stats(NamedTuple):
    """What the router did with the whole batch. If the group can lose ranks, they are NaN and -1.

    Attributes:
        balance_loss: E times the sum, over experts, of the share of assignments times the mean
            probability. It is 1 when the loads are even.
        loads: int32[E]. The assignments to each expert.
    """

    balance_loss: jax.Array
    loads: jax.Array


class Routing(NamedTuple):
    """Where each token went. The leading axes are those of the input.

    Attributes:
        expert_ids: int32[..., K], of the model's experts. They are -1 for a masked token.
        weights: The routing weights, float32[..., K]. They are 0 where an id is -1.
        logits: float32[..., E].
        num_rounds: int32[]. How many rounds the experts took.
    """

    expert_ids: jax.Array
    weights: jax.Array
    logits: jax.Array
    num_rounds: jax.Array


def forward(
    layer: Options, group: Group, token_axes: Axes, tokens: Tokens, shards: Arrays
) -> tuple[jax.Array, Stats, Routing]:
    """The devices along a tensor axis have the same tokens, and each adds its part of W."""
    config, mask = group._config, tokens.mask[:, None]
    arrays = _for_use(layer, shards, tokens.x.dtype)

    split = split_for(layer, group, tokens, arrays)
    y, logits, (ids, weights, probabilities), rounds = mix(layer, group, split, tokens, arrays)
    if config.can_lose_ranks:  # A sum over the ranks would wait for a lost one.
        stats = Stats(jnp.float32(jnp.nan), jnp.full(layer._num_experts, -1, jnp.int32))
    else:
        # XLA would give these small collectives the GEMMs that hide a part's transfers.
        with set_xla_metadata(**scheduling.SHORT if split.num_parts > 1 else {}):
            rounds = pmax(rounds, tuple(dict.fromkeys(token_axes + config.axis_name)))
            counts = _count(ids, probabilities, mask)
            stats = _stats(*_sum_over_batch(layer, counts, token_axes, arrays["router_kernel"]))
    if not checks_varying_axes():
        y = nan_where_tokens_differ(y, jnp.where(mask, tokens.x, 0), layer._tensor)
    routing = Routing(ids, jnp.where(ids == -1, 0, weights), logits, rounds)
    return psum(y, layer._tensor), stats, routing


def _for_use(layer: Options, shards: Arrays, dtype: Any) -> Arrays:
    entries = layout(layer)
    if layer._is_placed:
        routed = {name: shards[name] for name, e in entries.items() if e.slot_axes and e.is_trained}
        shards = shards | refuse_gradient(routed, _PLACED_GRADIENT)

    def one(name: str) -> Any:
        shard: Any = shards[name]
        is_plain = name in EXPERT_WEIGHTS and entries[name].is_trained and not layer.compute
        if is_plain and shard.dtype != dtype:
            shard = Master.of(shard, dtype)
        return jax.tree.map(lambda x: entries[name].for_use(x, layer._fsdp), shard)

    arrays = {name: one(name) for name in entries}
    if layer.use_bias and layer._tensor:  # The sum over the parts of W must hold it once.
        arrays["down_bias"] = jnp.where(lax.axis_index(layer._tensor) == 0, arrays["down_bias"], 0)
    return arrays


def _count(ids: jax.Array, probabilities: jax.Array, mask: jax.Array) -> Any:
    """The arguments of `_stats`, for this device's tokens."""
    loads = (ids[:, :, None] == jnp.arange(probabilities.shape[1])).sum((0, 1), dtype=jnp.int32)
    return loads, jnp.where(mask, probabilities, 0).sum(0), mask.sum()


def _sum_over_batch(layer: Options, counts: Any, token_axes: Axes, router: jax.Array) -> Any:
    if checks_varying_axes():
        return psum(counts, token_axes)
    own = layer._config.axis_name + layer._fsdp
    others = tuple(axis for axis in token_axes if axis not in own)  # Any of them may hold stages.
    return sum_within_stage(psum(counts, own), router, others)


def _stats(loads: jax.Array, mass: jax.Array, tokens: jax.Array) -> Stats:
    shares = loads / jnp.maximum(loads.sum(), 1)
    return Stats(len(loads) * (shares * mass).sum() / jnp.maximum(tokens, 1), loads)
