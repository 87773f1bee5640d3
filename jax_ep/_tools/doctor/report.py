"""Prints findings and matrices."""

from collections.abc import Callable, Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from jax_ep._tools.doctor.findings import Finding, Level, some
from jax_ep._tools.doctor.survey import Survey

_STYLES = {Level.OK: "green", Level.NOTE: "", Level.WARNING: "yellow", Level.ERROR: "bold red"}


def show_finding(finding: Finding, console: Console) -> None:
    table = Table.grid(padding=(0, 1))
    table.add_column(width=7, style=_STYLES[finding.level])
    table.add_column(width=11)
    table.add_column(overflow="fold")
    table.add_row(finding.level.name.lower(), finding.topic, Text(finding.text))
    if finding.remedy:
        table.add_row("", "", Text(f"Remedy: {finding.remedy}"))
    for line in console.render_lines(table, pad=False):
        text = Text.assemble(*((part.text, part.style or "") for part in line))
        text.rstrip()
        console.print(text)


def show_matrix(
    title: str, survey: Survey, value: Callable[[float], float], console: Console
) -> None:
    blocks, slow = survey.grid.blocks, survey.slow.cells if survey.slow else []

    def cell(a: int, b: int) -> str:
        if (a, b) not in survey.seconds:
            return "- "
        return _short(value(survey.seconds[a, b])) + ("*" if (a, b) in slow else " ")

    rows = [["", *(f"{block.start} " for block in blocks)]]
    rows += [
        [f"{_span(block)} ", *(cell(a, b) for b in range(len(blocks)))]
        for a, block in enumerate(blocks)
    ]
    label, width = max(len(row[0]) for row in rows), max(len(x) for row in rows for x in row[1:])
    blocked = f" A cell is the worst between two blocks of {survey.grid.block_size} ranks."
    console.print(f"\n{title}, from row to column.{blocked * (survey.grid.block_size > 1)}")
    for first, *cells in rows:
        line = " ".join([first.rjust(label), *(each.rjust(width) for each in cells)])
        console.print(line.rstrip(), soft_wrap=True)
    console.print()


def verdicts(mode: str, survey: Survey, hosts: list[str]) -> Iterator[Finding]:
    """`hosts` has each rank's."""

    def name(pair: tuple[int, int]) -> str:
        return " to ".join(f"rank {rank} ({hosts[rank]})" for rank in pair)

    if survey.damaged:
        yield Finding(
            Level.ERROR,
            "checksums",
            f"In {mode} mode, wrong data arrived between {survey.num_damaged} pair(s): "
            f"{some(map(name, survey.damaged))}.",
            "Keep jobs off these hosts. Look for Xid errors in `dmesg`, and at `nvidia-smi nvlink "
            "-e` and the NICs' error counters. If the hardware is sound, report this output.",
        )
    else:
        pairs = len(hosts) * (len(hosts) - 1)
        where = f"between all {pairs} pairs" if pairs else "from the one rank to itself"
        yield Finding(Level.OK, "checksums", f"In {mode} mode, right {where}")
    if slow := survey.slow:
        culprit = f"from {name(slow.pair)}" if slow.pair else "only while its ranks send together"
        yield Finding(
            Level.WARNING,
            "slow link",
            f"In {mode} mode, {len(slow.cells)} cell(s) marked * are slow. The worst takes "
            f"{slow.ratio:.1f} x the median of its kind, {culprit}.",
            "A slow row or column is that rank's GPU or NIC: see its link's rate and errors, and "
            "what else runs there. Scattered cells are the fabric: try adaptive routing.",
        )


def _span(block: range) -> str:
    return f"{block.start}-{block[-1]}" if len(block) > 1 else str(block.start)


def _short(value: float) -> str:
    return f"{value:.0f}" if value >= 9.95 else f"{value:.1f}" if value >= 0.995 else f"{value:.2g}"
