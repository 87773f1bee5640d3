"""Checks the packages, and the CUDA module."""

import importlib.metadata
import platform
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jaxlib

from jax_ep._experts import kernels
from jax_ep._runtime import extension
from jax_ep._runtime.windows import nvshmem
from jax_ep._tools.doctor.findings import Finding, Level, some

OLDEST_JAX, FIRST_UNTESTED_JAX = "0.10.2", "0.13"  # As in pyproject.toml.


def versions() -> dict[str, str]:
    installed = next(iter(importlib.metadata.distributions(name="jax_ep")), None)
    return {
        "jax_ep": installed.version if installed else "(not installed)",
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "Python": platform.python_version(),
    }


def check_versions(by_process: dict[int, dict[str, str]]) -> Iterator[Finding]:
    first = next(iter(by_process.values()))
    yield Finding(Level.OK, "versions", ", ".join(" ".join(each) for each in first.items()))
    if not _numbers(OLDEST_JAX) <= _numbers(first["jax"]) < _numbers(FIRST_UNTESTED_JAX):
        yield Finding(
            Level.WARNING,
            "versions",
            f"jax {first['jax']} is not supported.",
            f"pip install 'jax>={OLDEST_JAX},<{FIRST_UNTESTED_JAX}'",
        )
    for name in ("jax_ep", "jax", "jaxlib"):
        holders = defaultdict(list)
        for process, theirs in by_process.items():
            holders[theirs[name]].append(process)
        if len(holders) > 1:
            where = "; ".join(f"{each} in processes {some(who)}" for each, who in holders.items())
            yield Finding(
                Level.ERROR,
                "versions",
                f"{name} is {where}.",
                "Use one environment on every host: all ranks must compile the same program.",
            )


def cuda_major() -> int | None:
    try:
        return extension.load().cuda_version[0]
    except RuntimeError:
        return None


def check_kernels(*, spans_hosts: bool) -> Iterator[Finding]:
    try:
        native = extension.load()
    except RuntimeError as error:
        yield Finding(Level.ERROR, "kernels", str(error))
        return
    yield Finding(Level.OK, "kernels", "Built with CUDA {}.{}".format(*native.cuda_version))
    try:
        yield Finding(Level.OK, "NVSHMEM", nvshmem.check_version())
    except RuntimeError as error:
        remedy = "" if spans_hosts else "Groups within a host do without NVSHMEM."
        yield Finding(Level.ERROR if spans_hosts else Level.WARNING, "NVSHMEM", str(error), remedy)


def check_experts(devices: Sequence[Any]) -> Iterator[Finding]:
    is_hopper = all(getattr(each, "compute_capability", None) == "9.0" for each in devices)
    if is_hopper and kernels.choose("multiply", "bfloat16", devices).architecture != "hopper":
        yield Finding(
            Level.WARNING,
            "experts",
            "This build lacks Hopper's grouped GEMM, which is twice as fast as the portable one.",
            "Reinstall with 90 in JAX_EP_CUDA_ARCHS and, if offline, with nvidia-cutlass.",
        )


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]
