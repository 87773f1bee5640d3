"""Measures how much of its own transfers one `expert_mlp` hides, on a simulated network.

export CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=25
jax-ep launch -n 2 --share-gpu examples/overlap_layer.py --out overlap
"""

import argparse
import functools
import json
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from overlap_timing import UNTUNED, Timer

import jax_ep
from jax_ep._backends import scheduling
from jax_ep._runtime import tuning

DEFINITIONS = """\
transfers: the layer's plan, weights, two dispatches and two combines, timed alone.
serial: the unsplit layer with nothing beside its calls. Left alone, it hides its last combine.
ratio = transfers / (serial - transfers)
hidden = (serial - split) / transfers, and gained = (unsplit - split) / transfers"""


class Size(NamedTuple):
    """On one rank. By default, a rank's share of DeepSeek-V3 in a group of 32."""

    tokens: int = 4096
    experts: int = 8
    top_k: int = 8
    hidden: int = 7168
    width: int = 2048


TINY = Size(tokens=16, experts=2, top_k=2, hidden=16, width=8)


class Inputs(NamedTuple):
    x: Any
    ids: Any
    weights: Any
    gate_up: Any
    down: Any
    cotangent: Any


def draw(size: Size, ranks: int, seed: jax.Array) -> Inputs:
    """With uniform routing."""
    keys = iter(jax.random.split(jax.random.fold_in(jax.random.key(seed), lax.axis_index("ep")), 5))

    def normal(*shape: int, fan_in: int = 1) -> jax.Array:
        return jax.random.normal(next(keys), shape, jnp.bfloat16) * fan_in**-0.5

    logits = jax.random.normal(next(keys), (size.tokens, ranks * size.experts))
    ids = jnp.argsort(-logits)[:, : size.top_k]
    return Inputs(
        normal(size.tokens, size.hidden),
        ids,
        jax.nn.softmax(jnp.take_along_axis(logits, ids, 1)),
        normal(size.experts, size.hidden, 2 * size.width, fan_in=size.hidden),
        normal(size.experts, size.width, size.hidden, fan_in=size.width),
        normal(size.tokens, size.hidden),
    )


def layer(parts: int | None, group: jax_ep.Group, given: Inputs) -> Any:
    """What belongs to the tokens, and then the kernels' gradients."""

    def apply(x: jax.Array, weights: jax.Array, *kernels: jax.Array) -> jax.Array:
        gate_up, down = kernels
        return jax_ep.expert_mlp(x, given.ids, weights, gate_up, down, group, parts=parts)

    y, pull_back = jax.vjp(apply, given.x, given.weights, given.gate_up, given.down)
    # As in a model, the backward pass cannot begin before the forward one has ended.
    y, cotangent = lax.optimization_barrier((y, given.cotangent))
    by_x, by_weights, *by_kernels = pull_back(cotangent)
    return (y, by_x, by_weights), by_kernels


def transfers(group: jax_ep.Group, given: Inputs) -> Any:
    plan = jax_ep.plan(given.ids, group, capacity=2 * given.ids.size)
    by_row, collect = jax.vjp(lambda w: jax_ep.dispatch_weights(w, plan), given.weights)
    x = given.x
    for _ in range(2):
        x = jax_ep.combine(jax_ep.dispatch(x, plan, zero_tail=False), plan)
    return x, collect(by_row)


def on_ranks(mesh: Mesh, function: Callable[..., Any], in_specs: P = P("ep")) -> Any:  # noqa: B008
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=P("ep")))


def make_group(mesh: Mesh, size: Size, gb_per_s: float, num_sms: int) -> jax_ep.Group:
    """Each rank is a node."""
    with tuning.override(simulation=tuning.Simulation(latency_us=5, gb_per_s=gb_per_s)):
        return jax_ep.Group(
            mesh,
            "ep",
            num_experts=size.experts * mesh.size,
            top_k=size.top_k,
            hidden=size.hidden,
            max_tokens=size.tokens,
            backend="cuda" if jax.default_backend() == "gpu" else "xla",
            ranks_per_node=1,
            num_sms=num_sms,
            timeout=30,
        )


def spread(values: list[float]) -> dict[str, Any]:
    return {"median": statistics.median(values), "range": [min(values), max(values)]}


def measure(
    mesh: Mesh,
    group: jax_ep.Group,
    serial_group: jax_ep.Group,
    size: Size,
    options: argparse.Namespace,
) -> dict[str, Any]:
    timer, drawn = Timer(), on_ranks(mesh, functools.partial(draw, size, mesh.size), P())
    inputs = drawn(np.int32(0))
    functions = (
        functools.partial(layer, 1, group),
        functools.partial(layer, options.parts, group),
        functools.partial(layer, 1, serial_group),
        functools.partial(transfers, group),
    )
    lowered = [on_ranks(mesh, function).lower(inputs) for function in functions]
    flags = UNTUNED if jax.default_backend() == "gpu" else {}
    with ThreadPoolExecutor() as pool:
        compiled = list(pool.map(lambda each: each.compile(flags), lowered))

    runs = []
    for seed in range(options.runs):
        inputs = drawn(np.int32(seed))
        unsplit, split, *others = (functools.partial(each, inputs) for each in compiled)
        unsplit_us, split_us, serial_us, transfers_us = timer.time(
            unsplit, split, *others, trials=3
        )
        runs.append(
            {
                "unsplit_us": unsplit_us,
                "split_us": split_us,
                "serial_us": serial_us,
                "transfers_us": transfers_us,
                "ratio": round(transfers_us / (serial_us - transfers_us), 3),
                "hidden": round((serial_us - split_us) / transfers_us, 3),
                "gained": round((unsplit_us - split_us) / transfers_us, 3),
            }
        )
        if jax.process_index() == 0:
            print(runs[-1], flush=True)
    return {
        "runs": runs,
        **{share: spread([run[share] for run in runs]) for share in ("hidden", "gained")},
        "same_bits_again": timer.same_bits(split, split),
        "same_bits_as_unsplit": timer.same_bits(lambda: split()[0], lambda: unsplit()[0]),
        "traced": timer.trace({"unsplit": unsplit, "split": split}, options.out),
        "report": str(jax_ep.overlap_report(compiled[1])),
    }


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("overlap"), help="folder for the results")
    parser.add_argument("--link-rate", type=float, default=8.0, help="GB/s of a rank's link")
    # 4 of a rank's 33 SMs are the share that a call takes of a whole H100.
    parser.add_argument("--num-sms", type=int, default=4, help="the SMs of a call")
    parser.add_argument("--experts", type=int, default=Size().experts, help="on each rank")
    parser.add_argument("--tokens", type=int, default=Size().tokens, help="on each rank")
    parser.add_argument("--parts", type=int, help="by default, what the layer chooses")
    parser.add_argument("--runs", type=int, default=5, help="each with new arrays and routing")
    options = parser.parse_args()
    for name in ("link_rate", "num_sms", "experts", "tokens", "runs"):
        if not (value := vars(options)[name]) > 0:
            parser.error(f"--{name.replace('_', '-')} is {value}, but must be above 0.")
    return options


def main() -> None:
    options = parse_options()
    jax_ep.initialize()
    if jax.device_count() < 2:
        sys.exit("This needs several ranks. Start it with `jax-ep launch -n 2 --share-gpu`.")
    mesh = Mesh(np.array(jax.devices()), ("ep",))
    size = Size(options.tokens, options.experts) if jax.default_backend() == "gpu" else TINY
    if size.experts * mesh.size < size.top_k:
        sys.exit(f"{mesh.size} ranks of {size.experts} experts are too few for top-{size.top_k}.")
    options.out.mkdir(parents=True, exist_ok=True)
    make = functools.partial(make_group, mesh, size, options.link_rate, options.num_sms)
    with scheduling.serial():
        serial_group = make()
    with serial_group, make() as group:
        results = measure(mesh, group, serial_group, size, options)
    if jax.process_index() == 0:
        (options.out / "results.json").write_text(json.dumps(results, indent=2))
        print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {size}")
        print(results["report"], DEFINITIONS, sep="\n")
        print(f"hidden: {results['hidden']}, gained: {results['gained']}")
    if not (results["same_bits_again"] and results["same_bits_as_unsplit"]):
        sys.exit(f"The split layer changed bits. See {options.out / 'results.json'}.")


if __name__ == "__main__":
    main()
