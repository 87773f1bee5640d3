"""Measures how much of their transfers the examples hide, on a simulated network.

export CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=25
jax-ep launch -n 2 --share-gpu examples/overlap_measure.py --out overlap
"""

import argparse
import contextlib
import functools
import json
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import overlap_micro_batches
import overlap_shared_expert
from jax.sharding import Mesh
from overlap_parts import LOCAL_EXPERTS, TINY, Example, Layer, Mode, Size, make_group, mlp, route
from overlap_timing import UNTUNED, Timer

import jax_ep
from jax_ep._backends import scheduling
from jax_ep._runtime import tuning

DEFINITIONS = """\
hidden = (serial - overlapped) / what could be hidden, by the clock, averaged over the ranks.
  Shared expert: the shorter of plan + dispatch and the shared expert, each timed alone.
  Micro-batches: four round trips of rows for each layer, each as long as one adds to a program."""

TILING = "triton_config" if jax.__version_info__ >= (0, 12) else "gemm_autotuner"
TILED = UNTUNED | {
    "xla_gpu_cublas_fallback": False,
    f"xla_gpu_override_{TILING}": (
        "block_m: 128 block_n: 128 block_k: 64 num_stages: 3 num_warps: 4 num_ctas: 1"
    ),
}
CUBLAS = UNTUNED | {"xla_gpu_enable_triton_gemm": False}
NO_GRAPHS = TILED | {"xla_gpu_enable_command_buffer": ""}


class Setting(NamedTuple):
    size: Size  # Its widths are first guesses.
    gb_per_s: float
    num_sms: int


SETTINGS = {
    # 4 of a rank's 33 SMs are the share that a call takes of a whole H100.
    "throughput": Setting(Size(4096, 4096, 8192, 3328), gb_per_s=6.25, num_sms=4),
    # The halves' own kernels cannot be hidden, so the link must take most of the time.
    "latency": Setting(Size(512, 2048, 49152, 20480), gb_per_s=0.8, num_sms=16),
}


def dispatch_alone(group: jax_ep.Group, layer: Layer, x: jax.Array) -> jax.Array:
    return jax_ep.dispatch(x, route(group, layer, x)[0])


def round_trips(count: int, group: jax_ep.Group, layer: Layer, x: jax.Array) -> jax.Array:
    plan, _ = route(group, layer, x)
    for _ in range(count):
        x = jax_ep.combine(jax_ep.dispatch(x, plan), plan)
    return x


def shared_alone(_: jax_ep.Group, layer: Layer, x: jax.Array) -> jax.Array:
    return mlp("shared", layer.shared, x)


def experts_alone(_: jax_ep.Group, layer: Layer, x: jax.Array) -> jax.Array:
    rows = jnp.resize(x, (LOCAL_EXPERTS, len(x) * 5 // 4, x.shape[1]))
    return mlp("experts", layer.experts, jax.lax.optimization_barrier(rows))


class Bench(contextlib.ExitStack):
    """One mode's two groups, and GEMMs that take about as long as its dispatch."""

    def __init__(self, mode: Mode, setting: Setting) -> None:
        super().__init__()
        self.mode, self.setting = mode, setting
        self.mesh = Mesh(np.array(jax.devices()), ("ep",))
        self.timer = Timer()
        self.on_gpu = jax.default_backend() == "gpu"
        self.programs: dict[str, Callable[[], Any]] = {}

    def prepare(self) -> dict[str, Any]:
        self.size = self.setting.size if self.on_gpu else TINY
        self.overlapped = self._group()
        with scheduling.serial():
            self.serial = self._group()
        probe = Example(dispatch_alone, self.mode, self.size)
        inputs = probe.inputs(self.mesh, self.size)
        probes: list[Callable[..., Any]] = [dispatch_alone, shared_alone, experts_alone]
        probes += [functools.partial(round_trips, count) for count in (1, 2)]
        self.dispatch_us, shared_us, experts_us, once_us, twice_us = (
            self.timer.time(self.compile(probe._replace(function=f), self.serial, inputs, TILED))[0]
            for f in probes
        )
        # With no router and no plan. On CPU devices, noise may exceed it.
        self.round_trip_us = max(round(twice_us - once_us, 1), 1)
        self.size = self.size._replace(
            dense_width=self._fit(self.size.dense_width, shared_us),
            expert_width=self._fit(self.size.expert_width, experts_us),
        )
        times = {"dispatch_us": self.dispatch_us, "round_trip_us": self.round_trip_us}
        return self.setting._asdict() | {"size": self.size._asdict()} | times

    def shared_expert(self, options: dict[str, Any] = TILED) -> dict[str, Any]:
        example = overlap_shared_expert.EXAMPLE
        alone = example._replace(function=shared_alone)
        (shared_us,) = self.timer.time(
            self.compile(alone, self.serial, self._layer_inputs, options)
        )
        hideable = min(self.dispatch_us, shared_us)
        return {"shared_us": shared_us} | self._compare(
            example, self._layer_inputs, options, hideable
        )

    def micro_batches(self) -> dict[str, Any]:
        example, hideable = overlap_micro_batches.EXAMPLE, 4 * self.size.layers * self.round_trip_us
        return self._compare(example, self._stack_inputs, TILED, hideable)

    def graphs(self) -> dict[str, Any]:
        """After `micro_batches`, whose programs it uses."""
        graphed = self.programs["overlapped"]
        example = overlap_micro_batches.EXAMPLE
        plain = self.compile(example, self.overlapped, self._stack_inputs, NO_GRAPHS)
        on_us, off_us = self.timer.time(graphed, plain)
        return {"on_us": on_us, "off_us": off_us, "same_bits": self.timer.same_bits(graphed, plain)}

    def trace(self, folder: Path) -> dict[str, Any]:
        """Traces the programs of the last comparison."""
        return self.timer.trace(self.programs, folder)

    def compile(
        self, example: Example, group: jax_ep.Group, inputs: Any, options: dict[str, Any]
    ) -> functools.partial[Any]:
        lowered = example.program(self.mesh, group).lower(*inputs)
        return functools.partial(lowered.compile(options if self.on_gpu else {}), *inputs)

    @functools.cached_property
    def _layer_inputs(self) -> Any:
        return overlap_shared_expert.EXAMPLE.inputs(self.mesh, self.size)

    @functools.cached_property
    def _stack_inputs(self) -> Any:
        return overlap_micro_batches.EXAMPLE.inputs(self.mesh, self.size)

    def _group(self) -> jax_ep.Group:
        options = {"ranks_per_node": 1, "num_sms": self.setting.num_sms, "timeout": 30}
        link = tuning.Simulation(latency_us=5, gb_per_s=self.setting.gb_per_s)
        with tuning.override(simulation=link):
            backend = "cuda" if self.on_gpu else "xla"
            group = make_group(self.mesh, self.size, self.mode, backend=backend, **options)
        return self.enter_context(group)

    def _fit(self, width: int, took_us: float) -> int:
        step = 128 if self.on_gpu else 8
        return max(1, round(width * min(self.dispatch_us / took_us, 4) / step)) * step

    def _compare(
        self, example: Example, inputs: Any, options: dict[str, Any], hideable_us: float
    ) -> dict[str, Any]:
        self.programs = {}  # If this fails, no later case takes another example's.
        with ThreadPoolExecutor() as pool:
            serial, overlapped = pool.map(
                lambda group: self.compile(example, group, inputs, options),
                (self.serial, self.overlapped),
            )
        self.programs = {"serial": serial, "overlapped": overlapped}
        serial_us, overlapped_us = self.timer.time(serial, overlapped)
        return {
            "serial_us": serial_us,
            "overlapped_us": overlapped_us,
            "hideable_us": round(hideable_us, 1),
            "hidden": round((serial_us - overlapped_us) / hideable_us, 3),
            "same_bits": self.timer.same_bits(serial, overlapped),
            "cublas": "__cublas" in overlapped.func.as_text(),  # type: ignore[attr-defined]
        }


def cases(bench: Bench, out: Path) -> dict[str, Callable[[], dict[str, Any]]]:
    return {
        "shared expert": bench.shared_expert,
        "micro-batches": bench.micro_batches,
        "graphs": bench.graphs,
        "trace": functools.partial(bench.trace, out / bench.mode),
        "shared expert, cuBLAS": functools.partial(bench.shared_expert, CUBLAS),
    }


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("overlap"), help="folder for the results")
    parser.add_argument("--mode", choices=list(SETTINGS), help="by default, both")
    parser.add_argument("--link-rate", type=float, dest="gb_per_s", help="GB/s of a rank's link")
    parser.add_argument("--num-sms", type=int, help="the SMs of a call")
    options = parser.parse_args()
    if options.gb_per_s is not None and not options.gb_per_s > 0:
        parser.error(f"--link-rate is {options.gb_per_s}, but must be above 0.")
    return options


def main() -> None:
    options, start = parse_options(), time.monotonic()
    jax_ep.initialize()
    if jax.device_count() < 2:
        sys.exit("This needs several ranks. Start it with `jax-ep launch -n 2 --share-gpu`.")
    results: dict[str, Any] = {}

    def run(name: str, case: Callable[[], dict[str, Any]]) -> bool:
        try:
            results[name] = case()
        except Exception as error:  # The other cases are still worth having.
            traceback.print_exc()
            results[name] = {"error": repr(error)}
        if jax.process_index() == 0:
            print(f"{time.monotonic() - start:3.0f} s  {name}: {results[name]}", flush=True)
            (options.out / "results.json").write_text(json.dumps(results, indent=2))
        return "error" not in results[name]

    if jax.process_index() == 0:
        options.out.mkdir(parents=True, exist_ok=True)
        print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n{DEFINITIONS}")
    changes = {key: vars(options)[key] for key in ("gb_per_s", "num_sms") if vars(options)[key]}
    modes: list[Mode] = [options.mode] if options.mode else ["throughput", "latency"]
    for mode in modes:
        with Bench(mode, SETTINGS[mode]._replace(**changes)) as bench:
            if run(f"{mode}, setting", bench.prepare):
                for name, case in cases(bench, options.out).items():
                    run(f"{mode}, {name}", case)
    if bad := [name for name, r in results.items() if "error" in r or r.get("same_bits") is False]:
        sys.exit(f"These cases failed or changed bits: {bad}.")


if __name__ == "__main__":
    main()
