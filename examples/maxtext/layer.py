"""The routed experts of MaxText's `RoutedMoE`, on jax_ep. It keeps its router and parameters."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from maxtext.layers import moe
from maxtext.utils.sharding import mesh_axes_for_dim

import jax_ep

AXIS = "expert"


def sparse_matmul(
    layer: Any,
    x: jax.Array,
    logits: jax.Array,
    unbiased: jax.Array | None,
    gate: jax.Array,
    up: jax.Array,
    down: jax.Array,
    *biases: None,
    moe_qwag_weight_amax: None = None,
    **routing: Any,
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """Stands in for the method of this name: gives the output, the balance loss and the bias step.

    `x` is [batch, length, hidden]. The kernels are [experts, in, out]; all arrays are global.
    """
    weights, ids = layer.get_topk(logits, unbiased, layer.rngs, **routing)
    with jax.named_scope("jax_ep"):
        y = _experts(layer, x, ids, weights, gate, up, down)
    scores = logits if unbiased is None else unbiased
    return y, _balance_loss(layer, ids, scores, routing.get("token_mask")), _bias_step(layer, ids)


def _experts(layer: Any, *operands: jax.Array) -> jax.Array:
    """The kernels' width stays split over the tensor axes. XLA gathers what FSDP has split."""
    batch, length, width = (
        mesh_axes_for_dim(layer._logical_to_mesh_axes((name,))[0])
        for name in ("activation_batch", "activation_norm_length_routed", "mlp_no_fsdp")
    )
    tokens = P(batch, tuple(axis for axis in length if axis not in width))
    specs = (tokens, tokens, tokens, P(AXIS, None, width), P(AXIS, None, width), P(AXIS, width))

    @jax.shard_map(mesh=layer.mesh, in_specs=specs, out_specs=tokens)
    def on_rank(*local: jax.Array) -> jax.Array:
        x, ids, weights = (each.reshape(-1, each.shape[-1]) for each in local[:3])
        gate, up, down = local[3:]
        group = jax_ep.get_group(
            AXIS,
            mesh=layer.mesh,
            num_experts=layer.num_experts,
            top_k=ids.shape[1],
            hidden=x.shape[1],
            max_tokens=len(x),
            dtype=x.dtype,
            mode="throughput",
        )
        gate_up = jnp.concatenate([gate, up], axis=-1)
        y = jax_ep.expert_mlp(x, ids, weights, gate_up, down, group, activation=layer.activation_fn)
        return lax.psum(y, width).reshape(local[0].shape)

    return on_rank(*map(layer._maybe_shard_with_pspec, operands, specs))


def _balance_loss(
    layer: Any, ids: jax.Array, scores: jax.Array, mask: jax.Array | None
) -> jax.Array | None:
    if layer.config.load_balance_loss_weight <= 0 or layer.is_hash_routing:
        return None
    if moe.uses_megatron_seq_aux_loss(layer.config):
        return layer.megatron_seq_aux_loss(scores, token_mask=mask)
    probabilities = jax.nn.softmax(scores.astype(jnp.float32)).astype(layer.dtype)
    return layer.load_balance_loss(ids, probabilities, token_mask=mask)


def _bias_step(layer: Any, ids: jax.Array) -> jax.Array | None:
    if not layer.should_update_load_balance():
        return None
    config = layer.config
    # With micro-batches, the trainer wants the counts, and takes one step from their sum.
    in_parts = config.gradient_accumulation_steps > 1 or config.using_pipeline_parallelism
    return moe.calculate_load_balance_updates(
        ids, layer.num_experts, config.routed_bias_update_rate, return_counts=in_parts
    )
