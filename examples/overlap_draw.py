"""Draws the kernels that a measurement traced. It needs `jax_ep[plot]`.

python examples/overlap_draw.py overlap/throughput/kernels.json docs/overlap.svg
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

# The first pattern that a kernel's name matches gives its row and its colour.
KINDS = {
    "plan and weights": (r"jax_ep.*(plan|weights)", 0, "#cc79a7"),
    "dispatch": (r"jax_ep.*dispatch", 0, "#e69f00"),
    "combine": (r"jax_ep(?!.*experts)", 0, "#d55e00"),
    "GEMM": (r"gemm|nvjet|dot|jax_ep", 1, "#0072b2"),
    "other": (r"", 1, "#aaaaaa"),
}


def draw(axes: Axes, title: str, kernels: list[dict[str, Any]]) -> None:
    origin = min(kernel["start_us"] for kernel in kernels)
    end = max(kernel["start_us"] + kernel["duration_us"] for kernel in kernels)
    for kernel in kernels:
        _, row, colour = next(k for k in KINDS.values() if re.search(k[0], kernel["name"]))
        start, length = (kernel["start_us"] - origin) / 1000, kernel["duration_us"] / 1000
        axes.barh(row, length, left=start, color=colour, edgecolor="white", linewidth=0.2)
    axes.set_title(f"{title}: {(end - origin) / 1000:.1f} ms", loc="left", fontsize=10)
    axes.set_yticks([0, 1], ["transfers", "compute"])
    axes.set_ylim(-0.6, 1.6)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kernels", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    traces = json.loads(options.kernels.read_text())
    if not (traces and all(traces.values())):
        parser.error(f"{options.kernels} holds no kernels. Check that the profiler finds CUPTI.")

    figure = Figure(figsize=(10, 0.8 + 1.2 * len(traces)), layout="constrained")
    panels = figure.subplots(len(traces), sharex=True, squeeze=False)[:, 0]
    for axes, (title, kernels) in zip(panels, traces.items(), strict=True):
        draw(axes, title, kernels)
    panels[-1].set_xlabel("milliseconds")
    patches = [Patch(color=colour, label=name) for name, (_, _, colour) in KINDS.items()]
    figure.legend(handles=patches, loc="outside upper right", ncols=len(KINDS), frameon=False)
    figure.savefig(options.picture, dpi=150)


if __name__ == "__main__":
    main()
