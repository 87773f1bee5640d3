"""`jax-ep bench`: checks the public API, then times it beside the floor and plain JAX."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jax_ep._job.rendezvous import Rendezvous
from jax_ep._ops.group import Group
from jax_ep._runtime import tuning
from jax_ep._tools.bench import calls, gpus, stragglers, ways
from jax_ep._tools.bench.timing import Timer
from jax_ep._tools.bench.verify import count_wrong_values
from jax_ep._tools.bench.workload import AXIS, Case, Workload

_TIMEOUT_SECONDS = 120
_COPY_WORDS = {"gpu": 2**26}  # In one array on each rank.
_DENSE_SIDE = {"gpu": 8192}


class Benchmark:
    """Every process makes it, and runs the same cases. `announce` is told of each step."""

    def __init__(self, announce: Callable[[str], None]) -> None:
        self._announce = announce
        self._mesh = Mesh(np.array(jax.devices()), (AXIS,))
        self._rendezvous = Rendezvous(_TIMEOUT_SECONDS)
        self._rate = 0.0
        self._sharing, self._own_sms = gpus.share(self._rendezvous)

    def run(
        self, case: Case, *, baselines: bool = True, diagnose: bool = True, check: bool = True
    ) -> dict[str, Any]:
        self._case, self._checks = case, check
        self._announce("making the group")
        free_before = gpus.look(self._rendezvous)[1]
        options = {"spare_slots": case.spare_slots, "on_lost_rank": case.on_lost_rank}
        with self._group(case.backend, **options) as group:
            if (case.simulation or case.late_rank is not None) and group.backend != "cuda":
                raise ValueError(
                    "A simulated network or fault needs the cuda back end, and so a GPU."
                )
            # Ranks that share a GPU all see the same free memory.
            taken = (free_before - gpus.look(self._rendezvous)[1]) // self._sharing
            self._work = work = Workload(case, self._mesh)
            self._timer = Timer(work, self._rendezvous)
            self._rate = self._rate or self._copy_rate()
            results = list(self._time(ways.with_group(work, group), case.timed_calls, group))
            memory = {"buffer_bytes": group.buffer_bytes, "device_bytes_taken": max(taken, 0)}
        on_kernels = group.backend == "cuda"
        if baselines:
            results += self._time_baselines(on_kernels and self._sharing == 1 and work.ranks > 1)

        return {
            "case": dataclasses.asdict(case)
            | {"backend": group.backend, "capacity": work.capacity},
            "device": jax.devices()[0].device_kind,
            "transport": group.transport,
            "jax": jax.__version__,
            "ranks": work.ranks,
            "processes": jax.process_count(),
            "ranks_per_device": self._sharing,
            "own_sms": self._own_sms,
            "busiest_rank_over_mean": work.busiest / work.assignments,
            "chained_calls": work.chain,
            "floor_bytes": work.floor_bytes(),
            "fp8_floor_bytes": work.floor_bytes(fp8=True),
            "link_bytes": work.link_bytes(),
            "copy_gb_per_s": self._rate / 1e9,
            "floor_us": work.floor_bytes() / self._rate * 1e6,
            **memory,
            "results": results,
            "stragglers": self._find_stragglers() if diagnose and on_kernels else None,
        }

    def _group(self, backend: Any, **options: Any) -> Group:
        case = self._case
        with tuning.override(simulation=case.simulation, **case.tuning), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`on_lost_rank` is")  # A benchmark loses no rank.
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
                **options,
            )

    def _copy_rate(self) -> float:
        """Bytes that a rank reads plus writes in a second while all copy, by the faster way."""
        self._announce("timing a copy")
        words = _COPY_WORDS.get(jax.devices()[0].platform, 2**20)
        arrays = self._work.random((words,), jnp.float32, count=4)
        times = [max(self._timer(way, arrays, in_turn=False)) for way in (jnp.copy, jnp.negative)]
        return 8 * words / min(times)

    @functools.cached_property
    def _read_rate(self) -> float:
        """Bytes that a rank only reads in a second, which may be more than a copy moves."""
        self._announce("timing a read")
        words = 4 * _COPY_WORDS.get(jax.devices()[0].platform, 2**18)
        arrays = self._work.random((words,), jnp.float32, count=1)
        seconds = max(self._timer(lambda x: x.max(keepdims=True), arrays, in_turn=False))
        return max(4 * words / seconds, self._rate)

    @functools.cached_property
    def _dense_rate(self) -> float:
        """A rank's FLOP/s in one large GEMM, while all multiply."""
        self._announce("timing a dense GEMM")
        side = _DENSE_SIDE.get(jax.devices()[0].platform, 256)
        arrays = self._work.random((side, side), count=2)
        return 2 * side**3 / max(self._timer(lambda x: x @ x, arrays, in_turn=False))

    def _time(
        self, way: ways.Way, names: tuple[str, ...], group: Group | None = None
    ) -> Iterator[dict[str, Any]]:
        if self._checks:
            self._check(way, fp8=any("fp8" in name for name in names))
        for name in names:
            yield self._measure(way.name, calls.BY_NAME[name](self._work, way), group)

    def _check(self, way: ways.Way, fp8: bool) -> None:
        self._announce(f"checking the results of {way.name}")
        own = count_wrong_values(self._work, way, fp8=fp8)
        counts = self._rendezvous.gather("check results", own)
        if wrong := {process: count for process, count in counts.items() if count}:
            raise RuntimeError(
                f"The results of {way.name} are wrong, so nothing was timed. Wrong values by "
                f"process: {wrong}. Please report this, with the command and the hardware."
            )

    def _time_baselines(self, over_links: bool) -> Iterator[dict[str, Any]]:
        work = self._work
        yield self._measure("plain JAX", calls.plain_dispatch(work))
        yield self._measure("plain JAX", calls.plain_combine(work))
        if over_links:
            ours = ways.with_group(work, self._group("xla"))
            for way in (ours, ways.with_all_gather(work), ways.with_ragged_all_to_all(work)):
                yield from self._time(way, ("dispatch", "combine"))

    def _measure(self, name: str, timed: calls.Timed, group: Group | None = None) -> dict[str, Any]:
        rate = self._read_rate if timed.layer else self._rate
        floor = max(timed.floor_bytes / rate, timed.flops and timed.flops / self._dense_rate)
        self._announce(f"timing {name}: {timed.label}")
        before = self._network_bytes(group)
        seconds = self._run(timed, group)
        sent = (self._network_bytes(group) - before) / self._timer.calls_made

        average, simulation = float(np.mean(seconds)), self._case.simulation
        return {
            "implementation": name,
            "call": timed.label,
            "average_us": average * 1e6,
            "min_us": min(seconds) * 1e6,
            "max_us": max(seconds) * 1e6,
            "gb_per_s": timed.floor_bytes / average / 1e9 or None,
            "tflop_per_s": timed.flops / average / 1e12 or None,
            "floor_us": floor * 1e6 if timed.layer else None,
            "floor_multiple": average / floor if floor else None,
            "link_busy": (simulation and sent / (simulation.gb_per_s * 1e9) / average) or None,
        }

    def _run(self, timed: calls.Timed, group: Group | None) -> list[float]:
        connection = group and group._connection
        # Throughput calls share one stream, so they take turns by themselves.
        is_queued = connection and self._case.tokens > connection.shape.latency_tokens
        return self._timer(
            timed.function,
            *timed.chains,
            in_turn=bool(timed.layer) or not is_queued,
            late_rank=self._case.late_rank if connection else None,
            apart=timed.apart,
            shared=(timed.layer,) if timed.layer else (),
        )

    def _network_bytes(self, group: Group | None) -> float:
        """What an average rank has sent so far, if a simulated network is counting."""
        if not (group and group._connection and self._case.simulation):
            return 0
        connections = [each._connection for each in (group, group._slots) if each]
        peers = [peer for each in connections if each for peer in each.rigs[0].traffic()]
        own = sum(peer.row_bytes + peer.control_bytes for peer in peers)
        return float(np.mean(list(self._rendezvous.gather("count bytes", own).values())))

    def _find_stragglers(self) -> list[dict[str, Any]]:
        """In a group of its own, since counting costs time and allows no spare slots."""
        self._announce("looking for stragglers")
        with self._group("cuda", counters=True) as group:
            assert group._connection
            timed = calls.dispatch(self._work, ways.with_group(self._work, group))
            loop = self._timer.prepare(
                timed.function, *timed.chains, late_rank=self._case.late_rank
            )
            before = group.counters()
            seconds = loop.repeats * max(loop.run())
            own = [
                (
                    now.rank,
                    ((now.waited_for_arrival - then.waited_for_arrival) / seconds).tolist(),
                    ((now.waited_for_rows - then.waited_for_rows) / seconds).tolist(),
                    (now.loads - then.loads).tolist(),
                )
                for now, then in zip(group.counters(), before, strict=True)
            ]
            every = self._rendezvous.gather("share counters", own).values()
            _, *tables = zip(*sorted(row for rows in every for row in rows), strict=True)
            arrival, rows, loads = map(np.array, tables)
            return stragglers.find(
                stragglers.Evidence(arrival, rows, loads, group._connection.ranks_per_node)
            )
