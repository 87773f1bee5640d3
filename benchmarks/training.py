"""The manual's table of training steps of `moe.Layer`, as one rank with a whole GPU."""

import functools
import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tables import Tables

import jax_ep
from jax_ep import moe

MESH = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("ep",))
ON_CPU = jax.default_backend() == "cpu"  # There this only checks the script.
TRIAL_SECONDS = 0.0 if ON_CPU else 0.25


class Model(NamedTuple):
    name: str
    experts: int
    top_k: int
    hidden: int
    width: int

    def __str__(self) -> str:
        return f"{self.name}: {self.experts} experts of {self.hidden} by {self.width}"


TINY = Model("For a CPU", 2, 2, 16, 8)
TRAINING = {
    Model("DeepSeek-V3", 32, 8, 7168, 2048): 4096,
    Model("Qwen3-30B", 16, 8, 2048, 768): 8192,
    Model("Qwen3-Next", 64, 10, 2048, 512): 16384,
}
WAYS: dict[str, dict[str, Any]] = {
    "BF16": {"param_dtype": jnp.bfloat16},
    "FP8": {"param_dtype": jnp.bfloat16, "compute": "fp8"},
    "BF16 from float32": {},
    "FP8 from float32": {"compute": "fp8"},
}


def batches(model: Model, count: int, tokens: int) -> list[jax.Array]:
    shape = count, tokens, model.hidden
    drawn = np.random.default_rng(0).standard_normal(shape, np.float32).astype(jnp.bfloat16)
    return jax.device_put(list(drawn), jax.NamedSharding(MESH, jax.P()))


def microseconds(function: Callable[..., Any], *arguments: Any) -> float:
    """The median of three trials. The host runs ahead, so its waits do not count."""

    def trial(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = function(*arguments)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    trial(2)
    calls = max(4, math.ceil(TRIAL_SECONDS / trial(4)))
    return 1e6 * statistics.median(trial(calls) for _ in range(3))


def step(layer: moe.Layer, params: Any, state: Any, x: jax.Array, cotangent: jax.Array) -> Any:
    def forward(params: Any, x: jax.Array) -> Any:
        y, stats = layer(params, state, x)
        return y, stats.balance_loss

    results, backward = jax.vjp(forward, params, x)
    return results, backward((cotangent, jnp.float32(0.01)))


def train(model: Model, tokens: int) -> list[float]:
    """A time for each of `WAYS`. All are compiled at once, before any is timed."""
    sizes: dict[str, Any] = {"top_k": model.top_k, "hidden": model.hidden, "max_tokens": tokens}
    data = batches(model, 2, tokens)
    with jax_ep.Group(MESH, "ep", num_experts=model.experts, **sizes) as group:

        def prepare(options: dict[str, Any]) -> tuple[Any, ...]:
            layer = moe.Layer(group, model.width, **options)
            arguments = *layer.init(jax.random.key(0)), *data
            return jax.jit(functools.partial(step, layer)).lower(*arguments).compile(), *arguments

        with ThreadPoolExecutor() as pool:
            prepared = list(pool.map(prepare, WAYS.values()))
        return [microseconds(*each) for each in prepared]


def main() -> None:
    tables, tiny = Tables(), train(TINY, 8) if ON_CPU else None
    tables.begin("Training step, in µs", "Tokens", *WAYS, "TFLOP/s in BF16")
    for model, tokens in TRAINING.items():
        with tables.case(f"Training {model.name}"):
            times = tiny or train(model, tokens)
            operations = 18 * tokens * model.top_k * model.hidden * model.width
            tables.row(model, tokens, *map(round, times), round(operations / times[0] / 1e6))
    tables.finish()


if __name__ == "__main__":
    main()
