"""Trains a small MoE layer on Granite's recorded routing, and checks it against a dense layer.

python examples/train_moe.py                          # This process's GPUs, or 8 CPU devices.
jax-ep launch -n 8 --share-gpu examples/train_moe.py  # Eight processes on one GPU.
"""

import argparse
import functools
import math
import sys
from collections.abc import Callable
from importlib import resources
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.example_libraries import optimizers
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ep

EXPERTS, TOP_K, HIDDEN, WIDTH = 32, 8, 32, 32
TOLERANCE = 1e-4


class Params(NamedTuple):
    gate_up: Any  # [experts, HIDDEN, 2 * WIDTH]
    down: Any  # [experts, WIDTH, HIDDEN]
    bias: Any  # [EXPERTS], added to the router's scores.


class Batch(NamedTuple):
    x: Any  # [tokens, HIDDEN]
    expert_ids: Any  # [tokens, TOP_K]
    scores: Any  # [tokens, TOP_K]


SPECS = Params(gate_up=P("ep"), down=P("ep"), bias=P())
Layer = Callable[[Params, Batch], jax.Array]


def router_weights(params: Params, batch: Batch) -> jax.Array:
    return jax.nn.softmax(batch.scores + params.bias[batch.expert_ids])


def sparse_layer(group: jax_ep.Group, params: Params, batch: Batch) -> jax.Array:
    """Sends each token to its experts, and sums what they make of it."""
    weights = router_weights(params, batch)
    return jax_ep.expert_mlp(batch.x, batch.expert_ids, weights, params.gate_up, params.down, group)


def dense_layer(params: Params, batch: Batch) -> jax.Array:
    """The reference: has every expert, and runs each on every token."""
    chosen = jax.nn.one_hot(batch.expert_ids, EXPERTS)
    shares = jnp.einsum("tk,tke->te", router_weights(params, batch), chosen)
    gate, up = jnp.split(jnp.einsum("th,ehw->tew", batch.x, params.gate_up), 2, axis=-1)
    return jnp.einsum("te,tew,ewh->th", shares, jax.nn.silu(gate) * up, params.down)


def random_params(random: np.random.Generator) -> Params:
    return Params(
        gate_up=random.normal(0, HIDDEN**-0.5, (EXPERTS, HIDDEN, 2 * WIDTH)).astype(np.float32),
        down=random.normal(0, WIDTH**-0.5, (EXPERTS, WIDTH, HIDDEN)).astype(np.float32),
        bias=random.normal(0, 0.5, EXPERTS).astype(np.float32),
    )


def recorded_batch(random: np.random.Generator) -> Batch:
    with (resources.files("jax_ep") / "data/granite_routing.npz").open("rb") as file:
        trace = np.load(file)
        ids, weights = trace["expert_ids"][4].astype(np.int32), trace["weights"][4]
    x = random.normal(size=(len(ids), HIDDEN)).astype(np.float32)
    return Batch(x, ids, np.log(weights.astype(np.float32) + 1e-9))


def train(mesh: jax.sharding.Mesh, steps: int, say: Callable[[str], None]) -> float:
    """Fits a student to a random teacher. Returns the largest error against the dense layer."""

    def put(x: np.ndarray, spec: P) -> jax.Array:
        return jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)

    def on_ranks(layer: Layer) -> Layer:
        # Not `all_gather`: between CPU processes, the reduce-scatter of its gradient can go wrong.
        specs = P() if layer is dense_layer else SPECS
        return jax.shard_map(layer, mesh=mesh, in_specs=(specs, P("ep")), out_specs=P("ep"))

    random = np.random.default_rng(0)
    teacher, student = (Params(*map(put, random_params(random), SPECS)) for _ in range(2))
    batch = Batch(*(put(x, P("ep")) for x in recorded_batch(random)))
    target = jax.jit(on_ranks(dense_layer))(teacher, batch)

    tokens = len(batch.x) // mesh.size
    options: dict[str, Any] = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN}
    group = jax_ep.Group(mesh, "ep", max_tokens=tokens, dtype=jnp.float32, **options)
    sparse = functools.partial(sparse_layer, group)
    say(f"{mesh.size} ranks on {mesh.devices.flat[0].device_kind}, {group.backend} back end")

    def evaluate(layer: Layer, params: Params, batch: Batch, target: jax.Array) -> Any:
        def loss(params: Params) -> tuple[jax.Array, jax.Array]:
            y = on_ranks(layer)(params, batch)
            return ((y - target) ** 2).mean(), y

        return jax.value_and_grad(loss, has_aux=True)(params)

    start, update, params_of = optimizers.adam(0.01)

    @jax.jit
    def step(number: int, state: Any, batch: Batch, target: jax.Array) -> Any:
        return update(number, evaluate(sparse, params_of(state), batch, target)[1], state)

    @jax.jit
    def check(state: Any, batch: Batch, target: jax.Array) -> Any:
        ours, dense = (evaluate(f, params_of(state), batch, target) for f in (sparse, dense_layer))
        (_, output), gradients = jax.tree.map(
            lambda a, b: abs(a - b).max() / abs(b).max(), ours, dense
        )
        return ours[0][0], output, jnp.stack(gradients).max()

    say("step      loss   output error   gradient error   (against the dense layer, relative)")
    state, errors = jax.jit(start)(student), []
    with group:
        for number in range(steps + 1):
            if number % 10 == 0 or number == steps:
                loss, output, gradient = map(float, check(state, batch, target))
                say(f"{number:4d} {loss:9.5f} {output:14.1e} {gradient:16.1e}")
                errors += [output, gradient]
            state = jax.block_until_ready(step(number, state, batch, target))
    return float(np.max(errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60)
    steps = max(parser.parse_args().steps, 0)

    jax_ep.initialize()
    if not jax.distributed.is_initialized():
        jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_default_matmul_precision", "highest")
    ranks = math.gcd(jax.device_count(), EXPERTS)
    if ranks < jax.device_count() and jax.process_count() > 1:
        sys.exit(
            f"The job's {jax.device_count()} devices must divide the {EXPERTS} experts. "
            f"Use {ranks}."
        )
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:ranks]), ("ep",))

    error = train(mesh, steps, print if jax.process_index() == 0 else lambda _: None)
    if not error < TOLERANCE:
        sys.exit(f"The layer is {error:.1e} from the dense one, which is over {TOLERANCE}.")


if __name__ == "__main__":
    main()
