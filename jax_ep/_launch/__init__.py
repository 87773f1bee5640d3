"""Starts the processes of a job on this machine."""

import contextlib
import enum
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Sequence

from jax_ep import _distributed
from jax_ep._launch.mps import shared_gpu
from jax_ep._launch.supervisor import signals_as_exceptions, supervise


class Platform(enum.StrEnum):
    CPU = "cpu"
    GPU = "gpu"


def count_gpus() -> int:
    """The GPUs that a child process would see. This process makes no CUDA context to find out."""
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    present = sum(line.startswith("GPU ") for line in listing.stdout.splitlines())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    return min(present, sum(name.strip() not in ("", "-1") for name in visible.split(",")))


def launch(
    arguments: Sequence[str],
    num_processes: int,
    *,
    platform: Platform | None = None,
    share_gpu: bool = False,
    tag_first: bool = True,
) -> int:
    """Runs Python with `arguments` in each process, and returns the job's exit status."""
    platform = _choose_platform(platform, num_processes, share_gpu)
    address = f"127.0.0.1:{_free_port()}"
    common = {
        "PYTHONUNBUFFERED": "1",
        "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo",
        **os.environ,
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        _distributed.NUM_PROCESSES: str(num_processes),
    }
    with signals_as_exceptions(), contextlib.ExitStack() as stack:
        if platform is Platform.CPU:
            own = [{"JAX_PLATFORMS": "cpu"}] * num_processes
        elif share_gpu:
            own = stack.enter_context(shared_gpu(num_processes))
        else:
            own = [{"JAX_LOCAL_DEVICE_IDS": str(rank)} for rank in range(num_processes)]
        if platform is Platform.GPU:  # Or JAX would take the CPU if its CUDA plugin is missing.
            common.setdefault("JAX_PLATFORMS", "cuda,cpu")
        environments = [
            common | extra | {_distributed.PROCESS_ID: str(rank)} for rank, extra in enumerate(own)
        ]
        return supervise([sys.executable, *arguments], environments, tag_first=tag_first)


def _choose_platform(platform: Platform | None, num_processes: int, share_gpu: bool) -> Platform:
    if platform is Platform.CPU:
        if share_gpu:
            raise ValueError("--share-gpu needs a GPU, but --platform is cpu. Drop one of them.")
        return platform
    gpus = count_gpus()
    if gpus == 0 and platform is None and not share_gpu:
        print("jax-ep: no NVIDIA GPU is visible, so the ranks run on the CPU.", file=sys.stderr)
        return Platform.CPU
    if gpus == 0:
        raise ValueError("No NVIDIA GPU is visible to nvidia-smi. Use --platform cpu instead.")
    if gpus < num_processes and not share_gpu:
        raise ValueError(
            f"{num_processes} processes need a GPU each, but {gpus} can be seen. "
            f"Use -n {gpus}, or put them all on one with --share-gpu."
        )
    return Platform.GPU


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
