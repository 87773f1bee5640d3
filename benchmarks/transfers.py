"""The manual's tables of transfers, from `jax-ep bench`'s cases. run.sh starts it."""

import dataclasses
from typing import Any

import jax
from tables import Tables

import jax_ep
from jax_ep._runtime.tuning import Simulation
from jax_ep._tools.bench import Benchmark
from jax_ep._tools.bench.routing import Routing
from jax_ep._tools.bench.workload import Case

BASE = Case(
    tokens=4096,
    hidden=7168,
    experts=256,
    top_k=8,
    routing=Routing.UNIFORM,
    backend="auto",
    num_sms=None,
    zero_tail=False,
    calls=("dispatch", "combine"),
)
# Each case's changes to BASE, and a name for each of its results.
ONE_NODE: list[tuple[dict[str, Any], list[str]]] = [
    (
        {"calls": ("dispatch", "combine", "fp8", "backward"), "baselines": True},
        [
            "`plan` and `dispatch`",
            "`combine`",
            "`plan` and `dispatch_fp8`",
            "The backward pass of `dispatch` and `combine`",
            "Dispatch in plain JAX",
            "Combine in plain JAX",
        ],
    ),
    ({"num_sms": 4}, ["`plan` and `dispatch` on 4 SMs", "`combine` on 4 SMs"]),
    ({"calls": ("round-trip",), "tokens": 128}, ["A round trip of 128 tokens"]),
    ({"calls": ("round-trip",), "tokens": 1}, ["A round trip of one token"]),
]
LINK_RATES = (12.5, 50)


def measure(benchmark: Benchmark, baselines: bool = False, **changes: Any) -> list[dict[str, Any]]:
    case = dataclasses.replace(BASE, **changes)
    if jax.default_backend() == "cpu":  # There this only checks the script.
        case = dataclasses.replace(case, tokens=2, hidden=8, experts=8, top_k=2)
    return benchmark.run(case, baselines=baselines, diagnose=False)["results"]


def main() -> None:
    jax_ep.initialize()
    tables, benchmark = Tables(), Benchmark(announce=lambda _: None)

    tables.begin("Call", "Time in µs", "Multiple of the floor")
    for changes, names in ONE_NODE:
        with tables.case(names[0]):
            for name, result in zip(names, measure(benchmark, **changes), strict=True):
                # A small batch's time is mostly fixed costs, which the floor leaves out.
                multiple = "" if "tokens" in changes else f"{result['floor_multiple']:.2f}"
                tables.row(name, round(result["average_us"]), multiple)

    tables.begin("Link's rate in GB/s", "Dispatch in µs", "Link busy", "Combine in µs", "Link busy")
    for rate in LINK_RATES if jax.default_backend() == "gpu" else ():  # Only kernels have a link.
        with tables.case(f"A link of {rate} GB/s"):
            link = Simulation(latency_us=5, gb_per_s=rate)
            results = measure(benchmark, ranks_per_node=4, simulation=link)
            cells = [(round(each["average_us"]), f"{each['link_busy']:.0%}") for each in results]
            tables.row(rate, *cells[0], *cells[1])
    tables.finish()


if __name__ == "__main__":
    main()
