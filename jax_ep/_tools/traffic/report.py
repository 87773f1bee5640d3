"""Prints a traffic analysis."""

from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from jax_ep._tools.traffic.schemes import CALLS

_LINKS = {"nvlink": "NVLink", "network": "network"}
_COLUMNS = ("rows", "control", "messages", "busiest", "rank", "bound us")


def show(report: dict[str, Any], console: Console) -> None:
    case, most = report["case"], report["most_rows"]
    rates = ", ".join(f"{name} {case['gb_per_s'][link]:g} GB/s" for link, name in _LINKS.items())
    console.print(
        f"{case['ranks']} ranks in nodes of {case['ranks_per_node']}. For each: {rates}.\n"
        f"{case['tokens']} tokens on each, hidden {case['hidden']} in bfloat16"
        f"{' (dispatched as FP8)' * case['fp8']}, top-{case['top_k']} of {case['experts']}.\n"
        f"Routing {case['routing']}. Rank {most['rank']} gets the most rows: {most['rows']:,}, "
        f"or {most['over_mean']:.2f} x the mean.\n"
    )
    if report["lending"]:
        _show_lending(report["lending"], case, console)
    for call in CALLS:
        console.print(_table(report["schemes"], call))
    console.print(
        "Rows, control and messages are what an average rank sends, with plan and the weights. "
        "Busiest is the most that one rank sends or receives. "
        "Flat is an all-to-all with a row for each assignment.\n"
    )
    _show_bounds(report["schemes"], console)
    _show_buffers(report["buffers"], console)
    console.print(report["note"])


def _show_lending(lending: dict[str, Any], case: dict[str, Any], console: Console) -> None:
    console.print(
        f"With {case['spare_slots']} spare slot(s), it is {lending['over_mean']:.2f} x the mean. "
        f"All ranks together send {lending['copies']} copies of experts of width {case['width']}."
    )
    for what, sent in lending["bytes"].items():
        sizes = ", ".join(f"{name} {decimal(sent[link])}" for link, name in _LINKS.items())
        console.print(f"Their {what}, in bfloat16: {sizes}.")
    console.print(
        "The figures below leave lending out: every row goes to its expert's own rank, no copy is "
        "counted, and spare slots would about double the buffers.\n"
    )


def _table(schemes: dict[str, Any], call: str) -> Table:
    table = Table(call, "link", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in _COLUMNS:
        table.add_column(title, justify="right")
    for scheme, calls in schemes.items():
        for key, name in _LINKS.items():
            if (link := calls[call][key])["busiest_bytes"]:
                table.add_row(
                    scheme,
                    name,
                    decimal(round(link["row_bytes"])),
                    decimal(round(link["control_bytes"])) if link["control_bytes"] else "",
                    f"{link['messages']:,.0f}",
                    decimal(link["busiest_bytes"]),
                    str(link["busiest_rank"]),
                    f"{link['bound_us']:,.1f}",
                )
    return table


def _show_bounds(schemes: dict[str, Any], console: Console) -> None:
    def on_network(scheme: str) -> float:
        links = [schemes[scheme][call]["network"] for call in CALLS]
        return sum(link["row_bytes"] + link["control_bytes"] for link in links)

    for scheme, calls in schemes.items():
        times = " and ".join(f"{calls[call]['bound_us']:,.1f} us to {call}" for call in CALLS)
        console.print(f"{scheme.capitalize() + ':':11} at least {times}.")
    if on_network("throughput"):
        ratio = on_network("flat") / on_network("throughput")
        console.print(f"On the network, flat sends {ratio:.2f} x the bytes of throughput mode.")


def _show_buffers(buffers: dict[str, Any], console: Console) -> None:
    sizes = ", ".join(
        f"{mode} {'unknown' if each['bytes'] is None else decimal(each['bytes'])}"
        for mode, each in buffers.items()
    )
    console.print(f"Buffers on each rank, by mode: {sizes}.")
    for reason in dict.fromkeys(filter(None, (each["why_unknown"] for each in buffers.values()))):
        console.print(reason)
