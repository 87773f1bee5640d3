"""A task of srun."""

import os
from pathlib import Path

from jax_ep._core.jax_compat import cluster_detector
from jax_ep._job import hostlist
from jax_ep._job.cluster.membership import Membership, coordinator

IDENTITY = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID")
_INTERACTIVE_STEP = str(0xFFFFFFFA)  # The shell of salloc.
_SHELLS = {b"sh", b"bash", b"dash", b"zsh", b"ksh", b"csh", b"tcsh", b"fish"}


def is_step() -> bool:
    """A batch script itself is none."""
    return "SLURM_STEP_NODELIST" in os.environ


def membership() -> Membership | None:
    env = os.environ
    # SLURM_NTASKS may count the whole allocation's tasks, of which only this step's are running.
    size = int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS", "1"))
    if size == 1 or env.get("SLURM_STEP_ID") == _INTERACTIVE_STEP or _was_typed_at_a_prompt():
        return None
    entries = hostlist.split(env["SLURM_STEP_NODELIST"])
    hosts = (host for entry in entries for host in hostlist.expand(entry))
    first, second = next(hosts), next(hosts, None)

    def find(seconds: int, port: str | None) -> str:
        # Only JAX's port is of use: it reads "rack[1-2]n1" as the host "rack1".
        address = cluster_detector("SlurmCluster").get_coordinator_address(seconds, port)
        return f"{first}:{address.rpartition(':')[2]}"

    return Membership(
        rank=int(env["SLURM_PROCID"]),
        size=size,
        local_rank=int(env["SLURM_LOCALID"]),
        coordinator=coordinator(find),
        one_host=second is None,
        other_host=second,
    )


def _was_typed_at_a_prompt() -> bool:
    """Of the tasks of `srun -n 8 --pty bash`, only the first gets the terminal and its commands."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        task = Path("/proc", os.environ.get("SLURM_TASK_PID", ""), "cmdline").read_bytes()
    except OSError:
        return False
    program, *arguments = task.rstrip(b"\0").split(b"\0")
    is_shell = os.path.basename(program).lstrip(b"-") in _SHELLS
    return is_shell and all(argument.startswith(b"-") for argument in arguments)
