"""Times a call on all ranks at once."""

import math
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_ep._bench.workload import Workload
from jax_ep._rendezvous import Rendezvous

_TRIALS = 3
_TRIAL_SECONDS = 0.3  # Long beside the difference in when the ranks start.


def time_call(
    work: Workload, rendezvous: Rendezvous, call: Callable[..., Any], *chains: list[Any]
) -> list[float]:
    """Seconds for one call in each process. Each of `chains` gives one argument of every call."""

    def chain(arguments: Any, _: Any = None) -> list[Any]:
        return [call(*each) for each in arguments]

    arguments = list(zip(*chains, strict=True))
    # Results overwrite those of the previous run, so that addresses stay the same, as in a loop.
    program = work.on_ranks(chain, donate_argnums=1, keep_unused=True)
    shapes = jax.eval_shape(program, arguments, None)
    results = work.zeros_like(shapes)

    on_cpu = jax.default_backend() == "cpu"

    def run(repeats: int) -> list[float]:
        nonlocal results
        rendezvous.gather("time a call")
        results = jax.block_until_ready(program(arguments, results))
        start = time.perf_counter()
        for _ in range(repeats):
            results = program(arguments, results)
            if on_cpu:  # XLA:CPU deadlocks when queued programs fill its thread pool.
                jax.block_until_ready(results)
        jax.block_until_ready(results)
        seconds = (time.perf_counter() - start) / repeats
        return list(rendezvous.gather("share times", seconds).values())

    repeats = math.ceil(_TRIAL_SECONDS / max(run(2)))
    trials = sorted((run(repeats) for _ in range(_TRIALS)), key=np.mean)
    return [seconds / len(arguments) for seconds in trials[_TRIALS // 2]]
