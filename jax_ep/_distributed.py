"""Joins the processes of a job."""

import os

import jax

# Set by `jax-ep launch`, beside JAX's own JAX_COORDINATOR_ADDRESS and JAX_LOCAL_DEVICE_IDS.
NUM_PROCESSES = "JAX_EP_NUM_PROCESSES"
PROCESS_ID = "JAX_EP_PROCESS_ID"


def initialize() -> None:
    """Joins `jax.distributed` under `jax-ep launch`, Slurm, Open MPI or Kubernetes.

    Call it before anything else uses JAX. It does nothing in a lone process, or if the process
    has joined already.
    """
    if jax.distributed.is_initialized():
        return
    if NUM_PROCESSES in os.environ:
        jax.distributed.initialize(
            num_processes=int(os.environ[NUM_PROCESSES]),
            process_id=int(os.environ[PROCESS_ID]),
            cluster_detection_method="deactivate",
        )
    elif cluster := _cluster():
        jax.distributed.initialize(cluster_detection_method=cluster)


def _cluster() -> str | None:
    """JAX's name for what started this process among others. Its own search asks cloud servers."""
    env = os.environ
    if "OMPI_COMM_WORLD_SIZE" in env:
        return "ompi" if int(env["OMPI_COMM_WORLD_SIZE"]) > 1 else None
    if "SLURM_STEP_NODELIST" in env:  # Under srun. A batch script itself is a lone process.
        return "slurm" if int(env.get("SLURM_NTASKS", 1)) > 1 else None
    if "KUBERNETES_SERVICE_HOST" in env and "JOB_COMPLETION_INDEX" in env:  # An indexed job.
        return "k8s"
    return None
