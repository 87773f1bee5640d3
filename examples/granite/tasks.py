"""Greedy generation and fine-tuning. All processes make the same calls and get the results."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from model import AXIS, Granite

import jax_ep

TRAINED = nnx.All(nnx.Param, nnx.PathContains("moe"))
BALANCE_WEIGHT = 0.01


def pad(sequences: Sequence[Sequence[int]], ranks: int) -> tuple[np.ndarray, np.ndarray]:
    """Tokens and where they are, both [B, S]. Sequences end together, and B divides by `ranks`."""
    shape = (-(-len(sequences) // ranks) * ranks, max(map(len, sequences)))
    tokens, is_token = np.zeros(shape, np.int32), np.zeros(shape, bool)
    for row, sequence in enumerate(sequences):
        first = shape[1] - len(sequence)
        tokens[row, first:], is_token[row, first:] = sequence, True
    return tokens, is_token


def put(x: np.ndarray, mesh: Mesh) -> jax.Array:
    return jax.make_array_from_callback(x.shape, NamedSharding(mesh, P(AXIS)), x.__getitem__)


def generate(
    model: Granite, prompts: Sequence[Sequence[int]], count: int, decoding: jax_ep.Group
) -> list[list[int]]:
    """`count` more tokens for each prompt. The model's own group takes the prompts."""
    mesh, (graph, state) = model.mesh, nnx.split(model)
    tokens, is_prompt = pad(prompts, mesh.size)
    slot, is_token = 0, put(np.pad(is_prompt, ((0, 0), (0, count)), mode="edge"), mesh)
    results = (NamedSharding(mesh, P()), NamedSharding(mesh, P(None, AXIS)))

    @functools.partial(jax.jit, static_argnames="group", out_shardings=results)
    def step(state: Any, *inputs: Any, group: jax_ep.Group | None) -> Any:
        model = nnx.merge(graph, state)
        hidden, cache, _ = model(*inputs, group)
        return model.logits(hidden[:, -1:]).argmax(-1), cache

    cache, chosen = model.empty_cache(*is_token.shape), []
    for _ in range(count):
        group = decoding if slot else None
        best, cache = step(state, put(tokens, mesh), is_token, cache, slot, group=group)
        slot, tokens = slot + tokens.shape[1], np.asarray(best, np.int32)
        chosen.append(tokens[: len(prompts), 0])
    return np.reshape(chosen, (count, len(prompts))).T.tolist()


def next_token_loss(model: Granite, tokens: jax.Array, is_token: jax.Array) -> Any:
    """The mean cross entropy, and each layer's routing."""
    hidden, _, stats = model(tokens, is_token)
    logits = model.logits(hidden[:, :-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
    return jnp.mean(losses, where=is_token[:, :-1]), stats


def fine_tune(
    model: Granite, texts: Sequence[Sequence[int]], steps: int, rate: float
) -> Iterator[tuple[float, np.ndarray]]:
    """Trains the routers and experts in place. Yields each step's loss and [layers, E] loads."""
    graph, trained, frozen = nnx.split(model, TRAINED, ...)
    batch = [put(x, model.mesh) for x in pad(texts, model.mesh.size)]
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(rate))  # It has no state.

    def objective(trained: Any, frozen: Any, tokens: jax.Array, is_token: jax.Array) -> Any:
        loss, stats = next_token_loss(nnx.merge(graph, trained, frozen), tokens, is_token)
        return loss + BALANCE_WEIGHT * stats.balance_loss.mean(), (loss, stats.loads)

    results = (jax.tree.map(lambda x: x.sharding, trained), NamedSharding(model.mesh, P()))

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=results)
    def step(trained: Any, *inputs: Any) -> Any:
        gradients, figures = jax.grad(objective, has_aux=True)(trained, *inputs)
        updates, _ = optimizer.update(gradients, optimizer.init(trained))
        return optax.apply_updates(trained, updates), figures

    for _ in range(steps):
        trained, (loss, loads) = jax.block_until_ready(step(trained, frozen, *batch))
        nnx.update(model, trained)
        yield float(loss), np.asarray(loads)
