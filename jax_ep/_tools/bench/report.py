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
    "TFLOP/s": ("tflop_per_s", ",.1f"),
    "floor": ("floor_us", ",.1f"),
    "x floor": ("floor_multiple", ".2f"),
}


def show(report: dict[str, Any], console: Console) -> None:
    case = report["case"]
    console.print(
        f"{_where(report)}\n"
        f"{case['tokens']} tokens on each, hidden {case['hidden']} in bfloat16, "
        f"top-{case['top_k']} of {case['experts']} experts.\n"
        f"Routing {case['routing']} (busiest rank {report['busiest_rank_over_mean']:.2f} x mean), "
        f"capacity {case['capacity']}, zero_tail={case['zero_tail']}.\n"
        f"Mode {case['mode']}, over {report['transport']}."
        + f" The mlp calls have {case['spare_slots']} spare slot(s)."
        * (case["spare_slots"] > 0)
    )
    console.print(_table({"": report}))
    _show_notes(report, console)


def show_sweep(reports: dict[str, dict[str, Any]], console: Console) -> None:
    console.print(_where(next(iter(reports.values()))))
    console.print(_table(reports))
    for name, report in reports.items():
        console.print(
            f"{name}: a transfer's floor {report['floor_us']:,.1f} us, "
            f"buffers {report['buffer_bytes'] / 2**20:.1f} MiB."
        )
        _show_links(report, console)


def _where(report: dict[str, Any]) -> str:
    where = f"on {report['device']}"
    if report["ranks_per_device"] > 1:
        sms = (
            f"{report['own_sms']} SMs of their own" if report["own_sms"] else "no SMs of their own"
        )
        where = f"sharing one {report['device']}, with {sms}"
    return f"{report['ranks']} ranks {where}, jax {report['jax']}. Results checked."


def _table(reports: dict[str, dict[str, Any]]) -> Table:
    table = Table("", "call", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    rows = [row for report in reports.values() for row in report["results"]]
    columns = {title: each for title, each in _COLUMNS.items() if any(r[each[0]] for r in rows)}
    for title in columns:
        table.add_column(title, justify="right")
    for name, report in reports.items():
        if name:
            table.add_row(name, style="bold")
        for row in report["results"]:
            cells = (
                "" if row[k] is None else format(row[k], style) for k, style in columns.values()
            )
            table.add_row(row["implementation"], row["call"], *cells)
    return table


def _show_links(report: dict[str, Any], console: Console) -> None:
    for row in report["results"]:
        if row["gb_per_s"] and (row["link_busy"] or 0) >= 0.005:
            console.print(f"The simulated link is {row['link_busy']:.0%} busy in {row['call']}.")


def _show_notes(report: dict[str, Any], console: Console) -> None:
    console.print(
        f"Times are for one call, over {report['processes']} process(es).\n"
        f"GB/s counts {report['floor_bytes'] / 1e6:,.1f} MB a rank: each token and row, once. "
        f"{report['link_bytes'] / 1e6:,.1f} MB leave the rank.\n"
        f"The floor is {report['floor_us']:,.1f} us: those bytes at a rank's copy rate, "
        f"{report['copy_gb_per_s']:,.1f} GB/s.\n"
        "Plain JAX is three gathers on each rank, with no link crossed."
    )
    if any(row["call"] == "plan + FP8" for row in report["results"]):
        console.print(f"With FP8 rows, both count {report['fp8_floor_bytes'] / 1e6:,.1f} MB.")
    if any(row["tflop_per_s"] for row in report["results"]):
        console.print(
            f"The mlp has a width of {report['case']['width']}. Its GB/s count its kernels, and "
            "its floor is one read of them, or its GEMMs at the dense rate if that takes longer."
        )
    if any(row["call"] == "moe.Layer" for row in report["results"]):
        console.print(
            f"The layer has a width of {report['case']['width']}. Its GB/s count the experts that "
            "were chosen, and its floor is one read of them. Only its transfers were checked."
        )
    _show_links(report, console)
    if report["buffer_bytes"]:
        overhead = max(report["device_bytes_taken"] - report["buffer_bytes"], 0)
        console.print(
            f"Each rank holds {report['buffer_bytes'] / 2**20:.1f} MiB of buffers; "
            f"opening them took {overhead / 2**20:.0f} MiB more."
        )
    if report["stragglers"] is not None:
        texts = [finding["text"] for finding in report["stragglers"]]
        console.print("\n".join(texts) or "No rank is late or overloaded, and no link stands out.")
