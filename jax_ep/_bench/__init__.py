"""`jax-ep bench`: checks the public API, then times it beside the floor and plain JAX."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jax_ep import _api, _native
from jax_ep._bench import baseline, routing
from jax_ep._bench.timing import time_call
from jax_ep._bench.verify import count_wrong_values
from jax_ep._bench.workload import AXIS, Case, Workload
from jax_ep._group import Group
from jax_ep._jax_compat import cuda_ordinal
from jax_ep._rendezvous import Rendezvous

DISPATCH, COMBINE, PLAN = "plan + dispatch", "combine", "plan"
_TIMEOUT_SECONDS = 120
_COPY_WORDS = {"gpu": 2**26}  # In one array on each rank.


class Benchmark:
    """Every process makes it, and calls `run`. `announce` is told of each step as it begins."""

    def __init__(self, case: Case, announce: Callable[[str], None]) -> None:
        routing.check(case.routing, case.experts, case.top_k)
        self._case, self._announce = case, announce
        self._mesh = Mesh(np.array(jax.devices()), (AXIS,))
        self._rendezvous = Rendezvous(_TIMEOUT_SECONDS)

    def run(self) -> dict[str, Any]:
        self._announce("making the group")
        gpu, free_before = self._look_at_gpu()
        sharing = (
            list(self._rendezvous.gather("name their GPUs", gpu).values()).count(gpu) if gpu else 1
        )
        with self._group(self._case.backend) as group:
            # Ranks that share a GPU all see the same free memory.
            taken = (free_before - self._look_at_gpu()[1]) // sharing
            self._work = work = Workload(self._case, self._mesh)
            self._verify(group)
            rate = self._copy_rate()
            times = list(self._time_group(group))
            memory = {"buffer_bytes": group.buffer_bytes, "device_bytes_taken": max(taken, 0)}
        times += self._time_baseline()
        if group.backend == "cuda" and sharing == 1 and work.ranks > 1:
            times += self._time_group(self._group("xla"))

        floor = work.floor_bytes() / rate
        return {
            "case": dataclasses.asdict(self._case)
            | {"backend": group.backend, "capacity": work.capacity},
            "device": jax.devices()[0].device_kind,
            "jax": jax.__version__,
            "ranks": work.ranks,
            "processes": jax.process_count(),
            "ranks_per_device": sharing,
            "busiest_rank_over_mean": work.busiest / work.assignments,
            "chained_calls": work.chain,
            "floor_bytes": work.floor_bytes(),
            "link_bytes": work.link_bytes(),
            "copy_gb_per_s": rate / 1e9,
            "floor_us": floor * 1e6,
            **memory,
            "results": [_summarize(*entry, floor, rate) for entry in times],
        }

    def _group(self, backend: Any) -> Group:
        case = self._case
        return Group(
            self._mesh,
            AXIS,
            num_experts=case.experts,
            top_k=case.top_k,
            hidden=case.hidden,
            max_tokens=case.tokens,
            backend=backend,
            num_sms=case.num_sms,
            timeout=_TIMEOUT_SECONDS,
        )

    def _look_at_gpu(self) -> tuple[str | None, int]:
        """The first local GPU's name and free memory, while no process is allocating."""
        ordinal, info = cuda_ordinal(jax.local_devices()[0]), None
        self._rendezvous.gather("look at memory")
        if ordinal is not None and _native.is_built():
            info = _native.load().describe_device(ordinal)
        self._rendezvous.gather("look at memory")
        return (info.uuid, info.free_bytes) if info else (None, 0)

    def _verify(self, group: Group) -> None:
        self._announce(f"checking the {group.backend} back end's results")
        counts = self._rendezvous.gather("check results", count_wrong_values(self._work, group))
        if wrong := {process: count for process, count in counts.items() if count}:
            raise RuntimeError(
                f"The results are wrong, so nothing was timed. Wrong values by process: {wrong}. "
                "Please report this, with the command and the hardware."
            )

    def _time(self, label: str, call: Callable[..., Any], *chains: list[Any]) -> list[float]:
        self._announce(f"timing {label}")
        return time_call(self._work, self._rendezvous, call, *chains)

    def _copy_rate(self) -> float:
        """Bytes that a rank reads plus writes in a second while all copy, by the faster way."""
        words = _COPY_WORDS.get(jax.devices()[0].platform, 2**20)
        arrays = self._work.random((words,), jnp.float32, count=4)
        ways = {"a plain copy": jnp.copy, "a copying kernel": jnp.negative}
        return 2 * 4 * words / min(max(self._time(name, way, arrays)) for name, way in ways.items())

    def _time_group(self, group: Group) -> Iterator[tuple[str, str, list[float]]]:
        work, case, name = self._work, self._case, f"jax_ep ({group.backend})"

        def plan(ids: jax.Array) -> Any:
            return _api.plan(ids, group, capacity=work.capacity)

        def dispatch(x: jax.Array, ids: jax.Array) -> jax.Array:
            return _api.dispatch(x, plan(ids), zero_tail=case.zero_tail)

        def export(ids: jax.Array) -> Any:  # Scalars cannot leave shard_map.
            return jax.tree.map(lambda x: x[None], plan(ids))

        def combine(rows: jax.Array, exported: Any, weights: jax.Array) -> jax.Array:
            return _api.combine(rows, jax.tree.map(lambda x: x[0], exported), weights)

        ids = work.expert_ids
        yield (
            name,
            DISPATCH,
            self._time(DISPATCH, dispatch, work.random((case.tokens, case.hidden)), ids),
        )
        plans = list(map(work.on_ranks(export), ids))
        weights = work.random((case.tokens, case.top_k), jnp.float32)
        yield (
            name,
            COMBINE,
            self._time(COMBINE, combine, work.random((work.capacity, case.hidden)), plans, weights),
        )
        yield name, PLAN, self._time(PLAN, lambda ids: plan(ids).group_sizes, ids)

    def _time_baseline(self) -> Iterator[tuple[str, str, list[float]]]:
        work, case, name = self._work, self._case, "plain JAX"
        local = case.experts // work.ranks
        dispatch = functools.partial(baseline.dispatch, local_experts=local)
        tokens = work.random((case.tokens, case.hidden))
        yield name, DISPATCH, self._time(f"{name} dispatch", dispatch, tokens, work.expert_ids)
        orders = list(
            map(work.on_ranks(lambda ids: baseline.routes_back(ids, local)), work.expert_ids)
        )
        rows = work.random((work.assignments, case.hidden))
        weights = work.random((case.tokens, case.top_k), jnp.float32)
        yield name, COMBINE, self._time(f"{name} combine", baseline.combine, rows, orders, weights)


def _summarize(
    name: str, call: str, seconds: list[float], floor: float, rate: float
) -> dict[str, Any]:
    average = float(np.mean(seconds))
    moves_rows = call != PLAN
    return {
        "implementation": name,
        "call": call,
        "average_us": average * 1e6,
        "min_us": min(seconds) * 1e6,
        "max_us": max(seconds) * 1e6,
        "gb_per_s": floor * rate / average / 1e9 if moves_rows else None,
        "floor_multiple": average / floor if moves_rows else None,
    }
