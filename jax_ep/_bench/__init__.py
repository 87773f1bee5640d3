"""`jax-ep bench`: checks the public API, then times it beside the floor and plain JAX."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jax_ep import _api, _native, _tuning
from jax_ep._bench import baseline, routing
from jax_ep._bench.timing import Timer
from jax_ep._bench.verify import count_wrong_values
from jax_ep._bench.workload import AXIS, Case, Workload
from jax_ep._group import Group
from jax_ep._jax_compat import cuda_ordinal
from jax_ep._rendezvous import Rendezvous

DISPATCH, DISPATCH_FP8, COMBINE, PLAN = "plan + dispatch", "plan + FP8", "combine", "plan"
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
            if self._case.simulation and group.backend != "cuda":
                raise ValueError("A simulated network needs the cuda back end, and so a GPU.")
            # Ranks that share a GPU all see the same free memory.
            taken = (free_before - self._look_at_gpu()[1]) // sharing
            self._work = work = Workload(self._case, self._mesh)
            self._timer = Timer(work, self._rendezvous)
            self._verify(group)
            self._rate = rate = self._copy_rate()
            results = list(self._time_group(group))
            memory = {"buffer_bytes": group.buffer_bytes, "device_bytes_taken": max(taken, 0)}
        results += self._time_baseline()
        if group.backend == "cuda" and sharing == 1 and work.ranks > 1:
            results += self._time_group(self._group("xla"))

        return {
            "case": dataclasses.asdict(self._case)
            | {"backend": group.backend, "capacity": work.capacity},
            "device": jax.devices()[0].device_kind,
            "transport": group.transport,
            "jax": jax.__version__,
            "ranks": work.ranks,
            "processes": jax.process_count(),
            "ranks_per_device": sharing,
            "busiest_rank_over_mean": work.busiest / work.assignments,
            "chained_calls": work.chain,
            "floor_bytes": work.floor_bytes(),
            "fp8_floor_bytes": work.floor_bytes(fp8=True),
            "link_bytes": work.link_bytes(),
            "copy_gb_per_s": rate / 1e9,
            "floor_us": work.floor_bytes() / rate * 1e6,
            **memory,
            "results": results,
        }

    def _group(self, backend: Any) -> Group:
        case = self._case
        with _tuning.override(simulation=case.simulation):
            return Group(
                self._mesh,
                AXIS,
                num_experts=case.experts,
                top_k=case.top_k,
                hidden=case.hidden,
                max_tokens=case.tokens,
                backend=backend,
                mode=case.mode,
                ranks_per_node=case.ranks_per_node,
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

    def _copy_rate(self) -> float:
        """Bytes that a rank reads plus writes in a second while all copy, by the faster way."""
        self._announce("timing a copy")
        words = _COPY_WORDS.get(jax.devices()[0].platform, 2**20)
        arrays = self._work.random((words,), jnp.float32, count=4)
        return 8 * words / min(max(self._timer(way, arrays)) for way in (jnp.copy, jnp.negative))

    def _measure(
        self, group: Group | None, label: str, call: Callable[..., Any], *chains: list[Any]
    ) -> dict[str, Any]:
        name = f"jax_ep ({group.backend})" if group else "plain JAX"
        self._announce(f"timing {name}: {label}")
        before = self._network_bytes(group)
        seconds = self._timer(call, *chains)
        sent = (self._network_bytes(group) - before) / self._timer.calls_made

        average, simulation = float(np.mean(seconds)), self._case.simulation
        moved = 0 if label == PLAN else self._work.floor_bytes(fp8=label == DISPATCH_FP8)
        return {
            "implementation": name,
            "call": label,
            "average_us": average * 1e6,
            "min_us": min(seconds) * 1e6,
            "max_us": max(seconds) * 1e6,
            "gb_per_s": moved / average / 1e9 or None,
            "floor_multiple": average * self._rate / moved if moved else None,
            "link_busy": (simulation and sent / (simulation.gb_per_s * 1e9) / average) or None,
        }

    def _network_bytes(self, group: Group | None) -> float:
        """What an average rank has sent so far, if a simulated network is counting."""
        if not (group and group._connection and self._case.simulation):
            return 0
        traffic = group._connection.traffic()
        own = sum(traffic["row_bytes"] + traffic["control_bytes"])
        return float(np.mean(list(self._rendezvous.gather("count bytes", own).values())))

    def _time_group(self, group: Group) -> Iterator[dict[str, Any]]:
        work, case = self._work, self._case
        label, send = (DISPATCH_FP8, _api.dispatch_fp8) if case.fp8 else (DISPATCH, _api.dispatch)

        def plan(ids: jax.Array) -> Any:
            return _api.plan(ids, group, capacity=work.capacity)

        def dispatch(x: jax.Array, ids: jax.Array) -> Any:
            return send(x, plan(ids), zero_tail=case.zero_tail)

        def export(ids: jax.Array) -> Any:  # Scalars cannot leave shard_map.
            return jax.tree.map(lambda x: x[None], plan(ids))

        def combine(rows: jax.Array, exported: Any, weights: jax.Array) -> jax.Array:
            return _api.combine(rows, jax.tree.map(lambda x: x[0], exported), weights)

        ids, weights = work.expert_ids, work.random((case.tokens, case.top_k), jnp.float32)
        yield self._measure(group, label, dispatch, work.random((case.tokens, case.hidden)), ids)
        plans, rows = (
            list(map(work.on_ranks(export), ids)),
            work.random((work.capacity, case.hidden)),
        )
        yield self._measure(group, COMBINE, combine, rows, plans, weights)
        yield self._measure(group, PLAN, lambda _, ids: plan(ids).group_sizes, ids, ids)

    def _time_baseline(self) -> Iterator[dict[str, Any]]:
        work, case = self._work, self._case
        local = case.experts // work.ranks
        ids, weights = work.expert_ids, work.random((case.tokens, case.top_k), jnp.float32)
        dispatch = functools.partial(baseline.dispatch, local_experts=local)
        yield self._measure(None, DISPATCH, dispatch, work.random((case.tokens, case.hidden)), ids)
        orders = list(map(work.on_ranks(lambda ids: baseline.routes_back(ids, local)), ids))
        rows = work.random((work.assignments, case.hidden))
        yield self._measure(None, COMBINE, baseline.combine, rows, orders, weights)
