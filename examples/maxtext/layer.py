"""The routed experts of MaxText's `RoutedMoE`, on jax_ep. It keeps its router and parameters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from maxtext.common.common_types import DecoderBlockType
from maxtext.layers import moe
from maxtext.utils.sharding import mesh_axes_for_dim

import jax_ep

AXIS = "expert"
Tokens = tuple[jax.Array, ...]  # The activations, their experts' ids, and their weights.


class Experts(NamedTuple):
    """In MaxText's order. The kernels are [experts, in, out], and the biases [experts, out]."""

    gate: Any
    up: Any
    down: Any
    gate_bias: Any
    up_bias: Any
    down_bias: Any


def sparse_matmul(
    layer: Any,
    x: jax.Array,
    logits: jax.Array,
    unbiased: jax.Array | None,
    *experts: jax.Array | None,
    moe_qwag_weight_amax: None = None,
    **routing: Any,
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """Stands in for the method of this name: gives the output, the balance loss and the bias step.

    All arrays are global, and `x` is [batch, length, hidden].
    """
    if layer.mesh.shape[AXIS] == 1:
        raise ValueError(
            f"The mesh's axis `{AXIS}` has one device, so jax_ep has no tokens to move. Pass an "
            f"`ici_expert_parallelism` above 1 that divides the {layer.num_experts} experts."
        )
    weights, ids = layer.get_topk(logits, unbiased, layer.rngs, **routing)
    with jax.named_scope("jax_ep"):
        y = _map_over_ranks(layer, (x, ids, weights), Experts(*experts))
    scores = logits if unbiased is None else unbiased
    return y, _balance_loss(layer, ids, scores, routing.get("token_mask")), _bias_step(layer, ids)


def _map_over_ranks(layer: Any, tokens: Tokens, experts: Experts) -> jax.Array:
    """The experts' width stays split over the tensor axes. XLA gathers what FSDP has split."""
    batch, length, width = (
        mesh_axes_for_dim(layer._logical_to_mesh_axes((name,))[0])
        for name in ("activation_batch", "activation_norm_length_routed", "mlp_no_fsdp")
    )
    token_spec = P(batch, tuple(axis for axis in length if axis not in width))
    wide_out, wide = P(AXIS, None, width), P(AXIS, width)
    specs = (token_spec,) * 3, Experts(wide_out, wide_out, wide, wide, wide, P(AXIS))

    @jax.shard_map(mesh=layer.mesh, in_specs=specs, out_specs=token_spec)
    def on_rank(tokens: Tokens, experts: Experts) -> jax.Array:
        if experts.down_bias is not None:  # The sum over the width must hold it once.
            is_first = lax.axis_index(width) == 0
            experts = experts._replace(down_bias=jnp.where(is_first, experts.down_bias, 0))
        flat = tuple(each.reshape(-1, each.shape[-1]) for each in tokens)
        return lax.psum(_expert_mlp(layer, flat, experts), width).reshape(tokens[0].shape)

    def place(spec: P, array: jax.Array | None) -> jax.Array | None:
        return None if array is None else layer._maybe_shard_with_pspec(array, spec)

    return on_rank(*jax.tree.map(place, specs, (tokens, experts)))


def _expert_mlp(layer: Any, tokens: Tokens, experts: Experts) -> jax.Array:
    (x, ids, weights), config = tokens, layer.config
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
    options: dict[str, Any] = {"activation": layer.activation_fn}
    if config.mlp_bias:
        options["gate_up_bias"] = jnp.concatenate([experts.gate_bias, experts.up_bias], axis=-1)
        options["down_bias"] = experts.down_bias
    if config.decoder_block == DecoderBlockType.GPT_OSS:
        options["activation"] = jax_ep.ClampedSwiGLU(limit=config.mlp_activations_limit)
    if config.decoder_block == DecoderBlockType.LLAMA4:
        weights, options["weigh_inputs"] = jax.nn.sigmoid(weights.astype(jnp.float32)), True
    gate_up = jnp.concatenate([experts.gate, experts.up], axis=-1)
    return jax_ep.expert_mlp(x, ids, weights, gate_up, experts.down, group, **options)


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
