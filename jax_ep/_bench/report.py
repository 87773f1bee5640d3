"""Prints a benchmark's results."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

_COLUMNS = {
    "average us": ("average_us", ",.1f"),
    "min": ("min_us", ",.1f"),
    "max": ("max_us", ",.1f"),
    "GB/s": ("gb_per_s", ",.1f"),
    "x floor": ("floor_multiple", ".2f"),
}


def show(report: dict[str, Any], console: Console) -> None:
    case, sharing = report["case"], report["ranks_per_device"]
    place = f"sharing one {report['device']}" if sharing > 1 else f"on {report['device']}"
    console.print(
        f"{report['ranks']} ranks {place}, jax {report['jax']}. Results checked.\n"
        f"{case['tokens']} tokens on each, hidden {case['hidden']} in bfloat16, "
        f"top-{case['top_k']} of {case['experts']} experts.\n"
        f"Routing {case['routing']} (busiest rank {report['busiest_rank_over_mean']:.2f} x mean), "
        f"capacity {case['capacity']}, zero_tail={case['zero_tail']}.\n"
        f"Mode {case['mode']}, over {report['transport']}."
    )

    table = Table("", "call", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in _COLUMNS:
        table.add_column(title, justify="right")
    for row in report["results"]:
        cells = (
            "" if row[key] is None else format(row[key], style) for key, style in _COLUMNS.values()
        )
        table.add_row(row["implementation"], row["call"], *cells)
    console.print(table)

    console.print(
        f"Times are for one call, over {report['processes']} process(es).\n"
        f"GB/s counts {report['floor_bytes'] / 1e6:,.1f} MB a rank: each token and row, once. "
        f"{report['link_bytes'] / 1e6:,.1f} MB leave the rank.\n"
        f"The floor is {report['floor_us']:,.1f} us: those bytes at a rank's copy rate, "
        f"{report['copy_gb_per_s']:,.1f} GB/s.\n"
        "Plain JAX is three gathers on each rank, with no link crossed."
    )
    if case["fp8"]:
        console.print(f"With FP8 rows, both count {report['fp8_floor_bytes'] / 1e6:,.1f} MB.")
    for row in report["results"]:
        if row["gb_per_s"] and (row["link_busy"] or 0) >= 0.005:
            console.print(f"The simulated link is {row['link_busy']:.0%} busy in {row['call']}.")
    if report["buffer_bytes"]:
        overhead = max(report["device_bytes_taken"] - report["buffer_bytes"], 0)
        console.print(
            f"Each rank holds {report['buffer_bytes'] / 2**20:.1f} MiB of buffers; "
            f"NVSHMEM and CUDA took {overhead / 2**20:.0f} MiB more."
        )
