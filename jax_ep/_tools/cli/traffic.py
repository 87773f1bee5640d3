"""`jax-ep traffic`."""

import json
import math
from typing import Annotated

import jax
import typer
from rich.console import Console

from jax_ep._core.checks import round_up
from jax_ep._runtime import grids
from jax_ep._tools import traffic
from jax_ep._tools.bench import routing
from jax_ep._tools.bench.routing import Routing
from jax_ep._tools.cli import options
from jax_ep._tools.cli.options import count
from jax_ep._tools.traffic import report
from jax_ep._tools.traffic.case import Case


def command(
    ranks: Annotated[int, count(f"By default 64; at most {traffic.MAX_RANKS}.")] = 64,
    ranks_per_node: Annotated[int | None, count("By default 8, or all if fewer.")] = None,
    tokens: Annotated[int, count("On each rank. By default 4096.")] = 4096,
    hidden: Annotated[int, count("By default 7168.")] = 7168,
    experts: Annotated[
        int | None,
        count("By default 256, padded to a multiple of the ranks; 32 with recorded routing."),
    ] = None,
    top_k: Annotated[int, count("By default 8.")] = 8,
    kind: options.RoutingOption = Routing.UNIFORM,
    fp8: Annotated[bool, typer.Option("--fp8", help="Count dispatch_fp8, not dispatch.")] = False,
    link_rate: Annotated[
        float, typer.Option(help="GB/s of each rank's network link, in each direction.")
    ] = 50,
    nvlink_rate: Annotated[
        float, typer.Option(help="GB/s of each rank's NVLink, in each direction.")
    ] = 450,
    num_sms: Annotated[int, typer.Option(min=1, max=1024, help="As in Group.")] = grids.NARROW_SMS,
    spare_slots: options.SpareSlotsOption = 0,
    width: Annotated[int, count("Of an expert, for --spare-slots. By default 2048.")] = 2048,
    json_path: options.JsonOption = None,
) -> None:
    """Count what a model puts on a cluster's links, and bound its time. It needs no GPU."""
    with options.errors_as_messages():
        if ranks > traffic.MAX_RANKS:
            raise ValueError(
                f"--ranks is {ranks}, but may be at most {traffic.MAX_RANKS}. "
                "Give the ranks of one expert-parallel group, not of the whole job."
            )
        for name, rate in (("--link-rate", link_rate), ("--nvlink-rate", nvlink_rate)):
            if not 0 < rate < math.inf:
                raise ValueError(f"{name} is {rate:g}, but must be a finite number above 0.")
        options.check_writable("--json", json_path)
        usual = routing.RECORDED_EXPERTS if kind is Routing.RECORDED else round_up(256, ranks)
        per_node = ranks_per_node or min(ranks, 8)
        sizes = tokens, hidden, experts or usual, top_k
        case = Case(ranks, per_node, *sizes, fp8, num_sms, width, spare_slots)
        if spare_slots:  # Or the planner would take the memory of a GPU.
            jax.config.update("jax_platforms", "cpu")
        results = traffic.analyse(case, kind, {"nvlink": nvlink_rate, "network": link_rate})
        report.show(results, Console(highlight=False, markup=False))
        if json_path:
            json_path.write_text(json.dumps(results, indent=2) + "\n")
