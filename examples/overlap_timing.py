"""What the overlap measurements share: timing, tracing and comparing programs on all ranks."""

import contextlib
import json
import math
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jax_ep._job.rendezvous import Rendezvous

Program = Callable[[], Any]
TRIAL_SECONDS = 0.1
# Tuning could give two programs different GEMMs, and so different bits.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_shard_autotuning": False}


class Timer:
    """Every process must make the same calls."""

    def __init__(self) -> None:
        self.gather = Rendezvous(120).gather

    def time(self, *programs: Program, trials: int = 5) -> list[float]:
        """Microseconds for each: the median of trials, which take turns since clocks drift."""

        def trial(program: Program, repeats: int) -> float:
            self.gather("time a program")
            jax.block_until_ready(program())
            start = time.perf_counter()
            for _ in range(repeats):
                results = program()
            jax.block_until_ready(results)
            microseconds = (time.perf_counter() - start) / repeats * 1e6
            return statistics.mean(self.gather("share times", microseconds).values())

        if jax.default_backend() != "gpu":
            return [round(trial(program, 1), 1) for program in programs]
        repeats = math.ceil(TRIAL_SECONDS * 1e6 / trial(programs[0], 1))
        rounds = [[trial(program, repeats) for program in programs] for _ in range(trials)]
        return [round(statistics.median(each), 1) for each in zip(*rounds, strict=True)]

    def trace(self, programs: dict[str, Program], folder: Path) -> dict[str, int]:
        """Writes rank 0's kernels for overlap_draw.py, and returns how many each program has."""
        kernels = {}
        for name, program in programs.items():
            mine = jax.process_index() == 0
            with jax.profiler.trace(folder / name) if mine else contextlib.nullcontext():
                for _ in range(2):  # The first run under the profiler is slow.
                    self.gather("trace a step")
                    jax.block_until_ready(program())
            if mine:
                events = sorted(_read_kernels(folder / name), key=lambda each: each["start_us"])
                kernels[name] = events[len(events) // 2 :]
        if kernels:
            (folder / "kernels.json").write_text(json.dumps(kernels))
        return {name: len(events) for name, events in kernels.items()}

    def same_bits(self, *programs: Program) -> bool:
        ours, theirs = (
            [x.addressable_data(0) for x in jax.tree.leaves(jax.block_until_ready(program()))]
            for program in programs
        )
        return all(self.gather("compare bits", bool(_all_equal(ours, theirs))).values())


@jax.jit
def _all_equal(ours: list[jax.Array], theirs: list[jax.Array]) -> jax.Array:
    """NaN equals nothing, so results that hold one fail."""
    return jnp.stack([(a == b).all() for a, b in zip(ours, theirs, strict=True)]).all()


def _read_kernels(folder: Path) -> Iterator[dict[str, Any]]:
    lines = "Stream" if jax.default_backend() == "gpu" else "tf_XLA"
    newest = max(folder.rglob("*.xplane.pb"), key=lambda path: path.stat().st_mtime)
    for plane in jax.profiler.ProfileData.from_file(str(newest)).planes:
        for line in plane.lines:
            for event in line.events if line.name.startswith(lines) else ():
                yield {
                    "stream": line.name,
                    "name": event.name[:120],
                    "start_us": event.start_ns / 1000,
                    "duration_us": event.duration_ns / 1000,
                }
