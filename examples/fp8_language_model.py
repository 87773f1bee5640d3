"""Trains a small MoE language model twice, in BF16 and in FP8, and compares the losses.

It predicts the bytes of Python's standard library, so it downloads nothing.

python examples/fp8_language_model.py --plot losses.png
"""

import argparse
import math
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.example_libraries import optimizers

import jax_ep
from jax_ep import moe

VOCABULARY, EXPERTS, TOP_K, HEAD = 256, 8, 2, 64
DTYPE = jnp.bfloat16
WAYS: dict[str, Any] = {"BF16": None, "FP8": "fp8"}
POINTS, HELD_OUT_BATCHES = 20, 32
LEARNING_RATE, TOLERANCE = 1e-3, 0.01


def read_text() -> tuple[np.ndarray, np.ndarray]:
    """The text to train on, and every tenth file to test on."""
    files = [path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    held_out = files[::10]
    del files[::10]
    return np.frombuffer(b"".join(files), np.uint8), np.frombuffer(b"".join(held_out), np.uint8)


def batches(text: np.ndarray, size: int, length: int) -> Iterator[np.ndarray]:
    """The same ones on every call."""
    random = np.random.default_rng(0)
    while True:
        yield text[random.integers(len(text) - length, size=(size, 1)) + np.arange(length + 1)]


def initialize(key: jax.Array, layer: moe.Layer, hidden: int, depth: int) -> tuple[Any, Any]:
    keys = iter(jax.random.split(key, 2 + 3 * depth))

    def normal(*shape: int) -> jax.Array:
        return 0.02 * jax.random.normal(next(keys), shape)

    experts, states = zip(*(layer.init(next(keys)) for _ in range(depth)), strict=True)
    blocks = [
        {"qkv": normal(hidden, 3 * hidden), "out": normal(hidden, hidden), "moe": each}
        for each in experts
    ]
    ends = {"embedding": normal(VOCABULARY, hidden), "head": normal(hidden, VOCABULARY)}
    return ends | {"blocks": blocks}, states


def normalize(x: jax.Array) -> jax.Array:
    return (x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)).astype(DTYPE)


def attend(block: Any, x: jax.Array) -> jax.Array:
    """Each head prefers near bytes at a rate of its own, as in ALiBi."""
    qkv = (x @ block["qkv"].astype(DTYPE)).reshape(*x.shape[:2], -1, HEAD)
    heads, positions = qkv.shape[2] // 3, jnp.arange(x.shape[1])
    slopes = 2.0 ** (-8 * jnp.arange(heads) / heads)
    bias = slopes[:, None, None] * (positions - positions[:, None])
    query, key, value = jnp.split(qkv, 3, axis=2)
    y = jax.nn.dot_product_attention(query, key, value, bias[None], is_causal=True)
    return y.reshape(x.shape) @ block["out"].astype(DTYPE)


def losses(layer: moe.Layer, params: Any, states: Any, text: jax.Array) -> tuple[Any, Any]:
    """The loss to train on, and its cross-entropy alone."""
    # A gather's gradient would add in another order on every run.
    x, balance = jax.nn.one_hot(text[:, :-1], VOCABULARY) @ params["embedding"], 0
    for block, state in zip(params["blocks"], states, strict=True):
        x += attend(block, normalize(x))
        y, stats = layer(block["moe"], state, normalize(x))
        x, balance = x + y, balance + stats.balance_loss
    scores = jax.nn.log_softmax(normalize(x) @ params["head"])
    entropy = -jnp.take_along_axis(scores, text[:, 1:, None], axis=2).mean()
    return entropy + 0.01 * balance, entropy


def train(layer: moe.Layer, options: argparse.Namespace) -> Iterator[tuple[int, float]]:
    """Yields steps, with the loss on the held-out text after each."""
    steps, shape = options.steps, (options.batch, options.length)
    params, states = initialize(jax.random.key(options.seed), layer, options.hidden, options.depth)
    start, update, params_of = optimizers.adam(
        lambda step: LEARNING_RATE * jnp.minimum(20 * (step + 1) / steps, 1 - step / steps), b2=0.95
    )

    @jax.jit
    def step(number: int, trained: Any, states: Any, text: jax.Array) -> Any:
        gradients, _ = jax.grad(losses, 1, has_aux=True)(layer, params_of(trained), states, text)
        return update(number, optimizers.clip_grads(gradients, 1.0), trained)

    @jax.jit
    def test(trained: Any, states: Any, text: jax.Array) -> jax.Array:
        return losses(layer, params_of(trained), states, text)[1]

    training, held_out = (batches(text, *shape) for text in read_text())
    tests = [next(held_out) for _ in range(min(HELD_OUT_BATCHES, steps))]
    trained = jax.jit(start)(params)
    for number in range(1, steps + 1):
        trained = jax.block_until_ready(step(number - 1, trained, states, next(training)))
        if number % math.ceil(steps / POINTS) == 0 or number == steps:
            yield number, float(np.mean([float(test(trained, states, text)) for text in tests]))


def plot(curves: dict[str, dict[int, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="Step", ylabel="Held-out loss, in nats for each byte")
    for (name, curve), style in zip(curves.items(), ("-", "--"), strict=True):
        axes.plot(list(curve), list(curve.values()), style, label=name)
    axes.legend()
    figure.savefig(path)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    sizes = {"steps": 1000, "batch": 32, "length": 256, "hidden": 256, "depth": 4}
    for name, default in (sizes | {"seed": 0}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--plot", type=Path, help="draw both losses here; it needs matplotlib")
    options = parser.parse_args()
    for name in sizes:
        if (value := getattr(options, name)) < 1:
            parser.error(f"--{name} is {value}, but must be at least 1.")
    if options.hidden % HEAD:
        parser.error(f"--hidden is {options.hidden}, but must be a multiple of {HEAD}.")
    return options


def main() -> None:
    options = parse_options()
    if options.plot:
        plot({name: {} for name in WAYS}, options.plot)  # If this fails, no training is lost.
    jax_ep.initialize()
    say = print if jax.process_index() == 0 else lambda _: None
    mesh = jax.sharding.Mesh(jax.devices(), ("ep",))
    tokens = math.ceil(options.batch * options.length / mesh.size)
    sizes = {"num_experts": math.lcm(EXPERTS, mesh.size), "top_k": TOP_K, "hidden": options.hidden}
    curves: dict[str, dict[int, float]] = {name: {} for name in WAYS}
    with jax_ep.Group(mesh, "ep", max_tokens=tokens, **sizes) as group:
        say(f"{mesh.size} rank(s) on {mesh.devices.flat[0].device_kind}, {group.backend} back end")
        for name, compute in WAYS.items():
            layer = moe.Layer(group, width=options.hidden, dtype=DTYPE, compute=compute)
            for step, loss in train(layer, options):
                say(f"{name:4} step {step:5d}   held-out loss {loss:.4f}")
                curves[name][step] = loss
    if options.plot and jax.process_index() == 0:
        plot(curves, options.plot)
    excess = curves["FP8"][options.steps] / curves["BF16"][options.steps] - 1
    say(f"FP8's final loss differs from BF16's by {excess:+.2%}.")
    if not abs(excess) < TOLERANCE:
        sys.exit(f"That is more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
