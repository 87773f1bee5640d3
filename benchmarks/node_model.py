"""Times a training step with and without parts, on one GPU as a scale model of a node.

Each of eight ranks has an eighth of the SMs, and its transfers have an eighth or a quarter of
those. So the SMs limit the rate, as NVLink would. It needs jax 0.12.1 or later, and 80 GB:

    export XLA_PYTHON_CLIENT_PREALLOCATE=true XLA_PYTHON_CLIENT_MEM_FRACTION=0.105
    jax-ep launch -n 8 --share-gpu benchmarks/node_model.py
"""

import functools
import itertools
import statistics
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from tables import Tables

import jax_ep

TOP_K, TRANSFER_SMS = 8, (2, 4)
RUNS, STEPS = 5, 4


class Model(NamedTuple):
    """One rank's share."""

    name: str
    tokens: int
    experts: int
    hidden: int
    width: int


MODELS = [
    Model("Qwen3-30B", 8192, 16, 2048, 768),
    # Eight whole shares would not fit the GPU. An expert has as many rows as in a whole one.
    Model("DeepSeek-V3, at half its hidden size", 4096, 32, 3584, 2048),
]


def draw(model: Model) -> list[jax.Array]:
    """The arguments of `step`, with even routing."""
    key = jax.random.fold_in(jax.random.key(0), jax.lax.axis_index("ep"))
    _, tokens, experts, hidden, width = model
    scores = jax.random.uniform(key, (tokens, jax.lax.axis_size("ep") * experts))
    weights, ids = jax.lax.top_k(scores, TOP_K)
    shapes = (tokens, hidden), (experts, hidden, 2 * width), (experts, width, hidden)
    x, *kernels = (jax.random.normal(key, each, jnp.bfloat16) * each[1] ** -0.5 for each in shapes)
    return [ids, x * hidden**0.5, weights, *kernels]


def step(group: jax_ep.Group, parts: int | None, ids: jax.Array, *trained: jax.Array) -> Any:
    def layer(x: jax.Array, *others: jax.Array) -> jax.Array:
        weights, gate_up, down = others
        return jax_ep.expert_mlp(x, ids, weights, gate_up, down, group, parts=parts)

    y, backward = jax.vjp(layer, *trained)
    return backward(y)


def milliseconds(program: Any, arguments: list[jax.Array]) -> float:
    jax.block_until_ready(program(*arguments))  # The ranks meet here.
    start = time.perf_counter()
    for _ in range(STEPS):
        jax.block_until_ready(program(*arguments))
    return 1e3 * (time.perf_counter() - start) / STEPS


def measure(model: Model, sms: int, parts: list[int | None]) -> list[list[float]]:
    """For each number of parts, its runs. They take turns, so that the GPU's clock favours none."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("ep",))
    on_ranks = functools.partial(jax.shard_map, mesh=mesh, in_specs=P("ep"), out_specs=P("ep"))
    sizes: dict[str, Any] = {"top_k": TOP_K, "hidden": model.hidden, "max_tokens": model.tokens}
    experts = mesh.size * model.experts
    with jax_ep.Group(mesh, "ep", num_experts=experts, num_sms=sms, **sizes) as group:
        arguments = jax.jit(on_ranks(lambda: draw(model)))()
        programs = [jax.jit(on_ranks(functools.partial(step, group, each))) for each in parts]
        runs = [[milliseconds(each, arguments) for each in programs] for _ in range(RUNS)]
    return np.transpose(runs).tolist()


def main() -> None:
    jax_ep.initialize()
    tables = Tables()
    tables.begin("Model", "SMs of 16", "`parts=1`, in ms", "By default", "Speed-up", "Range")
    for model, sms in itertools.product(MODELS, TRANSFER_SMS):
        with tables.case(model.name):
            on_cpu = jax.default_backend() == "cpu"  # There this only checks the script.
            whole, split = measure(Model("", 4, 4, 8, 8) if on_cpu else model, sms, [1, None])
            gains = sorted(np.divide(whole, split))
            medians = (f"{statistics.median(each):.2f}" for each in (whole, split, gains))
            tables.row(model.name, sms, *medians, f"{gains[0]:.2f} to {gains[-1]:.2f}")
    tables.finish()


if __name__ == "__main__":
    main()
