"""Samples a job's memory."""

import gc
import os
from pathlib import Path

import jax
from harness import on_gpu

from jax_ep._core.jax_compat import cuda_ordinal
from jax_ep._runtime import extension


def host_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def sample(ranks):
    """Free memory is that of the whole GPU, so nothing else may run on it."""
    ranks.meet("sample memory")
    values = {"host": host_bytes(), "files": len(os.listdir("/proc/self/fd"))}
    if on_gpu():
        device = jax.local_devices()[0]
        values["pool"] = device.memory_stats()["bytes_in_use"]
        values["device"] = -extension.load().describe_device(cuda_ordinal(device)).free_bytes
    ranks.meet("go on")
    return values


def assert_flat(samples, *, host_slack, device_slack):
    """The first sample is left out, for pools and caches to fill.

    `device_slack` is for each process, whose driver takes 2 MiB at a time while programs are new.
    In the second half it may take nothing.
    """
    device_slack *= jax.process_count()
    slack = {"host": host_slack, "device": device_slack, "pool": 2**20, "files": 2}
    start, *later = samples[1:]
    growth = {name: max(each[name] for each in later) - start[name] for name in start}
    print(f"growth over {len(samples)} samples: {growth}")
    assert all(growth[name] <= slack[name] for name in growth), samples
    half = [each.get("device", 0) for each in samples[len(samples) // 2 :]]
    assert max(half) == half[0], samples
