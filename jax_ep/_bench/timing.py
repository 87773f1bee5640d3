"""Times a call on all ranks at once."""

import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ep._bench.workload import Workload
from jax_ep._rendezvous import Rendezvous

_TRIALS = 3
_TRIAL_SECONDS = 0.3  # Long beside the difference in when the ranks start.


class Timer:
    def __init__(self, work: Workload, rendezvous: Rendezvous) -> None:
        self._work, self._rendezvous = work, rendezvous
        self.calls_made = 0  # In the last measurement.

    def __call__(self, call: Callable[..., Any], *chains: list[Any]) -> list[float]:
        """Seconds for one call in each process. Each chain gives one argument of every call."""
        arguments = list(zip(*chains, strict=True))
        # Results overwrite the previous run's, so that addresses stay the same, as in a loop.
        program = self._work.on_ranks(
            lambda each, _: _in_turn(call, each), donate_argnums=1, keep_unused=True
        )
        results = self._work.zeros_like(jax.eval_shape(program, arguments, None))
        on_cpu = jax.default_backend() == "cpu"
        self.calls_made = 0

        def run(repeats: int) -> list[float]:
            nonlocal results
            self._rendezvous.gather("time a call")
            results = jax.block_until_ready(program(arguments, results))
            start = time.perf_counter()
            for _ in range(repeats):
                results = program(arguments, results)
                if on_cpu:  # XLA:CPU deadlocks when queued programs fill its thread pool.
                    jax.block_until_ready(results)
            jax.block_until_ready(results)
            seconds = (time.perf_counter() - start) / repeats
            self.calls_made += (1 + repeats) * len(arguments)
            return list(self._rendezvous.gather("share times", seconds).values())

        repeats = math.ceil(_TRIAL_SECONDS / max(run(2)))
        trials = sorted((run(repeats) for _ in range(_TRIALS)), key=np.mean)
        return [seconds / len(arguments) for seconds in trials[_TRIALS // 2]]


def _in_turn(call: Callable[..., Any], arguments: list[Any]) -> list[Any]:
    """Makes the last of several arguments depend on the previous result, as a model's layers do.

    Otherwise calls in latency mode would hide each other's trips.
    """
    results: list[Any] = []
    for *others, last in arguments:
        if results and others:
            previous = jax.tree.leaves(results[-1])[-1].ravel()[0]
            last = jnp.where((previous > 1) & (previous < -1), 0, last)
        results.append(call(*others, last))
    return results
