"""Describes a host's GPUs."""

import os
import re
import shutil
import subprocess


def describe_gpus() -> tuple[int, str]:
    """How many a child process would see, and any text that tells them from other hosts' GPUs.

    This process makes no CUDA context to find out.
    """
    if not shutil.which("nvidia-smi"):
        return 0, ""
    listing = subprocess.run(
        ["nvidia-smi", "-L"], stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    ).stdout
    count = sum(line.startswith("GPU ") for line in listing.splitlines())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        count = min(count, sum(name.strip() not in ("", "-1") for name in visible.split(",")))
    first = re.search(r"UUID: (GPU-[\w-]+)", listing)
    return count, f"{first[1]} {visible}" if first else ""
