"""Draws a benchmark's results."""

import importlib.util
from pathlib import Path
from typing import Any

FORMATS = (".png", ".svg", ".pdf")


def check(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"--plot is {path}, but its name must end in one of {', '.join(FORMATS)}.")
    if not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib. Install `jax_ep[plot]`.")


def draw(reports: dict[str, dict[str, Any]], path: Path) -> None:
    """A panel for each call that has a floor, with a group of bars for each case."""
    from matplotlib.figure import Figure

    rows = [
        row | {"case": index}
        for index, report in enumerate(reports.values())
        for row in report["results"]
        if row["floor_multiple"]
    ]
    if not rows:
        raise ValueError("--plot draws multiples of the floor, and no timed call has one.")
    calls, ways = (list(dict.fromkeys(r[key] for r in rows)) for key in ("call", "implementation"))
    figure = Figure(
        (1.5 + 3.5 * len(calls), 1.6 + 0.25 * len(reports) * len(ways)), layout="constrained"
    )
    panels, height = figure.subplots(1, len(calls), sharey=True, squeeze=False)[0], 0.8 / len(ways)
    legend: dict[str, Any] = {}
    for call, panel in zip(calls, panels, strict=True):
        for number, way in enumerate(ways):
            own = [row for row in rows if (row["call"], row["implementation"]) == (call, way)]
            offsets = [row["case"] + (number + 0.5) * height - 0.4 for row in own]
            bars = panel.barh(
                offsets, [r["floor_multiple"] for r in own], height, color=f"C{number}"
            )
            panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
            legend |= {way: bars} if own else {}
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=call, xlabel="times the floor (less is better)")
        panel.margins(x=0.15)
    panels[0].set_yticks(range(len(reports)), list(reports))
    panels[0].invert_yaxis()
    first = next(iter(reports.values()))
    where = "sharing one" if first["ranks_per_device"] > 1 else "on"
    figure.suptitle(f"{first['ranks']} ranks {where} {first['device']}")
    figure.legend(
        legend.values(), legend, loc="outside lower center", ncols=len(ways), frameon=False
    )
    figure.savefig(path)
