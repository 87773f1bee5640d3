"""Lets several ranks run on one GPU at the same time, under a private MPS daemon."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator

_CONTROL = "nvidia-cuda-mps-control"
_TIMEOUT_SECONDS = 60


@contextlib.contextmanager
def shared_gpu(num_ranks: int) -> Iterator[list[dict[str, str]]]:
    """Yields each rank's environment variables. No setting of the card changes."""
    if not shutil.which(_CONTROL):
        raise ValueError(
            f"--share-gpu needs {_CONTROL} on PATH. It comes with the NVIDIA driver's utilities."
        )
    with tempfile.TemporaryDirectory(prefix="jax-ep-mps-", ignore_cleanup_errors=True) as folder:
        daemon = {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        try:
            if status := _control(daemon, "-d"):
                raise ValueError(
                    f"`{_CONTROL} -d` ended with status {status}. "
                    "Run without --share-gpu, or ask whether this machine allows MPS."
                )
            yield [daemon | _rank_environment(rank, num_ranks) for rank in range(num_ranks)]
        finally:
            _control(daemon, command="quit\n")


def _control(daemon: dict[str, str], *options: str, command: str = "") -> int:
    return subprocess.run(
        [_CONTROL, *options],
        input=command.encode(),
        stdout=subprocess.DEVNULL,
        env=os.environ | daemon,
        timeout=_TIMEOUT_SECONDS,
        start_new_session=True,  # Ctrl-C must not end the daemon before its clients.
    ).returncode


def _rank_environment(rank: int, num_ranks: int) -> dict[str, str]:
    defaults = {
        # Shares that add up to 100 or less keep every rank's blocks resident together.
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(1000 // num_ranks / 10),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        # NCCL must be able to start beside a kernel that waits: on any free SM of a small share,
        # and in a hardware queue of its own.
        "NCCL_CGA_CLUSTER_SIZE": "0",
        "NCCL_MAX_NCHANNELS": "2",
        # The clients share the server's queues: sixteen with eight each do not start.
        "CUDA_DEVICE_MAX_CONNECTIONS": str(min(8, max(2, 64 // num_ranks))),
        # A launch that must enlarge the stacks seems to block for as long as another rank's kernel
        # waits for it. This has NCCL reserve its largest at the start.
        "NCCL_SET_STACK_SIZE": "1",
    }
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "JAX_LOCAL_DEVICE_IDS": "0",
        "NCCL_HOSTID": f"jax-ep-{rank}",  # NCCL refuses two ranks on one GPU of one host.
    }
